"""Which convolutions and pools go to ONNX Runtime's own kernels.

Patches that fit in the cache are best unfolded once, for the forward pass and the weight's gradient to share. Larger
ones are best never written out, which `Conv` and `ConvTranspose` manage by unfolding a few rows at a time. But those
kernels are slow on small images, and with many channels Winograd's filtering beats them, so their costs are compared.

Max pools should then stay in those kernels' `[batch, channel, *space]` layout. `MaxPool` is quick, but eight times
slower when it must say where each maximum was. So training has a rule of its own for the usual 2 × 2 pool, and takes
the general rules, with a transpose each way, for the rest.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from exporters import ir
from exporters.ir import Graph, Value, spatial
from exporters.ir.batch import size_at
from exporters.ir.graph import Rule
from exporters.ir.spatial import Window, are_free, kernels, taps
from exporters.lowering import convolutions, depthwise, im2col

_MAX_PATCHES = 3 << 18  # Elements: 3 MB.
_MAX_CACHED = 3 << 20  # Elements: 12 MB.
_IN_CACHE = 0.5  # The cost of moving an element within the cache.
_UNFOLDING, _UNFOLDING_BY_STRIDES = 0.9, 2  # The same for an element of a patch, which a product then packs.
_ONLY_IN_TRAINING = {"conv_weight_grad", "max_pool_grad", "relu_grad"}
_MAX_EXAMPLE = 1 << 24  # Elements. Positions within one example are summed as floats.


def choose_kernels(graph: Graph, rows: int) -> dict[str, Rule]:
    """Return rules to use in place of the general ones. A node that they keep becomes ONNX Runtime's own operator."""
    nodes = graph.nodes()
    operations = {node.op for node in nodes}
    if all(each.is_batched for each in graph.outputs) and not operations & _ONLY_IN_TRAINING:
        # Only predictions come out, so this is an exported model, whose kernels ONNX Runtime packs once.
        return {"conv": _conv, "conv_input_grad": _input_grad, "max_pool": _pool_for_inference}
    dense = (node for node in nodes if node.op in _NATIVE and not depthwise.is_depthwise(node))
    is_large = any(size_at(convolutions.patches(node, rows), rows) > _MAX_PATCHES for node in dense)
    if not is_large and not any(convolutions.is_packed(node) and depthwise.is_depthwise(node) for node in nodes):
        return dict.fromkeys(_NATIVE, partial(convolutions.lower, rows=rows))
    pools = _TRAINING_POOLS if "max_pool_grad" in operations else {"max_pool": _pool_where_it_lies}
    choose = partial(_choose, convolutions.batch_last_test(graph, rows, _overhead), rows)
    return dict.fromkeys(_NATIVE, choose) | pools | _MEETING_ACTIVATIONS


def _overhead(node: Value, rows: int) -> float:
    """Estimate what a native kernel costs beside its products. It unfolds in the cache, one example at a time.

    The estimate is low for patches that outgrow every cache, where the other layout's is low too.
    """
    patches = size_at(convolutions.patches(node, rows), rows)
    cost = convolutions.kernel_size(node, rows) * rows * _IN_CACHE
    if patches > _MAX_CACHED:
        return cost + patches * _IN_CACHE
    if node.op == "conv_weight_grad":
        cost += sum(size_at(each.size, rows) for each in node.args) * convolutions.TRANSPOSE
    return cost + patches * (_UNFOLDING if node.attrs["windows"][-1].stride == 1 else _UNFOLDING_BY_STRIDES)


def _choose(is_batch_last: Callable[[Value], bool], rows: int, node: Value) -> Value | None:
    if convolutions.is_packed(node):
        return _conv(node)
    if is_batch_last(node) or depthwise.is_depthwise(node):
        return convolutions.lower(node, rows)
    # A kernel of one tap needs no patches, so it stays in the layout that it is given.
    is_product = taps(node.attrs["windows"]) == 1 and node.args[0].op == "permute"
    return (im2col.RULES if is_product else _NATIVE)[node.op](node)


def _where_the_activation_lies(node: Value) -> Value | None:
    """Bring a gradient that has its batch last to an activation that has not, and not the other way round.

    Otherwise the gradient would keep its layout down a whole residual stream, and have each activation transposed.
    """
    grad, activation = node.args
    is_pair = node.rank > 2 and node.is_batched and grad.shape == activation.shape
    return node if is_pair and grad.op == "permute" and activation.op not in ("permute", "expand") else None


def _relu_grad(node: Value) -> Value | None:
    grad, output = node.args
    masked = Value("mul", (grad, ir.cast(output > 0, "float32")), node.shape, node.dtype)
    return _where_the_activation_lies(masked) or im2col.RULES[node.op](node)


_MEETING_ACTIVATIONS: dict[str, Rule] = dict.fromkeys(("mul", "sub"), _where_the_activation_lies)
_MEETING_ACTIVATIONS["relu_grad"] = _relu_grad


def _conv(node: Value) -> Value | None:
    """Crop the input if it has room for a position that is not wanted, which `Conv` would compute all the same.

    That happens in the gradient of a transposed convolution whose `output_padding` is as large as its stride.
    """
    (x, weight), windows = node.args, node.attrs["windows"]
    if ir.is_batched(node.attrs["groups"]):  # The groups of a `Conv` are fixed.
        return im2col.RULES[node.op](node)
    if all(window.overhang > -window.stride for window in windows):
        return node
    for axis, window in enumerate(windows, 2):
        x = ir.pad(x, axis, window.padding, window.overhang)
    cropped = tuple(replace(window, size=window.span, padding=0) for window in windows)
    return spatial.conv(x, weight, cropped, node.attrs["groups"])


def _input_grad(node: Value) -> Value | None:
    """Use `ConvTranspose` for the elements that the kernel reaches, and pad with zeros for any beyond."""
    (grad, weight), windows = node.args, node.attrs["windows"]
    if ir.is_batched(node.attrs["groups"]) or ir.is_free(*(window.overhang for window in windows)):
        return im2col.RULES[node.op](node)
    reached = tuple(replace(window, size=window.size + min(window.overhang, 0)) for window in windows)
    if min(spatial.sizes(reached)) < 1:
        return im2col.RULES[node.op](node)
    x = spatial.conv_input_grad(grad, weight, reached, node.attrs["groups"])
    for axis, window in enumerate(windows, 2):
        x = ir.pad(x, axis, 0, max(-window.overhang, 0))
    return x


def _weight_grad(node: Value) -> Value | None:
    """Convolve the input by the output's gradient, with the batch in place of the channels.

    That has only one output for each tap, too few to fill a vector register. So the input's channels are interleaved
    into its last axis, where a dilation steps over them.
    """
    if node.attrs["groups"] > 1 or are_free(node.attrs["windows"]):
        return im2col.RULES[node.op](node)
    (grad, x), (*outer, last) = node.args, node.attrs["windows"]
    channels, reach = x.shape[1], (last.kernel - 1) * last.dilation + 1
    woven = ir.reshape(ir.move_axis(x, 1, -1), (1, x.shape[0], *x.shape[2:-1], -1))
    windows = (
        *(Window(each.size, each.count, each.dilation, each.padding, each.stride, each.kernel) for each in outer),
        Window(last.size * channels, last.count, 1, last.padding * channels, last.stride * channels, reach * channels),
    )
    for axis, window in enumerate(windows, 2):
        woven = ir.pad(woven, axis, 0, min(window.overhang, 0))
    windows = tuple(replace(window, size=size) for window, size in zip(windows, woven.shape[2:], strict=True))
    product = spatial.conv(woven, ir.move_axis(grad, 0, 1), windows, 1)
    product = ir.reshape(product, (node.shape[0], *kernels(tuple(outer)), reach, channels))
    return ir.move_axis(ir.narrow(product, -2, 0, last.kernel, last.dilation), -1, 1)


_NATIVE: dict[str, Rule] = {"conv": _conv, "conv_input_grad": _input_grad, "conv_weight_grad": _weight_grad}


def _pool_for_inference(node: Value) -> Value | None:
    fits = all(max(window.padding, window.end_padding) < window.kernel for window in node.attrs["windows"])
    return node if fits else im2col.RULES[node.op](node)


def _pool_where_it_lies(node: Value) -> Value | None:
    return im2col.RULES[node.op](node) if node.args[0].op == "permute" else _pool_for_inference(node)


def _for_training(rule: Rule, node: Value) -> Value | None:
    x = node.args[-1]
    halving = tuple(Window(size // 2 * 2, 2, 2, 0, 1, size // 2) for size in x.shape[-2:])
    suits = node.attrs["windows"] == halving and x.op != "permute" and x.size // x.shape[0] <= _MAX_EXAMPLE
    return (rule if suits else im2col.RULES[node.op])(node)


def _corners(x: Value) -> tuple[list[Value], Value]:
    """Return the four elements of each 2 × 2 window, and the largest of them."""
    tall = ir.reshape(x, (1, 1, -1, x.shape[-1]))
    apart = Value("space_to_depth", (tall,), (1, 4, tall.shape[2] // 2, tall.shape[3] // 2), "float32")
    corners = [ir.narrow(apart, 1, corner, 1) for corner in range(4)]
    return corners, reduce(partial(ir.elementwise, "maximum"), corners)


def _pool(node: Value) -> Value:
    return ir.reshape(_corners(node.args[0])[1], node.shape)


def _pool_grad(node: Value) -> Value:
    (grad, x), (examples, channels, height, width) = node.args, node.shape
    corners, largest = _corners(x)
    # A real comparison gives 0 for NaN, so the position is valid even when training has diverged.
    first, second, third = (ir.cast(corner < largest, "float32") for corner in corners[:3])
    offsets = first * (1 + second * (width - 1 + third))  # Step on past each corner that falls short.
    starts = ir.unsqueeze(ir.arange(channels * height // 2) * (2 * width), 1) + ir.arange(width // 2) * 2
    places = ir.cast(ir.reshape(offsets, (examples, -1)) + ir.reshape(starts, [-1]), "int64")
    places += ir.unsqueeze(ir.arange(examples) * (channels * height * width), 1)
    return Value("unpool", (grad, ir.reshape(places, grad.shape)), node.shape, "float32")


_TRAINING_POOLS: dict[str, Rule] = {
    "max_pool": partial(_for_training, _pool),
    "max_pool_grad": partial(_for_training, _pool_grad),
}
