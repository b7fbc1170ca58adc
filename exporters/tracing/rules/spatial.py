"""Convolution, pooling and padding by reflection, in any number of spatial axes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from device_runtime.tensors import Array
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
    x, windows = _planes(x, axes), _windows(x.shape[-axes:], kernel, stride, padding, dilation, ceil)
    return spatial.max_pool(x, windows), _positions(x, [_taps(window) for window in windows])


def _taps(window: Window) -> Array:
    """Where each window reads, `[count, kernel]`. In place of padding it reads its first real element again."""
    starts = np.arange(window.count)[:, None] * window.stride - window.padding
    taps = starts + np.arange(window.kernel) * window.dilation
    is_real = (taps >= 0) & (taps < window.size)
    return np.where(is_real, taps, np.take_along_axis(taps, is_real.argmax(1, keepdims=True), 1))


def _positions(x: Value, taps: Sequence[Array]) -> Value:
    """Of each window's first maximum, in the flattened plane. Gradients do not use them, so few programs do."""
    axes, places = len(taps), ir.constant(0)
    for axis, (size, table) in enumerate(zip(x.shape[2:], taps, strict=True)):
        shape = [1] * (2 * axes)
        shape[axis], shape[axes + axis] = table.shape
        places = places * size + ir.reshape(ir.constant(table), shape)
    places = ir.reshape(places, [*places.shape[:axes], -1])
    seen = ir.take(ir.reshape(x, [*x.shape[:2], -1]), places, 2)
    return ir.gather(ir.expand(places, seen.shape), ir.argmax(seen, -1), -1)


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
    taps = [
        np.reshape(ir.known(takes[axis]), (window.count, -1)) if axis in takes else _taps(window)  # type: ignore[arg-type]
        for axis, window in enumerate(windows, 2)
    ]
    return spatial.max_pool(_taken(x, takes), windows), _positions(x, taps)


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


for _axes in (1, 2, 3):
    RULES[f"max_pool{_axes}d_with_indices"] = partial(_max_pool, _axes)
    RULES[f"max_pool{_axes}d_with_indices_backward"] = partial(_max_pool_backward, _axes)
    RULES[f"avg_pool{_axes}d"] = partial(_avg_pool, _axes)
    RULES[f"avg_pool{_axes}d_backward"] = partial(_avg_pool_backward, _axes)
    RULES[f"adaptive_max_pool{_axes}d"] = partial(_adaptive_max_pool, _axes)
    RULES[f"adaptive_max_pool{_axes}d_backward"] = partial(_adaptive_max_pool_backward, _axes)
    for _name, _reflects in ("reflection", True), ("replication", False):
        RULES[f"{_name}_pad{_axes}d"] = partial(_pad, _reflects)
        RULES[f"{_name}_pad{_axes}d_backward"] = partial(_pad_backward, _reflects)
