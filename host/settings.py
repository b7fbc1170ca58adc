"""The sections of a job that the host acts on: `federation`, with the sections inside it, and `evaluation`.

Each class checks its own keys. The docstrings of the fields are the text of the generated reference of a job's keys.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    StrictBool,
    field_serializer,
    field_validator,
    model_validator,
)

from device_runtime.errors import EdgeError, suggest
from device_runtime.schema import Amount, Count, Schema, Switchable, Whole
from device_runtime.specs import MetricSpec

_NonNegative = Annotated[float, Field(ge=0, strict=True)]
_Decay = Annotated[float, Field(ge=0, lt=1, strict=True)]

_SCHEDULE_KEYS = {
    "constant": (),
    "step": ("step_size", "gamma"),
    "exponential": ("gamma",),
    "cosine": ("T_max", "eta_min"),
}
_SCHEDULE_NEEDS = {
    "step": ("step_size", "the number of rounds between cuts"),
    "exponential": ("gamma", "the factor for each round, such as 0.99"),
    "cosine": ("T_max", "the number of rounds that the descent takes"),
}


class Schedule(Schema):
    """A learning-rate schedule. No key defaults to the run's length, so a run may be resumed with more rounds."""

    type: Literal["constant", "step", "exponential", "cosine"] = "constant"
    """All but `constant` are torch's `StepLR`, `ExponentialLR` and `CosineAnnealingLR`, stepped once a round."""
    warmup: Whole = 0
    """Rounds of linear rise, which come before the schedule's own first round."""
    step_size: Count | None = None
    """For step, which needs it: the rounds between two cuts of the rate."""
    gamma: Annotated[Amount, Field(le=1)] | None = None
    """The factor of each cut of the rate. Exponential needs it, and step's is 0.1 by default."""
    T_max: Count | None = None
    """For cosine, which needs it: the rounds that the descent takes."""
    eta_min: _NonNegative | None = None
    """For cosine: the rate at which it ends, and stays. By default 0."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_its_own_keys(self) -> Self:
        for owner, keys in _SCHEDULE_KEYS.items():
            for key in keys:
                if getattr(self, key) is not None and key not in _SCHEDULE_KEYS[self.type]:
                    raise ValueError(f"{key} belongs to type {owner}, not {self.type}; remove it or change the type")
        if self.type in _SCHEDULE_NEEDS and getattr(self, _SCHEDULE_NEEDS[self.type][0]) is None:
            raise ValueError("type {} needs {}, {}; add it".format(self.type, *_SCHEDULE_NEEDS[self.type]))
        return self

    def rate(self, base: float, version: int) -> float:
        """Return the rate of the round that starts from `version`."""
        if version < self.warmup:
            return base * (version + 1) / (self.warmup + 1)
        elapsed = version - self.warmup
        if self.T_max:  # Where torch's would rise again, this stays down.
            floor = self.eta_min or 0.0
            return floor + (base - floor) * (1 + math.cos(math.pi * min(elapsed / self.T_max, 1))) / 2
        return base if self.type == "constant" else base * (self.gamma or 0.1) ** (elapsed // (self.step_size or 1))


AGGREGATORS = ("mean", "median", "trimmed_mean")
_DEFAULT_FRACTION = 0.2


class AggregatorSettings(Schema):
    type: Annotated[str, Field(min_length=1)] = "mean"
    """`mean`, `median`, `trimmed_mean`, or the name of a plugin's `Aggregator.<name>`."""
    weighting: Literal["examples", "equal"] | None = None
    """How the mean weighs updates: by default by examples, unless the job is private. Other types weigh equally."""
    fraction: Annotated[float, Field(ge=0, lt=0.5, strict=True)] | None = None
    """For trimmed_mean: the share of the updates that is dropped from each side, rounded down. By default 0.2."""
    max_norm: Amount | None = None
    """An update whose trained weights are longer than this, as one vector, is scaled down to it before any type
    sees it."""
    keep_outliers: StrictBool = False
    """For the mean, in a job without privacy: keep an update that dwarfs the rest of its round. By default such an
    update is left out, and counted."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """For a type of your own: the keywords of its class."""

    @property
    def needs_each_update(self) -> bool:
        return self.type != "mean"

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, value: Any) -> Any:
        value = {"type": value} if isinstance(value, str) else value
        if isinstance(value, Mapping) and value.get("type") == "trimmed_mean" and value.get("fraction") is None:
            return {**value, "fraction": _DEFAULT_FRACTION}
        return value

    @model_validator(mode="after")
    def _has_its_own_keys(self) -> Self:
        if self.type not in AGGREGATORS and self.fraction is not None:
            raise ValueError(
                f"type {self.type[:80]!r} is not built in; {suggest(self.type[:80], AGGREGATORS)} "
                "(if it is your own, put fraction under args)"
            )
        if self.type != "trimmed_mean" and self.fraction is not None:
            raise ValueError(f"fraction belongs to type trimmed_mean, not {self.type}; remove it or change the type")
        if self.type in AGGREGATORS and self.args:
            raise ValueError(f"args is for a type of your own; write the keys of {self.type} beside its type")
        return self


OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1.0, "momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0},
    "adam": {
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "decoupled_weight_decay": False,
        "amsgrad": False,
    },
    "adagrad": {"lr": 1e-2, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10, "weight_decay": 0.0},
    "yogi": {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-3},
}
"""The keys of each built-in type. The first three have `torch.optim`'s defaults, but for the rate of sgd."""

_OWN_DEFAULTS = {"lr": 1.0}


def _pair(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"should be a list of two numbers, as in [0.9, 0.99], not {value!r:.60}")
    return value


class ServerOptimizerSettings(Schema):
    """The server's optimizer. Its type's keys are filled in and the rest are None, so equal ones compare equal."""

    type: Annotated[str, Field(min_length=1)] = "sgd"
    """`sgd`, `adam`, `adagrad`, `yogi`, or the name of a plugin's `ServerOptimizer.<name>`."""
    lr: Amount = 1.0
    """By default 1 for sgd and your own, 0.001 for adam, and 0.01 for adagrad and yogi."""
    schedule: Schedule = Schedule()
    """The schedule of `lr`, stepped once a version."""
    momentum: _Decay | None = None
    """For sgd: the share of its velocity that each round keeps."""
    dampening: _Decay | None = None
    """For sgd: the share of each update after the first that is kept out of the velocity."""
    nesterov: StrictBool | None = None
    """For sgd: whether to look ahead along the velocity."""
    betas: Annotated[tuple[_Decay, _Decay], BeforeValidator(_pair)] | None = None
    """For adam and yogi: how slowly the mean of the updates changes, and that of their squares."""
    eps: Amount | None = None
    """For adam, adagrad and yogi: added to the root that divides the step. Reddi et al. call it tau."""
    weight_decay: _NonNegative | None = None
    """For sgd, adam and adagrad: this times the weights is taken from each update."""
    decoupled_weight_decay: StrictBool | None = None
    """For adam: whether the decay bypasses the moments, as in AdamW."""
    amsgrad: StrictBool | None = None
    """For adam: whether to divide by the largest second moment so far."""
    lr_decay: _NonNegative | None = None
    """For adagrad: after t steps, the rate is divided by 1 + t times this."""
    initial_accumulator_value: _NonNegative | None = None
    """For adagrad: where the sum of squares starts."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """For a type of your own: the keywords of its class."""

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords that the optimizer's class is built with."""
        return self.args or self.model_dump(exclude={"type", "lr", "schedule", "args"}, exclude_none=True)

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, value: Any) -> Any:
        value = {"type": value} if isinstance(value, str) else value
        if not isinstance(value, Mapping):
            return value
        given = {key: each for key, each in value.items() if each is not None}
        return OPTIMIZER_DEFAULTS.get(str(given.get("type", "sgd")), _OWN_DEFAULTS) | given

    @model_validator(mode="after")
    def _has_its_own_keys(self) -> Self:
        keys = OPTIMIZER_DEFAULTS.get(self.type, _OWN_DEFAULTS)
        for key in self.model_dump(exclude={"type", "schedule", "args", *keys}, exclude_none=True):
            if self.type not in OPTIMIZER_DEFAULTS:
                raise ValueError(
                    f"type {self.type[:80]!r} is not built in; {suggest(self.type[:80], OPTIMIZER_DEFAULTS)} "
                    f"(if it is your own, put {key} under args)"
                )
            owners = " or ".join(name for name in OPTIMIZER_DEFAULTS if key in OPTIMIZER_DEFAULTS[name])
            raise ValueError(f"{key} belongs to type {owners}, not {self.type}; remove it or change the type")
        if self.args and self.type in OPTIMIZER_DEFAULTS:
            raise ValueError(f"args is for a type of your own; write the keys of {self.type} beside its type")
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("nesterov needs a momentum, and no dampening; set momentum to 0.9, say")
        return self


ScoreSource = Literal["test", "devices"]
Mode = Literal["min", "max"]


class GuardSettings(Schema):
    metric: str | None = None
    """The score to watch, on the test data. By default both `accuracy`, if there is one, and `loss`."""
    mode: Mode | None = Field(None, exclude_if=lambda mode: mode is None)
    """Whether that score is best at its `min` or its `max`. An objective's scalar needs it."""
    tolerance: Amount | None = None
    """How much worse than its best that score may be. By default 0.2 or, where lower is better, about a doubling."""
    patience: Count = 5
    """How many collapses in a row end the run."""


class EarlyStoppingSettings(Schema):
    metric: str = "loss"
    """`loss`, `accuracy`, one of the objective's scalars, or a name from `evaluation.metrics`."""
    mode: Mode | None = Field(None, exclude_if=lambda mode: mode is None)
    """Whether that score is best at its `min` or its `max`. An objective's scalar needs it."""
    source: ScoreSource | None = None
    """Which score to watch: by default that on the `test` data, or the `devices`' if the host has none."""
    patience: Count = 5
    """How many evaluations in a row without an improvement stop the run."""
    min_delta: _NonNegative = 0.0
    """An improvement is a gain of more than this."""


DEFAULT_COHORT = 10
_LONGEST_PAUSE = 5.0


class Federation(Schema):
    mode: Literal["sync", "async"] = "sync"
    """`sync` rounds wait for their devices. `async` is FedBuff, which takes whichever updates come first."""
    rounds: Count = 10
    """Model versions to produce, after the starting one."""
    devices_per_round: Count | None = None
    """Updates per version, from different devices if sync. By default 10, or the whole of a smaller population."""
    concurrency: Count | None = None
    """Devices at work at once; by default `devices_per_round`. In sync mode, any more than that are over-selection."""
    max_staleness: Whole | None = None
    """Async only: the most versions that an update may be behind. By default 10 × ⌈concurrency / devices_per_round⌉."""
    evaluate_every: Count = 1
    """Versions between scores. The last is always scored."""
    round_timeout: Amount = 600.0
    """Seconds that a device has for a task, and that a sync round waits before it settles for `min_updates`."""
    min_updates: Count = 1
    """Sync only: the fewest updates that make a version once `round_timeout` has passed."""
    lr_schedule: Schedule = Schedule()
    """The schedule of the devices' learning rate, starting from the trainer's."""
    aggregator: AggregatorSettings = AggregatorSettings()
    """How a version's updates become one."""
    server_optimizer: ServerOptimizerSettings = ServerOptimizerSettings()
    """How that update steps the model. The default adds it, which is FedAvg."""
    guard: Annotated[GuardSettings | None, Switchable] = Field(None, exclude_if=lambda guard: guard is None)
    """Scores every version before it is published, and goes on from the last good one after a collapse."""
    early_stopping: Annotated[EarlyStoppingSettings | None, Switchable] = Field(
        None, exclude_if=lambda stopping: stopping is None
    )
    """Ends the run before its `rounds` once a score has stopped improving."""

    @property
    def has_own_parts(self) -> bool:
        """Whether the job names a server optimizer or an aggregator of the user's own."""
        return self.server_optimizer.type not in OPTIMIZER_DEFAULTS or self.aggregator.type not in AGGREGATORS

    @property
    def cohort(self) -> int:
        """How many updates make a version."""
        return self.devices_per_round or DEFAULT_COHORT

    @property
    def places(self) -> int:
        """How many devices may be at work at once."""
        return self.concurrency or self.cohort

    @property
    def staleness_limit(self) -> int:
        """How many versions behind an update may be: by default, ten times what a device of average speed is."""
        if self.mode == "sync":
            return 0
        return 10 * math.ceil(self.places / self.cohort) if self.max_staleness is None else self.max_staleness

    @property
    def pause(self) -> float:
        """Seconds that a device sits out after a failure, or to give way: short enough to try again within a round."""
        return min(_LONGEST_PAUSE, self.round_timeout / 4)

    def evaluates(self, version: int) -> bool:
        return version % self.evaluate_every == 0 or version >= self.rounds

    @model_validator(mode="after")
    def _keys_fit_the_mode(self) -> Self:
        if self.mode == "async":
            if self.min_updates != 1:
                raise ValueError(
                    "min_updates belongs to mode sync, since an async version always takes devices_per_round updates; "
                    "remove it or change the mode"
                )
            return self
        if self.max_staleness is not None:
            raise ValueError(
                "max_staleness belongs to mode async, since a sync round takes no stale updates; "
                "remove it or change the mode"
            )
        if self.places < self.cohort:
            raise ValueError(
                f"concurrency is {self.places}, but a sync round needs {self.cohort} devices at work; "
                "raise it, or lower devices_per_round"
            )
        if self.min_updates > self.cohort:
            raise ValueError(
                f"min_updates is {self.min_updates}, but a round has only {self.cohort} devices; "
                "lower it, or raise devices_per_round"
            )
        return self

    def for_population(self, population: int) -> Self:
        """Return these settings with `devices_per_round` made definite, or raise EdgeError if devices are too few."""
        if self.mode == "async" and self.devices_per_round:
            return self  # A device may send several of a version's updates.
        for key, wanted in (("devices_per_round", self.devices_per_round), ("min_updates", self.min_updates)):
            if wanted is not None and wanted > population:
                raise EdgeError(
                    f"federation.{key} is {wanted}, but the population is only {population}; "
                    f"set it to {population} or less, or split the data among more devices"
                )
        return self.replace(devices_per_round=min(self.cohort, population))


MAX_METRICS = 32
MAX_DEVICES = 10_000
DEFAULT_HOLDOUT = 0.2
ALWAYS_SCORED = ("loss", "accuracy")


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if not -1e12 <= bounds[0] < bounds[1] <= 1e12:
        raise ValueError("should be a low and a higher number, as in [0, 5], within ±1e12")
    return bounds


class EvaluationSettings(Schema):
    metrics: tuple[MetricSpec, ...] = ()
    """What is scored beside `loss`, `accuracy` and an objective's scalars, such as `[f1, {type: top_k, k: 3}]`."""
    devices: Annotated[Count, Field(le=MAX_DEVICES)] | None = None
    """How many devices score every `evaluate_every`th version, and the last, on examples that they hold back. Under
    privacy, scores come with updates, and a figure pools the latest rounds until it has so many devices."""
    holdout: Annotated[float, Field(ge=0, le=0.5, strict=True)] | None = None
    """The share of its examples that each device keeps out of training. By default 0.2 with `devices`, else none."""
    holdout_by: Literal["content", "time"] = Field("content", exclude_if=lambda rule: rule == "content")
    """Which examples a device holds back: those that a hash of their features picks, or its latest."""
    time_column: Annotated[str, Field(min_length=1)] | None = Field(None, exclude_if=lambda column: column is None)
    """The column of dates or numbers that says which are the latest. By default, the last that a device got."""
    timeout: Amount = 60.0
    """Seconds that a served job waits for a version's scores, or `federation.round_timeout` if that is less."""
    share: Annotated[float, Field(ge=0.001, le=0.9, strict=True)] | None = Field(None, exclude_if=lambda it: not it)
    """Under privacy: the share of each update's budget that its scores take. By default 0.1."""
    ranges: dict[str, Annotated[tuple[float, float], AfterValidator(_rising)]] = Field({}, exclude_if=lambda it: not it)
    """Under privacy: the range to which each device clamps a score, by name. By default `[0, 1]` for a share,
    `[1, 50000]` for a perplexity, and otherwise `[0, 5]`. The noise grows with the range."""

    @model_validator(mode="after")
    def _time_is_used(self) -> Self:
        if self.time_column and self.holdout_by != "time":
            raise ValueError("time_column is for a holdout by time; add `holdout_by: time`, or remove it")
        if self.holdout_by == "time" and not self.held_back:
            raise ValueError("holdout_by: no example is held back; add `devices` or `holdout`, or remove it")
        return self

    @property
    def held_back(self) -> float | None:
        """The share of its examples that a device holds back, or None if devices have no part in evaluation."""
        if self.devices:
            return DEFAULT_HOLDOUT if self.holdout is None else self.holdout
        return self.holdout or None

    @property
    def devices_metrics(self) -> tuple[MetricSpec, ...]:
        return _further(self.metrics) if self.devices else ()

    @field_serializer("metrics")
    def _without_the_usual(self, specs: tuple[MetricSpec, ...]) -> tuple[MetricSpec, ...]:
        return _further(specs)

    @field_validator("metrics", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return () if value is None else value if isinstance(value, list | tuple) else [value]

    @field_validator("metrics")
    @classmethod
    def _have_their_own_names(cls, specs: tuple[MetricSpec, ...]) -> tuple[MetricSpec, ...]:
        if len(specs) > MAX_METRICS:
            raise ValueError(f"lists {len(specs)}, and the limit is {MAX_METRICS}; remove some")
        for name, count in Counter(spec.name for spec in specs).items():
            if count > 1:
                raise ValueError(f"has {name!r} more than once; keep one, or give each a name")
        for spec in specs:
            is_plain = spec.name == spec.type and not spec.args
            if (spec.name in ALWAYS_SCORED or spec.type == "loss") and not is_plain:
                raise ValueError(f"loss and accuracy are always scored as they are; remove or rename {spec.name!r}")
        return tuple(spec for spec in specs if spec.name != "loss")


def _further(specs: tuple[MetricSpec, ...]) -> tuple[MetricSpec, ...]:
    """Return the metrics beyond those always scored. To list `accuracy` only makes sure that the job has one."""
    return tuple(spec for spec in specs if spec.name not in ALWAYS_SCORED)
