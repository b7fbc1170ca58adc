"""Storing frozen tensors in fewer bits: `model.frozen_dtype`, and buffers of small integers in their own width.

The packager's copy of the model is given the rounded values. So PyTorch, which every program is checked against,
trains the same model as the devices do.

int8 has one scale for each row. int4 has one for each group of 32 neighbours in a row, and those scales are rounded to
int8 in their turn, which makes 4.25 bits for a value. It leaves embeddings in int8, since a language model whose output
layer is tied to them loses most there.
"""

import logging
import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from device_runtime import narrow
from device_runtime.specs import FrozenDType, Weight
from device_runtime.tensors import Array
from exporters.errors import CompileError
from exporters.models.step import BoundModel, Stored
from host.packager import spilling

logger = logging.getLogger(__name__)

_FEWEST_VALUES = 1024
_SHORTEST_GROUP = 16
"""A scale for fewer values would save little, so a 3 × 3 depthwise kernel stays exact."""
_GROUP, _LONGEST_GROUP = 32, 64
_CHUNK = 1 << 17
"""So many values are rounded at once, which keeps the work within the processor's cache."""
_WORST_ERROR = 0.5
"""Rounding moves a tensor by this share of its size only if its values are too small for their type."""

SMALL_INTEGERS = (torch.int8, torch.uint8, torch.int16)


def store_narrowly(network: BoundModel, changing: Collection[str], dtype: FrozenDType | None) -> BoundModel:
    """Round the network's own frozen weights to `dtype`, in place, and return it with what a bundle is to store."""
    fixed = {name: tensor for name, tensor in network.tensors().items() if name not in changing}
    stored = {name: _as_it_is(name, tensor) for name, tensor in fixed.items() if tensor.dtype in SMALL_INTEGERS}
    if dtype is None:
        return replace(network, stored=stored)
    aliases = network.aliases()
    layouts = (_layout(network, (name, *aliases[name]), tensor, dtype) for name, tensor in fixed.items())
    if not (specs := [spec for spec in layouts if spec]):
        raise CompileError(
            f"model.frozen_dtype: the model has no frozen matrix, kernel or embedding of {_FEWEST_VALUES:,} values or "
            "more; list the layers that are not trained in model.frozen, or remove frozen_dtype"
        )
    rounded = {spec.name: _round(spec, fixed[spec.name]) for spec in specs}
    if unfit := [name for name, result in rounded.items() if not result]:
        logger.warning(
            "model.frozen_dtype: %s stays in float32, since it holds NaN, infinity or values that %s cannot express%s",
            *(repr(unfit[0]), dtype, f", and so do {len(unfit) - 1:,} more" if unfit[1:] else ""),
        )
    return replace(network, stored=stored | _set_aside({name: result for name, result in rounded.items() if result}))


def _set_aside(stored: dict[str, Stored]) -> dict[str, Stored]:
    """Move the parts to disk if they are large, since they are read only as a bundle is written."""
    parts = spilling.set_aside({name: array for each in stored.values() for name, array in each.arrays.items()})
    return {name: Stored(spec, {part: parts[part] for part in arrays}) for name, (spec, arrays) in stored.items()}


def _as_it_is(name: str, tensor: Tensor) -> Stored:
    array = tensor.numpy(force=True)
    spec = Weight(name=name, shape=array.shape, dtype="int64", kind="frozen", stored_as=array.dtype.name)
    return Stored(spec, {spec.parts[0].name: array})


def _layout(network: BoundModel, names: tuple[str, ...], tensor: Tensor, dtype: FrozenDType) -> Weight | None:
    """Choose how to store the tensor that has these names, or return None if it is to stay exact."""
    places = [network.owner(name) for name in names]
    if not (isinstance(tensor, nn.Parameter) and tensor.dtype is torch.float32 and tensor.ndim > 1):
        return None
    if tensor.numel() < _FEWEST_VALUES or not any(_is_matrix(*place) for place in places):
        return None
    spec = Weight(name=names[0], shape=tuple(tensor.shape), dtype="float32", kind="frozen")
    if dtype == "float16":
        return spec.replace(stored_as=dtype)
    if (columns := math.prod(tensor.shape[1:])) < _SHORTEST_GROUP:
        return None
    groups = [size for size in range(_SHORTEST_GROUP, _LONGEST_GROUP + 1, 2) if columns % size == 0]
    if dtype == "int4" and groups and not any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer, _ in places):
        return spec.replace(stored_as=dtype, group=min(groups, key=lambda size: abs(size - _GROUP)))
    # A stack of matrices, such as a mixture of experts has, gets a scale for each row of each.
    return spec.replace(stored_as="int8", group=tensor.shape[-1] if tensor.shape[-1] >= _LONGEST_GROUP else columns)


def _is_matrix(layer: nn.Module, attribute: str) -> bool:
    """Whether a parameter of several axes is a layer's matrix, kernel or table, going by the names that layers use."""
    return ("weight" in attribute or attribute.endswith("proj")) and not isinstance(layer, nn.LayerNorm | nn.RMSNorm)


def _round(spec: Weight, tensor: Tensor) -> Stored | None:
    """Give `tensor` its rounded values, and return its parts. If it does not fit their types, leave it as it is."""
    parts = {part.name: np.empty(part.shape, part.dtype) for part in spec.parts}
    by_row = [array.reshape(len(tensor), -1) for array in parts.values()]
    rows = max(_CHUNK * len(tensor) // tensor.numel(), 1)
    chunks = [slice(start, start + rows) for start in range(0, len(tensor), rows)]
    error = size = 0.0
    with np.errstate(all="ignore"):
        for chunk in chunks:
            values = tensor.detach()[chunk].clone().flatten(1).numpy()
            encoded = _ENCODERS[str(spec.stored_as)](values.reshape(len(values), -1, spec.group or 1))
            for array, part in zip(by_row, encoded, strict=True):
                array[chunk] = part.reshape(len(values), -1)
            error += np.abs(narrow.widen(*(array[chunk] for array in by_row)) - values).sum(dtype=np.float64)
            size += np.abs(values).sum(dtype=np.float64)
    if not error <= _WORST_ERROR * size < math.inf:
        return None
    for chunk in chunks:
        target = tensor.detach()[chunk]
        target.copy_(torch.from_numpy(narrow.widen(*(array[chunk] for array in by_row))).reshape(target.shape))
    return Stored(spec, parts)


def _float16(groups: Array) -> tuple[Array, ...]:
    return (groups,)


def _int8(groups: Array) -> tuple[Array, ...]:
    scales = np.abs(groups).max(-1, keepdims=True) / np.float32(127)
    return _levels(groups, scales).clip(-127, 127), scales


def _int4(groups: Array) -> tuple[Array, ...]:
    """A scale may be negative, so that each group's largest value gets the code -8, which has no opposite."""
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    wanted = np.where(high > -low, high, low) / np.float32(-8)
    factors, scales = _int8(wanted.transpose(0, 2, 1))
    codes = _levels(groups, (factors * scales).transpose(0, 2, 1)).clip(-8, 7) + 8
    first, second = np.hsplit(codes.reshape(len(groups), -1), 2)
    return first + 16 * second, scales, factors


def _levels(values: Array, scales: Array) -> Array:
    return np.rint(values / np.where(scales == 0, 1, scales))


_ENCODERS = {"float16": _float16, "int8": _int8, "int4": _int4}
"""Each takes values as [rows, groups, values in a group], and gives the parts in the order of `Weight.parts`."""
