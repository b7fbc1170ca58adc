"""Moving a BatchNorm's scale into the kernel before it, which is far smaller than the activation."""

from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.batch import size_at
from exporters.ir.spatial import kernel_of

_GRADIENTS = ("conv_input_grad", "conv_weight_grad")
_MANY_PER_WEIGHT = 4


def fold_backwards(graph: Graph, rows: int) -> Graph:
    """Scale a convolution's kernel and the kernel's gradient, in place of each channel of the output's gradient."""
    users = graph.users()

    def takes_scale(user: Value | None, scaled: Value) -> bool:
        if user is None or user.op not in _GRADIENTS or user.args[1] is scaled:
            return False
        return _has_small_kernel(user, scaled, rows)

    def is_movable(node: Value) -> bool:
        if node.op != "mul" or node.rank < 3 or node.args[0].shape != node.shape:
            return False
        return _is_by_channel(node.args[1], node) and all(takes_scale(user, node) for user in users[node])

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node.op not in _GRADIENTS or not is_movable(node.args[0]):
            return node.with_args(args)
        (grad, scale), other = args[0].args, args[1]
        scale = ir.along(scale, 0, node.rank)
        if node.op == "conv_weight_grad":
            return node.with_args((grad, other)) * scale
        return node.with_args((grad, other * scale))

    return graph.map(visit)


def fold_forwards(graph: Graph, rows: int) -> Graph:
    """Merge the scales and shifts after a convolution, as of a BatchNorm in eval mode, into its kernel and a bias."""
    users = graph.users()
    chains: dict[Value, tuple[Value, ir.Operand, ir.Operand]] = {}  # A node is the convolution, scaled and shifted.

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node.op == "conv":
            chains[node] = node.with_args(args), 1, 0
        is_link = node.op in ("add", "sub", "mul") and node.args[0] in chains and len(users[node.args[0]]) == 1
        if not is_link or not _is_by_channel(args[1], args[0]):
            return node.with_args(args)
        conv, scale, shift = chains[node.args[0]]
        scale, shift = scale * args[1] if node.op == "mul" else scale, ir.elementwise(node.op, shift, args[1])
        chains[node] = conv, scale, shift
        if not isinstance(scale, Value):
            return node.with_args(args)
        if not _has_small_kernel(conv, conv, rows):
            return conv * scale + shift
        return conv.with_args((conv.args[0], conv.args[1] * ir.along(scale, 0, conv.rank))) + shift

    return graph.map(visit)


def _is_by_channel(factor: Value, x: Value) -> bool:
    return factor.shape == ir.resized((1,) * x.rank, 1, x.shape[1])


def _has_small_kernel(node: Value, activation: Value, rows: int) -> bool:
    """Whether it is clearly cheaper to scale a convolution's kernel than this activation."""
    return size_at(kernel_of(node).size, rows) * _MANY_PER_WEIGHT <= size_at(activation.size, rows)
