"""Applying a job's rules to the columns of raw records. The emulator, the host and a device all come through here."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np

from device_runtime.cells import GAPS, Cell, Moment, category_key, is_gap, log1p, moment_in, number_in
from device_runtime.columns import (
    NO_AMOUNT,
    CategoryRule,
    CellKind,
    CellRule,
    DatePart,
    DateRule,
    Encoding,
    HashRule,
    NumberRule,
    Rule,
    TimeColumn,
)
from device_runtime.data.records import Field, Records, distinct
from device_runtime.errors import DataError
from device_runtime.tensors import Array

_EXAMPLES = {"ymd": "", "dmy": " or 31/01/2024", "mdy": " or 01/31/2024"}


def encode(records: Records, name: str, encoding: Encoding) -> Field:
    """Return the input `name`, with a row for each record."""
    parts = [part for rule in encoding.rules for part in zip(_applied(records, rule), rule.places, strict=True)]
    rows, start = len(parts[0][0]), 0
    try:
        values = np.zeros((rows, encoding.width), encoding.dtype)
    except MemoryError:
        raise DataError(f"{records.origin} does not fit in memory once it is encoded; use fewer rows") from None
    for part, places in parts:
        if places and encoding.dtype == "float32":
            values[np.arange(rows), start + part] = 1
            start += places
        else:
            values[:, start] = part
            start += 1
    return Field(values.reshape(rows, *encoding.shape), records.origin, name)


def _applied(records: Records, rule: Rule) -> Iterator[Array]:
    """Yield each amount or place that a rule gives."""
    match rule:
        case NumberRule():
            yield _standardised(records.amounts(rule.column), rule)
        case CategoryRule():
            keys, indices = keys_in(records, rule.column)
            places = {category_key(value): place for place, value in enumerate(rule.values, 1)}
            yield np.array([places.get(key, 0) for key in keys])[indices]
        case HashRule():
            keys, indices = keys_in(records, rule.column)
            yield np.array([_bucket(key, rule.buckets) for key in keys])[indices]
        case CellRule():
            cells, indices = distinct(records.cells(rule.column).values)
            described = np.array([_described(cell, rule.bytes) for cell in cells], np.float32)
            yield from (part[indices] for part in described.reshape(-1, len(rule.places)).T)
        case DateRule():
            cells, indices = distinct((field := records.cells(rule.column)).values)
            moments = [moment_in(cell, rule.format) for cell in cells]
            is_wrong = [not (moment or is_gap(cell)) for cell, moment in zip(cells, moments, strict=True)]
            field.refuse(np.array(is_wrong)[indices], _not_a_date(rule))
            for part in rule.parts:
                yield np.array([_part(moment, part) if moment else 0 for moment in moments])[indices]


def keys_in(records: Records, column: str) -> tuple[list[str], Array]:
    """Return the different category keys in a column, and each row's index among them."""
    cells, indices = distinct(records.cells(column).values)
    keys, merged = distinct(np.array([category_key(cell) for cell in cells], object))
    return keys, merged[indices]


def rescaled(values: Array, rule: NumberRule) -> Array:
    """Return amounts as they are just before they are standardised. A gap with no `fill` stays NaN."""
    if rule.fill is not None:
        values = np.where(np.isnan(values), rule.fill, values)
    # An app may hold a number as float32 or as float64, and both must give the same bits.
    largest = float(np.finfo(np.float32).max)
    values = values.clip(-largest, largest).astype(np.float32).astype(np.float64)
    values = values.clip(*rule.clip) if rule.clip else values
    return log1p(values) if rule.log else values


def _standardised(field: Field, rule: NumberRule) -> Array:
    if rule.fill is None:
        gaps = field.holding(np.broadcast_to("", field.values.shape))
        gaps.refuse(np.isnan(field.values), "is a missing value; fill it in, or give the column's rule a `fill`")
    with np.errstate(over="ignore"):
        values = ((rescaled(field.values, rule) - rule.mean) / rule.std).astype(np.float32)
    field.refuse(np.isinf(values), "is too large once it is standardised; correct it, or give its rule a `clip`")
    return values + np.float32(0)  # This turns -0 into 0.


def _bucket(key: str, buckets: int) -> int:
    digest = hashlib.sha256(key.encode()).digest()
    return 0 if key in GAPS else 1 + int.from_bytes(digest[:4], "little") % (buckets - 1)


def cell_hash(key: str) -> int:
    """Return a hash that a float32 holds exactly, and which is 0 for a gap."""
    return _bucket(key, 1 << 24)


def _described(cell: Cell, spelt: int) -> list[float]:
    key = "" if is_gap(cell) else category_key(cell)
    number = number_in(cell)
    if not math.isfinite(number := number_in(key) if math.isnan(number) else number):  # A key has no decimal comma.
        kind, amount = CellKind.TEXT if key else CellKind.GAP, NO_AMOUNT
    else:
        amount = float(np.float32(min(max(number, NO_AMOUNT / 2), -NO_AMOUNT / 2))) + 0.0
        kind = CellKind.FRACTION if amount % 1 else CellKind.WHOLE
    return [kind, amount, cell_hash(key), *key.encode()[:spelt].ljust(spelt, b"\0")]


def _part(moment: Moment, part: DatePart) -> float:
    day = moment.day
    places = {"month": day.month, "day": day.day, "weekday": day.isoweekday(), "hour": moment.hour + 1}
    return (day.year - 2020) / 10 if part == "year" else places[part]


def _not_a_date(rule: TimeColumn) -> str:
    other = _EXAMPLES.get(rule.format, f" or a number of {rule.format} since 1970")
    return f"is not a date such as 2024-01-31 18:30{other}; correct it, or change the `format` of the column's rule"


def times_in(records: Records, rule: TimeColumn) -> Field:
    """Return a number for each record by which the later is the greater. A gap is earlier than any time."""
    cells, indices = distinct((field := records.cells(rule.column)).values)
    times = np.empty(len(cells))
    for index, cell in enumerate(cells):
        moment = moment_in(cell, rule.format)
        times[index] = moment.clock - moment.offset if moment else -math.inf if is_gap(cell) else number_in(cell)
    field.refuse(np.isnan(times)[indices], _not_a_date(rule))
    return field.holding(times[indices])
