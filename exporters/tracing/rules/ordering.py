"""Sorting and its relatives, from comparisons alone. Equal elements keep their order."""

import math

from exporters import ir
from exporters.errors import Unsupported
from exporters.ir import Value
from exporters.ir import elementwise as op
from exporters.tracing.rules.tables import rule

MAX_SORTED = 1024
"""Each element is compared with every other."""

_MAX_PICKED = 16  # Up to here, taking the largest again and again is the smaller program, and has no limit on length.


def _order(x: Value, dim: int, descending: bool) -> Value:
    """What `argsort` gives."""
    line = ir.move_axis(-x if descending else x, dim, -1)
    size = line.shape[-1]
    if size > MAX_SORTED and size != ir.BATCH:
        raise Unsupported(f"it sorts over {MAX_SORTED:,} elements", f"use topk, with a k of up to {_MAX_PICKED}")
    mine, other, places = ir.unsqueeze(line, -1), ir.unsqueeze(line, -2), ir.arange(size)
    ahead = ir.where(places < ir.unsqueeze(places, 1), other <= mine, other < mine)
    ranks = ir.reshape(ir.total(ahead, [-1]), line.shape)
    order = ir.scatter(ir.full(line.shape, 0, "int64"), ranks, ir.expand(places, line.shape), -1, add=False)
    return ir.move_axis(order, -1, dim)


def _at(x: Value, index: Value, dim: int) -> tuple[Value, Value]:
    return ir.gather(x, index, dim), index


@rule("sort")
def _sort(x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Value, Value]:
    return _at(x, _order(x, dim, descending), dim)


@rule("topk")
def _top(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    if k > _MAX_PICKED:
        return _at(x, ir.narrow(_order(x, dim, largest), dim, 0, k), dim)
    left, picks = op("maximum", x if largest else -x, -3e38), []  # So that a masked score beats one already taken.
    for _ in range(k):
        picks.append(ir.argmax(left, dim))
        left = ir.where(op("equal", ir.along(ir.arange(x.shape[dim]), dim, x.rank), picks[-1]), -math.inf, left)
    return _at(x, ir.concat(picks, dim), dim)


@rule("kthvalue")
def _kth(x: Value, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    return _at(x, ir.narrow(_order(x, dim, False), dim, k - 1, 1), dim)


@rule("median")
def _median(x: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    if dim is None:
        raise Unsupported("it takes the median of a whole batch", "give it a `dim`")
    return _kth(x, (x.shape[dim] + 1) // 2, dim)
