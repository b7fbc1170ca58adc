"""A graph as an ONNX model of standard operators, for the stock ONNX Runtime on any platform."""

from collections.abc import Iterator

import onnx

from exporters.backends.onnx import fusion, products
from exporters.backends.onnx.kernels import choose_kernels
from exporters.backends.onnx.writer import write_model
from exporters.ir import Graph, loops
from exporters.lowering import convolutions, im2col, repeated, rewrites

SUFFIX = ".onnx"
_PACKING = {"small": repeated.Packing(10, transposed=True), "large": repeated.Packing(20, transposed=True)}


def emit(graph: Graph, max_batch: int) -> bytes:
    return write_model(_lower(graph, max_batch))


def _lower(graph: Graph, max_batch: int, *, is_body: bool = False) -> Graph:
    graph = repeated.arrange(graph, max_batch, **_PACKING)
    graph = rewrites.simplify(loops.with_bodies(graph, lambda body: _lower(body, max_batch, is_body=True)))
    graph = convolutions.prepare(graph, max_batch)
    graph = graph.rewrite(im2col.RULES | choose_kernels(graph, max_batch))
    graph = rewrites.settle_transposes(rewrites.scale_before_product(graph, max_batch), max_batch)
    return fusion.apply(products.arrange(graph, max_batch, is_repeated=is_body), max_batch)


def read_operators(program: bytes) -> Iterator[tuple[str, str]]:
    """Yield each node's group and operator. A group is a domain and opset, as `--include_ops_by_config` takes them."""
    model = onnx.load_model_from_string(program)
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    nodes = (node for graph in graphs_in(model.graph) for node in graph.node)
    return ((f"{node.domain or 'ai.onnx'};{opsets[node.domain]}", node.op_type) for node in nodes)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph, and the body of each loop within it."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from graphs_in(attribute.g)
