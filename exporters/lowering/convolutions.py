"""Choosing how to lower each convolution with the batch last, and where that layout pays.

Every choice follows from shapes, by estimates in the unit of `tiles.PRODUCTS_PER_MOVE`. Nothing is timed.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from exporters.ir import Graph, Value
from exporters.ir.batch import size_at
from exporters.ir.spatial import counts, kernel_of, taps
from exporters.ir.value import ELEMENTWISE
from exporters.lowering import depthwise, im2col, scales, winograd
from exporters.lowering.tiles import PRODUCTS_PER_MOVE, Tiling, gathering

OPERATIONS = ("conv", "conv_input_grad", "conv_weight_grad")
TRANSPOSE = 1.5
"""The cost of transposing one element."""

_SMOOTH = {"add", "sub", "mul", "div", "neg", "cast"}
_DECIDING = (ELEMENTWISE - _SMOOTH) | {"max_pool", "max", "min", "argmax"}


def prepare(graph: Graph, rows: int) -> Graph:
    """Apply the rewrites that need to see a convolution's neighbours."""
    return scales.fold_forwards(_mark_rounding(scales.fold_backwards(graph, rows)), rows)


def _mark_rounding(graph: Graph) -> Graph:
    """Say in each convolution's `rounding` how much more than a plain sum it may round.

    A gradient may round freely, unless it may have zeros that the optimizer needs to be exact. An activation decides
    which ReLUs are open, so it may round little more than PyTorch's. Unless a mean is taken from it, it must also be
    exactly 0 where its patch is, as on an image's black background.
    """
    users, deciding = graph.users(), set[Value]()
    for node in reversed(users):
        if node.is_batched and (node.op in _DECIDING or node in deciding):
            deciding.update(node.args)

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node.op not in OPERATIONS:
            return node.with_args(args)
        if node.op == "conv" or (node.is_batched and node in deciding):
            rounding = "little" if _is_centred(node, users) else "none"
        else:
            has_zeros = node.op == "conv_weight_grad" or not _is_dense(node.args[0])
            rounding = "none" if has_zeros and node.attrs.get("keeps_zeros") else "any"
        return replace(node, args=args, attrs=node.attrs | {"rounding": rounding})

    return graph.map(visit)


def _is_centred(node: Value, users: dict[Value, list[Value | None]]) -> bool:
    """Whether a normalisation subtracts a mean from this result, perhaps after a bias is added.

    A stored mean may be 0, so it does not count if the normalisation is trained, which reads the difference twice.
    """
    while len(users[node]) == 1 and (user := users[node][0]) and user.op in ("add", "reshape"):
        node = user
    differences = [user for user in users[node] if user and user.op == "sub" and user.args[1].size < node.size]
    return any(len(users[node]) > 1 or len(users[each]) == 1 for each in differences)


def _is_dense(grad: Value) -> bool:
    """Whether a gradient has no zeros to speak of, being a difference, as that which a normalisation passes back is."""
    if grad.op == "reshape" or (grad.op == "mul" and grad.args[1].size < grad.size):
        return _is_dense(grad.args[0])
    return grad.op == "sub"


def lower(node: Value, rows: int) -> Value | None:
    """Lower a convolution, or a gradient of one, for batches of up to so many `rows`."""
    if depthwise.is_depthwise(node):
        return depthwise.lower(node, rows)
    tiling = _tiling(node, rows)
    return winograd.lower(node, tiling) if tiling else im2col.RULES[node.op](node)


def batch_last_test(graph: Graph, rows: int, rival: Callable[[Value, int], float]) -> Callable[[Value], bool]:
    """Return a test of whether a node should go to `lower`, and not to a back end's own kernels.

    `rival` gives their cost, apart from the products. They do best on large images with few channels, as a network's
    first layers have. A change of layout costs a transpose each way, so there is only one, at some size of image.
    """
    savings, inputs = defaultdict[int, float](float), defaultdict[int, int](int)
    for node in (node for node in graph.nodes() if node.op in OPERATIONS or is_packed(node)):
        level, largest = _positions(node, rows), max(size_at(each.size, rows) for each in (node, *node.args))
        if is_packed(node) or depthwise.is_depthwise(node):  # This has a layout of its own, for the rest to follow.
            savings[level] += 2 * TRANSPOSE * largest * (-1 if is_packed(node) else 1)
            continue
        tiling = _tiling(node, rows)
        cost = winograd.cost(tiling, *_channels(node), rows) if tiling else _cost_by_patches(node, rows)
        savings[level] += rival(node, rows) + _products(node, rows) - cost
        inputs[level] = max(inputs[level], size_at(node.args[0].size, rows))
    levels = sorted(savings)
    totals = dict(zip(levels, accumulate(savings[level] for level in levels), strict=True))
    gains = {level: totals[level] - 2 * TRANSPOSE * inputs[level] * (level != levels[-1]) for level in levels}
    limit, _ = max([(0, 0.0), *gains.items()], key=lambda pair: pair[::-1])
    return lambda node: _positions(node, rows) <= limit


def is_packed(node: Value) -> bool:
    """Whether a node is a convolution by a constant kernel, which an engine packs once, on loading."""
    return node.op in ("conv", "filter") and node.args[1].op in ("constant", "packed")


def patches(node: Value, rows: int) -> int:
    """Count the elements of a convolution's patches. A kernel of one tap needs none."""
    return kernel_of(node).shape[1] * _groups(node, rows) * (taps(node.attrs["windows"]) - 1) * _positions(node, rows)


def kernel_size(node: Value, rows: int) -> int:
    return size_at(kernel_of(node).size, rows)


def _groups(node: Value, rows: int) -> int:
    return size_at(node.attrs["groups"], rows)


def _channels(node: Value) -> tuple[int, int]:
    """Return the channels of the tiles that are read, and of those that are written."""
    outputs, inputs, *_ = kernel_of(node).shape
    return (inputs, outputs) if node.op == "conv" else (outputs, inputs)


def _positions(node: Value, rows: int) -> int:
    return size_at(node.args[0].shape[0] * math.prod(counts(node.attrs["windows"])), rows)


def _products(node: Value, rows: int) -> float:
    return kernel_size(node, rows) * _positions(node, rows) / PRODUCTS_PER_MOVE


def _cost_by_patches(node: Value, rows: int) -> float:
    # This is the mean for the two gradients, since they share their tiles and should choose alike.
    moves = (1 if node.op == "conv" else 1.25) * gathering(rows) + 0.5
    return size_at(patches(node, rows), rows) * moves + _products(node, rows)


def _tiling(node: Value, rows: int) -> Tiling | None:
    """Return the tiling for Winograd's filtering, if that is allowed and cheaper than patches."""
    if node.attrs["groups"] != 1 or node.attrs["rounding"] == "none" or kernel_of(node).is_batched:
        return None
    is_careful, channels = node.attrs["rounding"] == "little", _channels(node)
    tilings = winograd.tilings(node.attrs["windows"], is_forwards=node.op == "conv", rounds_little=is_careful)
    best = min(tilings, key=lambda tiling: winograd.cost(tiling, *channels, rows), default=None)
    return best if best and winograd.cost(best, *channels, rows) < _cost_by_patches(node, rows) else None
