"""Max pools that stay in the `[batch, channel, *space]` layout of ONNX Runtime's own convolutions.

`MaxPool` is quick, but eight times slower when it must say where each maximum was. So training has a way of its own
for the usual 2 × 2 pool, and takes the general rules, with a transpose each way, for the rest.
"""

from functools import partial, reduce

from exporters import ir
from exporters.ir import Value
from exporters.ir.graph import Rule
from exporters.ir.spatial import Window
from exporters.lowering import general

_MAX_EXAMPLE = 1 << 24  # Elements. Positions within one example are summed as floats.


def for_inference(node: Value) -> Value | None:
    fits = all(max(window.padding, window.overhang) < window.kernel for window in node.attrs["windows"])
    return node if fits else general.RULES[node.op](node)


def _for_training(rule: Rule, node: Value) -> Value | None:
    x = node.args[-1]
    halving = tuple(Window(size // 2 * 2, 2, 2, 0, 1, size // 2) for size in x.shape[-2:])
    suits = node.attrs["windows"] == halving and x.op != "permute" and x.size // x.shape[0] <= _MAX_EXAMPLE
    return (rule if suits else general.RULES[node.op])(node)


def _corners(x: Value) -> tuple[list[Value], Value]:
    """The four elements of each window, and the largest of them."""
    tall = ir.reshape(x, (1, 1, -1, x.shape[-1]))
    apart = Value("space_to_depth", (tall,), (1, 4, tall.shape[2] // 2, tall.shape[3] // 2), "float32")
    corners = [ir.narrow(apart, 1, corner, 1) for corner in range(4)]
    return corners, reduce(partial(ir.elementwise, "maximum"), corners)


def _pool(node: Value) -> Value:
    return ir.reshape(_corners(node.args[0])[1], node.shape)


def _pool_grad(node: Value) -> Value:
    (grad, x), (examples, channels, height, width) = node.args, node.shape
    corners, largest = _corners(x)
    # A true comparison, which makes 0 of NaN: a position must be valid even when training has diverged.
    first, second, third = (ir.cast(corner < largest, "float32") for corner in corners[:3])
    offsets = first * (1 + second * (width - 1 + third))  # Step on past each corner that falls short.
    starts = ir.unsqueeze(ir.arange(channels * height // 2) * (2 * width), 1) + ir.arange(width // 2) * 2
    places = ir.cast(ir.reshape(offsets, (examples, -1)) + ir.reshape(starts, [-1]), "int64")
    places += ir.unsqueeze(ir.arange(examples) * (channels * height * width), 1)
    return Value("unpool", (grad, ir.reshape(places, grad.shape)), node.shape, "float32")


FOR_TRAINING: dict[str, Rule] = {
    "max_pool": partial(_for_training, _pool),
    "max_pool_grad": partial(_for_training, _pool_grad),
}
