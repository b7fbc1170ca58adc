"""Winograd's minimal filtering (Lavin and Gray, 2016), which spares up to three quarters of a convolution's products.

Each tile and each kernel is a polynomial, and is evaluated at a few points. The channels are mixed by one product for
each point, and the result is interpolated. Both gradients take the same steps, and share the output gradient's points.
"""

import itertools
from functools import reduce
from typing import NamedTuple

import numpy as np

from device_runtime.tensors import Array
from exporters import ir
from exporters.ir import Value
from exporters.ir.spatial import Windows, are_free, kernels, taps
from exporters.lowering import tiles
from exporters.lowering.tiles import PRODUCTS_PER_MOVE, Tiling

_POINTS = {1: (), 4: (0, 1, -1), 6: (0, 2**0.5, -(2**0.5), 0.5**0.5, -(0.5**0.5))}
"""The points that round least, by the length of a tile. One more is always at infinity.

With 64 channels, a result is off by 3 parts in 10⁷ from patches, 2 from tiles of 4 × 4, 4 from 4 × 6, and 8 from 6 × 6.
"""
_MAX_POINTS, _MAX_POINTS_ROUNDING_LITTLE = 36, 24


class _Transforms(NamedTuple):
    """The matrices that take a tile that is read, a kernel, and a tile that is written to their points."""

    read: Value
    kernel: Value
    written: Value


def tilings(windows: Windows, *, is_forwards: bool, rounds_little: bool) -> list[Tiling]:
    """List the ways to tile a convolution, or its gradients."""
    if are_free(windows) or any(window.stride > 1 or window.dilation > 1 for window in windows):
        return []
    tile = tiles.forwards if is_forwards else tiles.backwards
    ways = ([tile(each, length + 1 - each.kernel) for length in _lengths(each.kernel)] for each in windows)
    most = _MAX_POINTS_ROUNDING_LITTLE if rounds_little else _MAX_POINTS
    return [tiling for tiling in map(Tiling.of, itertools.product(*ways)) if 1 < taps(tiling.reads) <= most]


def _lengths(kernel: int) -> list[int]:
    return [length for length in _POINTS if length > kernel] if kernel > 1 else [1]


def cost(tiling: Tiling, channels_read: int, channels_written: int, rows: int) -> float:
    points, columns, pairs = taps(tiling.reads), tiling.columns(rows), channels_read * channels_written
    moves = channels_read * tiles.moves(tiling.reads, rows) + channels_written * tiles.moves(tiling.writes, rows)
    moves += points * (columns * (channels_read + channels_written) + 3 * pairs)
    products = points * columns * (channels_read * points + pairs + channels_written * taps(tiling.writes))
    return moves + products / PRODUCTS_PER_MOVE


def lower(node: Value, tiling: Tiling) -> Value:
    transforms = _transforms(tiling, node.attrs["windows"], is_flipped=node.op != "conv")
    read = _swapped(ir.matmul(transforms.read, tiles.cut(node.args[0], tiling.reads)))
    if node.op == "conv_weight_grad":
        written = _along_first(transforms.written, _swapped(tiles.cut(node.args[1], tiling.writes)))
        mixers = ir.reshape(ir.matmul(read, ir.transpose(written)), (read.shape[0], -1))
        return ir.reshape(ir.matmul(ir.transpose(mixers), transforms.kernel), node.shape)
    weight = node.args[1]
    mixers = _along_first(transforms.kernel, ir.move_axis(ir.reshape(weight, (*weight.shape[:2], -1)), -1, 0))
    mixed = ir.matmul(mixers if node.op == "conv" else ir.transpose(mixers), read)
    return tiles.join(_swapped(_along_first(ir.transpose(transforms.written), mixed)), tiling.writes)


def _swapped(x: Value) -> Value:
    """Swap `[channel, point, ...]` with `[point, channel, ...]`."""
    return ir.move_axis(x, 0, 1)


def _along_first(matrix: Value, x: Value) -> Value:
    return ir.reshape(ir.matmul(matrix, ir.reshape(x, (x.shape[0], -1))), (-1, *x.shape[1:]))


def _transforms(tiling: Tiling, windows: Windows, *, is_flipped: bool) -> _Transforms:
    """Make the matrices. A gradient slides a flipped kernel, which comes to the same as flipping its tiles."""
    order = slice(None, None, -1 if is_flipped else 1)
    axes = [
        (np.linalg.inv(_powers(points, points)).T[:, order], _powers(points, kernel), _powers(points, length)[:, order])
        for points, kernel, length in zip(*map(kernels, (tiling.reads, windows, tiling.writes)), strict=True)
    ]
    return _Transforms(*(ir.constant(reduce(np.kron, each)) for each in zip(*axes, strict=True)))


def _powers(points: int, terms: int) -> Array:
    """Return the matrix that evaluates a polynomial of so many terms at so many points."""
    return np.vstack([np.vander(_POINTS[points], terms, increasing=True), np.eye(terms)[-1]])
