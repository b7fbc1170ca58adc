"""What every data format gives: rows of named values, each of which can say where it came from.

A field changes its dtype or its shape only where that keeps its meaning. Any other change is refused, by row.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from typing import Any, Self
from uuid import UUID

import numpy as np

from device_runtime.cells import Cell, is_gap, number_in
from device_runtime.errors import DataError
from device_runtime.ragged import Ragged, Rows
from device_runtime.specs import DType
from device_runtime.tensors import Array

CHUNK_BYTES = 4 * 2**20

_TEXTS_AT_ONCE = 2**16


class UnfitRows(DataError):
    """Some rows hold values that cannot be used, though the rest may be sound."""

    rows: Array
    """For each row of the field, whether it is one of them."""


@dataclass(frozen=True)
class Field:
    """One array, or some columns of a table, with a row for each example or else for each step of its sequence."""

    values: Array
    origin: str
    name: str
    columns: tuple[str, ...] | None = None
    """In a table, the column of each value in a row."""
    row_numbers: Array | None = None
    """In a table, each row's number as a spreadsheet shows it."""
    first_row: int = 0
    """Where there are no row numbers, how many of the file's rows come before these."""
    lengths: Array | None = None
    """If the examples are sequences, each one's length. `values` then has their steps end to end."""

    @classmethod
    def of(cls, rows: Rows, origin: str, name: str, **keys: Any) -> Self:
        if isinstance(rows, Ragged):
            return cls(rows.values, origin, name, lengths=rows.lengths, **keys)
        return cls(rows, origin, name, **keys)

    @property
    def array(self) -> Rows:
        """The values, with a row for each example."""
        return self.values if self.lengths is None else Ragged.cut(self.values, self.lengths)

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind in "TU"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example, or of the longest."""
        return self.array.shape[1:]

    def holding(self, values: Array) -> Self:
        return replace(self, values=values)

    def finite(self) -> Self:
        """Return the field itself, once it is known to hold no NaN and no infinity."""
        if self.values.dtype.kind == "f":
            self.refuse(~np.isfinite(self.values), "is not a finite number; fill it in, or remove the row")
        return self

    def filled(self) -> Self:
        """Return the field itself, once it is known to hold no empty text."""
        if self.is_text:
            self.refuse(self.values == "", "is empty; fill it in, or remove the row")
        return self

    def as_cells(self) -> Self:
        """Return the field with one `Cell` for each example, or raise if an example has anything else."""
        if self.lengths is not None or math.prod(self.shape) != 1:
            raise self.fault(f"each example has shape {list(self.shape)}, but a column holds single values")
        values = self.values.ravel()
        if values.dtype.kind in "fiuTU":
            return self.holding(values)
        values = values.astype("datetime64[us]") if values.dtype.kind == "M" else values
        cells = np.array([_as_cell(value) for value in values.tolist()], object)
        kinds = self.holding(np.array([f"a {type(value).__name__}" for value in values])) if None in cells else self
        kinds.refuse(np.equal(cells, None), "is not a number, a date or valid text; store one of those")  # type: ignore[call-overload]
        return self.holding(cells)

    def fault(self, problem: str) -> DataError:
        """Return an error about the whole field."""
        if self.columns is None:
            return DataError(f"{self.origin}, array {self.name!r}: {problem}")
        shown = ", ".join(map(repr, self.columns[:30])) + (", ..." if len(self.columns) > 30 else "")
        return DataError(f"{self.origin}, column{'s' if len(self.columns) > 1 else ''} {shown}: {problem}")

    def refuse(self, wrong: Array, problem: str) -> None:
        """Raise if `wrong`, which has an entry for each value, marks any. The message is the first, then `problem`."""
        if wrong.any():
            position = int(wrong.argmax())
            value = self.values[np.unravel_index(position, self.values.shape)]
            shown = f"{str(value)!r:.60}" if isinstance(value, str) else str(value).removesuffix(".0")
            rows = np.asarray(wrong.reshape(len(self.values), -1).any(axis=1))
            if self.lengths is not None:
                rows = np.logical_or.reduceat(rows, self.lengths.cumsum() - self.lengths)
            offset = position % (self.values.size // len(self.values))
            raise self._unfit(rows, int(wrong.sum()), offset, f"{shown if value != '' else 'the cell'} {problem}")

    def refuse_lengths(self, wrong: Any, problem: str) -> None:
        """Raise if `wrong` marks any of these sequences. The message is the first one's length, then `problem`."""
        if self.lengths is not None and wrong.any():
            raise self._unfit(wrong, int(wrong.sum()), 0, f"its length is {self.lengths[wrong.argmax()]:,}, {problem}")

    def _unfit(self, rows: Array, count: int, offset: int, problem: str) -> UnfitRows:
        others = f" (the first of {count:,})" if count > 1 else ""
        error = UnfitRows(f"{self.place(int(rows.argmax()), offset)}{others}: {problem}")
        error.rows = rows
        return error

    def place(self, row: int, offset: int = 0) -> str:
        """Return the words that begin a message about a row, or about the value at an `offset` in it."""
        counted = f"{self.first_row + row} counting from 0"
        if self.columns is None:
            return f"{self.origin}, array {self.name!r}, row {counted}"
        number = counted if self.row_numbers is None else self.row_numbers[row]
        return f"{self.origin}, row {number}, column {self.columns[offset]!r}"


def _as_cell(value: Any) -> Cell | None:
    """Return a program's value as a cell, or None if it cannot be one."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    value = value.item() if getattr(value, "shape", None) == () else value
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # These are the gaps of pandas.
        return ""
    if isinstance(value, date | Decimal | UUID):
        return str(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else value
    try:
        return (value if isinstance(value, bytes) else str.encode(value)).decode()
    except (TypeError, UnicodeError):
        return None


NOT_A_NUMBER = "correct it, or give the column another type in data.columns"


class Records:
    """An open data file. A method raises DataError if what it reads is absent, or has a gap where none may be."""

    origin: str
    """What messages call the file."""
    late_names: tuple[str, ...] = ()
    """The fields that the first record lacks. They are not among the `names`, and can be read only as `cells`."""

    def names(self) -> tuple[str, ...]:
        """Return the columns, or the arrays that have a row for each example, in the file's order."""
        raise NotImplementedError

    def chunks(self, names: Sequence[str]) -> Iterator[dict[str, Rows]]:
        """Yield these arrays or columns, some rows at a time, so that a file need not fit in memory.

        Each keeps one dtype throughout. A delimited table's column is text or, if most of it is numbers, float64 with
        NaN for each gap.
        """
        raise NotImplementedError

    def class_names(self) -> tuple[str, ...] | None:
        """Return the classes that the file itself lists, if it lists any."""
        return None

    def feature(self, name: str, columns: Sequence[str] | None) -> Field:
        """Return the array `name`, or a table's `columns` side by side, as finite numbers."""
        raise NotImplementedError

    def label(self, name: str, classes: Sequence[str] | None) -> Field:
        """Return the labels, as finite numbers or as text."""
        raise NotImplementedError

    def cells(self, column: str) -> Field:
        """Return a column as it is stored, gaps and all, with a `Cell` for each row."""
        raise NotImplementedError

    def amounts(self, column: str) -> Field:
        """Return a column of numbers as float64, with NaN for each gap."""
        field = self.cells(column)
        if field.values.dtype.kind in "fiu":
            values = field.values.astype(np.float64)
            is_wrong = np.isinf(values)
        else:
            cells, indices = distinct(field.values)
            values = np.array([number_in(cell) for cell in cells])[indices]
            is_wrong = ~np.isfinite(values) & ~np.array([is_gap(cell) for cell in cells])[indices]
        field.refuse(is_wrong, f"is not a finite number such as 1250.5; {NOT_A_NUMBER}")
        return field.holding(values)

    def has_vector(self, name: str, columns: Sequence[str]) -> bool:
        """Return whether what `columns` would make is stored whole, as `name`, in their place."""
        return False

    def identifiers(self, name: str) -> Field:
        """Return one piece of text for each row, such as its client's id."""
        raise NotImplementedError


def distinct(values: Array) -> tuple[list[Any], Array]:
    """Return the different values in the order of their first appearance, and each value's index among them."""
    seen: dict[Any, int] = {}
    flat = values.ravel()
    pieces = (flat[start : start + _TEXTS_AT_ONCE].tolist() for start in range(0, flat.size, _TEXTS_AT_ONCE))
    indices = np.fromiter((seen.setdefault(text, len(seen)) for piece in pieces for text in piece), np.int64, flat.size)
    return list(seen), indices.reshape(values.shape)


def default_dtype(values: Array) -> DType:
    """Return the dtype that an input gets. Wide integers are token ids; narrow ones, such as pixels, are amounts."""
    return "int64" if values.dtype.kind == "i" and values.dtype.itemsize >= 4 else "float32"


def converted(field: Field, dtype: DType) -> Array:
    """Return the field's values as `dtype`, refusing any that it cannot hold."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = field.values.astype(dtype, copy=False)
    if values is field.values:
        return values
    if dtype == "float32":
        field.refuse(~np.isfinite(values), "is too large for float32; rescale the values")
    else:
        wanted = "0 or 1" if dtype == "bool" else "a whole number of 64 bits"
        field.refuse(values != field.values, f"is not {wanted}; correct it, or declare float32 under inputs")
    return values


def can_reshape(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Return whether reshaping keeps the values' meaning.

    A vector may be folded or unfolded, and axes of 1 may come and go, but [64, 6] as [6, 64] would scramble them.
    """
    axes, wanted_axes = ([size for size in shape if size != 1] for shape in (stored, wanted))
    return math.prod(stored) == math.prod(wanted) and (axes == wanted_axes or 1 in (len(axes), len(wanted_axes)))


def reshaped(field: Field, shape: tuple[int, ...], taker: str, fix: str) -> Field:
    """Return the field with examples of `shape`. `taker` names what needs that shape, for the message.

    Of sequences only the steps are reshaped, whatever their number.
    """
    stored, shape = field.values.shape[1:], shape if field.lengths is None else shape[1:]
    if not can_reshape(stored, shape):
        if math.prod(stored) == math.prod(shape):
            fix = "transpose or reshape the array so that its axes match"
        part = "example" if field.lengths is None else "step of a sequence"
        raise field.fault(f"each {part} has shape {list(stored)}, but {taker} takes {list(shape)}; {fix}")
    return field.holding(field.values.reshape(len(field.values), *shape))
