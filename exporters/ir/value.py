"""A node of the graph, and the functions that build nodes.

Every builder simplifies as it goes. In particular, a `permute` or an `expand` is kept outermost for as long as it can
be. Most of them then meet their inverse or a broadcast and vanish, so a convolution can choose its own layout and its
neighbours follow.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, Literal

import numpy as np

from device_runtime.specs import NarrowDType
from device_runtime.tensors import Array
from exporters.errors import Unsupported
from exporters.ir.batch import as_count, counts_rows, is_batched
from exporters.ir.lengths import Length, extremes, is_at_most, is_free

Shape = tuple[int, ...]
DType = Literal["bool", "int64", "float32", "float64"] | NarrowDType
"""A model computes in the first three. Only the totals of metrics need float64, which has no quick kernels.

A narrow type is that of a stored weight, which is only sliced, looked up and widened.
"""

_PROMOTION_ORDER: tuple[DType, ...] = ("bool", "int64", "float32", "float64")
_REAL = frozenset(
    {"ceil", "cos", "erf", "exp", "floor", "log", "pow", "relu", "round", "sigmoid", "sign", "sin", "sqrt", "tanh"}
)
_NUMERIC = frozenset({"abs", "add", "div", "maximum", "minimum", "mul", "neg", "sub"})
_COMPARISONS = frozenset({"equal", "less", "less_equal"})
_LOGICAL = frozenset({"and", "not", "or"})
ELEMENTWISE = _REAL | _NUMERIC | _COMPARISONS | _LOGICAL | {"cast", "where"}

_ALONG_THE_BATCH = (
    "it treats rows of the batch by their position",
    "compute on the whole batch at once, without indexing, padding or looping along its first axis",
)


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Value:
    """One operation and the tensor that it gives. A value is immutable, and has no strides."""

    op: str
    args: tuple[Value, ...]
    shape: Shape
    dtype: DType
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_batched(self) -> bool:
        return is_batched(self.size)

    def with_args(self, args: tuple[Value, ...]) -> Value:
        """Return the same operation on other arguments, without simplifying it."""
        return self if args == self.args else Value(self.op, args, self.shape, self.dtype, self.attrs)

    def __repr__(self) -> str:
        return f"{self.op}:{self.dtype}{list(self.shape)}"

    def __add__(self, other: Operand) -> Value:
        return elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return elementwise("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return elementwise("div", cast(self, "float32"), other)

    def __rtruediv__(self, other: Operand) -> Value:
        return elementwise("div", other, cast(self, "float32"))

    def __neg__(self) -> Value:
        return elementwise("neg", self)

    def __lt__(self, other: Operand) -> Value:
        return elementwise("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return elementwise("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return elementwise("less_equal", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | float


# Inputs and constants.


def placeholder(name: str, shape: Shape, dtype: DType) -> Value:
    return Value("input", (), tuple(shape), dtype, {"name": name})


def constant(data: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(data)
    dtype = dtype or ("bool" if array.dtype.kind == "b" else "float32" if array.dtype.kind == "f" else "int64")
    with np.errstate(over="ignore"):
        return Value("constant", (), array.shape, dtype, {"data": np.array(array, dtype, order="C")})


def quantized(levels: Array, scale: Array) -> Value:
    """Make a constant that is stored as int8 `levels`, times a `scale` that broadcasts to them."""
    return Value("quantized", (), levels.shape, "float32", {"levels": levels, "scale": scale})


def widen(codes: Value, *scaling: Value, dtype: DType = "float32") -> Value:
    """Make the weight that `codes` stand for, with their scales and factors, as `device_runtime.narrow.widen` does.

    `narrow` and `take` choose their rows before the widening, so that no other row is widened.
    """
    if not scaling and codes.dtype == dtype:
        return codes
    shape = resized(codes.shape, codes.rank - 1, 2 * codes.shape[-1]) if len(scaling) == 2 else codes.shape
    return Value("widen", (codes, *scaling), shape, dtype)


def _widens_apart(x: Value, axis: int) -> bool:
    """Whether `x` is widened, and its slices along `axis` share no byte and no scale."""
    return x.op == "widen" and (len(x.args) == 1 or axis < x.rank - 1)


def constant_array(value: Value) -> Array | None:
    """Return the contents of `value` if it is a constant, and otherwise None."""
    source = value.args[0] if value.op == "expand" else value
    is_known = source.op == "constant" and not is_free(*value.shape)
    return np.broadcast_to(source.attrs["data"], value.shape) if is_known else None


def constant_scalar(value: Value) -> float | None:
    """Return the one number that fills `value` if it is such a constant, and otherwise None."""
    source = value.args[0] if value.op == "expand" else value
    return source.attrs["data"].item() if source.op == "constant" and source.size == 1 else None


# Operations that move elements.


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Return `shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permute(x: Value, order: Sequence[int]) -> Value:
    order = tuple(axis % x.rank for axis in order)
    shape = tuple(x.shape[axis] for axis in order)
    if order == tuple(range(x.rank)):
        return x
    if x.op == "permute":
        return permute(x.args[0], [x.attrs["order"][axis] for axis in order])
    if x.op == "expand":
        return expand(permute(x.args[0], order), shape)
    if x.op == "constant":
        return constant(x.attrs["data"].transpose(order), x.dtype)
    return Value("permute", (x,), shape, x.dtype, {"order": order})


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    return permute(x, order)


def transpose(x: Value) -> Value:
    """Swap the last two axes."""
    return move_axis(x, -1, -2)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(x.size // -math.prod(shape) if size == -1 else size for size in shape)
    assert math.prod(shape) == x.size, (x, shape)
    if shape == x.shape:
        return x
    if x.op == "reshape":
        return reshape(x.args[0], shape)
    if x.op == "constant":
        return constant(x.attrs["data"].reshape(shape), x.dtype)
    if x.op == "permute" and (moved := _reshape_under_permute(x, shape)):
        return moved
    if x.op == "expand" and (moved := _reshape_under_expand(x, shape)):
        return moved
    return Value("reshape", (x,), shape, x.dtype)


def _common_factors(a: Shape, b: Shape) -> tuple[list[int], list[range], list[range]] | None:
    """Return the coarsest axes that both shapes merge from, and which of them make each axis of `a` and of `b`."""
    ends = [list(accumulate(shape, mul, initial=1)) for shape in (a, b)]
    cuts = sorted({*ends[0], *ends[1]})
    if cuts[0] == 0 or any(high % low for low, high in pairwise(cuts)):
        return None
    of_a, of_b = ([range(cuts.index(low), cuts.index(high)) for low, high in pairwise(end)] for end in ends)
    return [high // low for low, high in pairwise(cuts)], of_a, of_b


def _reshape_under_permute(x: Value, shape: Shape) -> Value | None:
    """Move a reshape before the permute `x`, if the axes that it merges are also neighbours in the source."""
    if not (common := _common_factors(x.shape, shape)):
        return None
    _, old, new = common
    in_memory = [factor for axis in inverse(x.attrs["order"]) for factor in old[axis]]
    places = [[in_memory.index(factor) for factor in factors] for factors in new]
    if any(high != low + 1 for place in places for low, high in pairwise(place)):
        return None
    starts = [-1]
    for place in places:  # An axis of size 1 stays behind the one before it.
        starts.append(place[0] if place else starts[-1])
    order = sorted(range(len(shape)), key=lambda axis: starts[axis + 1])
    return permute(reshape(x.args[0], [shape[axis] for axis in order]), inverse(order))


def _reshape_under_expand(x: Value, shape: Shape) -> Value | None:
    """Move a reshape before the expand `x`, if it merges no broadcast axis with a real one."""
    if not (common := _common_factors(x.shape, shape)):
        return None
    sizes, old, new = common
    real = {factor for factors, size in zip(old, x.args[0].shape, strict=True) if size != 1 for factor in factors}
    if any(len({factor in real for factor in factors}) > 1 for factors in new):
        return None
    small = [math.prod(sizes[factor] for factor in factors if factor in real) for factors in new]
    return expand(reshape(x.args[0], small), shape)


def with_rank(x: Value, rank: int) -> Value:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def unsqueeze(x: Value, axis: int) -> Value:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def along(x: Value, axis: int, rank: int) -> Value:
    """Reshape a vector so that it broadcasts along one axis of a tensor of this rank."""
    return reshape(x, resized((1,) * rank, axis % rank, x.size))


def expand(x: Value, shape: Sequence[int]) -> Value:
    x = with_rank(x, len(shape))
    shape = tuple(old if new == -1 else new for old, new in zip(x.shape, shape, strict=True))
    if shape == x.shape:
        return x
    return Value("expand", (x.args[0] if x.op == "expand" else x,), shape, x.dtype)


def narrow(x: Value, axis: int, start: int, length: int, step: int = 1) -> Value:
    """Take `length` elements along `axis`, from `start` and `step` apart."""
    axis, step = axis % x.rank, step if length > 1 else 1
    shape = resized(x.shape, axis, length)
    if length == x.shape[axis]:
        return x
    if x.op == "concat" and x.attrs["axis"] == axis and step == 1:
        for part, offset in zip(x.args, accumulate((part.shape[axis] for part in x.args), initial=0), strict=False):
            if is_at_most(offset, start) and is_at_most(start + length, offset + part.shape[axis]):
                return narrow(part, axis, start - offset, length)
    if counts_rows(x.shape[axis]):
        if step != 1 or not _are_whole_batches(start, length):
            raise Unsupported(*_ALONG_THE_BATCH)
        return take(x, arange(length) + start, axis) if length else full(shape, 0, x.dtype)
    if length == 0 and is_free(*shape):
        return full(shape, 0, x.dtype)
    if (x.op == "constant" and not is_free(start, length)) or length == 0:
        data = x.attrs["data"].take(range(start, start + length * step, step), axis) if length else np.empty(shape)
        return constant(data, x.dtype)
    if x.op == "permute":
        order = x.attrs["order"]
        return permute(narrow(x.args[0], order[axis], start, length, step), order)
    if x.op == "expand":
        source = x.args[0]
        return expand(source if source.shape[axis] == 1 else narrow(source, axis, start, length, step), shape)
    if _widens_apart(x, axis):
        return widen(*(narrow(part, axis, start, length, step) for part in x.args), dtype=x.dtype)
    if x.op == "pad" and x.args[0].shape == shape and (start, step) == (x.attrs["widths"][axis][0], 1):
        return x.args[0]
    if x.op == "narrow" and x.attrs["axis"] == axis:
        return narrow(x.args[0], axis, x.attrs["start"] + start * x.attrs["step"], length, step * x.attrs["step"])
    return Value("narrow", (x,), shape, x.dtype, {"axis": axis, "start": start, "step": step})


def _are_whole_batches(*counts: int) -> bool:
    """Whether each count is a multiple of the batch's rows, as where two views of it are joined and then parted."""
    return all(not is_free(count) and (count == 0 or counts_rows(count)) for count in counts)


def select(x: Value, axis: int, index: int) -> Value:
    axis %= x.rank
    return reshape(narrow(x, axis, index % x.shape[axis], 1), resized(x.shape, axis))


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.size] or parts[:1]
    first, axis = parts[0], axis % parts[0].rank
    if len(parts) == 1:
        return first
    if len({counts_rows(part.shape[axis]) for part in parts}) > 1:
        raise Unsupported(*_ALONG_THE_BATCH)
    orders = {part.attrs.get("order") for part in parts if part.op != "expand"}
    if len(orders) == 1 and (order := orders.pop()):
        return permute(concat([permute(part, inverse(order)) for part in parts], order[axis]), order)
    shape = resized(first.shape, axis, sum(part.shape[axis] for part in parts))
    return Value("concat", tuple(parts), shape, first.dtype, {"axis": axis})


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def pad(x: Value, axis: int, before: int, after: int, fill: float = 0) -> Value:
    """Pad one axis with `fill`. A negative amount crops instead."""
    axis %= x.rank
    if is_free(before, after):  # The widths of a `pad` are fixed, so this pads by the most, and then crops.
        most = [max(extremes(width)[1], 0) for width in (before, after)]
        return narrow(pad(x, axis, most[0], most[1], fill), axis, most[0] - before, before + x.shape[axis] + after)
    if is_at_most(kept := x.shape[axis] + min(before, 0) + min(after, 0), 0):
        return expand(constant(fill, x.dtype), resized(x.shape, axis, before + x.shape[axis] + after))
    if before * after < 0 and not is_at_most(1, kept):  # Cropping first would leave nothing of a short sequence.
        wide = pad(x, axis, max(before, 0), max(after, 0), fill)
        return narrow(wide, axis, max(-before, 0), before + x.shape[axis] + after)
    x = narrow(x, axis, max(-before, 0), kept)
    before, after = max(before, 0), max(after, 0)
    if not before and not after:
        return x
    if counts_rows(x.shape[axis]):
        if not _are_whole_batches(before, after):
            raise Unsupported(*_ALONG_THE_BATCH)
        first, last = (full(resized(x.shape, axis, width), fill, x.dtype) for width in (before, after))
        return concat([first, x, last], axis)
    if x.op == "permute":
        order = x.attrs["order"]
        return permute(pad(x.args[0], order[axis], before, after, fill), order)
    shape, widths = resized(x.shape, axis, before + x.shape[axis] + after), ((0, 0),) * x.rank
    if x.op == "pad" and x.attrs["fill"] == fill:
        x, widths = x.args[0], x.attrs["widths"]
    widths = (*widths[:axis], (widths[axis][0] + before, widths[axis][1] + after), *widths[axis + 1 :])
    return Value("pad", (x,), shape, x.dtype, {"widths": widths, "fill": fill})


def spread(x: Value, axis: int, start: int, size: int, step: int = 1) -> Value:
    """Place `x` among zeros of this `size` along `axis`, where `narrow` would read it. This is `narrow`'s adjoint."""
    axis %= x.rank
    if step > 1 and x.shape[axis] > 1:
        x = reshape(pad(unsqueeze(x, axis + 1), axis + 1, 0, step - 1), resized(x.shape, axis, x.shape[axis] * step))
    return pad(x, axis, start, size - start - x.shape[axis])


# Operations that read or write at computed indices, which are never negative.


def take(x: Value, index: Value, axis: int) -> Value:
    """Read whole slices of `x`, as `numpy.take` does."""
    axis %= x.rank
    if _widens_apart(x, axis):
        return widen(*(take(part, index, axis) for part in x.args), dtype=x.dtype)
    if x.op == "permute" and index.rank == 1 and _widens_apart(x.args[0], (order := x.attrs["order"])[axis]):
        return permute(take(x.args[0], index, order[axis]), order)
    return Value("take", (x, index), resized(x.shape, axis, *index.shape), x.dtype, {"axis": axis})


def add_rows(x: Value, index: Value, rows: Value) -> Value:
    """Add each of `rows` to the row of `x` that the vector `index` names."""
    return Value("add_rows", (x, index, rows), x.shape, x.dtype)


def gather(x: Value, index: Value, axis: int) -> Value:
    """Read single elements, as `torch.gather` does."""
    return Value("gather", (x, index), index.shape, x.dtype, {"axis": axis % x.rank})


def scatter(x: Value, index: Value, source: Value, axis: int, *, add: bool) -> Value:
    """Write single elements, as `torch.scatter` or `torch.scatter_add` does. `source` has the shape of `index`."""
    return Value("scatter", (x, index, source), x.shape, x.dtype, {"axis": axis % x.rank, "add": add})


# Operations that compute.


def number(value: Operand) -> Value:
    """Make a value of a Python number. One derived from the batch's sizes, such as `n` or `1 / n`, stays symbolic."""
    if isinstance(value, Value):
        return value
    if is_free(value):
        return Value("count", (), (), "int64", {"size": value})
    if count := as_count(value):
        rows = Value("count", (), (), "int64", {"size": abs(count.size)})
        return cast((rows if value > 0 else -rows) + count.offset, constant(value).dtype)
    for numerator in (1, 2):  # These are in the gradients of a mean, and of a mean of squares.
        if isinstance(value, float) and value and as_count(numerator / value):
            return numerator / number(numerator / value)
    return constant(value)


def full(shape: Sequence[int], fill: Operand, dtype: DType = "float32") -> Value:
    return expand(cast(number(fill), dtype), shape)


def arange(size: int) -> Value:
    """Count from 0 to `size - 1`. The device computes this, so that index tables take no room in a program."""
    return Value("arange", (), (size,), "int64")


def measure(count: Value, length: Length) -> Value:
    """Count from 0 to `count - 1`. From here on, `length` is the number that the scalar `count` holds."""
    return Value("measure", (count,), (length.size,), "int64")


def promote(*operands: Operand, at_least: DType = "bool") -> list[Value]:
    values = [number(operand) for operand in operands]
    dtype = max((at_least, *(value.dtype for value in values)), key=_PROMOTION_ORDER.index)
    return [cast(value, dtype) for value in values]


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if x.op == "widen" and dtype == "float32":  # Small integers need not pass through int64.
        return widen(*x.args)
    if x.op == "expand":
        return expand(cast(x.args[0], dtype), x.shape)
    return constant(x.attrs["data"], dtype) if x.op == "constant" else _broadcast("cast", [x], dtype)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    branches = promote(chosen, otherwise, at_least="int64")
    result = _broadcast("where", [cast(condition, "bool"), *branches], branches[0].dtype)
    return cast(result, promote(chosen, otherwise)[0].dtype)


def elementwise(op: str, *operands: Operand) -> Value:
    """Apply `op`, broadcasting and promoting as NumPy does, except that `div` of integers rounds towards zero."""
    if op in _LOGICAL:
        return _broadcast(op, [cast(number(operand), "bool") for operand in operands], "bool")
    args = promote(*operands, at_least="float32" if op in _REAL else "int64")
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}.get(op)
    if neutral is not None and constant_scalar(args[1]) == neutral:
        return expand(args[0], _broadcast_shape(args))
    if op in ("add", "mul") and constant_scalar(args[0]) == neutral:
        return expand(args[1], _broadcast_shape(args))
    return _broadcast(op, args, "bool" if op in _COMPARISONS else args[0].dtype)


def _broadcast_shape(args: Sequence[Value]) -> Shape:
    rank = max(arg.rank for arg in args)
    shapes = [(1,) * (rank - arg.rank) + arg.shape for arg in args]
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True))


def _broadcast(op: str, args: Sequence[Value], dtype: DType) -> Value:
    shape = _broadcast_shape(args)
    args = [with_rank(arg.args[0] if arg.op == "expand" else arg, len(shape)) for arg in args]
    order = _shared_layout(args) or range(len(shape))
    args = [permute(arg, inverse(order)) for arg in args]
    return expand(permute(Value(op, tuple(args), _broadcast_shape(args), dtype), order), shape)


def _shared_layout(args: Sequence[Value]) -> tuple[int, ...] | None:
    """Choose the permutation to compute under. In a tie, activations keep theirs and weights go back to their own."""
    largest = max(arg.size for arg in args)
    votes = Counter(arg.attrs.get("order") for arg in args if arg.size == largest)
    return max(votes, key=lambda order: (votes[order], (order is not None) == is_batched(largest)))


def reduce(op: str, x: Value, axes: Iterable[int]) -> Value:
    """Take the `sum`, `max` or `min` over `axes`, which are kept with size 1."""
    axes = tuple(sorted({axis % x.rank for axis in axes if x.rank and x.shape[axis] != 1}))
    (x,) = promote(x, at_least="int64")
    if not axes:
        return x
    if x.op == "permute":
        order = x.attrs["order"]
        return permute(reduce(op, x.args[0], [order[axis] for axis in axes]), order)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Value(op, (x,), shape, x.dtype, {"axes": axes})


def total(x: Value, axes: Iterable[int]) -> Value:
    return reduce("sum", x, axes)


def mean(x: Value, axes: Iterable[int]) -> Value:
    summed = total(x, axes)
    return summed / (x.size // summed.size)


def scan(op: str, x: Value, axis: int) -> Value:
    """Apply `softmax`, `log_softmax` or `cumsum` along `axis`."""
    (x,) = promote(x, at_least="int64" if op == "cumsum" else "float32")
    return Value(op, (x,), x.shape, x.dtype, {"axis": axis % x.rank})


def argmax(x: Value, axis: int) -> Value:
    """Find the first of the largest elements along `axis`, which is kept with size 1."""
    axis %= x.rank
    if x.dtype == "int64":  # As floats, large numbers such as timestamps would tie.
        x = elementwise("equal", x, reduce("max", x, [axis]))
    return Value("argmax", (cast(x, "float32"),), resized(x.shape, axis, 1), "int64", {"axis": axis})


def sort_order(x: Value, axis: int) -> Value:
    """Find the places of the elements along `axis`, smallest first. Equal ones come in any order. None may be NaN."""
    return Value("sort_order", (x,), x.shape, "int64", {"axis": axis % x.rank})


def matmul(a: Value, b: Value) -> Value:
    """Multiply matrices, or stacks of them. A plain matrix on either side is broadcast over the other's stack."""
    stack = max(a.shape[:-2], b.shape[:-2], key=len)
    assert a.shape[-1] == b.shape[-2] and {a.shape[:-2], b.shape[:-2]} <= {stack, ()}, (a, b)
    shape = (*stack, a.shape[-2], b.shape[-1])
    if stack and b.op == "expand" and b.args[0].shape == (*[1] * len(stack), *b.shape[-2:]) and a.shape[:-2] == stack:
        # For an input that is not contiguous, PyTorch repeats a dense layer's matrix along a stack.
        return reshape(matmul(reshape(a, (-1, a.shape[-1])), reshape(b.args[0], b.shape[-2:])), shape)
    if stack and math.prod(stack) == 1:
        return reshape(matmul(reshape(a, a.shape[-2:]), reshape(b, b.shape[-2:])), shape)
    return Value("matmul", (cast(a, "float32"), cast(b, "float32")), shape, "float32")
