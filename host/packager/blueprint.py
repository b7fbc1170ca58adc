"""Everything that decides a bundle."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from device_runtime.bundle.manifest import Feature


class ObservedLabel(NamedTuple):
    """The label as the data has it, or as the job declares it."""

    name: str
    shape: tuple[int, ...]
    is_integer: bool


@dataclass(frozen=True)
class Blueprint:
    model: nn.Module
    """It is copied, and never changed."""
    train_config: dict[str, Any]
    features: Mapping[str, Feature]
    name: str = ""
    label: ObservedLabel | None = None
    """Without it, the label is called `y`, and follows from the loss and the model's output."""
    classes: tuple[str, ...] | None = None
    components: Mapping[str, type] = field(default_factory=dict)
    output: str | int | None = None
    seed: int = 0
    """For lazy layers, which draw their weights when they first run."""
