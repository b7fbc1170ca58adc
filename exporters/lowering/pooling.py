"""Pools and their gradients, over unfolded patches."""

import math
from collections.abc import Callable
from functools import partial, reduce

from exporters import ir
from exporters.ir import Value
from exporters.ir.graph import Rule
from exporters.ir.spatial import Windows, taps
from exporters.lowering.windows import batch_first, batch_last, fold, unfold, unfold_apart

_MAX_TAPS_APART = 9
"""Up to here a max pool works tap by tap, which passes over memory half as often but takes nodes for every tap."""


def _pool(compute: Callable[..., Value]) -> Rule:
    """`compute` gets the node's arguments, with the batch last, and its windows."""
    return lambda node: batch_first(compute(*map(batch_last, node.args), node.attrs["windows"]))


def _over_taps(op: str, patches: Value) -> Value:
    return ir.select(ir.reduce(op, patches, [1]), 1, 0)


def _largest(seen: list[Value]) -> Value:
    return reduce(partial(ir.elementwise, "maximum"), seen)


@_pool
def max_pool(x: Value, windows: Windows) -> Value:
    if taps(windows) > _MAX_TAPS_APART:
        return _over_taps("max", unfold(x, windows, -math.inf))
    return _largest(unfold_apart(x, windows, -math.inf))


@_pool
def max_pool_grad(grad: Value, x: Value, windows: Windows) -> Value:
    if taps(windows) > _MAX_TAPS_APART:
        shares = _is_first_largest(unfold(x, windows, -math.inf)) * ir.unsqueeze(grad, 1)
    else:
        shares = _handed_down(grad, unfold_apart(x, windows, -math.inf))
    return fold(shares, windows)


def _handed_down(grad: Value, seen: list[Value]) -> Value:
    """Each tap in turn keeps the gradient if it holds the maximum, and passes it on if not."""
    largest, shares = _largest(seen), []
    for tap in seen[:-1]:
        passed = grad * (largest - tap > 0)
        shares.append(grad - passed)
        grad = passed
    return ir.stack([*shares, grad], 1)


def _is_first_largest(patches: Value) -> Value:
    count = patches.shape[1]
    priority = ir.along(ir.cast(count - ir.arange(count), "float32"), 1, patches.rank)
    claims = ir.elementwise("equal", patches, ir.reduce("max", patches, [1])) * priority
    return ir.elementwise("equal", ir.reduce("max", claims, [1]), priority)


@_pool
def sum_pool(x: Value, windows: Windows) -> Value:
    return _over_taps("sum", unfold(x, windows))


@_pool
def sum_pool_grad(grad: Value, windows: Windows) -> Value:
    return fold(ir.expand(ir.unsqueeze(grad, 1), (grad.shape[0], taps(windows), *grad.shape[1:])), windows)


def relu_grad(node: Value) -> Value:
    grad, output = node.args
    return grad * (output > 0)
