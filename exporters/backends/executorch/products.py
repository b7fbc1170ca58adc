"""Matrix products and convolutions in the forms that XNNPACK is quickest at.

XNNPACK reads the left matrix where it lies, which must be row by row, and copies the right one, from either layout,
into panels. So `a @ b` and `(bᵀ @ aᵀ)ᵀ` can differ much in cost. The products made here are `dense`, whose right side
is one matrix and which can add a bias and clamp, and `stacked`. Both say whether the right side is given `transposed`.

In an exported model the weights are constants. Such a weight is `packed` inside its delegate, where XNNPACK arranges it
once, on loading. Only a weight with one reader is packed, so that none is stored twice.
"""

import math
from dataclasses import replace

import numpy as np

from device_runtime.tensors import Array
from exporters import ir
from exporters.backends.executorch.convolution import channels_first, channels_last
from exporters.ir import Graph, Value
from exporters.ir.batch import size_at
from exporters.ir.spatial import Window
from exporters.lowering.rewrites import under_reshape

_PANEL = 8  # Columns that a phone's kernel computes at once, wanted or not.
_PRODUCTS_PER_COPY = 24  # Multiplications in the time that it takes to move one element.
_MANY_USES = 4
_FLAT = Window(size=1, kernel=1, stride=1, padding=0, dilation=1, count=1)


def arrange(graph: Graph, max_batch: int, *, is_repeated: bool = False) -> Graph:
    """Replace each `matmul` with its cheaper form. It is marked `turned` if all of its readers transpose it."""
    users = graph.users()

    def mark(node: Value, args: tuple[Value, ...]) -> Value:
        if node.op != "matmul":
            return node.with_args(args)
        if is_repeated:  # The loop has chosen the form.
            return _product(args[0], args[1], _is_transpose(args[1]))
        is_reused = len(users[node.args[1]]) >= _MANY_USES
        return replace(node, args=args, attrs={"turned": all(map(_is_transpose, users[node])), "reused": is_reused})

    return graph.map(mark).rewrite({"matmul": lambda node: _cheaper(node, max_batch)})


def _is_transpose(x: Value | None) -> bool:
    return x is not None and x.op == "permute" and x.attrs["order"] == (*range(x.rank - 2), x.rank - 1, x.rank - 2)


def _cheaper(node: Value, max_batch: int) -> Value:
    a, b = node.args
    if node.attrs["reused"]:  # A recurrent weight is worth transposing once, into the layout that copies quickest.
        return _product(a, b, transposed=False)
    turned, result = node.attrs["turned"], size_at(node.size, max_batch)
    other_a, other_b = ir.transpose(b), ir.transpose(a)
    direct = _cost(a, b, max_batch) + result * turned
    swapped = _cost(other_a, other_b, max_batch) + result * (not turned)
    if direct <= swapped or _is_stored(b):
        return _product(a, b, _is_transpose(b))
    return ir.transpose(_product(other_a, other_b, _is_transpose(other_b)))


def _cost(a: Value, b: Value, max_batch: int) -> float:
    """Estimate the time of `a @ b`, in units of one element moved."""
    rows = size_at(math.prod(a.shape[:-2] or b.shape[:-2]) * a.shape[-2], max_batch)
    depth, columns = size_at(a.shape[-1], max_batch), math.ceil(size_at(b.shape[-1], max_batch) / _PANEL) * _PANEL
    moved = size_at(a.size, max_batch) * (a.op == "permute") + size_at(math.prod(b.shape[:-1]), max_batch) * columns
    return moved + rows * depth * columns / _PRODUCTS_PER_COPY


def _is_stored(b: Value) -> bool:
    return b.rank == 2 and (b.args[0] if b.op == "permute" else b).op in ("constant", "quantized")


def _product(a: Value, b: Value, transposed: bool) -> Value:
    shape = (*(a.shape[:-2] or b.shape[:-2]), a.shape[-2], b.shape[-1])
    b = ir.transpose(b) if transposed else b
    if b.rank == 2:
        return Value("dense", (a, b), shape, "float32", {"transposed": transposed})
    a, b = (ir.reshape(x, (-1, *x.shape[-2:])) for x in (a, b))
    return ir.reshape(Value("stacked", (a, b), (b.shape[0], *shape[-2:]), "float32", {"transposed": transposed}), shape)


def fuse(graph: Graph) -> Graph:
    """Fold a bias and a ReLU into the product or the `filter` that they follow, where they cost nothing."""
    users = graph.users()

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        for index, arg in enumerate(args if node.op in ("add", "relu") else ()):
            old, product = under_reshape(node.args[index]), under_reshape(arg)
            is_private = len(users[old]) == len(users[node.args[index]]) == 1
            if product.op not in ("dense", "filter") or "limits" in product.attrs or not is_private:
                continue
            if node.op == "relu":
                return ir.reshape(replace(product, attrs=product.attrs | {"limits": (0, math.inf)}), node.shape)
            if len(product.args) == 2 and arg.shape == node.shape and (bias := _bias(args[1 - index], product)):
                return ir.reshape(replace(product, args=(*product.args, bias)), node.shape)
        return node.with_args(args)

    return graph.map(visit)


def _bias(x: Value, product: Value) -> Value | None:
    if not x.rank or not x.size == x.shape[-1] == product.shape[-1]:
        return None
    x, weight = ir.reshape(x, [-1]), product.args[1]
    if weight.op != "packed":
        return x
    if x.op != "constant" or weight.attrs["scale"] is not None:  # XNNPACK would scale the bias with int8 weights.
        return None
    return replace(x, op="packed", attrs=x.attrs | {"scale": None})


def _packed(data: Array, scale: Array | None = None) -> Value:
    return Value("packed", (), data.shape, "float32", {"data": data, "scale": scale})


def pack_filters(graph: Graph) -> Graph:
    """Give each convolution by a constant kernel to XNNPACK's own `filter`, which takes no other kind."""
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
    """Pack constant matrices, and remove every `quantized` node: what cannot be read as int8 is cast on each run."""
    users = graph.users()

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node.op == "quantized":
            return ir.widen(_levels(node)) * ir.constant(node.attrs["scale"])
        if node.op == "dense" and len(users[node.args[1]]) == 1 and (matrix := _matrix(node)):
            return replace(node, args=(args[0], matrix), attrs={"transposed": True})
        if node.op == "take" and node.attrs["axis"] == 0 and _is_scaled_by_row(table := node.args[0]):
            rows, scales = (ir.take(x, args[1], 0) for x in (_levels(table), ir.constant(table.attrs["scale"])))
            return ir.widen(rows) * scales
        return node.with_args(args)

    return graph.map(visit)


def _levels(weight: Value) -> Value:
    return ir.constant(weight.attrs["levels"], "int8")


def _is_scaled_by_row(weight: Value) -> bool:
    return weight.op == "quantized" and weight.rank == 2 and weight.attrs["scale"].shape == (weight.shape[0], 1)


def _matrix(dense: Value) -> Value | None:
    """Return the packed weight of `dense`, with a row for each output, or None if the weight is not a constant."""
    weight, turn = dense.args[1], np.asarray if dense.attrs["transposed"] else np.transpose
    if weight.op == "constant":
        return _packed(turn(weight.attrs["data"]))
    if weight.op == "quantized" and (scale := turn(weight.attrs["scale"])).shape == (dense.shape[-1], 1):
        return _packed(turn(weight.attrs["levels"]), scale.ravel())
    return None
