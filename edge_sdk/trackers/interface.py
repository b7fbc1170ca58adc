"""What a mirror is told of a run, and what it asks of a tracker."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol


class MirroredRun(NamedTuple):
    folder: str
    id: str
    """It stays the same when the run is resumed or moved, and changes when the run is overwritten."""
    label: str
    """What the tracker calls the run."""
    job: str
    keys: dict[str, str]
    """The job's keys, as text that holds no secret."""
    settings: dict[str, Any]
    """The tracker's own keys in the job's `tracking` section."""
    stopped: str | None = None
    """How the run has ended, as in its summary, or None while it goes on."""


class Point(NamedTuple):
    name: str
    step: int
    value: float


class Sink(Protocol):
    """One run in one tracker. Making it finds the run that an earlier start began, or else begins one."""

    def last_step(self, name: str) -> int:
        """Return the last step of this series that the tracker had when the sink was made, or 0."""

    def write(self, points: Sequence[Point]) -> None: ...

    def close(self, stopped: str) -> None: ...
