"""The base of every typed document: the job file, the manifest and the messages."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from device_runtime.errors import suggest


def is_absent(value: object) -> bool:
    """The `exclude_if` of a field that is left out of a document when it is None."""
    return value is None


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `yes` and `off` as booleans, which would pass for 1 and 0.
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _defaults_or_none(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


Switchable = BeforeValidator(_defaults_or_none)
"""Marks an optional section in which `true` stands for its defaults, and `false` for no section."""

Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_a_switch)]
Count = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_not_a_switch)]
Amount = Annotated[float, Field(gt=0), BeforeValidator(_not_a_switch)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Schema(BaseModel):
    """An immutable document whose numbers are finite. An unknown key is an error with a hint, and is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        known = cls.__pydantic_fields__  # `model_fields` is a slow property, and every message comes through here.
        for key in value if isinstance(value, Mapping) else ():
            if key not in known:
                problem = f"unknown key {key!r}; {suggest(str(key), known)}"
                raise PydanticCustomError("unknown_key", "{problem}", {"problem": problem})
        return value

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. The changes are not validated."""
        return self.model_copy(update=changes)


def explain(error: ValidationError, *, quote: bool = True) -> str:
    """Return the first fault as `place: problem`, in a user's words. Do not `quote` a value that a device sent."""
    fault = error.errors(include_url=False)[0]
    found = f", not {fault['input']!r:.60}" if quote else ""
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    match fault["type"]:
        case "missing":
            problem = "is required; add it"
        case "unknown_key" | "value_error":
            problem = fault["msg"].removeprefix("Value error, ")
        case "model_type" | "dict_type":
            problem = f"should be a map of keys to values{found}"
        case _:
            problem = f"{fault['msg'].removeprefix('Input ')}{found}"
    return f"{place}: {problem}" if place else problem
