"""Cutting delimited text into a header and cells, as people and spreadsheets really write it."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from device_runtime.errors import DataError
from device_runtime.tensors import Array

MAX_TITLE_ROWS = 100
CELL_END = "\0"

_DELIMITERS = ",;\t|"
_CELLS_AT_ONCE = 10_000
_NUMBER_LIKE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")

Row = tuple[int, list[str]]
"""A row's number as a spreadsheet shows it, and its cells."""


class Grid(NamedTuple):
    delimiter: str
    header: list[str]
    columns: list[str]
    """Each column's cells, joined by `CELL_END`: a string for each cell would take ten times the file's size."""
    row_numbers: Array


def folded(name: str) -> str:
    """What is left of a name once letter case, letter width and stray spaces are set aside."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def parse_grid(text: str, origin: str, expected: Sequence[str]) -> Grid:
    """`expected` are column names that help to tell the header from a title above it."""
    # An accent may be saved within its letter or after it, and looks the same.
    text = unicodedata.normalize("NFC", text)
    delimiter, (header_number, header) = _find_header(text, origin, expected)
    # numpy.savetxt writes its header as a comment.
    header = [name.strip() for name in (header[0].removeprefix("# "), *header[1:])]
    while not header[-1]:
        header.pop()
    rows = (_fitted(row, len(header), origin) for row in _rows(text, delimiter, origin) if row[0] > header_number)
    numbers, blocks = [], []
    while block := list(islice(rows, max(_CELLS_AT_ONCE // len(header), 64))):
        numbers.append(np.array([number for number, _ in block]))
        blocks.append([CELL_END.join(column) for column in zip(*(cells for _, cells in block), strict=True)])
    if not blocks:
        raise DataError(f"{origin} has no rows below its header, on row {header_number}; add the examples")
    return Grid(
        delimiter, header, [CELL_END.join(parts) for parts in zip(*blocks, strict=True)], np.concatenate(numbers)
    )


def _rows(text: str, delimiter: str, origin: str) -> Iterator[Row]:
    """The rows that hold anything."""
    lines = (line[0] for line in re.finditer(r".+\n?|\n|\Z", text))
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


def _find_header(text: str, origin: str, expected: Sequence[str]) -> tuple[str, Row]:
    """The first row, under any delimiter, with the most expected names and then with the most words."""
    wanted = set(map(folded, expected))

    def rank(candidate: tuple[str, Row]) -> tuple[int, int, int]:
        number, cells = candidate[1]
        names = [folded(cell) for cell in cells if cell.strip()]
        words = sum(not _NUMBER_LIKE.fullmatch(name) for name in names)
        return len(wanted.intersection(names)), words, -number

    faults: list[DataError] = []
    best = max(_candidates(text, origin, faults), key=rank, default=None)
    if best is None:
        if faults:
            raise faults[0]
        if not text.strip():
            raise DataError(f"{origin} is empty; give it a header row and a row for each example")
        raise DataError(f"{origin} is neither an npz nor a table; separate its columns with commas, semicolons or tabs")
    return best


def _candidates(text: str, origin: str, faults: list[DataError]) -> Iterator[tuple[str, Row]]:
    for delimiter in _DELIMITERS:
        try:
            for row in islice(_rows(text, delimiter, origin), MAX_TITLE_ROWS + 1):
                if sum(bool(cell.strip()) for cell in row[1]) > 1:
                    yield delimiter, row
        except DataError as fault:
            # Under the wrong delimiter, a sound file can seem to leave a quote open.
            faults.append(fault)


def _fitted(row: Row, width: int, origin: str) -> Row:
    number, cells = row
    if len(cells) == width:
        return row
    if len(cells) > width and not any(map(str.strip, cells[width:])):
        return number, cells[:width]
    fix = "add what is missing, or remove the row" if len(cells) < width else "quote cells that contain the separator"
    raise DataError(f"{origin}, row {number}: the header has {width} cells, but this row has {len(cells)}; {fix}")
