"""Calls of the runtime's own kernels, for integers, booleans and whatever else XNNPACK cannot do."""

from typing import Any, NamedTuple

from exporters.ir import Value


class Size(NamedTuple):
    """An integer argument that may depend on the batch."""

    size: int


class Indices(NamedTuple):
    """The argument that ATen calls `Tensor?[]`."""

    rows: Value


_SAME = "abs ceil cos erf exp floor log maximum minimum mul neg relu round sigmoid sign sin sqrt tanh"
_PLAIN = {op: f"{op}.out" for op in _SAME.split()} | {op: f"logical_{op}.out" for op in ("and", "not", "or")}
_PLAIN |= {"equal": "eq.Tensor_out", "less": "lt.Tensor_out", "less_equal": "le.Tensor_out"}
_PLAIN |= {"pow": "pow.Tensor_Tensor_out", "where": "where.self_out"}


def call(node: Value) -> tuple[Any, ...]:
    """The ATen operator that computes `node`, and then its arguments, but for `out`."""
    args, attrs = node.args, node.attrs
    match node.op:
        case op if op in _PLAIN:
            return _PLAIN[op], *args
        case "add" | "sub":
            return f"{node.op}.out", *args, 1
        case "div":
            return ("div.out", *args) if node.dtype == "float32" else ("div.out_mode", *args, "trunc")
        case "cast":
            return "_to_copy.out", *args, False, None
        case "count":
            return "full.out", [], Size(attrs["size"])
        case "arange":
            return "arange.out", Size(node.size)
        case "full":
            return "full.out", [*map(Size, node.shape)], attrs["fill"]
        case "sum":
            return "sum.IntList_out", *args, [*attrs["axes"]], True, None
        case "max" | "min":
            return f"a{node.op}.out", *args, [*attrs["axes"]], True
        case "argmax":
            return "argmax.out", *args, attrs["axis"], True
        case "cumsum":
            return "cumsum.out", *args, attrs["axis"], None
        case "softmax" | "log_softmax":
            return f"_{node.op}.out", *args, attrs["axis"], False
    return _movement(node)


def _movement(node: Value) -> tuple[Any, ...]:
    (x, *others), attrs = node.args, node.attrs
    match node.op:
        case "copy":
            return "clone.out", x, None
        case "permute":
            return "permute_copy.out", x, [*attrs["order"]]
        case "expand":
            return "expand_copy.out", x, [*map(Size, node.shape)], False
        case "narrow":
            axis, start, step = attrs["axis"], attrs["start"], attrs["step"]
            return "slice_copy.Tensor_out", x, axis, start, start + (node.shape[axis] - 1) * step + 1, step
        case "concat":
            return "cat.out", [x, *others], attrs["axis"]
        case "pad":
            widths = [width for pair in reversed(attrs["widths"]) for width in pair]
            return "constant_pad_nd.out", x, widths, attrs["fill"] if node.dtype == "float32" else int(attrs["fill"])
        case "take":
            return "index_select.out", x, attrs["axis"], *others
        case "gather":
            return "gather.out", x, attrs["axis"], *others, False
        case "scatter":
            return "scatter_add.out" if attrs["add"] else "scatter.src_out", x, attrs["axis"], *others
        case "add_rows":
            return "index_put.out", x, Indices(others[0]), others[1], True
    raise AssertionError(f"{node.op} was not lowered")
