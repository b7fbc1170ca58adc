"""The last word on each `permute` that could not be cancelled: as few axes as possible, or none."""

import math

from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.batch import at


def settle_transposes(graph: Graph, rows: int) -> Graph:
    """Builds nodes directly, since the functions of `ir` would float each permute outwards again."""
    users = graph.users()

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node.op == "reshape":
            return _reshaped(args[0], node.shape)
        if node.op != "permute":
            return node.on(args)
        shape, order = _coalesced(args[0].shape, node.attrs["order"])
        x = _reshaped(args[0], shape)
        if len(order) < 2:
            return _reshaped(x, node.shape)
        source = node.args[0].args[0] if node.args[0].op == "reshape" else node.args[0]
        if (
            x.op == "matmul"
            and len(order) == 2
            and len(users[source]) == len(users[node.args[0]]) == 1
            and _outgrows(x, rows)
        ):
            return _reshaped(ir.matmul(*map(ir.transpose, reversed(x.args))), node.shape)
        moved = Value("permute", (x,), tuple(shape[axis] for axis in order), x.dtype, {"order": order})
        return _reshaped(moved, node.shape)

    return graph.map(visit).deduplicate()


def _outgrows(product: Value, rows: int) -> bool:
    """Swapping the factors of a smaller product would cost more, in reading a large one crosswise, than it saves."""
    return at(product.size, rows) >= max(at(factor.size, rows) for factor in product.args)


def _coalesced(shape: ir.Shape, order: tuple[int, ...]) -> tuple[ir.Shape, tuple[int, ...]]:
    """The same move, without axes of size 1, and with axes that stay together as one."""
    real = [axis for axis in order if shape[axis] != 1]
    runs: list[list[int]] = []
    for axis in real:
        if runs and sorted(real).index(axis) == sorted(real).index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    in_memory = sorted(runs)
    return tuple(math.prod(shape[axis] for axis in run) for run in in_memory), tuple(map(in_memory.index, runs))


def _reshaped(x: Value, shape: ir.Shape) -> Value:
    return ir.reshape(x, shape) if x.op == "constant" else view(x, shape)


def view(x: Value, shape: ir.Shape) -> Value:
    """A reshape that leaves a settled permute where it is."""
    x = x.args[0] if x.op == "reshape" else x
    return x if x.shape == shape else Value("reshape", (x,), shape, x.dtype)
