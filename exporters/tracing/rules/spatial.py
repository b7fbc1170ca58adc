"""Convolution, pooling, resizing and padding by reflection, in any number of spatial axes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

from exporters import ir
from exporters.ir import Value, spatial
from exporters.ir.spatial import Window, Windows
from exporters.tracing.rules.tables import RULES, rule

Ints = Sequence[int]


def _windows(sizes: Ints, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil: bool = False) -> Windows:
    settings = (np.broadcast_to(ints, len(sizes)).tolist() for ints in (kernel, stride or kernel, padding, dilation))
    windows = []
    for size, k, s, p, d in zip(sizes, *settings, strict=True):
        count = (size + 2 * p - d * (k - 1) - 1 + (s - 1) * ceil) // s + 1
        starts_in_padding = ceil and (count - 1) * s >= size + p
        windows.append(Window(size, k, s, p, d, count - starts_in_padding))
    return tuple(windows)


@rule("convolution")
def _convolution(
    x: Value, weight: Value, bias: Value | None, stride: Ints, padding: Ints, dilation: Ints, transposed: bool,
    output_padding: Ints, groups: int,
) -> Value:  # fmt: skip
    kernel = weight.shape[2:]
    if transposed:
        s, p, d, k = map(np.array, (stride, padding, dilation, kernel))
        sizes = ((np.array(x.shape[2:]) - 1) * s - 2 * p + d * (k - 1) + output_padding + 1).tolist()
        y = spatial.conv_input_grad(x, weight, _over(x, _windows(sizes, kernel, stride, padding, dilation)), groups)
    else:
        y = spatial.conv(x, weight, _windows(x.shape[2:], kernel, stride, padding, dilation), groups)
    return y + ir.along(bias, 1, y.rank) if bias else y


def _over(output: Value, windows: Windows) -> Windows:
    """A large `output_padding` leaves room for positions that the transposed convolution's input does not have."""
    return tuple(replace(window, count=count) for window, count in zip(windows, output.shape[2:], strict=True))


@rule("convolution_backward")
def _convolution_backward(
    grad: Value, x: Value, weight: Value, _bias: Any, stride: Ints, padding: Ints, dilation: Ints, transposed: bool,
    _output_padding: Ints, groups: int, _wanted: Any,
) -> tuple[Value, Value, Value]:  # fmt: skip
    large, small = (grad, x) if transposed else (x, grad)
    windows = _over(small, _windows(large.shape[2:], weight.shape[2:], stride, padding, dilation))
    of_input = (spatial.conv if transposed else spatial.conv_input_grad)(grad, weight, windows, groups)
    return of_input, spatial.conv_weight_grad(small, large, windows, groups), ir.total(grad, [0, *range(2, grad.rank)])


def _planes(x: Value, axes: int) -> Value:
    """Pools also take a tensor with no channel axis."""
    return x if x.rank == axes + 2 else ir.unsqueeze(x, 1)


def _max_pool(
    axes: int,
    x: Value,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil: bool = False,
) -> tuple[Value, Value]:
    pooled = spatial.max_pool(_planes(x, axes), _windows(x.shape[-axes:], kernel, stride, padding, dilation, ceil))
    return pooled, ir.unavailable(pooled.shape, "the positions of a max pool's maxima")


def _max_pool_backward(axes: int, grad: Value, x: Value, *settings: Any) -> Value:
    return spatial.max_pool_grad(_planes(grad, axes), _planes(x, axes), _windows(x.shape[-axes:], *settings[:-1]))


def _averaging(
    axes: int, x: Value, kernel: Ints, stride: Ints = (), padding: Ints = (0,), ceil: bool = False,
    count_include_pad: bool = True, divisor: int | None = None,
) -> tuple[Windows, Value]:  # fmt: skip
    """An average pool's windows, and one over the number that each is divided by."""
    windows = _windows(x.shape[-axes:], kernel, stride, padding, [1], ceil)
    scale = ir.constant(1 / (divisor or 1))
    for axis, window in enumerate(() if divisor else windows):
        margin = window.padding * count_include_pad
        starts = np.arange(window.count) * window.stride - window.padding
        covered = np.minimum(starts + window.kernel, window.size + margin) - np.maximum(starts, -margin)
        scale *= ir.along(ir.constant(1 / (covered if np.ptp(covered) else covered[:1])), axis, axes)
    return windows, scale


def _avg_pool(axes: int, x: Value, *settings: Any) -> Value:
    windows, scale = _averaging(axes, x, *settings)
    return spatial.sum_pool(_planes(x, axes), windows) * scale


def _avg_pool_backward(axes: int, grad: Value, x: Value, *settings: Any) -> Value:
    windows, scale = _averaging(axes, x, *settings)
    return spatial.sum_pool_grad(_planes(grad, axes) * scale, windows)


def _adaptive_starts(size: int, count: int) -> list[tuple[int, int]]:
    """The start and length of each of an adaptive pool's windows."""
    return [(i * size // count, -(-(i + 1) * size // count) - i * size // count) for i in range(count)]


def _evened(x: Value, counts: Ints) -> tuple[Windows, dict[int, Value]]:
    """Equal windows for an adaptive max pool; and, for each axis that needs it, the `take` that makes them so."""
    windows, takes = [], {}
    for axis, count in enumerate(counts, x.rank - len(counts)):
        spans = _adaptive_starts(x.shape[axis], count)
        kernel = max(length for _, length in spans)
        if x.shape[axis] % count:  # A shorter window repeats its last element, which a tie then passes over.
            takes[axis] = ir.constant([start + min(i, length - 1) for start, length in spans for i in range(kernel)])
        windows.append(Window(kernel * count, kernel, kernel, 0, 1, count))
    return tuple(windows), takes


def _taken(x: Value, takes: dict[int, Value]) -> Value:
    for axis, index in takes.items():
        x = ir.take(x, index, axis)
    return x


def _given_back(grad: Value, x: Value, takes: dict[int, Value]) -> Value:
    """The gradient of `_taken`."""
    for axis, index in takes.items():
        grad = RULES["index_add"](ir.full(ir.resized(grad.shape, axis, x.shape[axis]), 0), axis, index, grad)
    return grad


def _adaptive_max_pool(axes: int, x: Value, counts: Ints) -> tuple[Value, Value]:
    windows, takes = _evened(x := _planes(x, axes), counts)
    pooled = spatial.max_pool(_taken(x, takes), windows)
    return pooled, ir.unavailable(pooled.shape, "the positions of a max pool's maxima")


def _adaptive_max_pool_backward(axes: int, grad: Value, x: Value, _positions: Value) -> Value:
    windows, takes = _evened(x := _planes(x, axes), grad.shape[-axes:])
    return _given_back(spatial.max_pool_grad(_planes(grad, axes), _taken(x, takes), windows), x, takes)


def _padding(reflects: bool, x: Value, widths: Ints) -> dict[int, Value]:
    """For each padded axis, the `take` that mirrors its ends or repeats them."""
    takes, op = {}, ir.elementwise
    for pair in range(len(widths) // 2):
        axis, last = x.rank - 1 - pair, x.shape[-1 - pair] - 1
        place = ir.arange(widths[2 * pair] + last + 1 + widths[2 * pair + 1]) - widths[2 * pair]
        takes[axis] = last - op("abs", last - op("abs", place)) if reflects else RULES["clamp"](place, 0, last)
    return takes


def _pad(reflects: bool, x: Value, widths: Ints) -> Value:
    return _taken(x, _padding(reflects, x, widths))


def _pad_backward(reflects: bool, grad: Value, x: Value, widths: Ints) -> Value:
    return _given_back(grad, x, _padding(reflects, x, widths))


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
    product = ir.matmul(ir.reshape(lines, [-1, size]), ir.constant(matrix))
    return ir.move_axis(ir.reshape(product, (*lines.shape[:-1], count)), -1, axis)


def _adaptive_avg_pool(x: Value, counts: Ints, sizes: Ints | None = None) -> Value:
    return _resample(x, counts, lambda axis, eye: F.adaptive_avg_pool1d(eye, counts[axis]), sizes)


def _upsample(line: Any, aligns: bool, x: Value, counts: Ints, *settings: Any, sizes: Ints | None = None) -> Value:
    corners, scales = settings[:aligns], (*settings[aligns:], *[None] * len(counts))
    return _resample(x, counts, lambda axis, eye: line(eye, [counts[axis]], *corners, scales[axis]), sizes)


def _upsample_backward(line: Any, aligns: bool, grad: Value, counts: Ints, shape: Ints, *settings: Any) -> Value:
    return _upsample(line, aligns, grad, counts, *settings, sizes=shape[2:])


for _axes in (1, 2, 3):
    RULES[f"max_pool{_axes}d_with_indices"] = partial(_max_pool, _axes)
    RULES[f"max_pool{_axes}d_with_indices_backward"] = partial(_max_pool_backward, _axes)
    RULES[f"avg_pool{_axes}d"] = partial(_avg_pool, _axes)
    RULES[f"avg_pool{_axes}d_backward"] = partial(_avg_pool_backward, _axes)
    RULES[f"adaptive_max_pool{_axes}d"] = partial(_adaptive_max_pool, _axes)
    RULES[f"adaptive_max_pool{_axes}d_backward"] = partial(_adaptive_max_pool_backward, _axes)
    RULES[f"_adaptive_avg_pool{_axes}d"] = _adaptive_avg_pool
    RULES[f"_adaptive_avg_pool{_axes}d_backward"] = lambda grad, x, axes=_axes: _adaptive_avg_pool(
        grad, grad.shape[-axes:], x.shape[-axes:]
    )
    for _name, _reflects in ("reflection", True), ("replication", False):
        RULES[f"{_name}_pad{_axes}d"] = partial(_pad, _reflects)
        RULES[f"{_name}_pad{_axes}d_backward"] = partial(_pad_backward, _reflects)
    for _name, _line, _aligns in (
        (f"upsample_nearest{_axes}d", torch.ops.aten.upsample_nearest1d.default, False),
        (f"upsample_{('', 'bi', 'tri')[_axes - 1]}linear{_axes}d", torch.ops.aten.upsample_linear1d.default, True),
    ):
        RULES[_name] = partial(_upsample, _line, _aligns)
        RULES[f"{_name}_backward"] = partial(_upsample_backward, _line, _aligns)
