"""A node of the graph: one operation and the tensor that it gives."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from device_runtime.bundle.manifest import DType
from device_runtime.tensors import Array
from exporters import ir
from exporters.ir.batch import is_batched

Shape = tuple[int, ...]

DTYPES: tuple[DType, ...] = ("bool", "int64", "float32")
"""In order of promotion."""


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Value:
    """Immutable and without strides. Build these with the functions of `exporters.ir`, which simplify as they go."""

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

    def on(self, args: tuple[Value, ...]) -> Value:
        """The same operation on other arguments, with no simplifying."""
        return self if args == self.args else Value(self.op, args, self.shape, self.dtype, self.attrs)

    def __repr__(self) -> str:
        return f"{self.op}:{self.dtype}{list(self.shape)}"

    def __add__(self, other: Operand) -> Value:
        return ir.elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return ir.elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return ir.elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return ir.elementwise("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return ir.elementwise("div", ir.cast(self, "float32"), other)

    def __rtruediv__(self, other: Operand) -> Value:
        return ir.elementwise("div", other, ir.cast(self, "float32"))

    def __neg__(self) -> Value:
        return ir.elementwise("neg", self)

    def __lt__(self, other: Operand) -> Value:
        return ir.elementwise("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return ir.elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return ir.elementwise("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return ir.elementwise("less_equal", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | float


def placeholder(name: str, shape: Shape, dtype: DType) -> Value:
    return Value("input", (), tuple(shape), dtype, {"name": name})


def constant(data: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(data)
    dtype = dtype or ("bool" if array.dtype.kind == "b" else "float32" if array.dtype.kind == "f" else "int64")
    with np.errstate(over="ignore"):
        return Value("constant", (), array.shape, dtype, {"data": np.array(array, dtype, order="C")})


def quantized(levels: Array, scale: Array) -> Value:
    """A constant that is stored in a quarter of the room: int8 `levels`, times a `scale` that broadcasts to them."""
    return Value("quantized", (), levels.shape, "float32", {"levels": levels, "scale": scale})


def known(value: Value) -> Array | None:
    """The contents of `value`, if they are the same on every run."""
    source = value.args[0] if value.op == "expand" else value
    return np.broadcast_to(source.attrs["data"], value.shape) if source.op == "constant" else None


def uniform(value: Value) -> float | None:
    """The one number that fills `value`, if it is such a constant."""
    source = value.args[0] if value.op == "expand" else value
    return source.attrs["data"].item() if source.op == "constant" and source.size == 1 else None
