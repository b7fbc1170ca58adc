"""Cutting delimited text into a header and cells, as people and spreadsheets really write it."""

import csv
import re
import unicodedata
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from statistics import multimode
from tempfile import SpooledTemporaryFile
from typing import TextIO

import numpy as np

from device_runtime.errors import DataError
from device_runtime.tensors import Array

MAX_TITLE_ROWS = 100
MAX_LINE_CHARACTERS = 2**26
CELL_END = "\0"

_DELIMITERS = ",;\t|"
_CELLS_AT_ONCE = 50_000
_BYTES_IN_MEMORY = 16 * 2**20
_NUMBER_LIKE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")

Row = tuple[int, list[str]]
"""A row's number as a spreadsheet shows it, and its cells."""


class Grid:
    """A table's cells, in blocks of rows. A large table is held in an unnamed temporary file.

    A column's cells come joined by `CELL_END`: a string for each cell would take ten times the file's size.
    """

    def __init__(self, delimiter: str, header: list[str]) -> None:
        self.delimiter, self.header = delimiter, header
        self._store = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._store.close)
        self._offsets: list[Array] = []

    @property
    def blocks(self) -> range:
        return range(len(self._offsets))

    def append(self, rows: Sequence[Row]) -> None:
        parts = [CELL_END.join(column).encode() for column in zip(*(cells for _, cells in rows), strict=True)]
        parts.append(np.array([number for number, _ in rows], np.int64).tobytes())
        self._offsets.append(np.fromiter(accumulate(map(len, parts), initial=self._store.seek(0, 2)), np.int64))
        self._store.write(b"".join(parts))

    def cells(self, position: int, blocks: Sequence[int]) -> str:
        return CELL_END.encode().join(self._part(position, block) for block in blocks).decode()

    def row_numbers(self, blocks: Sequence[int]) -> Array:
        return np.frombuffer(b"".join(self._part(len(self.header), block) for block in blocks), np.int64)

    def _part(self, position: int, block: int) -> bytes:
        start, end = self._offsets[block][position : position + 2].tolist()
        self._store.seek(start)
        return self._store.read(end - start)


def folded(name: str) -> str:
    """Return a name with its letter case, letter width and stray spaces set aside, for comparing it with another."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def parse_grid(text: TextIO, origin: str, expected: Sequence[str]) -> Grid:
    """Read a table's header and cells. `expected` are column names, which tell the header from a title above it."""
    delimiter, (header_number, header) = _find_header(text, origin, expected)
    # numpy.savetxt writes its header as a comment.
    header = [name.strip() for name in (header[0].removeprefix("# "), *header[1:])]
    while not header[-1]:
        header.pop()
    rows = (_fitted(row, len(header), origin) for row in _rows(text, delimiter, origin) if row[0] > header_number)
    grid = Grid(delimiter, header)
    try:
        while block := list(islice(rows, max(_CELLS_AT_ONCE // len(header), 64))):
            grid.append(block)
    except OSError as error:
        raise DataError(f"cannot read {origin}: {error.strerror}; check it, and the temporary folder") from error
    if not grid.blocks and expected and not set(map(folded, expected)) & set(map(folded, header)):
        raise _not_a_table(origin)  # It may be JSON, or a sentence that has commas.
    if not grid.blocks:
        raise DataError(f"{origin} has no rows below its header, on row {header_number}; add the examples")
    return grid


def _lines(text: TextIO, origin: str) -> Iterator[str]:
    """Yield every line from the start, and then an empty one."""
    text.seek(0)
    while line := text.readline(MAX_LINE_CHARACTERS):
        if len(line) == MAX_LINE_CHARACTERS:
            raise DataError(f"{origin} has a line of {len(line):,} characters or more; give each example its own")
        # An accented letter may be saved as one character or as two, and both must read alike.
        yield unicodedata.normalize("NFC", line)
    yield ""


def _rows(text: TextIO, delimiter: str, origin: str) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    lines = _lines(text, origin)
    if delimiter == " ":  # Any run of blanks then separates two cells. numpy.savetxt writes its header as a comment.
        lines = (line and line.replace("\t", " ").strip().removeprefix("# ") + "\n" for line in lines)
    number = 0
    try:
        # The empty last line is an empty row unless a quote is still open, so every row is held back by one.
        held: Row | None = None
        for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
            if held:
                yield held
            held = (number, cells) if any(map(str.strip, cells)) else None
    except csv.Error:
        held = number + 1, []
    if held:
        raise DataError(f"{origin}, row {held[0]}: a quote is never closed, or a cell is huge; close or remove it")


def _find_header(text: TextIO, origin: str, expected: Sequence[str]) -> tuple[str, Row]:
    """Return the delimiter and the header: the first row that has the most expected names, and then the most words."""
    wanted = set(map(folded, expected))
    # With no names to go by, a title or a sentence with commas could pass for the header, but is unlike most rows.
    widths = {} if wanted else {delimiter: _usual_width(text, delimiter, origin) for delimiter in _DELIMITERS}

    def rank(candidate: tuple[str, Row]) -> tuple[int, bool, int, int]:
        delimiter, (number, cells) = candidate
        names = [folded(cell) for cell in cells if cell.strip()]
        words = sum(not _NUMBER_LIKE.fullmatch(name) for name in names)
        return len(wanted.intersection(names)), 1 < widths.get(delimiter, 0) < 2 * len(names), words, -number

    faults: list[DataError] = []
    best = max(_candidates(text, origin, faults, _DELIMITERS), key=rank, default=None)
    # Words have spaces between them too, so spaces separate the columns only where they do so better than all else.
    names, is_usual = rank(best)[:2] if best else (0, False)
    if names < len(wanted) or not (wanted or is_usual):
        width = _usual_width(text, " ", origin)
        spaced = max(
            (each for each in _candidates(text, origin, [], " ") if len(each[1][1]) == width), key=rank, default=None
        )
        if spaced and (rank(spaced)[0] > names or not wanted):
            best = spaced
    if best is None:
        if faults:
            raise faults[0]
        if not any(map(str.strip, _lines(text, origin))):
            raise DataError(f"{origin} is empty; give it a header row and a row for each example")
        raise _not_a_table(origin)
    return best


def _not_a_table(origin: str) -> DataError:
    return DataError(
        f"{origin} is neither an npz nor a table; separate its columns with commas, semicolons, tabs or spaces"
    )


def _usual_width(text: TextIO, delimiter: str, origin: str) -> int:
    """Return the usual number of cells in the later rows of a sample, which are past any title."""
    widths: list[int] = []
    with suppress(DataError):
        widths.extend(len(cells) for _, cells in islice(_rows(text, delimiter, origin), 2 * MAX_TITLE_ROWS + 2))
    return min(multimode(widths[len(widths) // 2 :]), default=0)


def _candidates(text: TextIO, origin: str, faults: list[DataError], delimiters: str) -> Iterator[tuple[str, Row]]:
    for delimiter in delimiters:
        try:
            for row in islice(_rows(text, delimiter, origin), MAX_TITLE_ROWS + 1):
                if sum(bool(cell.strip()) for cell in row[1]) > 1:
                    yield delimiter, row
        except DataError as fault:
            # Under the wrong delimiter, a sound file can seem to leave a quote open.
            faults.append(fault)


def _fitted(row: Row, width: int, origin: str) -> Row:
    """Return the row with exactly `width` cells. Only blank ones at its end may be dropped."""
    number, cells = row
    if len(cells) == width:
        return row
    if len(cells) > width and not any(map(str.strip, cells[width:])):
        return number, cells[:width]
    fix = "add what is missing, or remove the row" if len(cells) < width else "quote cells that contain the separator"
    raise DataError(f"{origin}, row {number}: the header has {width} cells, but this row has {len(cells)}; {fix}")
