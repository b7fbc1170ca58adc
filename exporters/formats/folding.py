"""Optimising a trained model's graph for export: constant folding, BatchNorm folding, and int8 weights.

Weights stay inputs of the graph throughout, beside their arrays, so that `quantize` can tell them from other constants.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from device_runtime.tensors import Array
from exporters import ir
from exporters.formats.interpreter import interpret
from exporters.ir import Graph, Value
from exporters.lowering.widening import spell_out

Users = Mapping[Value, list[Value | None]]

_SMALL = 1024  # Elements. Storing this many costs about as much as the nodes that would compute them.
_LEVELS = 127
_SHORTEST_CHANNEL = 2  # A scale takes the room of four levels.


def _constant(weight: Value, array: Array) -> Value:
    return ir.constant(array, weight.dtype)


@dataclass(frozen=True)
class WeightedGraph:
    """A graph and the arrays of the weights that it reads. Its `inputs` are only those that an app gives."""

    graph: Graph
    weights: dict[Value, Array]

    def bound(self, store: Callable[[Value, Array], Value] = _constant) -> Graph:
        """Return the graph with each weight as the constant that `store` makes of it."""
        return spell_out(self.graph).substitute({value: store(value, array) for value, array in self.weights.items()})


def fold(model: WeightedGraph) -> WeightedGraph:
    """Do once, at export, whatever depends on the weights alone."""
    return _absorb_scales(_precompute(model))


def _precompute(model: WeightedGraph) -> WeightedGraph:
    """Compute transposes, merged adapters, a BatchNorm's scale and the like, unless that would enlarge the file."""
    users, weights = model.graph.users(), dict(model.weights)
    stored: dict[Value, int] = {}  # For each node that is the same on every run, the largest tensor that it reads.
    learnt = set(weights)
    for node in users:
        if node in weights or node.op == "constant":
            stored[node] = node.size
        elif not _varies(node) and node.op != "widen" and all(arg in stored for arg in node.args):
            stored[node] = max((stored[arg] for arg in node.args), default=0)
            if not learnt.isdisjoint(node.args):
                learnt.add(node)
    foldable = {
        node
        for node, size in stored.items()
        if node.op != "expand" and node.size <= max(size, _SMALL) and not _is_second_view(node, weights, users)
    }
    last = [node for node in users if node in foldable and node.args and not foldable.issuperset(users[node])]
    arrays = zip(last, interpret(Graph((), tuple(last)), weights, 1), strict=True)
    new = {
        node: _new_weight(weights, array, node.dtype) if node in learnt else ir.constant(array)
        for node, array in arrays
    }
    return _weighted(model.graph.substitute(new), weights)


def _varies(node: Value) -> bool:
    """Whether a node may differ from run to run even if its arguments do not. A loop is left to the engine too."""
    return node.op in ("input", "count", "loop") or node.is_batched or ir.is_free(*node.attrs.values())


def _is_second_view(node: Value, weights: Mapping[Value, Array], users: Users) -> bool:
    """Whether `node` only lays out a large tied matrix for one of its readers. Such a matrix is stored once."""
    is_large_view = node.op in ("permute", "reshape") and node.rank > 1 and node.size > _SMALL
    return is_large_view and node.args[0] in weights and len(users[node.args[0]]) > 1


def _absorb_scales(model: WeightedGraph) -> WeightedGraph:
    """Move a scale for each channel, as a BatchNorm has, into the convolution or dense layer before it."""
    users, weights = model.graph.users(), dict(model.weights)
    ends: dict[Value, tuple[Value, Value, Value]] = {}
    for layer in users:
        if layer.op in ("conv", "conv_input_grad", "matmul") and layer.args[1] in weights:
            end, scale, shift = _affine_after(layer, users, weights)
            if len(users[layer.args[1]]) == 1 and (scale != 1).any() and np.isfinite([scale, shift]).all():
                kernel = _scaled(layer, weights[layer.args[1]], scale)
                ends[end] = layer, _new_weight(weights, kernel), _new_weight(weights, shift)

    inputs: dict[Value, Value] = {}

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node in ends:
            layer, kernel, shift = ends[node]
            return replace(node, op="add", args=(layer.with_args((inputs[layer], kernel)), shift))
        if args:
            inputs[node] = args[0]
        return node.with_args(args)

    return _weighted(model.graph.map(visit), weights)


def _affine_after(layer: Value, users: Users, weights: Mapping[Value, Array]) -> tuple[Value, Array, Array]:
    """Return the last of the nodes after `layer` that only scale and shift its channels, and that scale and shift."""
    axis = layer.rank - 1 if layer.op == "matmul" else 1
    shape = ir.resized((1,) * layer.rank, axis, layer.shape[axis])
    end, scale, shift = layer, np.ones(shape), np.zeros(shape)
    while len(users[end]) == 1 and (user := users[end][0]) and user.op in ("add", "sub", "mul", "div"):
        other = user.args[user.args[0] is end]
        amount = weights.get(other, ir.constant_array(other))
        is_in_order = user.args[0] is end or user.op in ("add", "mul")
        if amount is None or not is_in_order or user.shape != layer.shape or (amount.size > 1 and other.shape != shape):
            break
        with np.errstate(all="ignore"):
            if user.op in ("add", "sub"):
                shift = shift + amount if user.op == "add" else shift - amount
            else:
                scale, shift = (each * amount if user.op == "mul" else each / amount for each in (scale, shift))
        end = user
    return end, scale, shift


def _scaled(layer: Value, kernel: Array, scale: Array) -> Array:
    if layer.op == "matmul":
        return kernel * scale.ravel()
    if layer.op == "conv":
        return kernel * scale.swapaxes(0, 1)
    groups = layer.attrs["groups"]  # A transposed kernel is [input, output within its group, *space].
    grouped = kernel.reshape(groups, -1, *kernel.shape[1:])
    return (grouped * scale.reshape(groups, 1, -1, *scale.shape[2:])).reshape(kernel.shape)


def _new_weight(weights: dict[Value, Array], array: Array, dtype: ir.DType = "float32") -> Value:
    constant = ir.constant(array, dtype)
    value = ir.placeholder(f"folded.{len(weights)}", constant.shape, constant.dtype)
    weights[value] = constant.attrs["data"]
    return value


def _weighted(graph: Graph, weights: Mapping[Value, Array]) -> WeightedGraph:
    """Pair a graph with those of the `weights` that it still reads."""
    return WeightedGraph(graph, {node: weights[node] for node in graph.nodes() if node in weights})


def quantize(model: WeightedGraph) -> Graph:
    """Store matrices, kernels and embeddings as int8, with a scale for each channel. The arithmetic stays float."""
    users = model.graph.users()

    def store(weight: Value, array: Array) -> Value:
        axis = _channel_axis(weight, users) if weight.dtype == "float32" and np.isfinite(array).all() else None
        if axis is None or weight.size < weight.shape[axis] * _SHORTEST_CHANNEL:
            return _constant(weight, array)
        peak = np.abs(array).max(tuple(other for other in range(weight.rank) if other != axis), keepdims=True)
        scale = np.maximum(peak / np.float32(_LEVELS), np.finfo(np.float32).tiny)
        return ir.quantized(np.rint(array / scale).astype(np.int8, order="C"), np.ascontiguousarray(scale))

    return model.bound(store)


def _channel_axis(weight: Value, users: Users) -> int | None:
    """Return the axis of a layer's outputs or of a table's rows, or None if `weight` belongs to neither."""
    for user in filter(None, users[weight]):
        if user.op == "permute" and (axis := _channel_axis(user, users)) is not None:
            return user.attrs["order"][axis]
        if user.op == "loop":
            body = user.attrs["body"]
            return _channel_axis(inner := body.inputs[user.args.index(weight)], {inner: []} | body.users())
        if user.op == "matmul":
            return weight.rank - (1 if user.args[1] is weight else 2)
        if user.op == "take" and not any(each and each.op == "widen" for each in users[user]):
            return user.attrs["axis"]
        if user.op in ("conv", "conv_input_grad") and user.args[1] is weight:
            return 1 if user.op == "conv_input_grad" and user.attrs["groups"] == 1 else 0
    return None
