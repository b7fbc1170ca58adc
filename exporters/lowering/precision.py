"""Rewrites that do more work, where a runtime's own kernel is too rough."""

from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.arithmetic import ELEMENTWISE

_PASSES_ON = ELEMENTWISE | {"concat", "expand", "narrow", "permute", "reshape"}


def exact_probabilities(graph: Graph) -> Graph:
    """A sigmoid whose logarithm is taken, as by `BCELoss`, is computed as PyTorch computes it.

    ONNX Runtime's is right to 1e-7, which serves a gate; but it is 0 below -18, where training would then stop.
    """
    logged: set[Value] = set()
    for node in reversed(graph.nodes()):
        if node.op == "log" or (node in logged and node.op in _PASSES_ON - {"sigmoid"}):
            logged.update(node.args)

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        is_logged = node.op == "sigmoid" and node in logged
        return 1 / (ir.elementwise("exp", -args[0]) + 1) if is_logged else node.on(args)

    return graph.map(visit)
