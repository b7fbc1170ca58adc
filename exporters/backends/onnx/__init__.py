"""A graph as an ONNX model of standard operators, for the stock ONNX Runtime on any platform."""

from exporters.backends.onnx.convolution import choose_kernels
from exporters.backends.onnx.writer import write_model
from exporters.ir import Graph
from exporters.lowering import algebra, general, precision
from exporters.lowering.transposes import settle_transposes

SUFFIX = ".onnx"


def emit(graph: Graph, max_batch: int) -> bytes:
    graph = algebra.merge_products(algebra.pool_before_relu(precision.exact_probabilities(graph)))
    graph = graph.rewrite(general.RULES | choose_kernels(graph, max_batch))
    return write_model(settle_transposes(algebra.scale_before_product(graph, max_batch), max_batch))
