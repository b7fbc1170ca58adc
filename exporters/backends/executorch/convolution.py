"""Convolutions with many channels, laid out as `[batch, *space, channel]`.

Their patches are then the left side of a product, which XNNPACK reads without copying. With few channels the runs of
memory would be too short, and the general rules, which put the batch last, are quicker.
"""

import math
from dataclasses import replace

from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.batch import size_at
from exporters.ir.graph import Rule
from exporters.ir.spatial import Windows, are_free, kernel_of, sizes, taps
from exporters.lowering import convolutions, im2col
from exporters.lowering.tiles import gathering

_MANY_CHANNELS = 32


def channels_last(x: Value) -> Value:
    return ir.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ir.move_axis(x, -1, 1)


def _pixels(x: Value) -> Value:
    """Reshape `[batch, *space, channel]` into `[batch, pixel, channel]`."""
    return ir.reshape(x, (x.shape[0], -1, x.shape[-1]))


def _image(pixels: Value, node: Value) -> Value:
    return channels_first(ir.reshape(pixels, channels_last(node).shape))


def _with_zero(pixels: Value) -> Value:
    """Append one pixel of zeros, for the indices that point into the padding."""
    return ir.pad(pixels, 1, 0, 1)


def _take(pixels: Value, index: Value) -> Value:
    return ir.take(pixels, ir.reshape(index, [-1]), 1)


def _is_pointwise(windows: Windows) -> bool:
    return all(each.kernel == each.stride == 1 and not each.padding and not each.overhang for each in windows)


def _patches(x: Value, windows: Windows) -> Value:
    """Unfold `x` into `[batch, position, tap and channel]`."""
    pixels = _pixels(channels_last(x))
    if _is_pointwise(windows):
        return pixels
    numbers = ir.reshape(ir.arange(pixels.shape[1]), (1, *sizes(windows), 1))
    index = ir.transpose(ir.reshape(im2col.unfold(numbers, windows, fill=numbers.size), (taps(windows), -1)))
    if any(window.padding > 0 or window.overhang > 0 for window in windows):
        pixels = _with_zero(pixels)
    return ir.reshape(_take(pixels, index), (x.shape[0], index.shape[0], -1))


def _filters(weight: Value) -> Value:
    """Lay out a kernel as `[output, tap and channel]`."""
    return ir.reshape(channels_last(weight), (weight.shape[0], -1))


def _conv(node: Value) -> Value:
    x, weight = node.args
    patches = _patches(x, node.attrs["windows"])
    return _image(ir.matmul(ir.reshape(patches, (-1, patches.shape[-1])), ir.transpose(_filters(weight))), node)


def _conv_weight_grad(node: Value) -> Value:
    grad, patches = _pixels(channels_last(node.args[0])), _patches(node.args[1], node.attrs["windows"])
    if grad.shape[1] < 2 * grad.shape[2]:  # A product for each example stays in cache, but only a long one pays.
        grad, patches = (ir.reshape(x, (1, -1, x.shape[-1])) for x in (grad, patches))
    return _image(ir.total(ir.matmul(ir.transpose(grad), patches), [0]), node)


def _conv_input_grad(node: Value) -> Value:
    (grad, weight), windows = node.args, node.attrs["windows"]
    grad, (batch, channels, *_) = _pixels(channels_last(grad)), node.shape
    if _is_pointwise(windows):
        return _image(ir.matmul(ir.reshape(grad, (-1, grad.shape[-1])), _filters(weight)), node)
    shares = ir.matmul(ir.reshape(_with_zero(grad), (-1, grad.shape[-1])), _filters(weight))
    sources = im2col.sources(windows, tap_step=1, position_step=taps(windows))
    gathered = _take(ir.reshape(shares, (batch, -1, channels)), sources)
    return _image(ir.total(ir.reshape(gathered, (batch, sources.shape[0], -1)), [1]), node)


_WIDE: dict[str, Rule] = {"conv": _conv, "conv_input_grad": _conv_input_grad, "conv_weight_grad": _conv_weight_grad}


def _is_wide(node: Value) -> bool:
    outputs, inputs, *kernel = kernel_of(node).shape
    # A first layer has few inputs, but if its patches are small they cost less than moving its output would.
    has_inputs = inputs >= _MANY_CHANNELS or inputs * math.prod(kernel) <= outputs
    suits = (outputs >= _MANY_CHANNELS and has_inputs) or _is_pointwise(node.attrs["windows"])
    return node.attrs["groups"] == 1 and suits and not are_free(node.attrs["windows"])


def _overhead(node: Value, rows: int) -> float:
    """Estimate what a convolution costs beside its products, in a graph that has its channels last."""
    return size_at(convolutions.patches(node, rows), rows) * (1 if _is_wide(node) else 1 + gathering(rows))


def _pinned(x: Value) -> Value:
    """Move the channels of `x` last here, behind a `hold`, or the permute would float into all that follows."""
    moved = channels_last(x)
    return channels_first(Value("hold", (moved,), moved.shape, moved.dtype)) if moved.op == "permute" else x


def _keep_layout(node: Value) -> Value | None:
    """Apply a general rule with batch and channel swapped, so that it keeps the channels last, and not the batch."""
    x, rule = node.args[-1], im2col.RULES[node.op]
    if x.rank < 3 or x.shape[1] < _MANY_CHANNELS or channels_last(x).op == "permute":
        return rule(node)
    order = (1, 0, *range(2, node.rank))
    args, shape = tuple(ir.permute(_pinned(arg), order) for arg in node.args), ir.permute(node, order).shape
    return (result := rule(replace(node, args=args, shape=shape))) and ir.permute(result, order)


def lower(graph: Graph, rows: int) -> Graph:
    """Lower every convolution and pool, with the channels last where that is cheaper."""
    graph = convolutions.prepare(graph, rows)
    is_batch_last = convolutions.batch_last_test(graph, rows, _overhead)

    def convolve(node: Value) -> Value | None:
        return _WIDE[node.op](node) if _is_wide(node) and not is_batch_last(node) else convolutions.lower(node, rows)

    return graph.rewrite(dict.fromkeys(im2col.RULES, _keep_layout) | dict.fromkeys(_WIDE, convolve))
