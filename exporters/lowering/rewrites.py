"""Algebraic rewrites for any runtime. All but `_exact_probabilities` give the same numbers for less work."""

import math
from dataclasses import replace

from exporters import ir
from exporters.ir import Graph, Value, spatial
from exporters.ir.batch import is_batched, size_at
from exporters.ir.value import ELEMENTWISE
from exporters.lowering import cross_entropy, slices

_PASSES_ON = ELEMENTWISE | {"concat", "expand", "narrow", "permute", "reshape"}
_KEEPS_MISSING = _PASSES_ON | {"gather", "pad", "take", "sum", "max", "min"}


def simplify(graph: Graph) -> Graph:
    """Apply the rewrites that every back end wants before it lowers convolutions and pools."""
    return _merge_products(_pool_before_relu(_exact_probabilities(cross_entropy.shorten(slices.join(graph)))))


def _exact_probabilities(graph: Graph) -> Graph:
    """Compute a sigmoid as PyTorch does wherever its logarithm is taken, as it is by `BCELoss`.

    ONNX Runtime's sigmoid is right to 1e-7, which serves a gate; but it is 0 below -18, where training would then stop.
    """
    logged: set[Value] = set()
    for node in reversed(graph.nodes()):
        if node.op == "log" or (node in logged and node.op in _PASSES_ON - {"sigmoid"}):
            logged.update(node.args)

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        is_logged = node.op == "sigmoid" and node in logged
        return 1 / (ir.elementwise("exp", -args[0]) + 1) if is_logged else node.with_args(args)

    return graph.map(visit)


def _pool_before_relu(graph: Graph) -> Graph:
    """Move a ReLU behind a max pool, where it has a quarter of the work. Its gradient and a bias's move likewise."""
    graph = graph.rewrite({"relu_grad": _relu_grad_of_pool_grad})
    return graph.rewrite({"max_pool": _pool_of_relu, "sum": _sum_of_pool_grad})


def under_reshape(x: Value) -> Value:
    """Look through a reshape, such as one of the two between which a 1-d pool is traced as a 2-d one."""
    return x.args[0] if x.op == "reshape" else x


def as_clamp(node: Value) -> tuple[Value, tuple[float, float]] | None:
    """Return the argument and the limits of a `minimum` that, with a `maximum` before it, clamps between constants."""
    if node.dtype != "float32" or node.args[0].op != "maximum":
        return None
    x, low, high = node.args[0].args[0], ir.constant_scalar(node.args[0].args[1]), ir.constant_scalar(node.args[1])
    return (x, (low, high)) if low is not None and high is not None and low < high and x.shape == node.shape else None


def mark_tests_of_data(graph: Graph) -> Graph:
    """Mark as `exact` each comparison of the batch's own values, where NaN may stand for one that is missing.

    A back end may do any other comparison by arithmetic, which gives NaN for NaN. After a layer, that means divergence.
    """
    data = set[Value]()

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        batched = [arg for arg in node.args if arg.is_batched]
        if node.is_batched and (not args or node.op in _KEEPS_MISSING) and data.issuperset(batched):
            data.add(node)
            if node.op in ("less", "less_equal"):
                return replace(node, args=args, attrs={"exact": True})
        return node.with_args(args)

    return graph.map(visit)


def _relu_input(x: Value) -> Value | None:
    return ir.reshape(under_reshape(x).args[0], x.shape) if under_reshape(x).op == "relu" else None


def _pool_of_relu(node: Value) -> Value | None:
    before = _relu_input(node.args[0])
    return before and ir.elementwise("relu", spatial.max_pool(before, node.attrs["windows"]))


def _relu_grad_of_pool_grad(node: Value) -> Value | None:
    pool_grad, output = map(under_reshape, node.args)
    if pool_grad.op != "max_pool_grad" or under_reshape(pool_grad.args[1]) is not output:
        return None
    (grad, x), windows = pool_grad.args, pool_grad.attrs["windows"]
    masked, before = spatial.relu_grad(grad, spatial.max_pool(x, windows)), _relu_input(x)
    return before and ir.reshape(spatial.max_pool_grad(masked, before, windows), node.shape)


def _sum_of_pool_grad(node: Value) -> Value | None:
    """Sum a pool's incoming gradient instead of its outgoing one, since the pool only moves it within a plane."""
    x = under_reshape(node.args[0])
    if x.op != "max_pool_grad" or node.shape[1:2] != x.shape[1:2] or node.size != x.shape[1] or node.size == 1:
        return None
    return ir.reshape(ir.total(x.args[0], [0, *range(2, x.rank)]), node.shape)


def _merge_products(graph: Graph) -> Graph:
    """Turn `a @ b + c @ d` into `[a c] @ [b; d]`, so that one product gives a recurrent weight's whole gradient."""
    users = graph.users()
    terms: dict[Value, list[Value]] = {}

    def is_only_added(node: Value) -> bool:
        user, *others = users[node]
        return user is not None and not others and user.op == "add" and user.shape == node.shape

    def is_gradient(term: Value) -> bool:
        return term.op == "matmul" and term.rank == 2 and not term.is_batched and is_batched(term.args[1].shape[0])

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node.op == "add" and not node.is_batched:
            parts = (terms.pop(old, [new]) for old, new in zip(node.args, args, strict=True))
            every = [term for part in parts for term in part]
            products = [term for term in every if is_gradient(term) and term.shape == node.shape]
            if is_only_added(node):
                terms[node] = every
            elif len(products) > 2:
                left = ir.transpose(ir.concat([ir.transpose(product.args[0]) for product in products], 0))
                merged = ir.matmul(left, ir.concat([product.args[1] for product in products], 0))
                return sum((term for term in every if term not in products), merged)
        return node.with_args(args)

    return graph.map(visit)


def scale_before_product(graph: Graph, rows: int) -> Graph:
    """Let the learning rate multiply a batch of gradients, and not the far larger matrix that they make."""
    users = graph.users()

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        is_scaled = node.op == "mul" and args[1].size == 1 and under_reshape(node.args[0]).op == "matmul"
        if is_scaled and len(users[node.args[0]]) == len(users[under_reshape(node.args[0])]) == 1:
            factors = list(under_reshape(args[0]).args)
            smaller = min(factors, key=lambda factor: size_at(factor.size, rows))
            if size_at(smaller.size, rows) < size_at(node.size, rows):
                factors[factors.index(smaller)] = smaller * ir.reshape(args[1], [])
                return ir.reshape(ir.matmul(*factors), node.shape)
        return node.with_args(args)

    return graph.map(visit)


def settle_transposes(graph: Graph, rows: int) -> Graph:
    """Reduce each `permute` that could not be cancelled to as few axes as possible, or to none.

    This runs last, and builds nodes directly, since the builders of `ir` would float each permute outwards again.
    """
    users = graph.users()

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node.op == "reshape":
            return _reshaped(args[0], node.shape)
        if node.op != "permute":
            return node.with_args(args)
        shape, order = _coalesced(args[0].shape, node.attrs["order"])
        x = _reshaped(args[0], shape)
        if len(order) < 2:
            return _reshaped(x, node.shape)
        source = under_reshape(node.args[0])
        is_only_reader = len(users[source]) == len(users[node.args[0]]) == 1
        if x.op == "matmul" and len(order) == 2 and is_only_reader and _outgrows(x, rows):
            return _reshaped(ir.matmul(*map(ir.transpose, reversed(x.args))), node.shape)
        moved = Value("permute", (x,), tuple(shape[axis] for axis in order), x.dtype, {"order": order})
        return _reshaped(moved, node.shape)

    return graph.map(visit).deduplicate()


def _outgrows(product: Value, rows: int) -> bool:
    """Whether a product is at least as large as its factors. If not, swapping them costs more than the transpose."""
    return size_at(product.size, rows) >= max(size_at(factor.size, rows) for factor in product.args)


def _coalesced(shape: ir.Shape, order: tuple[int, ...]) -> tuple[ir.Shape, tuple[int, ...]]:
    """Return the same permutation without axes of size 1, and with the axes that stay together merged."""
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
    """Reshape `x`, leaving a settled permute where it is."""
    x = under_reshape(x)
    return x if x.shape == shape else Value("reshape", (x,), shape, x.dtype)
