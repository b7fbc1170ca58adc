"""What a bundle says of itself, which is enough for a client in any language to fill the programs' slots and train.

A device refuses a field that it does not know. So an optional field is left out of the JSON when it is unused, and an
older device turns down only the jobs that it could not obey.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, field_serializer, field_validator, model_validator

from device_runtime.bundle.eligibility import Eligibility
from device_runtime.bundle.plan import Plan
from device_runtime.bundle.resources import DeviceSettings
from device_runtime.columns import Encoding, TimeColumn
from device_runtime.compression import Compression
from device_runtime.errors import BundleError
from device_runtime.privacy.modes import AnyGuarantee
from device_runtime.privacy.scores import SCORES, PrivateScores
from device_runtime.privacy.secagg.encoding import FixedPoint
from device_runtime.schema import Schema, is_absent
from device_runtime.specs import DType, Feature, Label, MetricSpec, NarrowDType, Weight

FORMAT_VERSION = 2
TALLY = "Executor.Tally"
"""The component type that answers an analysis."""
MU = "proximal_mu"
"""The name of the state slot that holds the strength of FedProx's proximal term (Li et al., 2020).

It is a scalar with no output, so it keeps its `initial`. Each weight's distance from the task's start is another state
slot. A device fills and carries these like any others.
"""


Role = Literal[
    "weight",
    "state",
    "feature",
    "label",
    "hyperparameter",
    "random",
    "activation",
    "loss",
    "prediction",
    "gradient",
    "target",
    "rows",
    "total",
]
CARRIED = ("weight", "state")
"""The roles whose outputs replace the input of the same role and name, for later stages and later calls."""
BATCH, ANY = "batch", "any"
"""In a slot's shape, the rows of the batch, and a size that the program works out from a free length."""

Lengths = Mapping[str, int]
"""The size of each free length in one batch, by name."""


class Slot(Schema):
    """One input or output of a stage."""

    role: Role
    name: str
    shape: tuple[NonNegativeInt | str, ...]
    """Each size is a number, `batch`, one of the program's `lengths`, or, for what a program made, `any`."""
    dtype: DType | NarrowDType | Literal["float64"]
    """Only a total may be `float64`, and only a weight narrow. No stage gets a `bool`, which some engines lack."""
    initial: float = 0.0
    """What a state input is filled with when a task starts. A random one takes fresh draws from [0, 1) every step."""
    table: str | None = Field(None, exclude_if=is_absent)
    """The weight of which this holds only the touched rows or, if it is an activation, the indices to look up."""

    @model_validator(mode="after")
    def _type_suits_role(self) -> Self:
        if self.dtype == "float64" and self.role != "total":
            raise ValueError(f"only a total may be float64, and this is a {self.role}")
        if self.dtype in get_args(NarrowDType) and self.role != "weight":
            raise ValueError(f"only a weight may be {self.dtype}, and this is a {self.role}")
        return self

    @property
    def key(self) -> tuple[str, str]:
        """What the slots that hold one value have in common, in whichever stage they are."""
        return self.role, self.name

    def shape_for(self, rows: int, lengths: Lengths | None = None) -> tuple[int, ...]:
        """Return the shape in a batch of so many `rows`, with -1 for a size that neither they nor `lengths` decide."""
        sizes = {**(lengths or {}), BATCH: rows}
        return tuple(sizes.get(size, -1) if isinstance(size, str) else size for size in self.shape)


class FreeLength(Schema):
    """The sizes that a program takes along an axis of sequences."""

    min: PositiveInt
    """A batch is padded to its longest example, and at least to this."""
    max: PositiveInt


class Stage(Schema):
    """A pure function, compiled once for each engine with the same slots in the same order."""

    files: dict[str, str]
    """The stage's file in the bundle, by engine."""
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


class Program(Schema):
    """Stages that one call runs in turn. An `activation` passes from one to later ones, and lasts no longer."""

    stages: Annotated[tuple[Stage, ...], Field(min_length=1)]
    min_batch: PositiveInt
    """The fewest rows in a batch: 2 where PyTorch refuses one, as BatchNorm does. A shorter batch is skipped."""
    max_batch: PositiveInt
    lengths: dict[str, FreeLength] = Field({}, exclude_if=lambda lengths: not lengths)
    """The free lengths that its slots' shapes name."""
    accumulation_steps: PositiveInt = Field(1, exclude_if=lambda steps: steps == 1)
    """How many batches make a step. If it is over 1, the last stage is the optimizer's, which a call leaves out."""

    @model_validator(mode="after")
    def _optimizer_needs_no_batch(self) -> Self:
        *earlier, last = self.stages
        roles = {slot.role for slot in (*last.inputs, *last.outputs)}
        if self.accumulation_steps > 1 and (not earlier or roles - {*CARRIED, "hyperparameter"}):
            raise ValueError("a program that accumulates must end with a stage of the optimizer alone")
        return self

    @model_validator(mode="after")
    def _sizes_are_known(self) -> Self:
        if self.lengths.keys() & {BATCH, ANY} or any(each.min > each.max for each in self.lengths.values()):
            raise ValueError("a free length needs a name of its own, and a min that is at most its max")
        for stage in self.stages:
            for slot in (*stage.inputs, *stage.outputs):
                is_made = slot.role not in ("weight", "state", "feature", "label", "hyperparameter", "random")
                known = {BATCH, *self.lengths, *([ANY] if is_made or slot.table else [])}
                if unknown := [size for size in slot.shape if isinstance(size, str) and size not in known]:
                    raise ValueError(f"the {slot.role} {slot.name!r:.60} cannot have the size {unknown[0]!r:.60}")
        return self

    @model_validator(mode="after")
    def _stages_connect(self) -> Self:
        given: set[tuple[str, str]] = set()
        for stage in self.stages:
            if stage.files.keys() != self.stages[0].files.keys():
                raise ValueError("its stages are not all for the same engines")
            if unmade := [slot.name for slot in stage.inputs if slot.role == "activation" and slot.key not in given]:
                raise ValueError(f"no earlier stage gives the activation {unmade[0]!r:.60}")
            given.update(slot.key for slot in stage.outputs)
        return self

    @model_validator(mode="after")
    def _tables_are_weights(self) -> Self:
        slots = [slot for stage in self.stages for slot in (*stage.inputs, *stage.outputs) if slot.table]
        weights = {slot.name for slot in self.inputs if slot.role == "weight" and slot.table}
        if any(slot.table not in weights or (slot.role == "weight" and slot.name != slot.table) for slot in slots):
            raise ValueError("a slot's table must be a weight that the program holds by row")
        return self

    @property
    def engines(self) -> tuple[str, ...]:
        return tuple(self.stages[0].files)

    @property
    def is_cut(self) -> bool:
        """Whether the packager cut it into stages to save memory, which an engine must then not keep between them."""
        return any(slot.role == "activation" and not slot.table for stage in self.stages for slot in stage.outputs)

    @property
    def inputs(self) -> tuple[Slot, ...]:
        """What a call takes from outside, each value once, in the order in which the stages first read them."""
        return _distinct(slot for stage in self.stages for slot in stage.inputs)

    @property
    def outputs(self) -> tuple[Slot, ...]:
        """What a call gives, each value once."""
        return _distinct(slot for stage in self.stages for slot in stage.outputs)


def _distinct(slots: Iterable[Slot]) -> tuple[Slot, ...]:
    return tuple({slot.key: slot for slot in slots if slot.role != "activation"}.values())


class SplitStep(Schema):
    """The training step in two halves, between which DP-SGD clips and adds noise."""

    gradient: Program
    """The program that gives one example's loss, and a gradient for each shared weight."""
    descend: Program
    """The optimizer: from weights, state and gradients to new weights and state. It sees no example."""

    @model_validator(mode="after")
    def _gradient_keeps_nothing(self) -> Self:
        if kept := [slot for slot in self.gradient.outputs if slot.role in CARRIED]:
            raise ValueError(f"the gradient program may change no {kept[0].role}, and changes {kept[0].name!r:.60}")
        return self


class Manifest(Schema):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # An app's own component may take an infinity.

    format_version: int = FORMAT_VERSION
    name: str
    features: dict[str, Feature]
    labels: dict[str, Label]
    """Any number of them. The JSON has each one's name only as its key."""
    weights: tuple[Weight, ...]
    train: Program
    evaluate: Program
    split: SplitStep | None = Field(None, exclude_if=is_absent)
    """The programs for DP-SGD. Only a compiled bundle for that mode has them."""
    score: Program | None = Field(None, exclude_if=is_absent)
    """The program that turns a batch's evaluation into totals. Absent unless devices are asked to evaluate."""
    plan: Plan
    lr: float
    """The trainer's learning rate. The host sends the one to use with each task."""
    component_types: tuple[str, ...]
    """The types that a device must have to build the plan."""
    operators: dict[str, dict[str, tuple[str, ...]]] = {}
    """For each engine, by group, what its runtime must be built with."""
    privacy: AnyGuarantee | None = Field(None, exclude_if=is_absent)
    """The guarantee of the job's `privacy` section, if it has one."""
    exact_buffers: bool = Field(False, exclude_if=lambda is_exact: not is_exact)
    """Whether buffers go unclipped and in full precision, which they do in a secure sum without noise."""
    compression: Compression | None = Field(None, exclude_if=is_absent)
    """The job's `compression` section, if it has one."""
    holdout: float | None = Field(None, ge=0, le=0.5, exclude_if=is_absent)
    """The share of its examples that a device keeps out of training. Absent unless devices evaluate or hold back."""
    holdout_by: Literal["row", "content", "time"] = Field("row", exclude_if=lambda rule: rule == "row")
    """What decides whether an example is held back. The first release's bundles say nothing, and so go by row."""
    holdout_time: TimeColumn | None = Field(None, exclude_if=is_absent)
    """The column that a holdout by time goes by. Without one, it goes by when a store got each example."""
    metrics: tuple[MetricSpec, ...] = Field((), exclude_if=lambda metrics: not metrics)
    """What devices score beside `loss`, `accuracy` and the scalars. Absent unless they are asked to evaluate."""
    private_scores: PrivateScores | None = Field(None, exclude_if=is_absent)
    """How scores travel in each update, if devices are asked to evaluate under privacy."""
    summarised: bool = Field(False, exclude_if=lambda is_summarised: not is_summarised)
    """Whether `evaluate` gives a summary in place of its predictions, to save memory. Only metrics can read it."""
    eligibility: Eligibility | None = Field(None, exclude_if=is_absent)
    """The job's `eligibility` section, if it has one."""
    device: DeviceSettings = Field(DeviceSettings(), exclude_if=lambda device: device == DeviceSettings())
    """The job's `device` section."""
    memory: PositiveInt | None = Field(None, exclude_if=is_absent)
    """The peak resident bytes of a device's process: measured if the job has a budget, or else a low estimate."""
    signer: str = ""
    """The Ed25519 public key, in hex."""
    files: dict[str, str] = {}
    """The SHA-256, in hex, of every other file in the bundle, by name."""

    @field_validator("labels", mode="before")
    @classmethod
    def _named_by_key(cls, labels: Any) -> Any:
        if not isinstance(labels, Mapping):
            return labels
        if any(isinstance(label, Mapping) and "name" in label for label in labels.values()):
            raise ValueError("unknown key 'name'; a label is named by its key")
        return {name: {"name": name, **each} if isinstance(each, Mapping) else each for name, each in labels.items()}

    @field_serializer("labels")
    def _without_names(self, labels: dict[str, Label]) -> dict[str, dict[str, Any]]:
        return {name: label.model_dump(exclude={"name"}) for name, label in labels.items()}

    @property
    def label(self) -> Label:
        """The only label, for code that handles exactly one."""
        if len(self.labels) != 1:
            raise BundleError(f"the job has {len(self.labels)} labels, and this needs a job with exactly one")
        return next(iter(self.labels.values()))

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The classes of the only label, if there is exactly one and it has them."""
        return self.label.classes if len(self.labels) == 1 else None

    @property
    def all_classes(self) -> tuple[str, ...] | dict[str, tuple[str, ...]] | None:
        """The classes as a job's `classes` key has them: those of the only label, or else each label's by its name."""
        return self.classes or {name: label.classes for name, label in self.labels.items() if label.classes} or None

    @property
    def predicts(self) -> bool:
        """Whether evaluation gives a prediction, which an objective need not have."""
        return any(slot.role == "prediction" for slot in self.evaluate.outputs)

    @property
    def summary_columns(self) -> int:
        """How many numbers evaluation gives for each target in place of its scores, or 0 if it gives the scores."""
        shapes = (slot.shape_for(1) for slot in self.evaluate.outputs if self.summarised and slot.role == "prediction")
        return next((shape[-1] for shape in shapes if shape), 0)

    @property
    def scalars(self) -> tuple[str, ...]:
        """The names of what the objective gives beside its loss."""
        return tuple(slot.name for slot in self.evaluate.outputs if slot.role == "loss" and slot.name != "loss")

    @property
    def is_analysis(self) -> bool:
        """Whether the job is a pass of an analysis, whose stages have no files and are never run."""
        return TALLY in self.component_types

    @property
    def engines(self) -> tuple[str, ...]:
        return ("onnx", "executorch") if self.is_analysis else self.train.engines

    @property
    def uploads(self) -> tuple[Weight, ...]:
        """The tensors of an update: the uploaded weights and, in the manner of a buffer, any private scores."""
        terms = self.private_scores
        scores = [Weight(name=SCORES, shape=(terms.size,), dtype="float32", kind="buffer")] if terms else []
        return (*(spec for spec in self.weights if spec.is_uploaded), *scores)

    @property
    def unclipped(self) -> frozenset[str]:
        """The uploaded tensors that stay out of the clip norm. Under noise there are none, whatever a bundle says."""
        if not (self.exact_buffers and self.privacy and not self.privacy.is_noised):
            return frozenset()
        return frozenset(spec.name for spec in self.weights if spec.kind == "buffer" and spec.is_uploaded)

    @property
    def fixed_point(self) -> FixedPoint:
        """The encoding of updates in the job's secure sum."""
        assert self.privacy
        shapes = {spec.name: tuple(spec.shape) for spec in self.uploads}
        return FixedPoint(shapes, self.privacy.clip_norm, self.unclipped, is_noised=self.privacy.is_noised)

    @property
    def keeps_tensors(self) -> bool:
        """Whether a task leaves tensors on the device for the next one: local ones, or top-k's residual."""
        is_sparse = self.compression is not None and self.compression.upload == "top_k"
        return is_sparse or any(spec.local for spec in self.weights)

    @property
    def programs(self) -> tuple[Program, ...]:
        halves = (self.split.gradient, self.split.descend) if self.split else ()
        return tuple(program for program in (self.train, self.evaluate, *halves, self.score) if program)

    @property
    def stages(self) -> tuple[Stage, ...]:
        """Those of every program."""
        return tuple(stage for program in self.programs for stage in program.stages)

    @property
    def stored_features(self) -> dict[str, Feature]:
        """The features that a device's data holds. It makes any others."""
        return {name: feature for name, feature in self.features.items() if not feature.made_from}

    @property
    def encodings(self) -> dict[str, Encoding]:
        """The encoding of each feature that is made from raw records."""
        return {name: feature.encoding for name, feature in self.features.items() if feature.encoding}

    @property
    def has_sequences(self) -> bool:
        """Whether examples may differ in length."""
        return any(each.pad is not None for specs in (self.features, self.labels) for each in specs.values())

    def least_length(self, spec: Feature | Label) -> int:
        """Return how far every batch of a sequence is padded, however short its examples are."""
        if spec.length is None:
            return spec.shape[0]
        return max((each.lengths[spec.length].min for each in self.programs if spec.length in each.lengths), default=1)


def has_term(manifest: Manifest) -> bool:
    """Whether the training program has FedProx's proximal term."""
    return any(map(_is_mu, manifest.train.inputs))


def with_mu(manifest: Manifest, mu: float) -> Manifest:
    """Return a manifest of the same programs, with another strength of the proximal term."""
    split = manifest.split and manifest.split.replace(descend=_with_mu(manifest.split.descend, mu))
    return manifest.replace(train=_with_mu(manifest.train, mu), split=split)


def _with_mu(program: Program, mu: float) -> Program:
    def changed(stage: Stage) -> Stage:
        return stage.replace(inputs=tuple(slot.replace(initial=mu) if _is_mu(slot) else slot for slot in stage.inputs))

    return program.replace(stages=tuple(map(changed, program.stages)))


def _is_mu(slot: Slot) -> bool:
    return slot.key == ("state", MU)
