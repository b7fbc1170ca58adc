"""Reading a table's cells as numbers, with a decimal point or a decimal comma."""

import math
import re
from contextlib import suppress
from itertools import islice
from typing import Literal

import numpy as np

from device_runtime.tensors import Array

Mark = Literal[".", ","]

_VOTES = 1000
_SWITCHES = {"true": 1.0, "false": 0.0}
_GROUPING = {".": ",'’ \u00a0\u202f", ",": ".'’ \u00a0\u202f"}
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"(?:[eE][-+]?[0-9]+)?"
    )
    for mark, groups in _GROUPING.items()
}
_PLAIN = {mark: str.maketrans(mark, ".", groups) for mark, groups in _GROUPING.items()}


def read_number(text: str, mark: Mark = ".") -> float:
    """NaN if `text` is not a number. Thousands may be grouped, and TRUE and FALSE are 1 and 0."""
    text = text.replace("\N{MINUS SIGN}", "-")
    return float(text.translate(_PLAIN[mark])) if _NUMBER[mark].fullmatch(text) else _SWITCHES.get(text.lower(), np.nan)


def read_numbers(cells: Array, mark: Mark) -> Array:
    """`read_number` of each cell in a column, at NumPy's speed where they are all plain."""
    # NumPy would read 1_000, and would take a point that groups thousands for a decimal one.
    if not contains(cells, "_").any() and (mark == "." or not contains(cells, ".").any()):
        with suppress(ValueError), np.errstate(over="ignore"):
            return (cells if mark == "." else np.strings.replace(cells, ",", ".")).astype(np.float64)
    return np.array([read_number(cell, mark) for cell in cells.tolist()])


def proven_mark(cells: Array) -> Mark | None:
    """The decimal mark of most cells that can be read in one way only: `0,25` and `1.5` can, and `1,250` cannot."""
    marked = cells[contains(cells, ".") | contains(cells, ",")]
    readings = ((math.isnan(read_number(cell, ",")), math.isnan(read_number(cell, "."))) for cell in marked)
    votes = list(islice((point for point, comma in readings if point != comma), _VOTES))
    if not votes:
        return None
    return "." if 2 * sum(votes) >= len(votes) else ","


def contains(cells: Array, part: str) -> Array:
    return np.strings.find(cells, part) >= 0
