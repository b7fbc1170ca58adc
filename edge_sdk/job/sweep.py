"""The `sweep` section of a job, which only `edge-sdk sweep` reads."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    StrictBool,
    StrictFloat,
    StrictInt,
    TypeAdapter,
    field_validator,
    model_validator,
)

from device_runtime.schema import Count, Schema, Switchable
from host.settings import Mode, ScoreSource

MAX_TRIALS = 1000
DEFAULT_TRIALS = 20

_FIXED = ("sweep", "analysis", "tracking", "name", "emulator.backend", "emulator.address")


class Range(Schema):
    low: StrictInt | StrictFloat
    """The least value. If both ends are written as whole numbers, so is every value."""
    high: StrictInt | StrictFloat
    """The greatest value."""
    log: StrictBool = False
    """Whether to draw on a logarithmic scale, as suits a learning rate."""

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if not -1e300 < self.low < self.high < 1e300:
            raise ValueError(f"low is {self.low} and high is {self.high}; give two numbers that rise")
        if self.log and self.low <= 0:
            raise ValueError(f"low is {self.low}, but a log scale starts above 0; raise it, or remove log")
        return self


def _values(given: Any) -> Any:
    if isinstance(given, Mapping | Range):
        return Range.model_validate(given)
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple | range) or not given:
        raise ValueError(
            f"should be a list of values, as in [10, 20], or a range, as in {{low: 0.01, high: 0.1}}, not {given!r:.60}"
        )
    if len(given) > MAX_TRIALS:
        raise ValueError(f"lists {len(given):,} values, and a sweep has at most {MAX_TRIALS:,} trials; list fewer")
    values = TypeAdapter(list[JsonValue]).validate_python([_plain(each) for each in given])
    if twice := [value for at, value in enumerate(values) if value in values[:at]]:
        raise ValueError(f"lists {twice[0]!r:.60} more than once; keep one")
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"lists {value}; give finite numbers")
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else value


def _as_written(values: list[Any] | Range) -> Any:
    return dict(values) if isinstance(values, Range) else values


Values = Annotated[
    list[Any] | Range, PlainValidator(_values, json_schema_input_type=Range), PlainSerializer(_as_written)
]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_Share = Annotated[float, Field(gt=0, lt=1)]


class StopEarlySettings(Schema):
    at: Annotated[tuple[_Share, ...], Field(min_length=1, max_length=20), BeforeValidator(_listed)] = (0.25, 0.5)
    """The shares of its rounds after which a trial is compared with the earlier ones."""
    min_trials: Count = 3
    """How many earlier trials must have come as far, before one is stopped there."""


class SweepSettings(Schema):
    over: dict[str, Values] = Field(default_factory=dict)
    """From each key, spelt as for `--set`, to a list of its values or to a range of them."""
    search: Literal["grid", "optuna"] | None = None
    """By default `grid`, unless a key has a range, or there are fewer `trials` than the grid has."""
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = None
    """The most trials. By default the whole grid, or 20 under `optuna`."""
    metric: str | None = None
    """The score to choose by. By default the one that picks a run's best version: `accuracy`, or else `loss`."""
    mode: Mode | None = None
    """Whether that score is best at its `min` or its `max`. An objective's scalar needs it."""
    source: ScoreSource | None = None
    """Whose score it is: by default that on the `test` data, or the `devices`' if the host has none."""
    stop_early: Annotated[StopEarlySettings | None, Switchable] = StopEarlySettings()
    """Stops a trial whose best score so far is worse than the median of the earlier trials'. `false` turns it off."""

    @field_validator("over", mode="before")
    @classmethod
    def _without_removed_keys(cls, over: Any) -> Any:
        return {key: each for key, each in over.items() if each is not None} if isinstance(over, Mapping) else over

    @property
    def combinations(self) -> float:
        return math.prod(math.inf if isinstance(each, Range) else len(each) for each in self.over.values())

    @property
    def is_grid(self) -> bool:
        if self.search:
            return self.search == "grid"
        return self.combinations < math.inf and self.combinations <= (self.trials or math.inf)

    @property
    def most_trials(self) -> int:
        return int(min(self.combinations, self.trials or (math.inf if self.is_grid else DEFAULT_TRIALS)))

    @model_validator(mode="after")
    def _can_be_searched(self) -> Self:
        for key, values in self.over.items():
            if any(f"{key}.".startswith(f"{fixed}.") for fixed in _FIXED):
                raise ValueError(f"over: {key} is the same for every trial; remove it")
            if self.is_grid and isinstance(values, Range):
                raise ValueError(f"over: {key} is a range, and a grid takes lists; list its values, or remove search")
        if self.is_grid and self.combinations > (most := self.trials or MAX_TRIALS):
            raise ValueError(
                f"the grid has {self.combinations:,} trials, and the limit is {most:,}; "
                "list fewer values, or set search to optuna"
            )
        return self
