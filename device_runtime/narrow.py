"""Frozen tensors that a bundle stores in fewer bits than the model computes in, and the values that they stand for.

Each value is a small whole number times a scale, multiplied in float32, so every engine gets the very same bits.
A device never calls this while it trains, since the programs widen their own inputs.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from device_runtime.mapping import release
from device_runtime.specs import FrozenDType, Weight
from device_runtime.tensors import Array, Deferred, Tensors

_NARROWEST_FIRST: tuple[FrozenDType, ...] = ("int4", "int8", "float16")


def widen(codes: Array, scales: Array | None = None, factors: Array | None = None) -> Array:
    """Return the values that `codes` stand for. Neighbours along the last axis form groups, each with its scale.

    With `factors` the codes have four bits, and count from -8. The first half of a row is in its bytes' low bits, and
    the rest in the high. A group's scale is then its factor times the scale of its row.
    """
    if scales is None:
        return codes
    if factors is not None:
        codes, scales = np.concatenate([codes & 15, codes >> 4], axis=-1).view(np.int8) - 8, factors * scales
    groups = codes.reshape(*scales.shape, codes.shape[-1] // scales.shape[-1])
    return (groups * scales[..., None]).reshape(codes.shape)


def tensor_of(spec: Weight, stored: Mapping[str, Array]) -> Array:
    """Return a tensor as the model has it, from the arrays that store it."""
    if not spec.stored_as:
        return stored[spec.name]
    return widen(*(stored[part.name] for part in spec.parts)).astype(spec.dtype, copy=False).reshape(spec.shape)


def state_dict(specs: Iterable[Weight], stored: Mapping[str, Array]) -> Tensors:
    """Return each tensor as the model has it, under all of its names."""
    arrays = ((spec, tensor_of(spec, stored)) for spec in specs)
    return {name: array for spec, array in arrays for name in (spec.name, *spec.aliases)}


def deferred_state_dict(specs: Iterable[Weight], stored: Mapping[str, Array]) -> dict[str, Array | Deferred]:
    """Do as `state_dict` does, for writing to a file, so that only one tensor at a time is wide."""

    def widened(spec: Weight) -> Array:
        array = tensor_of(spec, stored)
        release(stored[part.name] for part in spec.parts)
        return array

    return {
        name: Deferred(spec.shape, np.dtype(spec.dtype), partial(widened, spec))
        if spec.stored_as
        else stored[spec.name]
        for spec in specs
        for name in (spec.name, *spec.aliases)
    }


def frozen_dtype(specs: Iterable[Weight]) -> FrozenDType | None:
    """Return the narrowest type to which any of these weights is rounded, or None if all are exact."""
    used = {spec.stored_as for spec in specs if spec.dtype == "float32"}
    return next((dtype for dtype in _NARROWEST_FIRST if dtype in used), None)
