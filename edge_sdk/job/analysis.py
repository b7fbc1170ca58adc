"""The `analysis` section of a job, which `edge-sdk analyze` goes by."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from device_runtime.cells import GAPS, category_key
from device_runtime.schema import Count, Schema

MAX_COLUMNS = 200
MAX_LISTED = 1000
_LARGEST = 1e30


class ColumnHint(Schema):
    """What is known of a column beforehand. It is public, and the budget that it saves goes to the rest."""

    type: Literal["number", "category"] | None = None
    """By default a column is a category if enough devices have text in it, and otherwise a number."""
    range: tuple[float, float] | None = None
    """For a number: the range to measure within. By default it is found, with privacy."""
    values: Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_LISTED)] | None = None
    """For a category: the values to count, which are all shown. By default the common ones are found, with privacy."""

    @property
    def is_complete(self) -> bool:
        return bool(self.range or self.values)

    @model_validator(mode="before")
    @classmethod
    def _from_a_type(cls, value: Any) -> Any:
        return {} if value is None else {"type": value} if isinstance(value, str) else value

    @field_validator("values", mode="before")
    @classmethod
    def _as_text(cls, values: Any) -> Any:
        is_list = isinstance(values, list | tuple)
        return [category_key(each) if isinstance(each, int | float) else each for each in values] if is_list else values

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        if (self.range and (self.values or self.type == "category")) or (self.values and self.type == "number"):
            raise ValueError("is both a number and a category; give a `range` to the first, or `values` to the second")
        if self.range and not -_LARGEST <= self.range[0] < self.range[1] <= _LARGEST:
            raise ValueError(f"range should be a low and a higher number, as in [0, 100], within ±{_LARGEST:g}")
        keys = [category_key(value) for value in self.values or ()]
        if len(set(keys) - GAPS) < len(keys):
            raise ValueError("values lists one twice, or one that stands for a missing value; remove it")
        return self


class AnalysisSettings(Schema):
    columns: Annotated[dict[str, ColumnHint], Field(min_length=1, max_length=MAX_COLUMNS)] | None = None
    """The columns to analyse: a list, or a map from each to its type or to what is known of it. By default those that
    the job's model reads and predicts, or else all those of its data."""
    devices: Count | None = None
    """How many devices each pass asks. By default all that are emulated, or all the population's members."""
    max_examples: Count | None = None
    """A device with more records counts as if it had so many. By default enough for nine devices in ten, as found with
    privacy. The noise grows with it."""
    min_devices: Annotated[Count, Field(ge=2)] = 5
    """No value is shown that fewer devices hold, except with a chance of `privacy.delta`."""

    @field_validator("columns", mode="before")
    @classmethod
    def _from_a_list(cls, columns: Any) -> Any:
        columns = [columns] if isinstance(columns, str) else columns
        if isinstance(columns, list | tuple) and all(isinstance(each, str | int) for each in columns):
            columns = dict.fromkeys(columns)
        return {str(name): hint for name, hint in columns.items()} if isinstance(columns, Mapping) else columns
