"""Interpolation and adaptive averages: linear maps of one axis at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from exporters import ir
from exporters.ir import Value
from exporters.tracing.rules.tables import RULES

aten = torch.ops.aten

Ints = Sequence[int]

_NODE_BYTES = 1024  # Well over what the two more nodes take in a program.


def _resample(
    x: Value, counts: Ints, line: Callable[[int, torch.Tensor], torch.Tensor], sizes: Ints | None = None
) -> Value:
    """A linear map of each spatial axis on its own, whose matrix is read off PyTorch's `line(axis, identity)`.

    Given the `sizes` of the forward pass's input, it is the gradient instead.
    """
    for index, count in enumerate(counts):
        axis = x.rank - len(counts) + index
        with _disable_current_modes():
            matrix = line(index, torch.eye(sizes[index] if sizes else x.shape[axis])[None])[0].numpy()
        assert matrix.shape[1] == count
        x = _times(x, axis, matrix.T if sizes else matrix)
    return x


def _times(x: Value, axis: int, matrix: Any) -> Value:
    """`matrix` applied along `axis`. Where it only repeats or pools evenly, it need not be stored."""
    size, count = matrix.shape
    shape, factor = ir.resized(x.shape, axis, count), matrix[0, 0].item()
    if count % size == 0 and np.array_equal(matrix, factor * np.eye(size).repeat(count // size, 1)):
        copies = ir.resized(x.shape, axis, size, count // size)
        return ir.reshape(ir.expand(ir.unsqueeze(x * factor, axis + 1), copies), shape)
    if size % count == 0 and np.array_equal(matrix, factor * np.eye(count).repeat(size // count, 0)):
        groups = ir.reshape(x, ir.resized(x.shape, axis, count, size // count))
        return ir.reshape(ir.total(groups, [axis + 1]), shape) * factor
    lines = ir.move_axis(x, axis, -1)
    product = ir.matmul(ir.reshape(lines, [-1, size]), _sparse(matrix))
    return ir.move_axis(ir.reshape(product, (*lines.shape[:-1], count)), -1, axis)


def _sparse(matrix: Any) -> Value:
    """A large one is filled in on the device from its few entries, or it would take as much room as an image."""
    rows = np.argsort(matrix == 0, axis=0, kind="stable")[: np.count_nonzero(matrix, axis=0).max()]
    entries = np.take_along_axis(matrix, rows, 0)
    if matrix.nbytes <= rows.nbytes + entries.nbytes + _NODE_BYTES:
        return ir.constant(matrix)
    return ir.scatter(ir.full(matrix.shape, 0), ir.constant(rows), ir.constant(entries), 0, add=False)


def _adaptive_avg_pool(x: Value, counts: Ints, sizes: Ints | None = None) -> Value:
    return _resample(x, counts, lambda axis, eye: F.adaptive_avg_pool1d(eye, counts[axis]), sizes)


def _upsample(line: Any, aligns: bool, x: Value, counts: Ints, *settings: Any, sizes: Ints | None = None) -> Value:
    corners, scales = settings[:aligns], (*settings[aligns:], *[None] * len(counts))
    return _resample(x, counts, lambda axis, eye: line(eye, [counts[axis]], *corners, scales[axis]), sizes)


def _upsample_backward(line: Any, aligns: bool, grad: Value, counts: Ints, shape: Ints, *settings: Any) -> Value:
    return _upsample(line, aligns, grad, counts, *settings, sizes=shape[2:])


def _along_width(resize: Any, eye: torch.Tensor, counts: Ints, corners: bool, scale: float | None) -> torch.Tensor:
    """For the kinds that torch has only in two axes."""
    return resize(eye.unsqueeze(2), [1, *counts], corners, None, scale).squeeze(2)


def _enter(name: str, line: Any, aligns: bool) -> None:
    RULES[name] = partial(_upsample, line, aligns)
    RULES[f"{name}_backward"] = partial(_upsample_backward, line, aligns)


for _axes in (1, 2, 3):
    RULES[f"_adaptive_avg_pool{_axes}d"] = _adaptive_avg_pool
    RULES[f"_adaptive_avg_pool{_axes}d_backward"] = lambda grad, x, axes=_axes: _adaptive_avg_pool(
        grad, grad.shape[-axes:], x.shape[-axes:]
    )
    _enter(f"upsample_nearest{_axes}d", aten.upsample_nearest1d.default, False)
    _enter(f"_upsample_nearest_exact{_axes}d", aten._upsample_nearest_exact1d.default, False)
    _enter(f"upsample_{('', 'bi', 'tri')[_axes - 1]}linear{_axes}d", aten.upsample_linear1d.default, True)
for _name in "upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa":
    _enter(_name, partial(_along_width, getattr(aten, _name).default), True)
