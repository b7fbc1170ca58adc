"""Tables as records: finding columns by name, and reading their cells as numbers or as text.

One decimal mark, a point or a comma, serves a whole file. A cell that could be read in two ways is refused.
"""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple, TextIO

import numpy as np

from device_runtime.cells import is_gap
from device_runtime.data.delimited import CELL_END, MAX_TITLE_ROWS, folded, parse_grid
from device_runtime.data.records import NOT_A_NUMBER, Field, Records, distinct
from device_runtime.errors import DataError, suggest
from device_runtime.ragged import Rows
from device_runtime.tensors import Array

Mark = Literal[".", ","]

ENCODE_OR_LEAVE_OUT = (
    "correct it, encode the table with `data.columns: auto`, or list the columns to use in data.features"
)

_VOTES_PER_COLUMN = 20
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"}
_FILL = "fill it in, or remove the row. In a feature, `data.columns: auto` fills it"
_BOOLEANS = {"true": 1.0, "false": 0.0}

# For each decimal mark, the characters that may group thousands beside it.
_GROUPING: dict[Mark, str] = {".": ",'’ \u00a0\u202f", ",": ".'’ \u00a0\u202f"}

_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"(?:[eE][-+]?[0-9]+)?"
    )
    for mark, groups in _GROUPING.items()
}

_PLAIN = {mark: str.maketrans(mark, ".", groups) for mark, groups in _GROUPING.items()}


def read_number(text: str, mark: Mark = ".") -> float:
    """Return the number in `text`, or NaN if it is none. Thousands may be grouped, and TRUE and FALSE are 1 and 0."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    return float(text.translate(_PLAIN[mark])) if _NUMBER[mark].fullmatch(text) else _BOOLEANS.get(text.lower(), np.nan)


def read_numbers(column: str, mark: Mark) -> Array:
    """Return `read_number` of each cell in a column. This is much faster where they are all plain."""
    # Python would read 1_000, and would take a point that groups thousands for a decimal one.
    if "_" not in column and (mark == "." or "." not in column):
        with suppress(ValueError):
            return np.fromiter(map(float, column.replace(mark, ".").split(CELL_END)), np.float64)
    return np.array([read_number(cell, mark) for cell in column.split(CELL_END)])


def _decimal_mark(columns: Iterable[Iterable[str]]) -> Mark | None:
    """Return the decimal mark of most cells that can be read in one way only, or None if there are no such cells.

    `0,25` and `1.5` can, and `1,250` cannot. Each column comes in parts.
    """
    votes = Counter(mark for column in columns for mark in islice(_unambiguous_marks(column), _VOTES_PER_COLUMN))
    return votes.most_common(1)[0][0] if votes else None


def _unambiguous_marks(column: Iterable[str]) -> Iterator[Mark]:
    for part in column:
        for cell in part.split(CELL_END) if "." in part or "," in part else ():
            with_point, with_comma = (not math.isnan(read_number(cell, mark)) for mark in _NUMBER)
            if with_point != with_comma:
                yield "." if with_point else ","


class Columns(Records):
    """A table of any format. Columns go by name, in any order and letter case, and make one input side by side."""

    def __init__(self, header: Sequence[str], origin: str) -> None:
        self._header, self.origin = header, origin
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(header):
            self._positions[folded(name)].append(position)

    def names(self) -> tuple[str, ...]:
        return tuple(filter(None, self._header))

    def columns_besides(self, names: Sequence[str]) -> tuple[str, ...]:
        """Return the other columns, which are the features by default."""
        taken = {position for name in names for position in self._matches(name)}
        return tuple(name for position, name in enumerate(self._header) if name and position not in taken)

    def feature(self, name: str, columns: Sequence[str] | None) -> Field:
        if not columns:
            raise DataError(f"{self.origin} has no column left over for the input {name!r}; add the features")
        positions = [self._find(column) for column in columns]
        for index, position in enumerate(positions):
            field = self._numbers(position, ENCODE_OR_LEAVE_OUT)
            if not index:
                values = np.empty((len(field.values), len(positions)))
            values[:, index] = field.values
        return replace(field, values=values, name=name, columns=tuple(self._header[position] for position in positions))

    def _numbers(self, position: int, fix: str) -> Field:
        """Return a column of finite numbers. `fix` ends the message if it holds anything else."""
        raise NotImplementedError

    def _matches(self, name: str) -> list[int]:
        positions = self._positions.get(folded(name), [])
        return [position for position in positions if self._header[position] == name] or positions

    def _find(self, name: str) -> int:
        positions = self._matches(name)
        if len(positions) > 1:
            first, second = (position + 1 for position in positions[:2])
            raise DataError(f"{self.origin}: columns {first} and {second} are both named {name!r}; rename one")
        if not positions:
            raise DataError(f"{self.origin} has no column {name!r}; {suggest(name, self.names())}{self._hint()}")
        return positions[0]

    def _hint(self) -> str:
        """Return any words to add to the message about a column that is not there."""
        return ""


class TypedColumns(Columns):
    """A table whose format says which columns hold numbers and which hold text."""

    def label(self, name: str, classes: Sequence[str] | None) -> Field:
        return self._column(self._find(name)).filled()

    def identifiers(self, name: str) -> Field:
        field = self.label(name, None)
        return field.holding(field.values.astype(np.dtypes.StringDType()))

    def _numbers(self, position: int, fix: str) -> Field:
        field = self._column(position)
        if field.is_text:
            raise field.fault(f"holds text, but a feature must be numbers; {fix}")
        return field

    def _column(self, position: int) -> Field:
        """Return a column of text, or of finite numbers."""
        raise NotImplementedError


class Table(Columns):
    """Delimited text, whose cells may be numbers or words."""

    def __init__(self, text: TextIO, origin: str, expected: Sequence[str]) -> None:
        self._grid = parse_grid(text, origin, expected)
        super().__init__(self._grid.header, origin)
        # One decimal mark serves the whole file, so a column of `1,250` is settled by a `0,5` in another.
        self._mark = _decimal_mark(map(self._parts, range(len(self._header))))
        if self._ends_with_totals():
            row = self._row_numbers[-1]
            raise DataError(f"{origin}, row {row}: it holds the totals of the rows above, and is no example; remove it")

    def columns_besides(self, names: Sequence[str]) -> tuple[str, ...]:
        for position in self._positions.get("", ()):
            if any(part.replace(CELL_END, "").strip() for part in self._parts(position)):
                logging.getLogger(__name__).warning(
                    "%s: column %d has no name, so it is not a feature; name it to use it", self.origin, position + 1
                )
        return super().columns_besides(names)

    def chunks(self, names: Sequence[str]) -> Iterator[dict[str, Rows]]:
        positions = {name: self._find(name) for name in names}
        numeric = set(filter(self._is_numeric, positions.values()))
        for block in self._grid.blocks:
            numbers = self._grid.row_numbers([block])
            chunk: dict[str, Rows] = {}
            for name, position in positions.items():
                column = self._column(position, [block], numbers)
                field = column.numbers("correct it", with_gaps=True) if position in numeric else column.stripped()
                chunk[name] = field.values
            yield chunk

    def label(self, name: str, classes: Sequence[str] | None) -> Field:
        position = self._find(name)
        column = self._whole(position)
        cells = column.words(allowed=classes or ())
        if any(np.isfinite(read_number(known)) for known in classes or ()) or not self._is_numeric(position):
            return cells
        return cells.holding(column.numbers("correct it or, if the labels are text, list them under classes").values)

    def identifiers(self, name: str) -> Field:
        return self._whole(self._find(name)).words()

    def cells(self, column: str) -> Field:
        return self._whole(self._find(column)).stripped()

    def amounts(self, column: str) -> Field:
        return self._whole(self._find(column)).numbers(NOT_A_NUMBER, with_gaps=True)

    def _numbers(self, position: int, fix: str) -> Field:
        return self._whole(position).numbers(fix)

    def _hint(self) -> str:
        if np.isfinite([read_number(cell.replace(",", ".")) for cell in self.names()]).mean() < 0.5:
            return ""
        return f"; or, if there is no header in the first {MAX_TITLE_ROWS} rows, add one that names the columns"

    def _ends_with_totals(self) -> bool:
        """Return whether each number in the last row is its column's sum, and two are too large to be so by chance."""
        large = 0
        for position in range(len(self._header)):
            cell = self._grid.cells(position, self._grid.blocks[-1:]).rpartition(CELL_END)[2]
            if math.isfinite(last := read_number(cell, self._mark or ".")):
                total, peak = self._sum_and_peak_above_last_row(position)
                if abs(last - total) > 1e-3 * abs(last) + 1e-6:  # A spreadsheet rounds what it shows.
                    return False
                large += abs(last) > 2.5 * peak > 0
        return large >= 2

    def _sum_and_peak_above_last_row(self, position: int) -> tuple[float, float]:
        total = peak = 0.0
        for block, part in enumerate(self._parts(position)):
            values = read_numbers(part, self._mark or ".")[: -1 if block == self._grid.blocks[-1] else None]
            numbers = values[np.isfinite(values)].tolist()
            total, peak = total + sum(numbers), max([peak, *map(abs, numbers)])
        return total, peak

    def _is_numeric(self, position: int) -> bool:
        """Return whether most filled cells are numbers. The rest are then slips, which do not make the column text."""
        lead = 0
        for part in self._parts(position):
            are_numbers = np.isfinite(read_numbers(part, self._mark or "."))
            gaps = (
                0
                if are_numbers.all()
                else sum(count for cell, count in Counter(part.split(CELL_END)).items() if is_gap(cell))
            )
            lead += 2 * int(are_numbers.sum()) - len(are_numbers) + gaps
        return lead > 0

    def _parts(self, position: int) -> Iterator[str]:
        return (self._grid.cells(position, [block]) for block in self._grid.blocks)

    @cached_property
    def _row_numbers(self) -> Array:
        return self._grid.row_numbers(self._grid.blocks)

    def _whole(self, position: int) -> "_Column":
        return self._column(position, self._grid.blocks, self._row_numbers)

    def _column(self, position: int, blocks: Sequence[int], row_numbers: Array) -> "_Column":
        name = self._header[position]
        place = Field(np.empty(0), self.origin, name, (name,), row_numbers)
        return _Column(self._grid.cells(position, blocks), place, self._mark, self._grid.delimiter)


class _Column(NamedTuple):
    """Some rows of one column, and the ways to read them."""

    cells: str
    place: Field
    mark: Mark | None
    delimiter: str

    def stripped(self) -> Field:
        cells = [cell.strip() for cell in self.cells.split(CELL_END)]
        return self.place.holding(np.array(cells, np.dtypes.StringDType()))

    def words(self, allowed: Sequence[str] = (), fix: str = "fill it in, or remove the row") -> Field:
        """Return the cells as text, refusing missing values. `allowed` are words that would otherwise mean one."""
        field, gaps = self.stripped(), _MISSING.difference(allowed)
        cells = field.values.tolist()
        field.refuse(np.array([cell in gaps for cell in cells]), f"is a missing value; {fix}")
        field.refuse(np.array(["\n" in cell for cell in cells]), "runs over several lines; look for a stray quote")
        return field

    def numbers(self, fix: str, *, with_gaps: bool = False) -> Field:
        """Return the cells as finite numbers or, `with_gaps`, as NaN where they are missing."""
        values = read_numbers(self.cells, self.mark or ".")
        if (is_wrong := ~np.isfinite(values)).any():
            has_numbers = np.isfinite(values).any() or np.isfinite(read_numbers(self.cells, ".")).any()
            written = " with a decimal comma, as the others have" if self.mark == "," and has_numbers else ""
            field = self.stripped() if with_gaps else self.words(fix=_FILL)
            if with_gaps:
                cells, indices = distinct(field.values[is_wrong])
                is_wrong[is_wrong.copy()] = ~np.array([is_gap(cell) for cell in cells])[indices]
            field.refuse(is_wrong, f"is not a finite number{written}; {fix}")
        # Where semicolons separate the columns, a point may well group thousands.
        for sign in ",." if self.delimiter == ";" else ",":
            if self.mark is None and sign in self.cells:
                self.stripped().refuse(
                    np.array([sign in cell for cell in self.cells.split(CELL_END)]),
                    "could have decimals or thousands; save without thousands separators, or with four decimals",
                )
        return self.place.holding(values)
