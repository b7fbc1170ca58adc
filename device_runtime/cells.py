"""What one raw cell means: a category, a number, a date or a gap.

Every client must give the same answers to the bit, so nothing here rests on a locale, a time zone, or a library's
logarithm. The device specification states each rule.
"""

import math
import re
import unicodedata
from datetime import date
from typing import Literal, NamedTuple

import numpy as np

Cell = str | int | float
"""A value as a record holds it. A boolean is 1 or 0, and a missing value is empty text or NaN."""

DateFormat = Literal["ymd", "dmy", "mdy", "seconds", "milliseconds"]

GAPS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null"})
"""The keys of the cells that stand for a missing value."""

_SPACES = re.compile("[\t-\r \x85\u1680\u2028\u2029\ufeff]+")
_CASED = re.compile("[A-Z\u00c0-\u052f\u1e00-\u1fff]")
_DIGITS = re.compile(r"(-?)0*([0-9]+)(?:(?:\.|,(?![0-9]{3}\Z))([0-9]+))?")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?")
_DATE = re.compile(
    r"([0-9]{1,4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,4})"
    r"(?:(?:t|,? )([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}(?:\.[0-9]+)?))? ?([ap]m)? ?"
    r"(?:z|utc|([-+])([0-9]{2}):?([0-9]{2})?)?)?"
)
_ORDERS = {"dmy": (2, 1, 0), "mdy": (2, 0, 1)}
_DAY = 86_400
_EPOCH = date(1970, 1, 1).toordinal()


def _plain(text: str) -> str:
    """Return text without its letter width, its stray spaces, and the case of its Latin, Greek and Cyrillic letters."""
    text = _SPACES.sub(" ", unicodedata.normalize("NFKC", text)).strip(" ")
    text = text.lower() if text.isascii() else _CASED.sub(lambda letter: letter[0].lower(), text).replace("ς", "σ")
    return {"true": "1", "false": "0"}.get(text, text)


def category_key(cell: Cell) -> str:
    """Return the spelling by which a category is looked up and an id is hashed.

    It is equal for `BR` and ` br`, and for 7, `7.0` and `007`. A number keeps four decimals.
    """
    if isinstance(cell, float) and not math.isfinite(cell):
        return ""
    if isinstance(cell, float) and cell % 1:
        whole, fraction = divmod(math.floor(abs(cell) * 10_000 + 0.5), 10_000)
        cell = f"{'-' if cell < 0 else ''}{whole}.{f'{fraction:04}'.rstrip('0') or 0}"
    if not isinstance(cell, str):
        return str(int(cell))
    if not (match := _DIGITS.fullmatch(text := _plain(cell))):
        return text
    sign, digits, decimals = match.groups("")
    return f"{sign}{digits}.{decimals}" if decimals.strip("0") else sign + digits


def is_gap(cell: Cell) -> bool:
    return _plain(cell) in GAPS if isinstance(cell, str) else cell != cell


def number_in(cell: Cell) -> float:
    """Return a cell's number, or NaN if it has none. Text must have a decimal point, and no grouping of thousands."""
    text = _plain(cell) if isinstance(cell, str) else repr(cell)
    return float(text) if _NUMBER.fullmatch(text) else math.nan


class Moment(NamedTuple):
    clock: float
    """The seconds since 1970 on the clock that the cell was written by. For a number, that is UTC."""
    offset: int = 0
    """How many seconds that clock is ahead of UTC, if the cell says."""

    @property
    def day(self) -> date:
        return date.fromordinal(_EPOCH + math.floor(self.clock) // _DAY)

    @property
    def hour(self) -> int:
        return math.floor(self.clock) % _DAY // 3600


def moment_in(cell: Cell, form: DateFormat) -> Moment | None:
    """Return a cell's date and time, or None if it has none. Text that begins with the year suits every `form`."""
    if form in ("seconds", "milliseconds") and not math.isnan(number := number_in(cell)):
        clock = number / 1000 if form == "milliseconds" else number
        return Moment(clock) if 1 - _EPOCH <= clock / _DAY < date.max.toordinal() + 1 - _EPOCH else None
    if not (isinstance(cell, str) and (match := _DATE.fullmatch(_plain(cell)))):
        return None
    *numbers, hours, minutes, seconds, half, sign, ahead_hours, ahead_minutes = match.groups("")
    year, month, day = (numbers[at] for at in _ORDERS.get("ymd" if len(numbers[0]) == 4 else form, (0, 1, 2)))
    hour, minute, second = int(hours or 0), int(minutes or 0), float(seconds or 0)
    if len(year) != 4 or hour > (12 if half else 23) or minute > 59 or second >= 60:
        return None
    try:
        days = date(int(year), int(month), int(day)).toordinal() - _EPOCH
    except ValueError:
        return None
    hour = hour % 12 + 12 * (half == "pm") if half else hour
    offset = int(ahead_hours or 0) * 3600 + int(ahead_minutes or 0) * 60
    return Moment(days * _DAY + hour * 3600 + minute * 60 + second, -offset if sign == "-" else offset)


def log1p(values: np.ndarray) -> np.ndarray:
    """Return sign(x) ln(1 + |x|) for finite float64 values, by the four operations that every platform rounds alike.

    With 1 + |x| = m 2^e and m from 1 to 2, the logarithm is e ln 2 + 2 atanh((m - 1) / (m + 1)), which is a series.
    """
    half, exponent = np.frexp(1 + np.abs(values))
    ratio, series = (2 * half - 1) / (2 * half + 1), np.zeros(values.shape)
    for odd in range(31, 0, -2):
        series = series * (ratio * ratio) + 1 / odd
    return np.sign(values) * ((exponent - 1) * 0.6931471805599453 + 2 * ratio * series)
