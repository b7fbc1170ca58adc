"""The `federation` section of a job."""

from typing import Literal, Self

from pydantic import model_validator

from device_runtime.errors import EdgeError
from device_runtime.schema import Amount, Count, Schema
from host.coordinator.schedule import Schedule

DEFAULT_COHORT = 10


class AggregatorSettings(Schema):
    type: Literal["mean"] = "mean"


class ServerOptimizerSettings(Schema):
    type: Literal["sgd"] = "sgd"
    lr: Amount = 1.0


class Federation(Schema):
    mode: Literal["sync"] = "sync"
    rounds: Count = 10
    """Model versions to produce, after the starting one."""
    devices_per_round: Count | None = None
    """Updates per version, each from a different device. By default 10, or the whole of a smaller population."""
    evaluate_every: Count = 1
    round_timeout: Amount = 600.0
    """Seconds that an assignment lasts, and that a round waits before it settles for `min_updates`."""
    min_updates: Count = 1
    lr_schedule: Schedule = Schedule()
    """Of the devices' learning rate, starting from the trainer's."""
    aggregator: AggregatorSettings = AggregatorSettings()
    server_optimizer: ServerOptimizerSettings = ServerOptimizerSettings()

    @property
    def cohort(self) -> int:
        return self.devices_per_round or DEFAULT_COHORT

    @model_validator(mode="after")
    def _minimum_fits_the_cohort(self) -> Self:
        if self.min_updates > self.cohort:
            raise ValueError(
                f"min_updates is {self.min_updates}, but a round has only {self.cohort} devices; "
                "lower it, or raise devices_per_round"
            )
        return self

    def for_population(self, population: int) -> Self:
        """These settings with `devices_per_round` made definite. Raises EdgeError if there are too few devices."""
        for key, wanted in (("devices_per_round", self.devices_per_round), ("min_updates", self.min_updates)):
            if wanted is not None and wanted > population:
                raise EdgeError(
                    f"federation.{key} is {wanted}, but the population is only {population}; "
                    f"set it to {population} or less, or split the data among more devices"
                )
        return self.replace(devices_per_round=min(self.cohort, population))
