"""The widening of stored weights as plain arithmetic, which leaves an engine only to convert their types."""

from exporters import ir
from exporters.ir import Graph, Value


def spell_out(graph: Graph) -> Graph:
    """Replace each `widen` that has scales with arithmetic on floats that gives the same bits."""
    return graph.map(lambda node, args: _scaled(*args) if _has_scales(node) else node.with_args(args))


def _has_scales(node: Value) -> bool:
    return node.op == "widen" and len(node.args) > 1


def _scaled(codes: Value, scales: Value, factors: Value | None = None) -> Value:
    levels = ir.widen(codes)
    if factors:
        high = ir.elementwise("floor", levels * (1 / 16))
        levels, scales = ir.concat([levels - high * 16, high], -1) - 8, ir.widen(factors) * scales
    groups = ir.reshape(levels, (*scales.shape, levels.shape[-1] // scales.shape[-1]))
    return ir.reshape(groups * ir.unsqueeze(scales, -1), levels.shape)
