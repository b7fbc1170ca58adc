"""A stand-in for a NumPy array, which records what is done to it as values of the IR.

It has the part of NumPy that the built-in metrics use, with NumPy's own promotion of types and treatment of NaN. Any
other function raises a TypeError.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from device_runtime.tensors import Array
from exporters import ir
from exporters.ir import Value
from exporters.ir.lengths import FreeSize

_Axes = int | tuple[int, ...] | None


class TracedArray(NDArrayOperatorsMixin):
    def __init__(self, value: Value) -> None:
        self.value, self.dtype = value, np.dtype(value.dtype)
        self.shape, self.ndim, self.size = value.shape, value.rank, value.size

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: tuple[Any, int]) -> TracedArray:
        """Only `x[..., index]` is traced."""
        assert key[0] is ...
        return TracedArray(ir.select(self.value, -1, key[1]))

    def __bool__(self) -> bool:
        raise TypeError("a program cannot branch on its data")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc not in _UFUNCS or method != "__call__" or options:
            return NotImplemented
        return TracedArray(_UFUNCS[ufunc](*_promoted(*operands)))

    def __array_function__(self, function: Any, types: Any, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
        return TracedArray(_FUNCTIONS[function](*args, **kwargs)) if function in _FUNCTIONS else NotImplemented

    def astype(self, dtype: DTypeLike) -> TracedArray:
        return TracedArray(value_of(self, dtype))

    def reshape(self, *sizes: Any) -> TracedArray:
        return TracedArray(ir.reshape(self.value, sizes[0] if isinstance(sizes[0], tuple) else sizes))

    def sum(self, axis: _Axes = None, keepdims: bool = False) -> TracedArray:
        return self._reduce("sum", axis, keepdims)

    def max(self, axis: _Axes = None, keepdims: bool = False) -> TracedArray:
        """Unlike NumPy's, this may pass over a NaN."""
        return self._reduce("max", axis, keepdims)

    def any(self, axis: _Axes = None) -> TracedArray:
        return TracedArray(self.astype(bool).sum(axis).value > 0)

    def argmax(self, axis: int) -> TracedArray:
        """Find the first NaN, or else the first of the largest. Runtimes differ on a NaN, so it is looked for apart."""
        is_nan = ir.cast(_UFUNCS[np.isnan](self.value), "float32")
        first_nan = ir.argmax(is_nan, axis)
        found = ir.where(ir.gather(is_nan, first_nan, axis), first_nan, ir.argmax(self.value, axis))
        return TracedArray(ir.select(found, axis, 0))

    def _reduce(self, op: str, axis: _Axes, keepdims: bool) -> TracedArray:
        axes = range(self.ndim) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, self.ndim)
        reduced = ir.reduce(op, self.value, axes)
        kept = [size for index, size in enumerate(self.shape) if index not in axes]
        return TracedArray(reduced if keepdims else ir.reshape(reduced, kept))


def value_of(operand: TracedArray | Array | float, dtype: DTypeLike) -> Value:
    """Return an array or a number as a value of this type. A size that depends on the batch stays symbolic."""
    name: Any = np.dtype(dtype).name
    if isinstance(operand, TracedArray):
        return ir.cast(operand.value, name)
    if isinstance(operand, int | FreeSize) and ir.is_batched(operand):
        return ir.cast(ir.number(operand), name)
    return ir.constant(operand, name)


def _promoted(*operands: Any) -> list[Value]:
    dtype = np.result_type(
        *(each.dtype if isinstance(each, TracedArray) else 0 if ir.is_free(each) else each for each in operands)
    )
    return [value_of(operand, dtype) for operand in operands]


def _differs(a: Value, b: Value) -> Value:
    return ir.elementwise("not", ir.elementwise("equal", a, b))


def _bincount(x: TracedArray, weights: TracedArray, minlength: int) -> Value:
    """Unlike NumPy's, the result never grows past `minlength`."""
    return ir.scatter(ir.full([minlength], 0, "float64"), x.value, value_of(weights, np.float64), 0, add=True)


def _roll(x: TracedArray, shift: int, axis: int) -> Value:
    cut = -shift % x.shape[axis]
    return ir.concat([ir.narrow(x.value, axis, cut, x.shape[axis] - cut), ir.narrow(x.value, axis, 0, cut)], axis)


def _searchsorted(edges: Array, x: TracedArray, side: str) -> Value:
    """Bisect, so that no tensor is larger than `x`. Unlike in NumPy, a NaN comes before every edge."""
    halvings = len(edges).bit_length()
    table = ir.constant(np.pad(edges, (0, 2**halvings - len(edges)), constant_values=np.nan), "float64")
    is_past, passed = {"left": "less", "right": "less_equal"}[side], ir.full(x.shape, 0, "int64")
    for step in (2**power for power in reversed(range(halvings))):
        edge = ir.take(table, passed + ir.constant(step - 1), 0)
        passed += ir.elementwise(is_past, edge, x.value) * ir.constant(step)
    return passed


_UFUNCS: dict[np.ufunc, Callable[..., Value]] = {
    np.absolute: partial(ir.elementwise, "abs"),
    np.add: partial(ir.elementwise, "add"),
    np.bitwise_and: partial(ir.elementwise, "and"),
    np.bitwise_or: partial(ir.elementwise, "or"),
    np.divide: partial(ir.elementwise, "div"),
    np.equal: partial(ir.elementwise, "equal"),
    np.exp: partial(ir.elementwise, "exp"),
    np.greater: lambda a, b: b < a,
    np.invert: partial(ir.elementwise, "not"),
    np.isnan: lambda x: _differs(x, x),
    np.less: partial(ir.elementwise, "less"),
    np.less_equal: partial(ir.elementwise, "less_equal"),
    np.log: partial(ir.elementwise, "log"),
    np.multiply: partial(ir.elementwise, "mul"),
    np.negative: partial(ir.elementwise, "neg"),
    np.not_equal: _differs,
    np.square: lambda x: x * x,
    np.subtract: partial(ir.elementwise, "sub"),
}
"""The bitwise ones are only for booleans, and `divide` is only for floats."""

_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    np.arange: ir.arange,
    np.bincount: _bincount,
    np.broadcast_to: lambda x, shape: ir.expand(x.value, shape),
    np.moveaxis: lambda x, source, destination: ir.move_axis(x.value, source, destination),
    np.ones_like: lambda x, dtype=None: ir.expand(value_of(1, dtype or x.dtype), x.shape),
    np.roll: _roll,
    np.searchsorted: _searchsorted,
    np.take_along_axis: lambda x, index, axis: ir.gather(x.value, index.value, axis),
    np.where: lambda condition, a, b: ir.where(condition.value, *_promoted(a, b)),
}
