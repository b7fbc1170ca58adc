"""The rules by which a record's columns become a model's inputs, as a bundle states them.

A rule gives amounts or places. In a float32 input a place becomes a one-hot vector, and in an int64 input it stays an
index. Place 0 is always for a value that is missing or unknown.
"""

import json
from collections import Counter
from collections.abc import Mapping
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from device_runtime.cells import DateFormat, category_key
from device_runtime.schema import Schema, is_absent

DEFAULT_INPUT = "x"
METADATA_KEY = "encoding"
"""Where an ONNX model's metadata has the JSON of its inputs' encodings."""
MAX_VALUES = 10_000
"""The most values that one category may list."""
MAX_WIDTH = 20_000
"""The most numbers that one input may have for each record."""

DatePart = Literal["year", "month", "day", "weekday", "hour"]
PLACES = {"month": 13, "day": 32, "weekday": 8, "hour": 25}
"""How many places each part of a date has. The year is an amount: the decades since 2020."""


class NumberRule(Schema):
    """A number, which is filled, rounded to float32, clipped, put on a log scale and standardised, in that order."""

    type: Literal["number"] = "number"
    column: str
    fill: float | None = Field(None, exclude_if=is_absent)
    clip: tuple[float, float] | None = Field(None, exclude_if=is_absent)
    log: bool = False
    mean: float = 0.0
    std: Annotated[float, Field(gt=0)] = 1.0

    @property
    def places(self) -> tuple[int | None, ...]:
        """For each value that the rule gives, how many places it has, or None if it is an amount."""
        return (None,)


class CategoryRule(Schema):
    """A category, whose `values` have the places from 1."""

    type: Literal["category"] = "category"
    column: str
    values: tuple[str, ...]

    @field_validator("values")
    @classmethod
    def checked(cls, values: tuple[str, ...]) -> tuple[str, ...]:
        """Return the values, once they are known to be few enough, and to be told apart."""
        if len(values) > MAX_VALUES:
            raise ValueError(f"lists {len(values):,}, and the limit is {MAX_VALUES:,}; list fewer, or use `type: hash`")
        for key, count in Counter(map(category_key, values)).items():
            if count > 1:
                first, second, *_ = (value for value in values if category_key(value) == key)
                raise ValueError(f"lists {first!r:.60} and {second!r:.60}, which are read as one; keep one")
        return values

    @property
    def places(self) -> tuple[int | None, ...]:
        return (1 + len(self.values),)


class HashRule(Schema):
    """An id, whose hash chooses one of the places from 1 up to `buckets`."""

    type: Literal["hash"] = "hash"
    column: str
    buckets: Annotated[int, Field(ge=2, lt=2**31)]

    @property
    def places(self) -> tuple[int | None, ...]:
        return (self.buckets,)


class TimeColumn(Schema):
    """A column of times, and how they are written."""

    column: str
    format: DateFormat = "ymd"


class DateRule(TimeColumn):
    """The `parts` of a date, as its own clock shows them."""

    type: Literal["date"] = "date"
    parts: Annotated[tuple[DatePart, ...], Field(min_length=1)]

    @property
    def places(self) -> tuple[int | None, ...]:
        return tuple(map(PLACES.get, self.parts))


class CellKind(IntEnum):
    GAP = 0
    TEXT = 1
    WHOLE = 2
    FRACTION = 3


AMOUNT, HASH = 1, 2
"""Where a `CellRule` puts a cell's amount and its hash, counted from its kind."""
NO_AMOUNT = -(2.0**127)
"""The amount of a cell that has no number. Any other is clamped to half of this size."""


class CellRule(Schema):
    """All that an analysis may ask of a cell: its kind, its amount, its hash, and the first `bytes` of its spelling.

    No cell is unfit for it, since a device that failed would tell the host about its data.
    """

    type: Literal["cell"] = "cell"
    column: str
    bytes: Annotated[int, Field(ge=0, le=256)] = 0

    @property
    def places(self) -> tuple[int | None, ...]:
        return (None,) * (1 + HASH + self.bytes)


Rule = Annotated[NumberRule | CategoryRule | HashRule | DateRule | CellRule, Field(discriminator="type")]


class Encoding(Schema):
    """How one input is made: what its `rules` give, side by side."""

    dtype: Literal["float32", "int64"]
    rules: Annotated[tuple[Rule, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _fits_its_input(self) -> Self:
        if self.dtype == "int64" and (amounts := [rule.column for rule in self.rules if None in rule.places]):
            raise ValueError(f"the column {amounts[0]!r:.60} gives an amount, which cannot be an index")
        if self.width > MAX_WIDTH:
            raise ValueError(
                f"makes {self.width:,} numbers of each record, and the limit is {MAX_WIDTH:,}; "
                "give the largest categories `index: true`, for an embedding"
            )
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(rule.column for rule in self.rules)

    @property
    def width(self) -> int:
        return sum(1 if self.dtype == "int64" else count or 1 for rule in self.rules for count in rule.places)

    @property
    def shape(self) -> tuple[int, ...]:
        """The input's shape for one record. A lone index has no axis, so that an embedding gives one row for it."""
        return () if self.dtype == "int64" and self.width == 1 else (self.width,)


def as_json(encodings: Mapping[str, Encoding]) -> str:
    return json.dumps({name: encoding.model_dump(mode="json") for name, encoding in encodings.items()})


def file_beside(model: Path) -> Path:
    """Return where `export` writes the encodings of the file `model`."""
    return model.with_suffix(".encoding.json")


def as_written(encodings: Mapping[str, Encoding]) -> dict[str, dict[str, Any]]:
    """Return each column's rule as a job's `data.columns` would have it, to make these same encodings."""
    columns = {}
    for name, encoding in encodings.items():
        is_index = encoding.dtype == "int64"
        for rule in encoding.rules:
            keys = {"type": rule.type} | rule.model_dump(mode="json", exclude={"column"}, exclude_defaults=True)
            if is_index != (rule.type == "hash"):
                keys["index"] = is_index
            if name != (rule.column if is_index else DEFAULT_INPUT):
                keys["input"] = name
            columns[rule.column] = keys
    return columns
