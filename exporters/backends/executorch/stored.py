"""Weights that are part of the program, as in an exported model.

A `packed` weight lies inside its delegate, where XNNPACK arranges it once, on loading. Only a weight with one reader
is packed, so that none is stored twice.
"""

from dataclasses import replace

import numpy as np

from device_runtime.tensors import Array
from exporters import ir
from exporters.backends.executorch.convolution import channels_first, channels_last
from exporters.ir import Graph, Value
from exporters.ir.spatial import Window

_FLAT = Window(size=1, kernel=1, stride=1, padding=0, dilation=1, count=1)


def _packed(data: Array, scale: Array | None = None) -> Value:
    return Value("packed", (), data.shape, "float32", {"data": data, "scale": scale})


def pack_filters(graph: Graph) -> Graph:
    """XNNPACK's own convolution, which takes only filters that never change."""
    users = graph.users()

    def conv(node: Value) -> Value | None:
        (x, weight), windows = node.args, node.attrs["windows"]
        if weight.op != "constant" or len(users.get(weight, ())) != 1 or len(windows) > 2:
            return None
        if any(window.padding < 0 or window.overhang <= -window.stride for window in windows):
            return None
        x, weight, shape = channels_last(x), channels_last(weight), channels_last(node).shape
        if len(windows) == 1:
            x, weight, windows = ir.unsqueeze(x, 1), ir.unsqueeze(weight, 1), (_FLAT, *windows)
        sizes = (x.shape[0], windows[0].count, windows[1].count, weight.shape[0])
        attrs = {"windows": windows, "groups": node.attrs["groups"]}
        result = Value("filter", (x, _packed(weight.attrs["data"])), sizes, "float32", attrs)
        return channels_first(ir.reshape(result, shape))

    return graph.rewrite({"conv": conv})


def pack_matrices(graph: Graph) -> Graph:
    """Also leaves no `quantized` node: what cannot be read as int8 is made float on each run."""
    users = graph.users()

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node.op == "quantized":
            return _real(_levels(node)) * ir.constant(node.attrs["scale"])
        if node.op == "dense" and len(users[node.args[1]]) == 1 and (matrix := _matrix(node)):
            return replace(node, args=(args[0], matrix), attrs={"transposed": True})
        if node.op == "take" and node.attrs["axis"] == 0 and _is_scaled_by_row(table := node.args[0]):
            rows, scales = (ir.take(x, args[1], 0) for x in (_levels(table), ir.constant(table.attrs["scale"])))
            return _real(rows) * scales
        return node.on(args)

    return graph.map(visit)


def _levels(weight: Value) -> Value:
    """The graph has no int8, and this one is only ever looked up or cast."""
    return Value("constant", (), weight.shape, "int8", {"data": weight.attrs["levels"]})  # type: ignore[arg-type]


def _real(levels: Value) -> Value:
    return Value("cast", (levels,), levels.shape, "float32")


def _is_scaled_by_row(weight: Value) -> bool:
    return weight.op == "quantized" and weight.rank == 2 and weight.attrs["scale"].shape == (weight.shape[0], 1)


def _matrix(dense: Value) -> Value | None:
    """With a row for each output."""
    weight, turn = dense.args[1], np.asarray if dense.attrs["transposed"] else np.transpose
    if weight.op == "constant":
        return _packed(turn(weight.attrs["data"]))
    if weight.op == "quantized" and (scale := turn(weight.attrs["scale"])).shape == (dense.shape[-1], 1):
        return _packed(turn(weight.attrs["levels"]), scale.ravel())
    return None
