"""A table as records."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from device_runtime.data.delimited import CELL_END, MAX_TITLE_ROWS, folded, parse_grid
from device_runtime.data.numerals import proven_mark, read_number, read_numbers
from device_runtime.data.records import Field, Records
from device_runtime.errors import DataError, suggest
from device_runtime.tensors import Array

_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"}


class Table(Records):
    """Columns go by name, in any order and any letter case."""

    def __init__(self, text: str, origin: str, expected: Sequence[str]) -> None:
        self.origin = origin
        self._grid = parse_grid(text, origin, expected)
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(self._grid.header):
            self._positions[folded(name)].append(position)
        # One decimal mark serves the whole file, so a column of `1,250` is settled by a `0,5` in another.
        self._mark = proven_mark(self._grid.columns)

    def columns_besides(self, names: Sequence[str]) -> tuple[str, ...]:
        """The other columns, which are the features by default."""
        taken = {position for name in names for position in self._matches(name)}
        for position in self._positions.get("", ()):
            if self._grid.columns[position].replace(CELL_END, "").strip():
                logging.getLogger(__name__).warning(
                    "%s: column %d has no name, so it is not a feature; name it to use it", self.origin, position + 1
                )
        return tuple(name for position, name in enumerate(self._grid.header) if name and position not in taken)

    def feature(self, name: str, columns: Sequence[str] | None) -> Field:
        if not columns:
            raise DataError(f"{self.origin} has no column left over for the input {name!r}; add the features")
        positions = [self._find(column) for column in columns]
        values = np.empty((len(self._grid.row_numbers), len(positions)))
        for index, position in enumerate(positions):
            values[:, index] = self._numbers(position, "correct it, or list the columns to use in data.features")
        names = tuple(self._grid.header[position] for position in positions)
        return Field(values, self.origin, name, names, self._grid.row_numbers)

    def label(self, name: str, classes: Sequence[str] | None) -> Field:
        position = self._find(name)
        cells = self._text(position, allowed=classes or ())
        if any(np.isfinite(read_number(known)) for known in classes or ()):
            return cells
        if np.isfinite(read_numbers(self._grid.columns[position], self._mark or ".")).mean() <= 0.5:
            return cells
        return cells.holding(self._numbers(position, "correct it or, if the labels are text, list them under classes"))

    def identifiers(self, name: str) -> Field:
        return self._text(self._find(name))

    def _matches(self, name: str) -> list[int]:
        positions = self._positions.get(folded(name), [])
        return [position for position in positions if self._grid.header[position] == name] or positions

    def _find(self, name: str) -> int:
        positions = self._matches(name)
        if len(positions) > 1:
            first, second = (position + 1 for position in positions[:2])
            raise DataError(f"{self.origin}: columns {first} and {second} are both named {name!r}; rename one")
        if not positions:
            names = [cell for cell in self._grid.header if cell]
            fix = suggest(name, names)
            if np.isfinite([read_number(cell.replace(",", ".")) for cell in names]).mean() >= 0.5:
                fix += f"; or, if there is no header in the first {MAX_TITLE_ROWS} rows, add one that names the columns"
            raise DataError(f"{self.origin} has no column {name!r}; {fix}")
        return positions[0]

    def _text(self, position: int, allowed: Sequence[str] = ()) -> Field:
        """`allowed` are words that would otherwise mean a missing value."""
        name, gaps = self._grid.header[position], _MISSING.difference(allowed)
        cells = [cell.strip() for cell in self._grid.columns[position].split(CELL_END)]
        field = Field(np.array(cells, np.dtypes.StringDType()), self.origin, name, (name,), self._grid.row_numbers)
        field.refuse(np.array([cell in gaps for cell in cells]), "is a missing value; fill it in, or remove the row")
        field.refuse(np.array(["\n" in cell for cell in cells]), "runs over several lines; look for a stray quote")
        return field

    def _numbers(self, position: int, fix: str) -> Array:
        column = self._grid.columns[position]
        values = read_numbers(column, self._mark or ".")
        if not np.isfinite(values).all():
            written = " with a decimal comma, as the others have" if self._mark == "," else ""
            self._text(position).refuse(~np.isfinite(values), f"is not a finite number{written}; {fix}")
        # Where semicolons separate the columns, a point may well group thousands.
        for sign in ",." if self._grid.delimiter == ";" else ",":
            if self._mark is None and sign in column:
                self._text(position).refuse(
                    np.array([sign in cell for cell in column.split(CELL_END)]),
                    "could have decimals or thousands; save without thousands separators, or with four decimals",
                )
        return values
