"""Matrices, kernels and embeddings in a quarter of the room: int8 levels, with a scale for each channel."""

import numpy as np

from device_runtime.tensors import Array
from exporters import ir
from exporters.formats.folding import Trained, Users
from exporters.ir import Graph, Value

_LEVELS = 127
_SHORTEST_CHANNEL = 2  # A scale takes the room of four levels.


def quantize(trained: Trained) -> Graph:
    """Biases and other vectors stay as they are, and so does the arithmetic: only the storage is int8."""
    users = trained.graph.users()

    def store(weight: Value, array: Array) -> Value:
        axis = _channel_axis(weight, users) if weight.dtype == "float32" and np.isfinite(array).all() else None
        if axis is None or weight.size < weight.shape[axis] * _SHORTEST_CHANNEL:
            return ir.constant(array)
        peak = np.abs(array).max(tuple(other for other in range(weight.rank) if other != axis), keepdims=True)
        scale = np.maximum(peak / np.float32(_LEVELS), np.finfo(np.float32).tiny)
        return ir.quantized(np.rint(array / scale).astype(np.int8, order="C"), np.ascontiguousarray(scale))

    return trained.bound(store)


def _channel_axis(weight: Value, users: Users) -> int | None:
    """The axis of a layer's outputs, or of a table's rows. None if `weight` is neither a layer's nor a table."""
    for user in filter(None, users[weight]):
        if user.op == "permute" and (axis := _channel_axis(user, users)) is not None:
            return user.attrs["order"][axis]
        if user.op == "matmul":
            return weight.rank - (1 if user.args[1] is weight else 2)
        if user.op == "take":
            return user.attrs["axis"]
        if user.op in ("conv", "conv_input_grad") and user.args[1] is weight:
            return 1 if user.op == "conv_input_grad" and user.attrs["groups"] == 1 else 0
    return None
