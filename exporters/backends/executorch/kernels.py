"""The kernel that computes each node: an XNNPACK delegate if there is one, or else one of the portable kernels.

A delegate is a graph of one operation. The runtime passes the real shapes on each call, so it serves any batch size.
The portable kernels are the runtime's own, and take integers, booleans and whatever else XNNPACK cannot.
"""

from typing import Any, NamedTuple

from exporters.backends.executorch.container import Delegate, Table, union
from exporters.ir import Value, is_free
from exporters.ir.batch import shape_at

_MAX_RANK = 6
_MAX_PARTS = 5  # XNNPACK concatenates at most this many tensors.

# XNNPACK has a logarithm too, but on some processors it gives 88 for infinity and NaN, which would hide a divergence.
_UNARY = {op: op.capitalize() for op in ("abs", "cos", "exp", "floor", "sigmoid", "sin", "tanh")}
_UNARY |= {"ceil": "Ceiling", "clamp": "Clamp", "neg": "Negate", "sqrt": "SquareRoot"}
_BINARY = {op: op.capitalize() for op in ("add", "div", "maximum", "minimum")}
_BINARY |= {"mul": "Multiply", "prelu": "PReLU", "sub": "Subtract"}

XNNPACK_IN_PLACE = frozenset(_UNARY | _BINARY)
"""The operations that may write over an argument that is as large as their result."""

_NO_VALUE = 2**32 - 1
_INPUT, _OUTPUT = 1, 2
_TRANSPOSE = 1
_SAME = "abs ceil cos erf exp floor log maximum minimum mul neg relu round sigmoid sign sin sqrt tanh"
_PORTABLE = {op: f"{op}.out" for op in _SAME.split()} | {op: f"logical_{op}.out" for op in ("and", "not", "or")}
_PORTABLE |= {"equal": "eq.Tensor_out", "less": "lt.Tensor_out", "less_equal": "le.Tensor_out"}
_PORTABLE |= {"pow": "pow.Tensor_Tensor_out", "where": "where.self_out"}


def xnnpack_delegate(node: Value, max_batch: int) -> tuple[Delegate, list[Value]] | None:
    """Return the delegate for `node` and the arguments to call it with, or None if XNNPACK cannot compute it."""
    tensors = (*node.args, node)
    if any(each.dtype != "float32" or each.rank > _MAX_RANK or not each.size for each in tensors):
        return None
    if not (operation := _operation(node)):
        return None
    kind, fields = operation
    passed = list(dict.fromkeys(arg for arg in node.args if arg.op != "packed"))
    constants: list[bytes] = []
    ids = {value: index for index, value in enumerate(dict.fromkeys(tensors))}
    values = [
        _packed(value, index, constants)
        if value.op == "packed"
        else _external(value, index, [*passed, node].index(value), max_batch, value is node)
        for value, index in ids.items()
    ]
    fields = {name: ids[field] if isinstance(field, Value) else field for name, field in fields.items()}
    xnode = union("xnode_union", f"XNN{kind}", output_id=ids[node], **fields)
    if limits := node.attrs.get("limits"):
        xnode["output_min_max"] = {"output_min": str(limits[0]), "output_max": str(limits[1])}
    graph = {"version": "0", "xnodes": [xnode], "xvalues": values, "num_externs": len(passed) + 1}
    graph |= {"input_ids": [ids[value] for value in passed], "output_ids": [ids[node]]}
    return Delegate(graph, constants), passed


def _operation(node: Value) -> tuple[str, Table] | None:
    args, attrs = node.args, node.attrs
    numbered = {f"input{number}_id": arg for number, arg in enumerate(args, 1)}
    match node.op:
        case op if op in _UNARY:
            return _UNARY[op], {"input_id": args[0]}
        case op if op in _BINARY:
            return _BINARY[op], numbered
        case "softmax" if attrs["axis"] == node.rank - 1:
            return "Softmax", {"input_id": args[0]}
        case "dense":
            return "FullyConnected", _layer(node) | {"flags": 0 if attrs["transposed"] else _TRANSPOSE}
        case "filter":
            return "Conv2d", _layer(node) | _geometry(node)
        case "stacked":
            return "BatchMatrixMultiply", numbered | {"flags": _TRANSPOSE if attrs["transposed"] else 0}
        case "permute":
            return "StaticTranspose", {"input_id": args[0], "num_dims": node.rank, "perm": attrs["order"]}
        case "concat" if len(args) <= _MAX_PARTS:
            return f"Concatenate{len(args)}", numbered | {"axis": attrs["axis"]}
        case "narrow" if attrs["step"] == 1 and not is_free(attrs["start"], node.shape[attrs["axis"]]):
            offsets, sizes = [0] * node.rank, [0] * node.rank  # A size of 0 stands for the whole axis.
            offsets[attrs["axis"]], sizes[attrs["axis"]] = attrs["start"], node.shape[attrs["axis"]]
            return "StaticSlice", {"input_id": args[0], "num_dims": node.rank, "offsets": offsets, "sizes": sizes}
        case "pad":
            before, after = zip(*attrs["widths"], strict=True)
            widths = {"pre_paddings": before, "post_paddings": after}
            return "StaticConstantPad", widths | {"input_id": args[0], "padding_value": str(float(attrs["fill"]))}
    return None


def _layer(node: Value) -> Table:
    x, weight, *bias = node.args
    return {"input1_id": x, "filter_id": weight, "bias_id": bias[0] if bias else _NO_VALUE}


def _geometry(node: Value) -> Table:
    groups, (outputs, *_, inputs) = node.attrs["groups"], node.args[1].shape
    table = {"groups": groups, "group_input_channels": inputs, "group_output_channels": outputs // groups}
    sides = ("height", "top", "bottom"), ("width", "left", "right")
    for window, (side, before, after) in zip(node.attrs["windows"], sides, strict=True):
        table |= {f"padding_{before}": window.padding, f"padding_{after}": window.end_padding}
        table |= {f"kernel_{side}": window.kernel, f"subsampling_{side}": window.stride}
        table |= {f"dilation_{side}": window.dilation}
    return table


def _tensor(shape: tuple[int, ...], index: int, datatype: str = "fp32", **fields: Any) -> Table:
    return {"datatype": f"xnn_datatype_{datatype}", "num_dims": len(shape), "dims": shape, "id_out": index, **fields}


def _external(value: Value, index: int, position: int, max_batch: int, is_output: bool) -> Table:
    flags = _OUTPUT if is_output else _INPUT
    tensor = _tensor(shape_at(value.shape, max_batch), index, external_id=position, flags=flags)
    return union("xvalue_union", "XNNTensorValue", **tensor)


def _packed(value: Value, index: int, constants: list[bytes]) -> Table:
    data, scale = value.attrs["data"], value.attrs["scale"]
    constants.append(data.tobytes())
    place: Table = {"external_id": _NO_VALUE, "constant_buffer_idx": len(constants)}
    if scale is None:
        return union("xvalue_union", "XNNTensorValue", **_tensor(value.shape, index, **place))
    parameters = union("quant_params", "PerChannelQuant", scale=scale.tolist(), channel_dim=0)
    tensor = _tensor(value.shape, index, "qcint8", **place)
    return union("xvalue_union", "XNNQuantizedTensorValue", tensor_value=tensor, **parameters)


class Size(NamedTuple):
    """An integer argument that may depend on the batch size or on a free length."""

    size: int


class Indices(NamedTuple):
    """The argument that ATen calls `Tensor?[]`."""

    rows: Value


def portable_call(node: Value) -> tuple[Any, ...]:
    """Return the name of the ATen operator that computes `node`, followed by its arguments other than `out`."""
    args, attrs = node.args, node.attrs
    match node.op:
        case op if op in _PORTABLE:
            return _PORTABLE[op], *args
        case "add" | "sub":
            return f"{node.op}.out", *args, 1
        case "div":
            return ("div.out_mode", *args, "trunc") if node.dtype == "int64" else ("div.out", *args)
        case "cast" | "widen":
            return "_to_copy.out", *args, False, None
        case "count":
            return "full.out", [], Size(attrs["size"])
        case "arange" | "measure":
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
        case "copy":
            return "clone.out", *args, None
        case "permute":
            return "permute_copy.out", *args, [*attrs["order"]]
        case "expand":
            return "expand_copy.out", *args, [*map(Size, node.shape)], False
        case "narrow":
            axis, start, step = attrs["axis"], attrs["start"], attrs["step"]
            stop = start + (node.shape[axis] - 1) * step + 1
            return "slice_copy.Tensor_out", *args, axis, Size(start), Size(stop), Size(step)
        case "concat":
            return "cat.out", [*args], attrs["axis"]
        case "pad":
            widths = [width for pair in reversed(attrs["widths"]) for width in pair]
            fill = attrs["fill"] if node.dtype == "float32" else int(attrs["fill"])
            return "constant_pad_nd.out", *args, widths, fill
        case "take":
            return "index_select.out", args[0], attrs["axis"], args[1]
        case "gather":
            return "gather.out", args[0], attrs["axis"], args[1], False
        case "scatter":
            return "scatter_add.out" if attrs["add"] else "scatter.src_out", args[0], attrs["axis"], *args[1:]
        case "add_rows":
            return "index_put.out", args[0], Indices(args[1]), args[2], True
    raise AssertionError(f"{node.op} was not lowered")
