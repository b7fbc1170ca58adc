"""The keys of a job, what each may hold, and the error for a mistake in one.

The docstring beneath a key is its text in the reference.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    TypeAdapter,
    field_validator,
    model_validator,
)

from device_runtime.bundle.eligibility import Eligibility, unless_open
from device_runtime.bundle.resources import DeviceSettings
from device_runtime.compression import Compression, unless_empty
from device_runtime.data.device_data import are_records
from device_runtime.data.examples import StoredLabel
from device_runtime.errors import EdgeError, suggest
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.schema import Count, Schema, Whole
from device_runtime.specs import DType, Feature, FrozenDType, Ranges
from edge_sdk.data.federated import FederatedData
from edge_sdk.data.partition import Partition
from edge_sdk.job.analysis import AnalysisSettings
from edge_sdk.job.column_rules import Columns
from edge_sdk.job.conflicts import check_own_parts, first_conflict
from edge_sdk.job.emulation import EmulatorSettings, FleetSettings
from edge_sdk.job.sweep import SweepSettings
from edge_sdk.job.trackers import TrackingSettings
from host.privacy.planning import PrivacySettings, for_cohort, settle
from host.settings import EvaluationSettings, Federation

Plugin = str | Mapping[str, type]
"""A file's absolute path, a module's name, or a COMPONENTS dict."""


class JobError(EdgeError):
    """A mistake in a job, or in a file of code that it names."""


@contextmanager
def naming(*place: str) -> Iterator[None]:
    """Begin a mistake's message with the job's file and any key, around code that knows nothing of them."""
    try:
        yield
    except EdgeError as error:
        raise JobError(": ".join((*place, str(error)))) from error


class CodeFile(str):
    """The path of a Python file. Its type tells it from other text, so that the file can be sent to a remote worker."""


def _listed(value: Any) -> Any:
    """Let a single item stand for a list of one. A set is refused, since its order varies between runs."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, set | frozenset):
        raise ValueError("should be a list, not a set")
    return value if isinstance(value, list | tuple | range) else [value]


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names:
        raise ValueError("is empty; list at least one, or remove it")
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise ValueError(f"lists {name!r} more than once; keep one")
    return names


def _data_source(value: Any, also: str = "") -> Any:
    if isinstance(value, str | Path) and value:
        return Path(value)
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return value
    raise ValueError(f"should be a file's path or, from Python, {also}a dict of arrays by name, not {value!r:.60}")


def _examples_source(value: Any) -> Any:
    is_whole = isinstance(value, FederatedData) or are_records(value)
    return value if is_whole else _data_source(value, "a FederatedData, a list of dicts or ")


def _plugin(value: Any) -> Any:
    if isinstance(value, ModuleType):
        if not isinstance(getattr(value, "COMPONENTS", None), Mapping):
            raise ValueError(f"module {value.__name__} has no COMPONENTS; add a dict of type name to class")
        value = value.COMPONENTS
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str) and value:
        return CodeFile(value) if value.endswith(".py") else value
    raise ValueError(f"should be a .py file, a module or a dict of type name to class, not {value!r:.60}")


Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_listed), AfterValidator(_distinct)]
Source = Annotated[Path | Mapping[str, Any], PlainValidator(_data_source)]
DataSource = Annotated[
    Path | Mapping[str, Any] | list[Mapping[str, Any]] | FederatedData, PlainValidator(_examples_source)
]
Globs = Annotated[tuple[Text, ...], BeforeValidator(_listed)]

VECTOR_LABEL = "y"
"""The name of the one label that several make, in a job with no objective."""


def _classes(value: Any) -> Any:
    """Check a list of classes, or a map of such lists, without the messages of the form that was not meant."""
    return TypeAdapter(dict[Text, Names] if isinstance(value, Mapping) else Names).validate_python(value)


class WeightsSettings(Schema):
    path: Source
    """A safetensors file, an npz file, a PEFT adapter, or a `state_dict` or a checkpoint that `torch.save` wrote."""
    part: Text = ""
    """The key of a checkpoint that holds the tensors, or the layer in the file whose tensors are wanted."""
    into: Text = ""
    """The layer whose own `state_dict` the file is. By default the whole model."""
    skip: Globs = ()
    """Globs of names, in the file or in the model, that are not loaded."""


def _holds_arrays(value: Any) -> bool:
    return any(hasattr(item, "shape") for item in (value if isinstance(value, list | tuple) else [value]))


def _weights(value: Any) -> Any:
    """Let a file, a live `state_dict` or Keras's layer weights stand for the whole `weights` section."""
    is_map = isinstance(value, Mapping) and not any(map(_holds_arrays, value.values()))
    return value if is_map or isinstance(value, WeightsSettings) else {"path": _data_source(value)}


def is_described(model: Any) -> bool:
    """Return whether `model` is a description of a model, or the name of a file that holds one."""
    if isinstance(model, Mapping):
        return "build" not in model and any(re.match(r"[0-9]+-|(layer|nn_define)$", str(key)) for key in model)
    return isinstance(model, str) and model.lower().endswith(".json")


def _callable(value: Any, purpose: str) -> Any:
    """Check that a value is a callable, or names one as `file.py:name`."""
    if isinstance(value, str):
        where, _, name = value.rpartition(":")
        if where and all(part.isidentifier() for part in name.split(".")):
            return value
    elif callable(value):
        return value
    shown = Path(value).name if isinstance(value, str) else value
    raise ValueError(f"should name a file and the function {purpose}, not {shown!r:.60}")


def _objective(value: Any) -> Any:
    purpose = "that gives the loss, as in model.py:step, or be `model` for the model's own loss"
    return value if value is None or value == "model" else _callable(value, purpose)


class ModelSettings(Schema):
    build: Any
    """`file.py:callable` or `package.module:callable`, which returns an `nn.Module`; or a description or its file."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The keywords of that callable."""
    output: str | int | None = None
    """Which output to train on, by name or index, where the model returns several."""
    weights: Annotated[WeightsSettings, BeforeValidator(_weights)] | None = None
    """What to start from, in place of the weights that the model is built with."""
    frozen: Globs = ()
    """Globs of the tensors that are not trained. A device downloads them once."""
    frozen_dtype: FrozenDType | None = None
    """The type to which frozen matrices, kernels and embeddings are rounded. By default they are not rounded."""
    local: Globs = ()
    """Globs of the tensors that each device trains and keeps for itself. They are never sent."""
    shared: Globs = ()
    """Globs of the buffers that are written from a device's examples, and may be uploaded all the same."""

    @field_validator("build")
    @classmethod
    def _names_a_callable(cls, build: Any) -> Any:
        return build if is_described(build) else _callable(build, "that builds the model, as in model.py:build")


_SEQUENCE_KEYS = {"max_length", "padding", "padding_value", "length"}


class InputSettings(Schema):
    """One input, or a label, per example. Where the job has data, a key that is left out follows the data."""

    shape: Annotated[tuple[Count, ...], BeforeValidator(_listed)] = ()
    """The shape of one example, or of one step of a sequence. A job without data needs this or `max_length`."""
    dtype: DType = "float32"
    """The type of its values. With data, the default follows the data."""
    columns: Names | None = None
    """The columns of a device's table that make this input, in order. By default those of the job's own table."""
    trial_ranges: Ranges | None = None
    """Where the self-test's made-up values lie, as `[[low, high]]` or a range for each column. It is seldom needed."""
    max_length: Count | None = None
    """The most steps that an example of a sequence may have. By default the most in the job's data."""
    padding: Literal["longest", "max_length"] = "longest"
    """How far a batch of a sequence is padded: to its own longest example, or always to `max_length`."""
    padding_value: Annotated[float, Field(ge=-(2**31), le=2**31, strict=True)] | None = None
    """What fills out a shorter example. By default 0 or, for class labels, what the loss ignores."""
    length: Text | None = None
    """A name for a sequence's length. Sequences with one name are equally long in every example. By default those
    that are so in the data share a length or, without data, those with the same `max_length`."""
    length_of: Text | None = None
    """A sequence. This input is then not read from the data, and holds each example's length, as int64 by default."""
    mask_of: Text | None = None
    """A sequence. This input is then not read from the data, and is true at its real steps and false at its padding."""

    @property
    def is_sequence(self) -> bool:
        return any(getattr(self, key) is not None for key in self.model_fields_set & _SEQUENCE_KEYS)

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        given = {key for key in self.model_fields_set if getattr(self, key) is not None} - {"dtype"}
        for key, others in ("length_of", given), ("mask_of", given), ("columns", given & _SEQUENCE_KEYS):
            if key in given and (others := others - {key}):
                raise ValueError(f"has both {key} and {min(others)}; remove one")
        if self.length in ("batch", "any"):
            raise ValueError(f"length: the name {self.length!r} is taken; choose another")
        if self.length_of and self.dtype == "bool":
            raise ValueError("dtype: bool cannot hold a length; remove it, or use mask_of")
        return self

    def over(self, inferred: Feature) -> Feature:
        """Return the feature that was inferred from the data, with the keys that the job declares laid over it."""
        keys = {"shape", "dtype", "columns", "trial_ranges"}
        return inferred.replace(**self.model_dump(include=keys, exclude_unset=True))


class DataSettings(Schema):
    path: DataSource
    """The training data: a table, an npz file, or a file or folder of clients."""
    split: Text | None = None
    """Which split of a TFF file or a LEAF folder to train on. By default `train`, or the only one."""
    features: Names | None = None
    """The arrays or columns that the model reads. By default `x` or, of a table, all but the labels and the client."""
    label: Names = Field("y", validate_default=True)
    """The arrays or columns to predict, which a table needs. Several make one vector. Under an `objective` each stays
    apart, and there is none by default."""
    columns: Columns | None = None
    """How raw columns become the model's inputs: `auto`, a rule for each column, a file of rules such as `analyze`
    writes, or a public table to propose them from. Without it, the features must be numbers."""
    client: Text | None = None
    """The array or column that names each row's device."""
    partition: Partition | None = None
    """A synthetic split among devices, in place of `client`."""
    test_path: DataSource | None = None
    """The data on which the host scores each version. It needs no client column."""
    test_split: Text | None = None
    """The split to score on: of `test_path`, or without that of `path`. By default `test`, or the only one."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the devices that is held out for scoring, in place of `test_path`."""

    @property
    def has_test(self) -> bool:
        return self.test_path is not None or bool(self.test_split or self.test_fraction)

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        for one, other in ("client", "partition"), ("test_path", "test_fraction"), ("test_split", "test_fraction"):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"has both {one} and {other}; remove one, or set it to null")
        if self.test_fraction and self.partition and self.partition.type == "sampled":
            raise ValueError(
                "test_fraction would test on rows that other devices train on, since sampled devices share rows; "
                "use test_path"
            )
        return self


class JobKeys(Schema):
    """What the user wrote, once its paths are absolute and its train config has been read."""

    name: Text
    """The job's name. By default the job file's name, without its extension."""
    model: ModelSettings
    """What to train. Only `analyze` does without it."""
    objective: Annotated[Any, AfterValidator(_objective)] = None
    """`file.py:step`, where `step(model, batch)` returns the loss, or a dict of `loss` and further scalars; or `model`,
    for the model's own loss. By default the loss that the trainer names, or else the model's own."""
    train: dict[str, Any]
    """What a device does with a task: a train config, or its file. By default one `Trainer.DLTrainer`, which under
    `data.columns` uses Adam."""
    seed: Whole = 0
    """Decides the starting weights, the split of the data and the emulator's draws."""
    plugins: Annotated[tuple[Annotated[Plugin, PlainValidator(_plugin)], ...], BeforeValidator(_listed)] = ()
    """`.py` files or modules, each with a `COMPONENTS` dict of type name to class."""
    inputs: dict[str, InputSettings] | None = None
    """The model's inputs, by name. An entry that is named like a label declares that label."""
    label: Names | None = None
    """For a job without data: the arrays or columns that hold a device's labels, as in `data.label`."""
    columns: Columns | None = None
    """For a job without data: how a device's raw columns become the model's inputs, as in `data.columns`."""
    classes: Annotated[Names | dict[str, Names], PlainValidator(_classes)] | None = None
    """The name of each class, in the order of the model's outputs; or, for several labels, a map of such lists by
    label. By default the data's text labels, sorted."""
    data: DataSettings | None = None
    """The examples of emulated devices, and those that the host scores on. Real devices bring their own."""
    eligibility: Annotated[Eligibility | None, AfterValidator(unless_open)] = None
    """Which devices may take part. Each device decides for itself, so its attributes never leave it."""
    device: DeviceSettings = Field(default_factory=DeviceSettings)
    """The memory and the threads that the job may use on each device."""
    federation: Federation = Field(default_factory=Federation)
    """Who trains when, and how their updates become a new version."""
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    """What is scored, and by whom."""
    analysis: AnalysisSettings = Field(default_factory=AnalysisSettings)
    """What `edge-sdk analyze` asks of the devices. Training does not read it."""
    privacy: PrivacySettings | None = None
    """Differential privacy, secure aggregation, or both."""
    compression: Annotated[Compression | None, AfterValidator(unless_empty)] = None
    """How updates and weights are encoded on their way."""
    fleet: FleetSettings | None = None
    """What the emulated devices are like. With it, a run keeps a simulated clock."""
    emulator: EmulatorSettings = Field(default_factory=EmulatorSettings)
    """Where the emulator runs, and how it shares out the work."""
    tracking: TrackingSettings = Field(default_factory=TrackingSettings)
    """The experiment trackers that get each round's figures. A tracker's name, or a list of them, may stand for it."""
    sweep: SweepSettings = Field(default_factory=SweepSettings)
    """What `edge-sdk sweep` searches, and how. No other command uses it."""

    @model_validator(mode="before")
    @classmethod
    def _without_examples(cls, keys: Any) -> Any:
        """Take a `data` section that has columns but no path as the description of a job without data."""
        data = keys.get("data") if isinstance(keys, Mapping) else None
        if isinstance(data, Mapping) and "columns" in data and data.keys() <= {"columns", "label"}:
            return {**keys, **data, "data": None}
        return keys

    @model_validator(mode="after")
    def _labels_add_up(self) -> Self:
        data, names, labels = self.data, self.label_names, self.labels
        if data and (both := [name for name in names if name in (data.features or ())]):
            raise ValueError(
                f"data: {both[0]!r} is both the label and a feature; remove it from features or, if the model predicts "
                "its own input, name no label and write an `objective`"
            )
        if isinstance(self.classes, tuple) and len(labels) != 1:
            fix = f"say whose they are, as in classes: {{{names[0]}: [...]}}" if names else "name it, or remove them"
            raise ValueError(f"classes: the job has {len(labels) or 'no'} label{'s' if names else ''}; {fix}")
        if strays := [name for name in self.classes if name not in labels] if isinstance(self.classes, dict) else []:
            fix = suggest(strays[0], labels) if labels else "name it as one"
            if strays[0] in names:
                fix = "with no objective the labels make one vector, so give one list for all"
            raise ValueError(f"classes: {strays[0]!r} is not a label of its own; {fix}")
        for name, label in labels.items() if self.objective and not data else ():
            if name not in (self.inputs or {}) and not label.classes and not isinstance(self.columns, Path):
                raise ValueError(
                    f"inputs.{name}: is required, since the job has no data to show what the objective gets; "
                    f"add it, as in {name}: {{shape: [], dtype: int64}}"
                )
        return self

    @model_validator(mode="after")
    def _can_deal_by_label(self) -> Self:
        if not (self.data and (partition := self.data.partition) and partition.is_by_label):
            return self
        if not (names := self.label_names):
            raise ValueError(
                f"data.partition: {partition.type} deals by label, and the job has none; use iid, or add data.label"
            )
        if partition.by is None and len(self.labels) > 1:
            raise ValueError(
                f"data.partition: {partition.type} deals rows by one label, and the job has {len(names)}; "
                f"say which, as in by: {names[0]}"
            )
        if partition.by not in (None, *names):
            raise ValueError(f"data.partition.by: {partition.by!r} is not a label; {suggest(str(partition.by), names)}")
        return self

    @model_validator(mode="after")
    def _has_shapes(self) -> Self:
        for name, declared in (self.inputs or {}).items():
            has_shape = "shape" in declared.model_fields_set
            if name in self.made_features and name in self.labels:
                raise ValueError(f"inputs.{name}: is a label, so it cannot be made from a sequence; rename it")
            needs_shape = name not in (*self.labels, *self.made_features) and not declared.is_sequence
            if self.data is None and needs_shape and not has_shape:
                raise ValueError(f"inputs.{name}.shape: is required, since the job has no data; add it")
            if declared.columns and has_shape and len(declared.columns) != math.prod(declared.shape):
                raise ValueError(f"inputs.{name}.columns: lists {len(declared.columns)}, which is not its shape's size")
        if self.label and self.data:
            raise ValueError("label: is for a job without data; use data.label")
        if self.columns and self.data:
            raise ValueError("columns: is for a job without data; use data.columns")
        return self

    @model_validator(mode="after")
    def _can_score_its_target(self) -> Self:
        data, has_target = self.data, self.fleet and self.fleet.target_accuracy
        if has_target and data and not data.has_test:
            raise ValueError("fleet.target_accuracy: needs test data; add data.test_path or data.test_fraction")
        return self

    @model_validator(mode="after")
    def _names_known_types(self) -> Self:
        """Check the aggregator and server optimizer, unless plugins may define them: loading runs no user's code."""
        if not self.plugins:
            try:
                check_own_parts(self.federation, {})
            except EdgeError as error:
                raise ValueError(str(error)) from None
        return self

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        if conflict := first_conflict(self):
            raise ValueError(str(conflict))
        try:
            _ = self.guarantee
        except EdgeError as error:
            raise ValueError(f"privacy: {error}") from None
        return self

    @property
    def guarantee(self) -> Guarantee | None:
        """The guarantee of the `privacy` section. A train config's Filter.DP has one of its own."""
        return for_cohort(settle(self.privacy, self.federation.rounds), self.federation) if self.privacy else None

    @property
    def column_rules(self) -> Columns | None:
        """The job's `data.columns` or, if it has no data, its `columns`."""
        return self.data.columns if self.data else self.columns

    @property
    def made_features(self) -> tuple[str, ...]:
        """The inputs that a device makes from a sequence: its lengths, or its mask."""
        return tuple(name for name, each in (self.inputs or {}).items() if each.length_of or each.mask_of)

    @property
    def stored_features(self) -> tuple[str, ...]:
        """The arrays or columns that `data.features` lists, and that the data holds."""
        return tuple(name for name in (self.data and self.data.features) or () if name not in self.made_features)

    @property
    def label_names(self) -> tuple[str, ...]:
        """The arrays or columns that hold the labels. Under an objective, none is taken for one unless it is named."""
        named = self.data.label if self.data and "label" in self.data.model_fields_set else self.label
        return named or (() if self.objective else ("y",))

    @property
    def labels(self) -> dict[str, StoredLabel]:
        """The labels that a batch has. A loss takes one target, so without an objective several make one vector."""
        names, classes = self.label_names, self.classes
        columns = {VECTOR_LABEL: names} if len(names) > 1 and not self.objective else dict.fromkeys(names)
        return {
            name: StoredLabel(stacked, classes.get(name) if isinstance(classes, dict) else classes)
            for name, stacked in columns.items()
        }


class Job(JobKeys):
    origin: str
    """What messages call the job: its file, or "the job"."""
    train_origin: str
    """What messages call the train config."""
    train_lines: dict[tuple[str | int, ...], str] = Field({}, exclude=True, repr=False)
    """The file and line of each key and item of the train config, unless a keyword or an override has changed it."""

    def origin_in_train(self, place: tuple[str | int, ...]) -> str:
        """Return what a message calls a place in the train config: the nearest line that is known."""
        nearest = (place[:length] for length in range(len(place), 0, -1))
        return next(filter(None, map(self.train_lines.get, nearest)), self.train_origin)
