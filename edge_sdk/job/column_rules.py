"""A column's rule as a job writes it, which may leave its statistics to be learnt from the data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, field_validator, model_validator

from device_runtime.cells import DateFormat
from device_runtime.columns import DEFAULT_INPUT, CategoryRule, DatePart, Rule
from device_runtime.schema import Amount, Count, Schema

AUTO = "auto"
DEFAULT_PARTS: tuple[DatePart, ...] = ("month", "weekday")

_KEYS = {
    "auto": set(),
    "number": {"fill", "clip", "log", "standardise", "mean", "std"},
    "category": {"values", "index"},
    "hash": {"buckets", "index"},
    "date": {"parts", "format", "index"},
}

_Number = Annotated[float, Field(strict=True)]
_Value = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]
_AsList = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)


class ColumnSettings(Schema):
    type: Literal["number", "category", "hash", "date", "auto"]
    """What the column holds. `hash` is for ids, and `auto` proposes the whole rule from the data."""
    input: Annotated[str, Field(min_length=1)] | None = None
    """The model's input that the column feeds. By default `x` or, for an index, an input of the column's name."""
    fill: _Number | None = None
    """The number that stands for a missing one. Without it, a missing number is refused."""
    clip: tuple[_Number, _Number] | None = None
    """The lowest and the highest number, as `[low, high]`. Any beyond them is moved to them."""
    log: bool = False
    """Take the logarithm of 1 + the number's size, and keep its sign."""
    standardise: bool = False
    """Learn `mean` and `std` from the training rows."""
    mean: _Number | None = None
    """What is subtracted from the number, after `clip` and `log`."""
    std: Amount | None = None
    """What the number is then divided by."""
    values: Annotated[tuple[_Value, ...], _AsList] | None = None
    """The known categories, up to 10,000. By default those of the training rows. One more place is for all others."""
    buckets: Annotated[Count, Field(ge=2)] | None = None
    """How many places a `hash` has, which is the number of rows that its embedding needs."""
    parts: Annotated[tuple[DatePart, ...], _AsList, Field(min_length=1)] | None = None
    """The parts of a date that the model gets. By default the month and the weekday."""
    format: DateFormat | None = None
    """The order of a date that does not begin with its year, or the unit of a number that counts from 1970."""
    index: bool | None = None
    """Give the place as an int64, for an embedding, and not as a one-hot vector. By default only a `hash` does."""

    @model_validator(mode="before")
    @classmethod
    def _from_its_type(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @field_validator("values")
    @classmethod
    def _can_be_listed(cls, values: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return values and CategoryRule.checked(values)

    @model_validator(mode="after")
    def _suits_its_type(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys() - {"type", "input"}
        if strays := given - _KEYS[self.type]:
            raise ValueError(f"{min(strays)} is not for a column of type {self.type}; remove it, or change the type")
        if self.type == "hash" and not self.buckets:
            raise ValueError("buckets is required for a hash; add it, as in {type: hash, buckets: 10000}")
        if self.clip and self.clip[0] > self.clip[1]:
            raise ValueError("clip is [low, high], and its first number is the greater; swap them")
        if self.standardise and given & {"mean", "std"}:
            raise ValueError("has standardise, which learns the mean and std, and also gives them; remove one")
        return self

    @property
    def learns(self) -> bool:
        """Whether the rule takes any of its values from the data."""
        return self.type == AUTO or self.standardise or (self.type == "category" and self.values is None)

    @property
    def is_index(self) -> bool:
        return self.type == "hash" if self.index is None else self.index

    def input_of(self, column: str) -> str:
        return self.input or (column if self.is_index else DEFAULT_INPUT)

    def as_rule(self, column: str) -> Rule:
        """Return the rule as a bundle has it, but for anything that is still to be learnt."""
        defaults: dict[str, Any] = {"category": {"values": ()}, "date": {"parts": DEFAULT_PARTS}}
        keys = self.model_dump(exclude_defaults=True, exclude={"input", "index", "standardise"})
        return _RULE.validate_python({"column": column} | defaults.get(self.type, {}) | keys)


_RULE: TypeAdapter[Rule] = TypeAdapter(Rule)


def _columns(value: Any) -> Any:
    if isinstance(value, Mapping) and value:
        return TypeAdapter(dict[str, ColumnSettings]).validate_python(value)
    if isinstance(value, str | Path) and value:
        return value if value == AUTO else Path(value)
    raise ValueError(f"should be auto, a file, or a map of columns to rules such as {{age: number}}, not {value!r:.60}")


Columns = Annotated[
    str | Path | dict[str, ColumnSettings], PlainValidator(_columns, json_schema_input_type=dict[str, ColumnSettings])
]
