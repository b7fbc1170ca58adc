"""A table as records."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from device_runtime.data.delimited import MAX_TITLE_ROWS, folded, parse_grid
from device_runtime.data.numerals import contains, proven_mark, read_number, read_numbers
from device_runtime.data.records import Field, Records
from device_runtime.errors import DataError, suggest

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
        self._mark = proven_mark(self._grid.cells)

    def columns_besides(self, names: Sequence[str]) -> tuple[str, ...]:
        taken = {position for name in names for position in self._matches(name)}
        for position in self._positions.get("", ()):
            if (self._grid.cells[:, position] != "").any():
                logging.getLogger(__name__).warning(
                    "%s: column %d has no name, so it is not a feature; name it to use it", self.origin, position + 1
                )
        return tuple(name for position, name in enumerate(self._grid.header) if name and position not in taken)

    def feature(self, name: str, columns: Sequence[str] | None) -> Field:
        if not columns:
            raise DataError(f"{self.origin} has no column left over for the input {name!r}; add the features")
        sources = [self._column(column) for column in columns]
        values = np.empty((len(self._grid.cells), len(sources)))
        for position, source in enumerate(sources):
            values[:, position] = self._numbers(
                source, "correct it, or list the columns to use in data.features"
            ).values
        return Field(values, self.origin, name, tuple(source.name for source in sources), self._grid.row_numbers)

    def label(self, name: str, classes: Sequence[str] | None) -> Field:
        column = self._text(name, allowed=classes or ())
        if any(np.isfinite(read_number(known)) for known in classes or ()):
            return column
        if np.isfinite(read_numbers(column.values, self._mark or ".")).mean() <= 0.5:
            return column
        return self._numbers(column, "correct it or, if the labels are text, list them under classes")

    def identifiers(self, name: str) -> Field:
        return self._text(name, allowed=())

    def _matches(self, name: str) -> list[int]:
        positions = self._positions.get(folded(name), [])
        return [position for position in positions if self._grid.header[position] == name] or positions

    def _column(self, name: str) -> Field:
        header, positions = self._grid.header, self._matches(name)
        if len(positions) > 1:
            first, second = (position + 1 for position in positions[:2])
            raise DataError(f"{self.origin}: columns {first} and {second} are both named {name!r}; rename one")
        if not positions:
            names = [cell for cell in header if cell]
            fix = suggest(name, names)
            if np.isfinite([read_number(cell.replace(",", ".")) for cell in names]).mean() >= 0.5:
                fix += f"; or, if there is no header in the first {MAX_TITLE_ROWS} rows, add one that names the columns"
            raise DataError(f"{self.origin} has no column {name!r}; {fix}")
        [position] = positions
        name = header[position]
        return Field(self._grid.cells[:, position], self.origin, name, (name,), self._grid.row_numbers)

    def _text(self, name: str, allowed: Sequence[str]) -> Field:
        column = self._column(name)
        _refuse_missing(column, allowed)
        column.refuse(contains(column.values, "\n"), "runs over several lines; look for a stray quote")
        return column.holding(column.values.copy())

    def _numbers(self, column: Field, fix: str) -> Field:
        values = read_numbers(column.values, self._mark or ".")
        if not np.isfinite(values).all():
            _refuse_missing(column, allowed=())
            written = " with a decimal comma, as the others have" if self._mark == "," else ""
            column.refuse(~np.isfinite(values), f"is not a finite number{written}; {fix}")
        if self._mark is None:
            # Where semicolons separate the columns, a point may well group thousands.
            for sign in ",." if self._grid.delimiter == ";" else ",":
                column.refuse(
                    contains(column.values, sign),
                    "could have decimals or thousands; save without thousands separators, or with four decimals",
                )
        return column.holding(values)


def _refuse_missing(column: Field, allowed: Sequence[str]) -> None:
    gaps = _MISSING.difference(allowed)
    missing = np.array([cell in gaps for cell in column.values.tolist()])
    column.refuse(missing, "is a missing value; fill it in, or remove the row")
