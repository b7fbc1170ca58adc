"""Cutting an image into tiles, so that a convolution is the same small linear map from each tile to the next image's.

Neighbouring outputs read mostly the same inputs, so tiles take far less copying than patches do. A way to tile an axis
is a pair of windows, with which `im2col` unfolds the source and folds the result, both with the batch last.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from exporters import ir
from exporters.ir import Value
from exporters.ir.batch import size_at
from exporters.ir.spatial import Window, Windows, counts, sizes, taps
from exporters.lowering import im2col

PRODUCTS_PER_MOVE = 20
"""Multiplications in the time that it takes to move one element, which is the unit of every cost."""

_PANEL = 16  # Columns that a product computes at once, wanted or not.
_PIECE = 40  # Elements that are copied in the time that it takes to find a piece.


class Tiling(NamedTuple):
    """For each axis, the elements that a tile reads, and those that it writes."""

    reads: Windows
    writes: Windows

    @classmethod
    def of(cls, axes: Sequence[tuple[Window, Window]]) -> "Tiling":
        return cls(*zip(*axes, strict=True))

    def columns(self, rows: int) -> int:
        """Return the width that a product computes, if it has a column for each tile of each example."""
        return math.ceil(size_at(math.prod(counts(self.reads)), rows) * rows / _PANEL) * _PANEL


def whole(size: int) -> Window:
    return Window(size, size, size, 0, 1, 1)


def _abutting(size: int, length: int) -> Window:
    return Window(size, length, length, 0, 1, (size + length - 1) // length)


def forwards(window: Window, positions: int) -> tuple[Window, Window]:
    """Tile an axis of a convolution, so that each tile writes so many positions."""
    writes, step = _abutting(window.count, positions), positions * window.stride
    if positions == 1:  # A patch passes over the gaps of a dilated kernel, which a larger tile must read.
        return window, writes
    span = step - window.stride + (window.kernel - 1) * window.dilation + 1
    return Window(window.size, span, step, window.padding, 1, writes.count), writes


def backwards(window: Window, positions: int) -> tuple[Window, Window]:
    """Tile an axis of the input's gradient, so that each tile writes the elements that so many positions step over."""
    writes = _abutting(window.size, positions * window.stride)
    before = ((window.kernel - 1) * window.dilation - window.padding) // window.stride
    if writes.kernel == 1:
        return Window(window.count, window.kernel, 1, before, window.dilation, window.size), writes
    last = (writes.kernel - 1 + window.padding) // window.stride
    return Window(window.count, before + last + 1, positions, before, 1, writes.count), writes


def cut(x: Value, windows: Windows) -> Value:
    """Cut `[batch, channel, *space]` into `[channel, element of a tile, tile × batch]`."""
    return ir.reshape(im2col.unfold(im2col.batch_last(x), windows), (x.shape[1], taps(windows), -1))


def join(tiles: Value, windows: Windows) -> Value:
    """Undo `cut`, for windows that abut."""
    return im2col.batch_first(im2col.fold(ir.reshape(tiles, (*tiles.shape[:2], *counts(windows), -1)), windows))


def gathering(rows: int) -> float:
    """Estimate the cost of gathering one element. Each piece that is gathered has one element for each example."""
    return (rows + _PIECE) / (3 * rows)


def moves(windows: Windows, rows: int) -> float:
    """Estimate the cost of cutting or joining one channel, and of a product's reading or writing its tiles."""
    is_padded = any(window.padding or window.overhang for window in windows)
    passes = 1 if im2col.keeps_order(windows) else 1 + gathering(rows)
    elements = size_at(taps(windows) * math.prod(counts(windows)), rows)
    return (passes * elements + is_padded * size_at(math.prod(sizes(windows)), rows)) * rows
