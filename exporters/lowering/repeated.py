"""The form of a product that a loop repeats with the same matrix, as a recurrent layer does.

Both engines copy a product's right side into panels at every step, unless it is a constant, and read the left side
where it lies. With few rows that copy costs as much as the arithmetic. So a large matrix is better on the left, as
`(Wᵀ @ xᵀ)ᵀ`, provided that the rows nearly fill the panels that they then make.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from exporters import ir
from exporters.ir import Graph, Value, loops
from exporters.ir.batch import size_at

_PANEL = 16  # Columns that a kernel computes at once, wanted or not.
_TRANSPOSING = 80  # Multiplications in the time that it takes for one element.
_CACHE = 1 << 20  # Elements.


class Packing(NamedTuple):
    """How an engine copies a right side into panels."""

    cost: int
    """Multiplications in the time that it takes for one element."""
    transposed: bool
    """Whether it is quicker from the matrix's transpose."""


def arrange(graph: Graph, rows: int, *, small: Packing, large: Packing) -> Graph:
    """Choose each repeated product's form. The packing is `large` in a loop whose matrices do not fit in the cache."""

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        return _arranged(node.with_args(args), rows, small, large) if node.op == "loop" else node.with_args(args)

    return graph.map(visit)


def _arranged(loop: Value, rows: int, small: Packing, large: Packing) -> Value:
    body = loop.attrs["body"]
    outside = set(loops.parts_of(loop, body.inputs).outside)
    products = {node for node in body.nodes() if node.op == "matmul" and node.rank == 2 and node.args[1] in outside}
    packing = large if sum(node.args[1].size for node in products) > _CACHE else small
    swapped = {node for node in products if _is_quicker_swapped(node, rows, packing)}
    matrices = (node.args[1] for node in (products if packing.transposed else swapped))
    turned = {matrix: replace(matrix, shape=matrix.shape[::-1]) for matrix in matrices}

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node in swapped:
            return ir.transpose(ir.matmul(*map(ir.transpose, reversed(args))))
        return ir.transpose(turned[node]) if node in turned else node.with_args(args)

    body = Graph(tuple(turned.get(each, each) for each in body.inputs), body.map(visit).outputs).deduplicate()
    pairs = zip(loop.args, loop.attrs["body"].inputs, strict=True)
    args = tuple(ir.transpose(arg) if own in turned else arg for arg, own in pairs)
    return replace(loop, args=args, attrs=loop.attrs | {"body": body})


def _is_quicker_swapped(product: Value, rows: int, packing: Packing) -> bool:
    count, depth = (size_at(size, rows) for size in product.args[0].shape)
    swapped = math.ceil(count / _PANEL) * _PANEL * depth + count * _TRANSPOSING
    return count > 1 and swapped < (count + packing.cost) * depth  # A single row needs no panels.
