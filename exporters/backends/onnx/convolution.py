"""Which convolutions and pools go to ONNX Runtime's own kernels.

Patches that fit in the cache are best unfolded once, for the forward pass and the weight's gradient to share. Larger
ones are best never written out, which `Conv` and `ConvTranspose` manage by unfolding a few rows at a time.
"""

import math
from dataclasses import replace
from functools import partial

from exporters import ir
from exporters.backends.onnx import pooling
from exporters.ir import Graph, Value, spatial
from exporters.ir.batch import at
from exporters.ir.graph import Rule
from exporters.ir.spatial import Window, counts, kernels, taps
from exporters.lowering import depthwise
from exporters.lowering.general import RULES

_MAX_PATCHES = 3 << 18  # Elements: 3 MB.


def choose_kernels(graph: Graph, rows: int) -> dict[str, Rule]:
    """Rules to use in place of the general ones. A node that they keep is written as the operator of its name."""
    nodes = graph.nodes()
    if not any(node.op.endswith("_grad") for node in nodes):
        return {"conv": _keep, "conv_input_grad": _input_grad, "max_pool": pooling.for_inference}
    # One choice for the whole graph, since the two ways lay tensors out differently.
    sizes = (_patches(node, rows) for node in nodes if node.op in _NATIVE and not depthwise.suits(node))
    is_large = max(sizes, default=0) > _MAX_PATCHES
    return {**dict.fromkeys(_NATIVE, partial(_choose, is_large)), **(pooling.FOR_TRAINING if is_large else {})}


def _choose(is_large: bool, node: Value) -> Value | None:
    if depthwise.suits(node):
        return depthwise.RULES[node.op](node)
    # A single tap has no patches to spare, so it stays in the layout that it is given.
    is_product = taps(node.attrs["windows"]) == 1 and node.args[0].op == "permute"
    return (_NATIVE if is_large and not is_product else RULES)[node.op](node)


def _patches(node: Value, rows: int) -> int:
    windows = node.attrs["windows"]
    channels = node.shape[1] if node.op == "conv_input_grad" else node.args[node.op != "conv"].shape[1]
    return at(node.args[0].shape[0], rows) * channels * (taps(windows) - 1) * math.prod(counts(windows))


def _keep(node: Value) -> Value:
    return node


def _input_grad(node: Value) -> Value | None:
    """`ConvTranspose` gives the elements that the kernel reaches; any beyond are zero."""
    (grad, weight), windows = node.args, node.attrs["windows"]
    reached = tuple(replace(window, size=window.size + min(window.overhang, 0)) for window in windows)
    if min(spatial.sizes(reached)) < 1:
        return RULES[node.op](node)
    x = spatial.conv_input_grad(grad, weight, reached, node.attrs["groups"])
    for axis, window in enumerate(windows, 2):
        x = ir.pad(x, axis, 0, max(-window.overhang, 0))
    return x


def _weight_grad(node: Value) -> Value | None:
    """A convolution of the input by the output's gradient, with the batch for channels.

    That has an output for each tap alone, too few to fill a vector register. So the input's channels are woven into
    its last axis, where a dilation steps over them.
    """
    if node.attrs["groups"] > 1:
        return RULES[node.op](node)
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


_NATIVE: dict[str, Rule] = {"conv": _keep, "conv_input_grad": _input_grad, "conv_weight_grad": _weight_grad}
