"""What the packager is given, and what its analysis finds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import nn

from device_runtime.bundle.eligibility import Eligibility
from device_runtime.bundle.manifest import Manifest
from device_runtime.bundle.resources import DeviceSettings
from device_runtime.columns import TimeColumn
from device_runtime.compression import Compression
from device_runtime.data.examples import StoredLabel
from device_runtime.interfaces import Dataset
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.scores import PrivateScores
from device_runtime.specs import Feature, FrozenDType, Label, MetricSpec
from exporters.keras.layout import Layer
from exporters.models.observed import ObservedLabel
from exporters.models.step import TrainStep


class StartingWeights(NamedTuple):
    source: Path | Mapping[str, Any]
    into: str = ""
    """The layer that the source's names start from. The rest of the model stays as it was built."""
    skip: tuple[str, ...] = ()
    """Globs of the names that are neither needed nor loaded."""
    part: str = ""
    """The key under which the source keeps the tensors, or its layer that is wanted. By default the whole model."""


@dataclass(frozen=True)
class BundleSpec:
    """Everything that decides a bundle. `frozen`, `local` and `shared` are globs of `state_dict` names."""

    model: nn.Module
    """The user's module, which is copied and never changed."""
    train_config: dict[str, Any]
    features: Mapping[str, Feature]
    name: str = ""
    labels: Mapping[str, ObservedLabel | None] = field(default_factory=lambda: {"y": None})
    """The labels, by name. One that the job neither has in its data nor declares is None, and follows the loss."""
    objective: Callable[..., Any] | Literal["model"] | None = None
    """The user's `objective(model, batch)`, or "model" for the model's own loss. By default the trainer chooses."""
    stored: Mapping[str, StoredLabel] = field(default_factory=dict)
    """The columns and the classes of each label that has any, which the bundle passes on to devices."""
    declares_classes: bool = False
    """Whether the job itself lists the classes, which says that the model has a score for each."""
    components: Mapping[str, type] = field(default_factory=dict)
    output: str | int | None = None
    weights: StartingWeights | None = None
    frozen: tuple[str, ...] = ()
    frozen_dtype: FrozenDType | None = None
    local: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    resumed_uploads: frozenset[str] = frozenset()
    """The tensors that devices upload in the run that is being resumed, if one is."""
    privacy: Guarantee | None = None
    compression: Compression | None = None
    eligibility: Eligibility | None = None
    device: DeviceSettings = field(default_factory=DeviceSettings)
    holdout: float | None = None
    holdout_by: Literal["content", "time"] = "content"
    holdout_time: TimeColumn | None = None
    asks_devices: bool = False
    """Whether devices are asked to evaluate, for which the bundle needs a `score` program."""
    metrics: tuple[MetricSpec, ...] = ()
    """The metrics that devices score."""
    private_scores: Callable[[Manifest], PrivateScores] | None = None
    """Gives the terms on which updates carry scores, if devices are asked to evaluate under privacy."""
    hosts_metrics: tuple[MetricSpec, ...] = ()
    """The metrics that the host scores."""
    examples: Callable[[Manifest], Dataset] | None = None
    """Gives a few batches' worth of real examples, on which the programs are checked. They never enter the bundle."""
    seed: int = 0
    """The seed from which lazy layers draw their weights when they first run."""

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The classes of the only label, if there is exactly one and it has them."""
        return next((each.classes for each in self.stored.values()), None) if len(self.labels) == 1 else None

    @property
    def is_dp_sgd(self) -> bool:
        return self.privacy is not None and self.privacy.noises_steps


class Analysis(NamedTuple):
    """What the passes before compiling have found."""

    step: TrainStep
    """The step, whose model is as it was built and loaded: no synthetic example has been through it."""
    labels: dict[str, Label]
    """The labels as a device stores them, before any transform."""
    lr: float
    min_batch: int
    batch_size: int
    layers: dict[str, Layer]
    reads_predictions: bool
    """Whether any code but that of the built-in metrics may read a prediction."""
    may_change: frozenset[str]
    """The tensors that a task may change, as far as can be told without a trace."""
    obstacle: str | None
    """Why a program would not train as PyTorch does, if that is known before tracing."""
    is_noised: bool
    """Whether privacy will add noise to the updates, by the job's mode or by a filter."""
