"""The general lowering of convolutions and pools: unfold the patches (im2col), then multiply or reduce them.

Tensors are laid out as `[channel, *space, batch]`. With the batch last, every move along space copies whole runs of
memory, a convolution is one matrix product whatever the batch size, and flattening for a dense layer is free. A tap is
one element of a kernel.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import combinations_with_replacement

from exporters import ir
from exporters.ir import Value
from exporters.ir.graph import Rule
from exporters.ir.lengths import is_at_most
from exporters.ir.spatial import Window, Windows, are_free, counts, kernels, sizes, taps

_MAX_FOLDED_BY_PRODUCT = 64  # A product with a matrix of zeros and ones costs this many operations an element.
_MAX_READERS = 4
_MAX_TAPS_APART = 9
"""A max pool of up to this many taps goes tap by tap, which halves its passes over memory but takes more nodes."""


def batch_last(x: Value) -> Value:
    return ir.move_axis(x, 0, -1)


def batch_first(x: Value) -> Value:
    return ir.move_axis(x, -1, 0)


def unfold(x: Value, windows: Windows, fill: float = 0) -> Value:
    """Return what each tap of the kernel reads, as `[channel, tap, *positions, batch]`."""
    return _gather_taps(x, windows, fill, slice(None))


def _unfold_by_rows(x: Value, windows: Windows) -> Value:
    """Do what `unfold` does in fewer pieces where windows overlap much, since a gather pays for each piece.

    Each row is unfolded once, and then copied whole for every tap that reads it.
    """
    if len(windows) != 2 or windows[0].kernel <= 2 * windows[0].stride * windows[0].dilation or windows[0].count == 1:
        return unfold(x, windows)
    x, (down, across) = _padded(x, windows), windows
    channels, height, _, batch = x.shape
    rows = ir.take(ir.reshape(x, (channels * height, -1, batch)), ir.reshape(_offsets(across), [-1]), 1)
    index = ir.unsqueeze(_offsets(down), 1) * across.kernel + ir.unsqueeze(ir.arange(across.kernel), 1)
    patches = ir.take(ir.reshape(rows, (channels, height * across.kernel, -1)), ir.reshape(index, [-1]), 1)
    return ir.reshape(patches, (channels, taps(windows), *counts(windows), batch))


def _unfold_apart(x: Value, windows: Windows, fill: float = 0) -> list[Value]:
    """Unfold into one tensor for each tap, without the copy that splitting the result of `unfold` would cost."""
    return [ir.select(_gather_taps(x, windows, fill, slice(tap, tap + 1)), 1, 0) for tap in range(taps(windows))]


def _gather_taps(x: Value, windows: Windows, fill: float, which: slice) -> Value:
    padded, chosen = _padded(x, windows, fill), range(taps(windows))[which]
    shape = (x.shape[0], len(chosen), *counts(windows), x.shape[-1])
    if math.prod(shape) == padded.size and keeps_order(windows):
        return ir.reshape(padded, shape)
    index = ir.reshape(ir.narrow(_tap_indices(windows), 0, chosen.start, len(chosen)), [-1])
    if padded is x or len(windows) == 1 or are_free(windows):
        return ir.reshape(ir.take(_pixels(padded), index, 1), shape)
    # Padding each row is slow, so the pixels' numbers are padded instead, with that of one more pixel.
    count = math.prod(sizes(windows))
    numbers = _padded(ir.reshape(ir.arange(count), (1, *sizes(windows))), windows, count)
    index = ir.take(ir.reshape(numbers, [-1]), index, 0)
    return ir.reshape(ir.take(ir.pad(_pixels(x), 1, 0, 1, fill), index, 1), shape)


def _pixels(x: Value) -> Value:
    return ir.reshape(x, (x.shape[0], -1, x.shape[-1]))


def keeps_order(windows: Windows) -> bool:
    """Whether patches lie as their elements do: no axis with several taps follows one with several positions."""
    pairs = combinations_with_replacement(windows, 2)
    return all(first.count == 1 or second.kernel == 1 for first, second in pairs)


def _padded(x: Value, windows: Windows, fill: float = 0) -> Value:
    for axis, window in enumerate(windows, 1):
        x = ir.pad(x, axis, window.padding, window.end_padding, fill)
    return x


def _tap_indices(windows: Windows) -> Value:
    """Return which pixel of the padded input each tap reads, as `[tap, position]`."""
    index, rank = ir.constant(0), len(windows)
    for axis, window in enumerate(windows):
        shape = (*[1] * axis, window.kernel, *[1] * (rank - 1), window.count, *[1] * (rank - 1 - axis))
        index = index * (window.padding + window.size + window.end_padding) + ir.reshape(_offsets(window), shape)
    return ir.reshape(index, [taps(windows), -1])


def _offsets(window: Window) -> Value:
    """Return where each tap reads from each position along one axis, counted from the start of the padding."""
    return ir.unsqueeze(ir.arange(window.kernel) * window.dilation, 1) + ir.arange(window.count) * window.stride


def _incidence(window: Window) -> Value:
    """Return `[tap, position, element]`, which is true where that tap, at that position, reads that input element."""
    return ir.elementwise("equal", ir.unsqueeze(_offsets(window), -1), ir.arange(window.size) + window.padding)


def fold(patches: Value, windows: Windows) -> Value:
    """Sum into each element the taps that read it (col2im). This is the adjoint of `unfold`."""
    if all(window.dilation == 1 and window.kernel == window.stride for window in windows):
        return _fold_tiles(patches, windows)
    if _is_gathered(windows):
        return _fold_by_gathering(patches, windows)
    x = ir.reshape(patches, (patches.shape[0], *kernels(windows), *patches.shape[2:]))
    for window in windows:  # x is [channel, *taps to do, *sizes done, *positions to do, batch].
        x = _fold_axis(ir.move_axis(x, 1, len(windows)), len(windows), window)
    return x


def _fold_tiles(patches: Value, windows: Windows) -> Value:
    """Fold windows that neither overlap nor leave gaps, which takes only a shuffle of their elements."""
    rank, (channels, *_, batch) = len(windows), patches.shape
    spans = tuple(window.span for window in windows)
    if keeps_order(windows):
        return _trimmed(ir.reshape(patches, (channels, *spans, batch)), windows)
    index = ir.reshape(ir.arange(math.prod(spans)), kernels(windows) + counts(windows))
    index = ir.permute(index, [axis + half for axis in range(rank) for half in (rank, 0)])
    index, is_cropped = ir.reshape(index, (1, *spans, 1)), all(is_at_most(0, each.overhang) for each in windows)
    index = _trimmed(index, windows) if is_cropped else index  # This spares a pass over the elements themselves.
    x = ir.take(_pixels(patches), ir.reshape(index, [-1]), 1)
    x = ir.reshape(x, (channels, *index.shape[1:-1], batch))
    return x if is_cropped else _trimmed(x, windows)


def _trimmed(x: Value, windows: Windows) -> Value:
    """Crop the padding from all that the windows span, and put zeros where they do not reach."""
    for axis, window in enumerate(windows, 1):
        x = ir.pad(x, axis, -window.padding, -window.overhang)
    return x


def _is_gathered(windows: Windows) -> bool:
    """Whether so few taps read each element that fetching them beats a product, whose work grows with the image."""
    readers = math.prod(math.ceil(each.kernel / (each.stride if each.dilation == 1 else 1)) for each in windows)
    return not are_free(windows) and readers <= _MAX_READERS


def _fold_by_gathering(patches: Value, windows: Windows) -> Value:
    (channels, *_, batch), shares = patches.shape, ir.pad(_pixels(patches), 1, 0, 1)
    index = sources(windows, tap_step=math.prod(counts(windows)), position_step=1)
    parts = [ir.take(shares, ir.select(index, 0, reader), 1) for reader in range(index.shape[0])]
    return ir.reshape(sum(parts[1:], parts[0]), (channels, *sizes(windows), batch))


def sources(windows: Windows, *, tap_step: int, position_step: int) -> Value:
    """Return, as `[reader, element]`, where each share of an element lies among the patches, or else their number."""
    nowhere, index = taps(windows) * math.prod(counts(windows)), ir.constant([[0]])
    for axis, window in enumerate(windows):
        (tap, position), later = _readers(window, nowhere), windows[axis + 1 :]
        offset = position * (math.prod(counts(later)) * position_step) + tap * (taps(later) * tap_step)
        index = ir.reshape(index, (index.shape[0], 1, -1, 1)) + ir.reshape(offset, (1, -1, 1, window.size))
        index = ir.reshape(index, (index.shape[0] * index.shape[1], -1))
    return ir.elementwise("minimum", index, nowhere)


def _readers(window: Window, nowhere: int) -> tuple[Value, Value]:
    """Return, as `[reader, element]`, each tap that may read an element, and from which position, or `nowhere`."""
    period = window.stride if window.dilation == 1 else 1  # Only every `period`th tap can read an element.
    place = ir.arange(window.size) + window.padding
    first = place - ir.elementwise("div", place, period) * period
    tap = ir.unsqueeze(ir.arange(math.ceil(window.kernel / period)) * period, 1) + first
    start = place - tap * window.dilation
    position = ir.elementwise("div", start, window.stride)
    sees = ir.elementwise("equal", position * window.stride, start)
    for condition in tap < window.kernel, position >= 0, position < window.count:
        sees = ir.elementwise("and", sees, condition)
    return tap, ir.where(sees, position, nowhere)


def _fold_axis(x: Value, axis: int, window: Window) -> Value:
    """Fold the taps along `axis`, and the positions along the next, into one axis of the input's size."""
    if window.size > _MAX_FOLDED_BY_PRODUCT or window.kernel == 1:
        starts = [tap * window.dilation - window.padding for tap in range(window.kernel)]
        parts = [
            ir.spread(ir.select(x, axis, tap), axis, start, window.size, window.stride)
            for tap, start in enumerate(starts)
        ]
        return sum(parts[1:], parts[0])
    was_seen = ir.transpose(ir.reshape(_incidence(window), (-1, window.size)))
    summed = ir.matmul(was_seen, ir.reshape(x, (math.prod(x.shape[:axis]), was_seen.shape[1], -1)))
    return ir.reshape(summed, (*x.shape[:axis], window.size, *x.shape[axis + 2 :]))


def _matrices(x: Value, groups: int, rows: int) -> Value:
    """Reshape `x` into one matrix for each group."""
    return ir.reshape(x, (groups, rows // groups, -1))


def _patches(x: Value, node: Value) -> Value:
    windows = node.attrs["windows"]
    return _matrices(_unfold_by_rows(batch_last(x), windows), node.attrs["groups"], x.shape[1] * taps(windows))


def _conv(node: Value) -> Value:
    x, weight = node.args
    product = ir.matmul(_matrices(weight, node.attrs["groups"], weight.shape[0]), _patches(x, node))
    return batch_first(ir.reshape(product, batch_last(node).shape))


def _conv_weight_grad(node: Value) -> Value:
    grad, x = node.args
    grads = _matrices(batch_last(grad), node.attrs["groups"], grad.shape[1])
    return ir.reshape(ir.matmul(grads, ir.transpose(_patches(x, node))), node.shape)


def _conv_input_grad(node: Value) -> Value:
    (grad, weight), windows, groups = node.args, node.attrs["windows"], node.attrs["groups"]
    # With the kernel's axes reversed, the taps that `fold` sums first lie next to their positions, and need no move.
    # That pays unless the weight is large beside the patches.
    is_reversed = not _is_gathered(windows) and weight.shape[0] <= math.prod(counts(windows))
    order = range(1, len(windows) + 1)[:: -1 if is_reversed else 1]
    weight = ir.permute(weight, [0, 1, *(axis + 1 for axis in order)])
    weights, grads = _matrices(weight, groups, weight.shape[0]), _matrices(batch_last(grad), groups, grad.shape[1])
    patches = ir.reshape(ir.matmul(ir.transpose(weights), grads), (node.shape[1], *weight.shape[2:], -1))
    patches = ir.permute(patches, [0, *order, -1])
    return batch_first(fold(ir.reshape(patches, (node.shape[1], taps(windows), *counts(windows), -1)), windows))


def _pool(compute: Callable[..., Value]) -> Rule:
    """Make a rule of `compute`, which gets the node's arguments with the batch last, and then its windows."""
    return lambda node: batch_first(compute(*map(batch_last, node.args), node.attrs["windows"]))


def _over_taps(op: str, patches: Value) -> Value:
    return ir.select(ir.reduce(op, patches, [1]), 1, 0)


def _largest(seen: list[Value]) -> Value:
    return reduce(partial(ir.elementwise, "maximum"), seen)


@_pool
def _max_pool(x: Value, windows: Windows) -> Value:
    if taps(windows) > _MAX_TAPS_APART:
        return _over_taps("max", unfold(x, windows, -math.inf))
    return _largest(_unfold_apart(x, windows, -math.inf))


@_pool
def _max_pool_grad(grad: Value, x: Value, windows: Windows) -> Value:
    if taps(windows) > _MAX_TAPS_APART:
        shares = _is_first_largest(unfold(x, windows, -math.inf)) * ir.unsqueeze(grad, 1)
    else:
        shares = _route_to_first_max(grad, _unfold_apart(x, windows, -math.inf))
    return fold(shares, windows)


def _route_to_first_max(grad: Value, seen: list[Value]) -> Value:
    """Offer the gradient to each tap in turn, which keeps it if it holds the maximum, and passes it on if not."""
    largest, shares = _largest(seen), []
    for tap in seen[:-1]:
        passed = grad * (largest - tap > 0)
        shares.append(grad - passed)
        grad = passed
    return ir.stack([*shares, grad], 1)


def _is_first_largest(patches: Value) -> Value:
    count = patches.shape[1]
    priority = ir.along(ir.cast(count - ir.arange(count), "float32"), 1, patches.rank)
    claims = ir.elementwise("equal", patches, ir.reduce("max", patches, [1])) * priority
    return ir.elementwise("equal", ir.reduce("max", claims, [1]), priority)


@_pool
def _sum_pool(x: Value, windows: Windows) -> Value:
    return _over_taps("sum", unfold(x, windows))


@_pool
def _sum_pool_grad(grad: Value, windows: Windows) -> Value:
    return fold(ir.expand(ir.unsqueeze(grad, 1), (grad.shape[0], taps(windows), *grad.shape[1:])), windows)


def _relu_grad(node: Value) -> Value:
    grad, output = node.args
    return grad * (output > 0)


RULES: dict[str, Rule] = {
    "conv": _conv,
    "conv_input_grad": _conv_input_grad,
    "conv_weight_grad": _conv_weight_grad,
    "max_pool": _max_pool,
    "max_pool_grad": _max_pool_grad,
    "sum_pool": _sum_pool,
    "sum_pool_grad": _sum_pool_grad,
    "relu_grad": _relu_grad,
}
"""The rule for each operation of `ir.spatial`, which a back end uses unless it has a better one."""
