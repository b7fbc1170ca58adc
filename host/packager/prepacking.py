"""Writing a frozen backbone's depthwise kernels into its programs, with their BatchNorms folded in.

Both engines have a quick depthwise convolution, but only for a kernel that they can pack when they load a program.
Those kernels are a few hundredths of a MobileNet's weights. The rest stay inputs, which are stored once and mapped.
"""

from dataclasses import replace

from device_runtime.tensors import Tensors
from exporters.formats.folding import WeightedGraph, fold
from exporters.ir.spatial import are_free
from exporters.lowering.depthwise import is_depthwise
from exporters.tracing.step import Trace


def with_frozen_kernels(trace: Trace, frozen: Tensors) -> Trace:
    """Make constants of the `frozen` depthwise kernels that no gradient passes through, and of the frozen vectors."""
    users, slots = trace.graph.users(), zip(trace.graph.inputs, trace.inputs, strict=True)
    arrays = {value: frozen[slot.name] for value, slot in slots if slot.role == "weight" and slot.name in frozen}
    kernels = {
        node.args[1]
        for node in users
        if node.op == "conv" and node.rank == 4 and is_depthwise(node) and not are_free(node.attrs["windows"])
        if node.args[1] in arrays and len(users[node.args[1]]) == 1
    }
    if not kernels:
        return trace
    vectors = {value for value in arrays if value.rank == 1 and value in users}
    known = {value: array for value, array in arrays.items() if value in kernels | vectors}
    return replace(trace, graph=fold(WeightedGraph(trace.graph, known)).bound())
