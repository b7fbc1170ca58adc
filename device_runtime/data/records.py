"""What every data format gives: rows of named values, each of which can say where it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from device_runtime.errors import DataError
from device_runtime.tensors import Array


@dataclass(frozen=True)
class Field:
    """One array, or some columns of a table, with a row for each example."""

    values: Array
    origin: str
    name: str
    columns: tuple[str, ...] | None = None
    """In a table, the column of each value in a row."""
    row_numbers: Array | None = None
    """In a table, each row's number as a spreadsheet shows it."""

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind in "TU"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one example."""
        return self.values.shape[1:]

    def holding(self, values: Array) -> Self:
        return replace(self, values=values)

    def fault(self, problem: str) -> DataError:
        if self.columns is None:
            return DataError(f"{self.origin}, array {self.name!r}: {problem}")
        shown = ", ".join(map(repr, self.columns[:30])) + (", ..." if len(self.columns) > 30 else "")
        return DataError(f"{self.origin}, column{'s' if len(self.columns) > 1 else ''} {shown}: {problem}")

    def refuse(self, wrong: Array, problem: str) -> None:
        """Raise if `wrong`, which has an entry for each value, marks any. `problem` follows the first such value."""
        if wrong.any():
            position = int(wrong.argmax())
            value = self.values[np.unravel_index(position, self.values.shape)]
            shown = f"{str(value)!r:.60}" if self.is_text else str(value).removesuffix(".0")
            count = int(wrong.sum())
            others = f" (the first of {count:,})" if count > 1 else ""
            raise DataError(f"{self._place(position)}{others}: {shown if value != '' else 'the cell'} {problem}")

    def _place(self, position: int) -> str:
        row, offset = divmod(position, self.values.size // len(self.values))
        if self.columns is None or self.row_numbers is None:
            return f"{self.origin}, array {self.name!r}, row {row} counting from 0"
        return f"{self.origin}, row {self.row_numbers[row]}, column {self.columns[offset]!r}"


class Records:
    """An open data file. Each method raises DataError if its array or column is absent, or has a gap in it."""

    origin: str
    """What messages call it."""

    def class_names(self) -> tuple[str, ...] | None:
        """The classes that the file itself lists."""
        return None

    def feature(self, name: str, columns: Sequence[str] | None) -> Field:
        """Finite numbers: the array `name`, or a table's `columns` side by side."""
        raise NotImplementedError

    def label(self, name: str, classes: Sequence[str] | None) -> Field:
        """Finite numbers, or text."""
        raise NotImplementedError

    def identifiers(self, name: str) -> Field:
        """One piece of text for each row."""
        raise NotImplementedError


def distinct(values: Array) -> tuple[list[str], Array]:
    """The different pieces of text in the order of their first appearance, and each value's index among them."""
    seen: dict[str, int] = {}
    indices = np.fromiter((seen.setdefault(text, len(seen)) for text in values.ravel().tolist()), np.int64, values.size)
    return list(seen), indices.reshape(values.shape)
