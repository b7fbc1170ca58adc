"""Pools and their gradients as reductions over unfolded patches."""

import math

from exporters import ir
from exporters.ir import Value
from exporters.ir.spatial import taps
from exporters.lowering.windows import batch_first, batch_last, fold, unfold


def _patches(x: Value, node: Value, fill: float) -> Value:
    return unfold(batch_last(x), node.attrs["windows"], fill)


def _over_taps(op: str, patches: Value) -> Value:
    return batch_first(ir.select(ir.reduce(op, patches, [1]), 1, 0))


def max_pool(node: Value) -> Value:
    return _over_taps("max", _patches(node.args[0], node, -math.inf))


def max_pool_grad(node: Value) -> Value:
    (grad, x), windows = node.args, node.attrs["windows"]
    patches = _patches(x, node, -math.inf)
    priority = ir.along(ir.cast(taps(windows) - ir.arange(taps(windows)), "float32"), 1, patches.rank)
    claims = ir.elementwise("equal", patches, ir.reduce("max", patches, [1])) * priority
    first = ir.elementwise("equal", ir.reduce("max", claims, [1]), priority)
    return batch_first(fold(first * ir.unsqueeze(batch_last(grad), 1), windows))


def sum_pool(node: Value) -> Value:
    return _over_taps("sum", _patches(node.args[0], node, 0))


def sum_pool_grad(node: Value) -> Value:
    grad, windows = ir.unsqueeze(batch_last(node.args[0]), 1), node.attrs["windows"]
    return batch_first(fold(ir.expand(grad, ir.resized(grad.shape, 1, taps(windows))), windows))


def relu_grad(node: Value) -> Value:
    grad, output = node.args
    return grad * (output > 0)
