"""Taking a softmax over many classes in slices, so that neither the scores nor their matrix is ever whole in memory.

Every value that has the classes for an axis becomes a list of slices. A reduction along that axis becomes a running
total, and the softmax's own is the online one of Milakov and Gimelshein (2018). Whatever else reads such a value gets
the slices joined again, so the result is right for any loss, and small for a cross-entropy.

A slice takes its first class as an input, and not as a constant, so that one program serves them all.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from device_runtime.bundle.manifest import Slot
from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.graph import topological_order
from exporters.ir.value import ELEMENTWISE
from exporters.staging.costs import VIEWS, bytes_of
from exporters.tracing.step import Trace

_SOFTMAXES = ("log_softmax", "softmax")
_REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}
_MAX_SLICES = 64
_LEAST_WIDTH = 32
_LOWEST = -3e38  # This stands for the maximum of nothing, since a masked slice would subtract infinity from itself.


class Sliced(NamedTuple):
    trace: Trace
    landmarks: tuple[Value, ...] = ()
    """The running totals of the forward pass, slice after slice, which is the order to compute them in."""


def slice_classes(trace: Trace, rows: int, limit: int) -> Sliced:
    """Slice the largest softmax of a product, if its scores or their matrix take over twice `limit` bytes."""
    found = [(_size(node, rows), node) for node in trace.graph.nodes() if node.op in _SOFTMAXES]
    size, softmax = max(found, key=lambda pair: pair[0], default=(0, None))
    if softmax is None or size <= 2 * limit:
        return Sliced(trace)
    classes, count = softmax.shape[softmax.attrs["axis"]], min(math.ceil(size / limit), _MAX_SLICES)
    width = math.ceil(classes / count / _LEAST_WIDTH) * _LEAST_WIDTH
    return _Slicer(trace, classes, width).sliced() if width < classes else Sliced(trace)


def _size(softmax: Value, rows: int) -> int:
    """Return the bytes of a softmax's scores or of the matrix that makes them, or 0 if no plain matrix does."""
    classes, scores = softmax.shape[softmax.attrs["axis"]], softmax
    while not ir.is_batched(classes) and (wide := [x for x in scores.args if x.is_batched and classes in x.shape]):
        scores = wide[0]
        if scores.op == "matmul" and not scores.args[1].is_batched and scores.shape[-1] == classes:
            return max(bytes_of(scores, rows), 4 * scores.args[1].size)
        if scores.op not in ELEMENTWISE | VIEWS | {"narrow"}:
            break
    return 0


class _Slicer:
    def __init__(self, trace: Trace, classes: int, width: int) -> None:
        self._trace, self._classes = trace, classes
        self._starts = {ir.placeholder(f"state.slice.{at}", (), "int64"): at for at in range(0, classes, width)}
        self._indices = [ir.arange(min(width, classes - at)) + start for start, at in self._starts.items()]
        outputs = zip(trace.outputs, trace.graph.outputs, strict=True)
        self._forward = set(topological_order(x for slot, x in outputs if slot.role in ("loss", "prediction")))
        self._wholes: dict[Value, Value] = {}
        self._slices: dict[Value, list[Value]] = {}
        self._logits: dict[Value, tuple[list[Value], Value]] = {}
        """For log-probabilities, the slices of their scores, and what the softmax subtracts from those."""
        self._landmarks: list[list[Value]] = [[] for _ in self._starts]

    def sliced(self) -> Sliced:
        for node in self._trace.graph.nodes():
            if slices := self._split(node):
                self._slices[node], self._wholes[node] = slices, ir.concat(slices, self._axis(node))
            else:
                self._wholes[node] = self._reduced(node) or node.with_args(tuple(self._wholes[x] for x in node.args))
        outputs = [self._wholes[output] for output in self._trace.graph.outputs]
        needed = set(topological_order(outputs))
        landmarks = [value for totals in self._landmarks for value in totals if value in needed]
        merged = Graph((), (*outputs, *landmarks)).deduplicate().outputs
        starts = [
            Slot(role="state", name=f"slice.{at}", shape=(), dtype="int64", initial=at) for at in self._starts.values()
        ]
        graph = Graph((*self._trace.graph.inputs, *self._starts), merged[: len(outputs)])
        return Sliced(Trace(graph, (*self._trace.inputs, *starts), self._trace.outputs), merged[len(outputs) :])

    def _axis(self, value: Value) -> int:
        """Return the axis of the classes, or -1 unless the value has exactly one of their size."""
        return value.shape.index(self._classes) if value.shape.count(self._classes) == 1 else -1

    def _of(self, value: Value, axis: int) -> list[Value]:
        """Return the slices of a value along an axis. One that is broadcast along it serves them all."""
        if value.shape[axis] == 1:
            return [self._wholes[value]] * len(self._starts)
        if value in self._slices:
            return self._slices[value]
        return [_rows_of(self._wholes[value], index, axis % value.rank) for index in self._indices]

    def _split(self, node: Value) -> list[Value] | None:
        """Return a node's slices, if it has the classes for an axis and treats each of them apart."""
        axis, x = self._axis(node), next(iter(node.args), node)
        is_gradient = node.op in ("matmul", "sum") and any(arg.is_batched and arg in self._slices for arg in node.args)
        if axis < 0 or not (node.is_batched or is_gradient):
            return None
        if node.op in _SOFTMAXES and node.attrs["axis"] == axis:
            return self._softmax(node, axis)
        if node.op == "matmul" and axis >= node.rank - 2:
            side = axis - node.rank + 2
            args = [[self._wholes[arg]] * len(self._starts) for arg in node.args]
            args[side] = self._of(node.args[side], axis - node.rank)
        elif node.op in ("permute", "reshape") and _keeps_axis(node, axis, self._axis(x)):
            args = [self._of(x, self._axis(x))]
            if x in self._logits:
                scores, shift = self._logits[x]
                self._logits[node] = [_like(node, axis, each) for each in scores], _like(node, axis, shift)
        elif node.op in {*ELEMENTWISE, *_REDUCTIONS, "expand"} or _moves_other_axes(node, axis):
            args = [self._of(arg, axis) for arg in node.args]
        else:
            return None
        shapes = (ir.resized(node.shape, axis, index.size) for index in self._indices)
        return [replace(node, args=tuple(each), shape=shape) for shape, *each in zip(shapes, *args, strict=True)]

    def _softmax(self, node: Value, axis: int) -> list[Value]:
        scores, exp = self._of(node.args[0], axis), partial(ir.elementwise, "exp")
        top, total = ir.constant(_LOWEST), ir.constant(0.0)
        for each, landmarks in zip(scores, self._landmarks, strict=True):
            before, top = top, ir.elementwise("maximum", top, ir.reduce("max", each, [axis]))
            total = total * exp(before - top) + ir.total(exp(each - top), [axis])
            landmarks += [total] if node in self._forward else []
        shift = top + ir.elementwise("log", total)
        if node.op == "softmax":
            return [exp(each - shift) for each in scores]
        self._logits[node] = scores, shift
        return [each - shift for each in scores]

    def _reduced(self, node: Value) -> Value | None:
        """Return a node that does away with the classes' axis, as a running total over the slices."""
        if node.op == "matmul" and node.args[0].shape[-1] == self._classes and self._slices.keys() & set(node.args):
            return self._running(
                node, "add", list(map(ir.matmul, self._of(node.args[0], -1), self._of(node.args[1], -2)))
            )
        x = next(iter(node.args), node)
        if x not in self._slices or (axis := self._axis(x)) not in node.attrs.get("axes", [node.attrs.get("axis")]):
            return None
        # Log-probabilities are reduced as scores, and shifted afterwards, so that one pass over the slices does all.
        scores, shift = self._logits.get(x, (self._slices[x], None))
        if node.op == "gather" and (index := self._wholes[node.args[1]]).shape == ir.resized(x.shape, axis, 1):
            return self._picked(node, scores, index, axis) - (shift or 0)
        if node.op == "argmax":
            return self._best(node, scores, axis)
        if node.op == "sum":
            along = self._closed_sum(x, axis) or self._running(node, "add", [ir.total(s, [axis]) for s in scores])
            return ir.total(along - shift * self._classes if shift else along, node.attrs["axes"])
        if node.op in _REDUCTIONS:
            parts = [ir.reduce(node.op, each, node.attrs["axes"]) for each in self._slices[x]]
            return self._running(node, _REDUCTIONS[node.op], parts)
        return None

    def _running(self, node: Value, op: str, parts: Sequence[Value]) -> Value:
        """Join the slices' results in the order in which they are made. The backward pass begins with the last."""
        order = range(len(parts)) if node in self._forward else range(len(parts))[::-1]
        return self._fold(node, order, lambda total, at: ir.elementwise(op, total, parts[at]) if total else parts[at])

    def _fold(self, node: Value, order: range, step: Callable[[Value | None, int], Value]) -> Value:
        total = None
        for at in order:
            total = step(total, at)
            self._landmarks[at] += [total] if node in self._forward else []
        assert total
        return total

    def _picked(self, node: Value, scores: Sequence[Value], index: Value, axis: int) -> Value:
        """Read one score for each index. The last slice that does not begin beyond it is the one that holds it."""
        starts = list(self._starts)

        def step(picked: Value | None, at: int) -> Value:
            place = index - starts[at]
            inside = ir.elementwise("minimum", ir.elementwise("maximum", place, 0), scores[at].shape[axis] - 1)
            return ir.where(place >= 0, ir.gather(scores[at], inside, axis), picked or 0)

        return self._fold(node, range(len(starts)), step)

    def _best(self, node: Value, scores: Sequence[Value], axis: int) -> Value:
        starts, tops = list(self._starts), [ir.constant(-math.inf)]

        def step(best: Value | None, at: int) -> Value:
            tops.append(ir.elementwise("maximum", tops[-1], ir.reduce("max", scores[at], [axis])))
            return ir.where(tops[-1] > tops[-2], ir.argmax(scores[at], axis) + starts[at], best or 0)

        return self._fold(node, range(len(starts)), step)

    def _closed_sum(self, x: Value, axis: int) -> Value | None:
        """Sum weighted one-hot rows without making them. A softmax's gradient needs that sum before its first slice."""
        if x.shape[axis] == 1:
            return self._wholes[x] * self._classes
        if x not in self._slices:
            return None
        if x.op in ("permute", "reshape"):
            inner = self._closed_sum(x.args[0], self._axis(x.args[0]))
            return inner and _like(x, axis, inner)
        total, (first, second) = None, sorted((x.args[0], x.args[-1]), key=lambda arg: arg.shape[axis % arg.rank] != 1)
        if x.op in ("cast", "expand") and x.dtype == "float32":
            total = self._closed_sum(first, axis)
        elif x.op == "add" and (one := self._closed_sum(first, axis)) and (other := self._closed_sum(second, axis)):
            total = one + other
        elif x.op == "mul" and first.shape[axis] == 1 and (other := self._closed_sum(second, axis)):
            total = self._wholes[first] * other
        elif x.op == "equal" and first.shape[axis] == 1 and first.dtype == "int64" and _counts_classes(second, axis):
            total = ir.elementwise("and", self._wholes[first] >= 0, self._wholes[first] < self._classes)
        return total and ir.expand(ir.cast(total, "float32"), ir.resized(x.shape, axis, 1))


def _counts_classes(x: Value, axis: int) -> bool:
    return x.size == x.shape[axis] and (
        _counts_classes(x.args[0], _long_axis(x)) if x.op in VIEWS else x.op == "arange"
    )


def _long_axis(view: Value) -> int:
    return max(range(view.args[0].rank), key=view.args[0].shape.__getitem__)


def _rows_of(x: Value, index: Value, axis: int) -> Value:
    """Take slices of `x` from beneath any view, so that the rest of a weight is neither turned nor widened."""
    if x.op == "arange":
        return index
    inner = x.args[0].shape.index(x.shape[axis]) if x.op in VIEWS and x.shape[axis] in x.args[0].shape else -1
    if x.op == "permute":
        return ir.permute(_rows_of(x.args[0], index, x.attrs["order"][axis]), x.attrs["order"])
    if x.op == "reshape" and _keeps_axis(x, axis, inner):
        return _like(x, axis, _rows_of(x.args[0], index, inner))
    return ir.take(x, index, axis)


def _keeps_axis(view: Value, axis: int, inner: int) -> bool:
    """Whether a view's `axis` is the axis `inner` of its argument."""
    return inner >= 0 and (
        view.op == "permute" or math.prod(view.shape[:axis]) == math.prod(view.args[0].shape[:inner])
    )


def _like(view: Value, axis: int, x: Value) -> Value:
    """Apply a permute or a reshape to `x`, which differs from the view's own argument in the size of one axis."""
    return (
        ir.permute(x, view.attrs["order"]) if view.op == "permute" else ir.reshape(x, ir.resized(view.shape, axis, -1))
    )


def _moves_other_axes(node: Value, axis: int) -> bool:
    if node.op == "pad":
        return node.attrs["widths"][axis] == (0, 0)
    return node.op in ("concat", "narrow") and node.attrs["axis"] != axis
