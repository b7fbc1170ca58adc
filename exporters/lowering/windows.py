"""Sliding windows over tensors laid out as `[channel, *space, batch]`.

With the batch last, every move along space copies whole runs of memory, a convolution is one matrix product whatever
the batch size, and flattening for a dense layer is free.
"""

import math

from exporters import ir
from exporters.ir import Value
from exporters.ir.spatial import Windows, counts, kernels, taps


def batch_last(x: Value) -> Value:
    return ir.move_axis(x, 0, -1)


def batch_first(x: Value) -> Value:
    return ir.move_axis(x, -1, 0)


def unfold(x: Value, windows: Windows, fill: float = 0) -> Value:
    """What each tap of the kernel sees: `[channel, tap, *positions, batch]`."""
    for axis, window in enumerate(windows, 1):
        x = ir.pad(x, axis, window.padding, max(window.overhang, 0), fill)
    shape = (x.shape[0], taps(windows), *counts(windows), x.shape[-1])
    if taps(windows) == 1 and counts(windows) == x.shape[1:-1]:
        return ir.reshape(x, shape)
    index, rank = ir.constant(0), 2 * len(windows)
    for axis, window in enumerate(windows):
        tap = ir.along(ir.arange(window.kernel) * window.dilation, axis, rank)
        start = ir.along(ir.arange(window.count) * window.stride, len(windows) + axis, rank)
        index = index * x.shape[axis + 1] + tap + start
    pixels = ir.reshape(x, (x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]))
    return ir.reshape(ir.take(pixels, ir.reshape(index, [-1]), 1), shape)


def fold(patches: Value, windows: Windows) -> Value:
    """The adjoint of `unfold`: each element is the sum of the taps that saw it."""
    x = ir.reshape(patches, (patches.shape[0], *kernels(windows), *patches.shape[2:]))
    for window in windows:
        axis = len(windows)
        parts = [
            ir.spread(ir.select(x, 1, tap), axis, tap * window.dilation - window.padding, window.size, window.stride)
            for tap in range(window.kernel)
        ]
        x = sum(parts[1:], parts[0])
    return x
