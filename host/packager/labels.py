"""The label that a loss needs beside a model's output."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from torch import nn

from device_runtime.bundle.manifest import Feature, Label
from exporters.errors import CompileError
from host.packager.blueprint import ObservedLabel

Shape = tuple[int, ...]

_TAKE_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_TAKE_SWITCHES = (nn.BCELoss, nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss)


def is_torchs(loss: nn.Module) -> bool:
    return type(loss).__module__.startswith("torch.nn")


def label_for(
    loss: nn.Module, output: Shape, seen: ObservedLabel | None, features: Mapping[str, Feature], classes: int
) -> Label:
    """Shapes are per example. `classes` is how many the job names, or 0."""
    name = seen.name if seen else "y"
    is_whole = seen is not None and math.prod(seen.shape) == math.prod(output)
    axis = _class_axis(output, seen, features)
    count = output[axis - 1] if output else 1
    floats: dict[str, Any] = {"name": name, "shape": output, "dtype": "float32"}
    scored: dict[str, Any] = {"class_count": count, "class_axis": axis}

    if isinstance(loss, _TAKE_SWITCHES):
        if count > 1 and (not is_whole if seen else classes == count):
            return Label(kind="distribution", **floats, **scored)
        return Label(kind="binary", threshold=0.5 if isinstance(loss, nn.BCELoss) else 0.0, **floats)
    if isinstance(loss, _TAKE_CLASSES) and count == 1:
        raise CompileError(
            f"{type(loss).__name__} needs a score for each class, but the model gives {list(output)} for an example; "
            "give it one for each class, or use Loss.BCEWithLogitsLoss for two classes, or Loss.MSELoss for amounts"
        )
    if isinstance(loss, nn.KLDivLoss) or (isinstance(loss, nn.CrossEntropyLoss) and is_whole):
        return Label(kind="distribution", **floats, **scored)
    shape, is_free = output[: axis - 1] + output[axis:], not is_torchs(loss) and not is_whole
    is_index = count > 1 and (not seen or (seen.is_integer and math.prod(seen.shape) == math.prod(shape)))
    if isinstance(loss, _TAKE_CLASSES) or (is_free and is_index):
        ignored = getattr(loss, "ignore_index", None)
        return Label(name=name, shape=shape, dtype="int64", kind="index", ignore_index=ignored, **scored)
    if seen and is_free:  # Such as one class number for each of several heads.
        is_classes = seen.is_integer and count > 1
        return Label(name=name, shape=seen.shape, dtype="int64" if is_classes else "float32", kind="value")
    return Label(kind="value", **floats)


def _class_axis(output: Shape, seen: ObservedLabel | None, features: Mapping[str, Feature]) -> int:
    """In a batch. torch has classes before space, as `[B, K, H, W]`, but sequence models give `[B, T, K]`."""
    if len(output) < 2:
        return 1
    labelled = [size for size in seen.shape if size != 1] if seen else None
    fits_first, fits_last = ([size for size in rest if size != 1] == labelled for rest in (output[1:], output[:-1]))
    if fits_first != fits_last:
        return 1 if fits_first else len(output)
    is_sequence = len(output) == 2 and any(feature.shape[:1] == output[:1] for feature in features.values())
    if is_sequence and output[0] == output[1]:
        logging.getLogger(__name__).warning(
            f"The model gives {list(output)} for an example, which is read as [time, classes]; "
            "if its classes come first, transpose its output"
        )
    return len(output) if is_sequence else 1
