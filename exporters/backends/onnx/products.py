"""Large matrix products in the forms that ONNX Runtime's `Gemm` is quickest at.

Transposes are settled by now, so these rules build nodes directly, where the functions of `ir` would move them.
"""

from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.batch import size_at
from exporters.lowering.rewrites import under_reshape, view

_TALL, _THIN, _DEEP = 1024, 16, 256  # Rows of a product, its columns, and terms in each of its sums.
_OUT_OF_CACHE = 1 << 16  # Elements.


def arrange(graph: Graph, rows: int, *, is_repeated: bool) -> Graph:
    users = graph.users()

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        new = node.with_args(args)
        if _is_plain_product(node):
            return _turned_if_tall(new, rows)
        if node.op == "matmul" and args[0].rank == args[1].rank == 3:
            return node.with_args(tuple(map(_read_in_place, args)))
        if node.op == "add" and _is_plain_product(args[0]) and len(users[node.args[0]]) == 1:
            return _bias_within(args[0], args[1], rows) or new
        if node.op == "permute" and is_repeated and _is_plain_product(args[0]):
            return _transposed_apart(args[0])
        return new

    return graph.map(visit)


def _is_plain_product(x: Value) -> bool:
    return x.op == "matmul" and x.rank == 2


def _transposed_apart(x: Value) -> Value:
    """Transpose a matrix as a stack of one, so that the runtime does not merge the transpose into a product."""
    turned = Value("permute", (view(x, (1, *x.shape)),), (1, *x.shape[::-1]), x.dtype, {"order": (0, 2, 1)})
    return view(turned, x.shape[::-1])


def _read_in_place(stack: Value) -> Value:
    """Spell out a transpose of `[step, head, width]`, as attention's keys have, so that the product can absorb it."""
    turned = under_reshape(stack)
    if turned.op != "permute" or turned.rank != 2 or turned.shape[1] != stack.shape[2]:
        return stack
    source = view(turned.args[0], (stack.shape[2], *stack.shape[:2]))
    return Value("permute", (source,), stack.shape, stack.dtype, {"order": (1, 2, 0)})


def _turned_if_tall(product: Value, rows: int) -> Value:
    """Compute a tall weight's gradient `aᵀ @ b` as `(bᵀ @ a)ᵀ`, since `Gemm` turns `a` anew for each panel of `b`."""
    a, b = product.args
    height, depth, width = (size_at(size, rows) for size in (*a.shape, b.shape[1]))
    is_tall = height >= max(_TALL, 2 * width) or (width <= _THIN and height >= 8 * width)
    if a.op != "permute" or b.op == "permute" or not is_tall or depth < _DEEP:
        return product
    return _transposed_apart(ir.matmul(_transposed_apart(b), a.args[0]))


def _bias_within(product: Value, bias: Value, rows: int) -> Value | None:
    """Make a bias one more term of each sum, if the factors are far smaller than the product.

    `Gemm` would first fill its whole result with the bias, and then read it all back.
    """
    a, b = product.args
    height, depth, width = (size_at(size, rows) for size in (*a.shape, b.shape[1]))
    is_dense_layer = a.op != "permute" and b.op == "permute" and bias.shape == (1, b.shape[1])
    if not is_dense_layer or height * width < max(_OUT_OF_CACHE, 2 * (height + width) * depth):
        return None
    weight = _beside(b.args[0], view(bias, (b.shape[1], 1)))
    return ir.matmul(_beside(a, ir.full((a.shape[0], 1), 1.0)), ir.transpose(weight))


def _beside(matrix: Value, column: Value) -> Value:
    return Value("concat", (matrix, column), (matrix.shape[0], matrix.shape[1] + 1), "float32", {"axis": 1})
