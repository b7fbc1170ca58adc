"""A graph as a `.pte` file for the stock ExecuTorch runtime with XNNPACK.

XNNPACK serves as a library of kernels: each operation on floats is a delegate of one node, and equal operations share
a delegate. So nothing is partitioned, one memory plan covers the whole program, and a reshape never copies. What
XNNPACK lacks goes to the runtime's own kernels, which are many times slower for each element.

A program differs from PyTorch only at the ends of float32's range. NaN may pass through a comparison with a number,
where PyTorch gives false. The `exp` of NaN is 0, `sqrt` is wrong near 1e38 and NaN at infinity, and numbers under 1e-38
are read as 0.
"""

from collections.abc import Mapping

from exporters.backends.executorch import convolution, products, program, substitutes
from exporters.backends.executorch.container import read_operators
from exporters.ir import Graph, loops
from exporters.lowering import cross_entropy, repeated, rewrites, widening

__all__ = ["SUFFIX", "emit", "read_operators"]

SUFFIX = ".pte"
_PACKING = {"small": repeated.Packing(10, transposed=False), "large": repeated.Packing(10, transposed=True)}


def emit(graph: Graph, max_batch: int, metadata: Mapping[str, str] = {}) -> bytes:
    """Write the program. Each key of `metadata` becomes a method that returns its text, as is usual in ExecuTorch."""
    return program.write(_lower(graph, max_batch), max_batch, metadata)


def _lower(graph: Graph, max_batch: int, *, is_body: bool = False) -> Graph:
    graph = widening.spell_out(graph)
    graph = repeated.arrange(graph, max_batch, **_PACKING)
    graph = rewrites.simplify(loops.with_bodies(graph, lambda body: _lower(body, max_batch, is_body=True)))
    graph = convolution.lower(products.pack_filters(cross_entropy.without_log_softmax(graph)), max_batch)
    graph = products.arrange(rewrites.scale_before_product(graph, max_batch), max_batch, is_repeated=is_body)
    graph = products.fuse(rewrites.settle_transposes(products.pack_matrices(graph), max_batch))
    return substitutes.apply(graph)
