"""Chains of elementwise operations as single operators, since each operator is a pass over memory.

Transposes are settled by now, so these rules build nodes directly, where the functions of `ir` would move them.
"""

import math

from exporters import ir
from exporters.ir import Graph, Value, spatial
from exporters.ir.batch import size_at
from exporters.ir.spatial import Window
from exporters.lowering.rewrites import as_clamp, mark_tests_of_data, under_reshape, view

_LONG_RUN = 128  # Elements. To start a run of memory takes as long as to pass over this many.
_LARGE = 1 << 14  # Elements. Under this, another node costs more than it saves.
_STEEP = 3e38  # Only a subnormal falls short of 1 when it is multiplied by this.


def apply(graph: Graph, rows: int) -> Graph:
    graph = mark_tests_of_data(graph)
    users = graph.users()

    def visit(old: Value, args: tuple[Value, ...]) -> Value:
        node = old.with_args(args)
        if node.dtype != "float32" or not args:
            return node
        # An argument that something else reads must be computed anyway.
        is_sole_reader = len(users[old.args[0]]) == 1
        fused = _step(args[0]) if node.op == "cast" else _with_first_argument(node, rows) if is_sole_reader else None
        return fused or _in_long_runs(node, rows) or node

    return graph.map(visit).deduplicate()


def _with_first_argument(node: Value, rows: int) -> Value | None:
    match node.op, node.args[0].op:
        case "add", "mul":
            return _affine(node, rows)
        case "minimum", "maximum":
            return _clamp(node)
        case "relu", _:
            return _activation("relu", node.args[0])
    return None


def _ramp(x: Value, slope: float, offset: float) -> Value:
    """Make `clamp(slope * x + offset, 0, 1)`."""
    return Value("ramp", (x,), x.shape, x.dtype, {"alpha": slope, "beta": offset})


def _step(test: Value) -> Value | None:
    """Give the mask of an activation's gradient as ones and zeros, with ramps too steep for a float to land on."""
    if any(each.attrs.get("exact") for each in (test, *test.args)):
        return None
    if test.op == "and" and all(each.op == "less" for each in test.args):
        (low, x), (same, high) = (each.args for each in test.args)
        above, below = _beyond(x, low, 1), _beyond(x, high, -1)
        return Value("mul", (above, below), x.shape, x.dtype) if x is same and above and below else None
    if test.op == "less" and ir.constant_scalar(test.args[0]) == 0:
        return _beyond(test.args[1], test.args[0], 1)
    return _beyond(test.args[0], test.args[1], -1) if test.op == "less" and test.args[0].op == "abs" else None


def _beyond(x: Value, limit: Value, side: int) -> Value | None:
    """Return 1 where `x` is strictly on that side of a constant, and 0 elsewhere."""
    bound = ir.constant_scalar(limit)
    if x.dtype != "float32" or limit.size != 1 or bound is None or not (bound == 0 or 1e-20 < abs(bound) < 1e20):
        return None
    slope = side * (2.0 ** (26 - math.frexp(bound)[1]) if bound else _STEEP)  # A power of two rounds nothing.
    return _ramp(x, slope, -slope * bound)


def _clamp(node: Value) -> Value | None:
    if not (clamped := as_clamp(node)):
        return None
    x, limits = clamped
    if limits == (0, 1) and x.op == "add" and x.args[0].op == "mul":
        (source, slope), offset = x.args[0].args, ir.constant_scalar(x.args[1])
        if (factor := ir.constant_scalar(slope)) is not None and offset is not None and source.shape == x.shape:
            return _ramp(source, factor, offset)
    return _activation("clamp", x, limits=limits)


def _activation(op: str, x: Value, **attrs: tuple[float, float]) -> Value:
    """Apply an activation before a reshape, where ONNX Runtime can fuse it into the `Conv` that gave its argument."""
    source = under_reshape(x) if under_reshape(x).op == "add" else x
    return view(Value(op, (source,), source.shape, x.dtype, attrs), x.shape)


def _affine(node: Value, rows: int) -> Value | None:
    """Scale and shift each channel, as a BatchNorm does, by a `Conv` with one tap and a group for each channel."""
    (x, scale), shift = node.args[0].args, node.args[1]
    axes = [axis for axis, size in enumerate(scale.shape) if size != 1]
    if len(axes) != 1 or scale.is_batched or scale.shape != shift.shape or x.shape != node.shape:
        return None
    channels, run = scale.size, math.prod(x.shape[axes[0] + 1 :])
    if size_at(run, rows) < _LONG_RUN or size_at(x.size, rows) < _LARGE:
        return None
    lines, kernel = view(x, (math.prod(x.shape[: axes[0]]), channels, run)), view(scale, (channels, 1, 1))
    scaled = spatial.conv(lines, kernel, (Window(run, 1, 1, 0, 1, run),), channels)
    return view(Value("add", (scaled, view(shift, (1, channels, 1))), scaled.shape, x.dtype), node.shape)


def _in_long_runs(node: Value, rows: int) -> Value | None:
    """Repeat a small operand that varies with the example, which would be broadcast a batch's length at a time."""
    if node.op not in ("add", "sub", "mul", "div") or node.rank < 4 or size_at(node.size, rows) < _LARGE:
        return None

    def repeated(x: Value) -> Value:
        if x.shape[-3:] != (1, 1, ir.BATCH) or 1 in node.shape[-3:] or rows >= _LONG_RUN:
            return x
        return Value("expand", (x,), (*x.shape[:-2], *node.shape[-2:]), x.dtype)

    return node.with_args(tuple(map(repeated, node.args)))
