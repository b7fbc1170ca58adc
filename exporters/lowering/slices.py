"""Joining the gradients of a tensor's slices, such as attention's queries, keys and values, or a rotation's halves.

Autograd pads each slice's gradient with zeros to the whole size, and adds them up. Side by side they need one pass.
"""

from typing import NamedTuple

from exporters import ir
from exporters.ir import Graph, Value


def join(graph: Graph) -> Graph:
    if all(node.op != "pad" for node in graph.nodes()):
        return graph
    graph = graph.rewrite({"add": _sum})
    users = graph.users()

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        is_only_reader = node.op == "permute" and len(users[node.args[0]]) == 1
        return (is_only_reader and _moved_before_joining(node.with_args(args))) or node.with_args(args)

    return graph.map(visit)


class _Slice(NamedTuple):
    """A tensor that is zero but for `part`, which lies at `start` along `axis`."""

    part: Value
    axis: int
    start: int

    @property
    def end(self) -> int:
        return self.start + self.part.shape[self.axis]


def _as_slice(x: Value) -> _Slice | None:
    if x.op == "permute" and (inner := _as_slice(x.args[0])):
        order = x.attrs["order"]
        return _Slice(ir.permute(inner.part, order), order.index(inner.axis), inner.start)
    if x.op != "pad" or x.attrs["fill"] != 0:
        return None
    axis, *others = (axis for axis, widths in enumerate(x.attrs["widths"]) if any(widths))
    return None if others or ir.is_free(x.shape[axis]) else _Slice(x.args[0], axis, x.attrs["widths"][axis][0])


def _sum(node: Value) -> Value | None:
    """Join two terms of a sum, which may have a third between them."""
    earlier, last = node.args
    if joined := _joined(earlier, last):
        return joined
    terms = _terms(earlier)
    for term, other in zip(terms, reversed(terms), strict=True):
        if joined := _joined(term, last):
            return other + joined
    return None


def _terms(x: Value) -> list[Value]:
    if x.op == "permute":
        return [ir.permute(each, x.attrs["order"]) for each in _terms(x.args[0])]
    return list(x.args) if x.op == "add" else []


def _joined(a: Value, b: Value) -> Value | None:
    if a.shape != b.shape or not (one := _as_slice(a)) or not (other := _as_slice(b)):
        return None
    first, second = sorted((one, other), key=lambda each: each.start)
    if first.axis != second.axis or first.end != second.start:
        return None
    parts = [piece for each in (first, second) for piece in _pieces(each.part, first.axis)]
    return ir.spread(ir.concat(parts, first.axis), first.axis, first.start, a.shape[first.axis])


def _pieces(x: Value, axis: int) -> list[Value]:
    """Return what `x` was joined from along this axis, so that nothing is copied twice."""
    if x.op == "permute":
        return [ir.permute(each, x.attrs["order"]) for each in _pieces(x.args[0], x.attrs["order"][axis])]
    return list(x.args) if x.op == "concat" and x.attrs["axis"] == axis else [x]


def _moved_before_joining(node: Value) -> Value | None:
    """Permute the parts instead of the whole, if that merges with a permute that one of them has already."""
    (whole,), order = node.args, node.attrs["order"]
    if whole.op != "concat" or all(part.op != "permute" for part in whole.args):
        return None
    parts = tuple(ir.permute(part, order) for part in whole.args)
    return Value("concat", parts, node.shape, node.dtype, {"axis": order.index(whole.attrs["axis"])})
