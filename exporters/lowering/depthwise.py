"""A depthwise convolution as a product of each channel's tiles with a matrix that is spread out from its kernel.

As patches, each channel would be a product with a single row: all copying and no arithmetic. The matrix is mostly
zeros, and multiplying by them is still several times quicker. A small image is a single tile, and needs no copy at all.
"""

import itertools
from functools import lru_cache

import numpy as np

from exporters import ir
from exporters.ir import Value
from exporters.ir.spatial import Window, Windows, kernel_of, taps
from exporters.lowering import tiles
from exporters.lowering.tiles import Tiling

_POSITIONS = (1, 2, 3, 4, 5, 6, 8)
_MAX_WHOLE = 64


def is_depthwise(node: Value) -> bool:
    groups = node.attrs["groups"]
    return groups != 1 and not ir.is_batched(groups) and kernel_of(node).shape[:2] == (groups, 1)


def lower(node: Value, rows: int) -> Value:
    """Lower a depthwise convolution, or either of its gradients, for batches of up to so many `rows`."""
    windows = node.attrs["windows"]
    # The weight's gradient shares the tiles of another pass. Those of the backward pass need not be kept as long.
    is_forwards = node.op == "conv" or (node.op == "conv_weight_grad" and any(each.stride > 1 for each in windows))
    tiling = _cheapest(windows, rows, is_forwards)
    placement = _placement(windows, tiling, is_forwards)
    if node.op != "conv_weight_grad":
        source, weight = node.args
        matrices = ir.matmul(ir.reshape(weight, (-1, taps(windows))), placement)
        matrices = ir.reshape(matrices, (-1, taps(tiling.writes), taps(tiling.reads)))
        return tiles.join(ir.matmul(matrices, tiles.cut(source, tiling.reads)), tiling.writes)
    written, read = node.args if is_forwards else reversed(node.args)
    matrices = ir.matmul(tiles.cut(written, tiling.writes), ir.transpose(tiles.cut(read, tiling.reads)))
    return ir.reshape(ir.matmul(ir.reshape(matrices, (node.shape[0], -1)), ir.transpose(placement)), node.shape)


@lru_cache
def _cheapest(windows: Windows, rows: int, is_forwards: bool) -> Tiling:
    def ways(window: Window) -> list[tuple[Window, Window]]:
        tiled = [(tiles.forwards if is_forwards else tiles.backwards)(window, each) for each in _POSITIONS]
        if ir.is_free(window.size) or window.size > _MAX_WHOLE:
            return tiled
        image, result = tiles.whole(window.size), tiles.whole(window.count)
        return [(image, result) if is_forwards else (result, image), *tiled]

    def cost(tiling: Tiling) -> float:
        entries = taps(tiling.reads) * taps(tiling.writes)
        products = entries * (tiling.columns(rows) + taps(windows)) / tiles.PRODUCTS_PER_MOVE
        return tiles.moves(tiling.reads, rows) + tiles.moves(tiling.writes, rows) + entries + products

    return min(map(Tiling.of, itertools.product(*map(ways, windows))), key=cost)


def _placement(windows: Windows, tiling: Tiling, is_forwards: bool) -> Value:
    """Return `[tap, element written × element read]`, which is 1 where that tap joins those elements of a tile."""
    placement, rank = ir.constant(1.0), len(windows)
    for axis, (window, reads, writes) in enumerate(zip(windows, *tiling, strict=True)):
        tap, written, read = np.ogrid[: window.kernel, : writes.kernel, : reads.kernel]
        read = read * reads.dilation - reads.padding
        position, element = (written, read) if is_forwards else (read, written)
        joins = position * window.stride + tap * window.dilation - window.padding == element
        shape = [size if each == axis else 1 for size in joins.shape for each in range(rank)]
        placement *= ir.constant(joins.reshape(shape), "float32")
    return ir.reshape(placement, (taps(windows), -1))
