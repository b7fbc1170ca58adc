"""A cross-entropy in few passes over its scores, which for a vocabulary are the largest tensor of a step.

As traced, the gradient is `labels - softmax * sum(labels)`, where `labels` has a weighted one-hot row for each place.
Here those rows are never made: their sum is the weight, and the weight is added to one element of each row.
"""

import math
from typing import NamedTuple

from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.batch import size_at

MANY_CLASSES = 64
"""With fewer classes than this, a pass over the scores costs less than the small operations that would save it."""


def shorten(graph: Graph) -> Graph:
    graph = graph.rewrite({"softmax": _under_permute, "log_softmax": _under_permute, "gather": _gather_under_permute})
    return graph.rewrite({"sum": _sum_of_one_hot, "sub": _one_hot_minus})


def without_log_softmax(graph: Graph) -> Graph:
    """Read log-probabilities from the scores and their softmax, for an engine that is quick only at the softmax."""
    return graph.rewrite({"exp": _probabilities, "gather": _picked})


def _is_wide_log_softmax(x: Value) -> bool:
    return x.op == "log_softmax" and x.attrs["axis"] == x.rank - 1 and size_at(x.shape[-1], 1) >= MANY_CLASSES


def _probabilities(node: Value) -> Value | None:
    (x,) = node.args
    return ir.scan("softmax", x.args[0], -1) if _is_wide_log_softmax(x) else None


def _picked(node: Value) -> Value | None:
    """Measure a score from the largest, whose probability is never so small as to lose its logarithm."""
    (x, index), axis = node.args, node.attrs["axis"]
    logs = x.args[0] if x.op == "reshape" else x
    if not _is_wide_log_softmax(logs) or index.shape != ir.resized(x.shape, axis, 1):
        return None
    if not x.shape[axis] == math.prod(x.shape[axis:]) == logs.shape[-1]:
        return None
    (scores,) = logs.args
    best = ir.argmax(scores, -1)
    top, share = (ir.gather(each, best, -1) for each in (scores, ir.scan("softmax", scores, -1)))
    picked = ir.gather(scores, ir.reshape(index, top.shape), -1)
    return ir.reshape(picked - top + ir.elementwise("log", share), node.shape)


def _under_permute(node: Value) -> Value | None:
    """Take a softmax where its classes lie in memory, if that is along the last axis. PyTorch's losses move them."""
    (x,) = node.args
    if x.op != "permute" or x.attrs["order"][node.attrs["axis"]] != x.rank - 1:
        return None
    return ir.permute(ir.scan(node.op, x.args[0], -1), x.attrs["order"])


def _gather_under_permute(node: Value) -> Value | None:
    x, index = node.args
    if x.op != "permute" or index.shape != ir.resized(x.shape, node.attrs["axis"], 1):
        return None
    order = x.attrs["order"]
    return ir.permute(ir.gather(x.args[0], ir.permute(index, ir.inverse(order)), order[node.attrs["axis"]]), order)


class _OneHot(NamedTuple):
    """Zeros, but for `weight` at `label` along `axis`. Both have the tensor's shape, with that axis of size 1."""

    label: Value
    weight: Value
    axis: int


def _as_one_hot(x: Value) -> _OneHot | None:
    if x.op in ("permute", "reshape"):
        inner = _as_one_hot(x.args[0])
        return inner and _through_view(inner, x)
    if x.op != "mul" or x.args[0].op != "cast" or (test := x.args[0].args[0]).op != "equal":
        return None
    (numbers, index), weight = test.args, x.args[1]
    while numbers.op in ("permute", "reshape"):
        numbers = numbers.args[0]
    classes = numbers.size
    if numbers.op != "arange" or ir.is_batched(classes) or classes < MANY_CLASSES or classes not in test.args[0].shape:
        return None
    axis = test.args[0].shape.index(classes)
    if index.shape[axis] != 1 or weight.shape[axis] != 1:
        return None
    safe, shape = (
        ir.elementwise("minimum", ir.elementwise("maximum", index, 0), classes - 1),
        ir.resized(x.shape, axis, 1),
    )
    return _OneHot(ir.expand(safe, shape), ir.expand(weight * ir.elementwise("equal", safe, index), shape), axis)


def _through_view(hot: _OneHot, view: Value) -> _OneHot | None:
    if view.op == "permute":
        order = view.attrs["order"]
        return _OneHot(ir.permute(hot.label, order), ir.permute(hot.weight, order), order.index(hot.axis))
    before, classes = math.prod(hot.label.shape[: hot.axis]), view.args[0].shape[hot.axis]
    for axis, size in enumerate(view.shape):
        if size == classes and math.prod(view.shape[:axis]) == before:
            shape = ir.resized(view.shape, axis, 1)
            return _OneHot(ir.reshape(hot.label, shape), ir.reshape(hot.weight, shape), axis)
    return None


def _sum_of_one_hot(node: Value) -> Value | None:
    hot = _as_one_hot(node.args[0])
    return hot.weight if hot and node.attrs["axes"] == (hot.axis,) else None


def _one_hot_minus(node: Value) -> Value | None:
    hot, other = _as_one_hot(node.args[0]), node.args[1]
    if not hot or not node.args[0].shape == other.shape == node.shape:
        return None
    # The other term's layout is that of the scores, and so the one that the gradient's readers want.
    order = other.attrs["order"] if other.op == "permute" else tuple(range(node.rank))
    other, index, weight = (ir.permute(each, ir.inverse(order)) for each in (other, hot.label, hot.weight))
    negated = other.args[0] * -other.args[1] if other.op == "mul" else -other
    return ir.permute(ir.scatter(negated, index, weight, order[hot.axis], add=True), order)
