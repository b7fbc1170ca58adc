"""What a run says of itself. Every number is finite, so these are always valid JSON."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from device_runtime.schema import Schema

Stopped = Literal["finished", "privacy_budget", "interrupted"]


class RoundRecord(Schema):
    """One line of the history: the round that produced `version`."""

    version: PositiveInt
    updates: NonNegativeInt
    failed: NonNegativeInt = 0
    """Devices that raised, sent an invalid update, aborted or ran out of time."""
    declined: NonNegativeInt = 0
    """Devices whose privacy budget was spent."""
    examples: NonNegativeInt | None = None
    """None under differential privacy, where devices withhold their counts."""
    lr: NonNegativeFloat | None = None
    """The learning rate that went out with its tasks."""
    stats: dict[str, float] = Field(default_factory=dict)
    """The mean of each statistic over the devices that sent it, such as `loss` and `seconds`."""
    metrics: dict[str, float] | None = None
    """This version's scores on the test data, if it was evaluated. A score that is not finite is left out."""
    bytes_up: NonNegativeInt = 0
    bytes_down: NonNegativeInt = 0
    seconds: NonNegativeFloat = 0.0
    """Wall time, without evaluation."""
    epsilon: NonNegativeFloat | None = None
    """The most that any device has spent so far."""


class PrivacySpent(Schema):
    epsilon: NonNegativeFloat
    delta: NonNegativeFloat


class RunSummary(Schema):
    """A run's totals, across resumes."""

    rounds: NonNegativeInt
    updates: NonNegativeInt
    updates_per_second: NonNegativeFloat
    """From the first task to the last version, evaluation excluded."""
    bytes_up: NonNegativeInt
    bytes_down: NonNegativeInt
    metrics: dict[str, float] | None
    """The final model's scores, as in `RoundRecord`. None without test data."""
    privacy: PrivacySpent | None
    stopped: Stopped
