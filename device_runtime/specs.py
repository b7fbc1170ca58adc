"""The descriptions of a model's features, labels, weights and metrics, which the job, the bundle and the host share."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, model_validator

from device_runtime.columns import Encoding
from device_runtime.schema import Schema, is_absent

DType = Literal["float32", "int64", "bool"]
NarrowDType = Literal["float16", "int16", "int8", "uint8"]
"""The types in which a frozen tensor may be stored. A program widens them before it computes."""
FrozenDType = Literal["int8", "int4", "float16"]
Shape = tuple[NonNegativeInt, ...]
Ranges = Annotated[tuple[tuple[float, float], ...], Field(min_length=1)]


class Feature(Schema):
    """One input of the model as a device stores it: per example, and before any transform."""

    shape: tuple[PositiveInt, ...]
    dtype: DType = "float32"
    columns: tuple[str, ...] | None = None
    """The columns of a table that are stacked, in this order, to make the feature."""
    encoding: Encoding | None = Field(None, exclude_if=is_absent)
    """The rules that make the feature from a record's raw columns, if the job has `data.columns`."""
    limit: PositiveInt | None = None
    """The size of the embedding that the feature indexes, if it does. Every value must be below this."""
    trial_ranges: Ranges | None = Field(None, exclude_if=is_absent)
    """Where the self-test's values lie, for a model that cannot take the usual ones. The elements take them in turn."""
    pad: int | float | None = Field(None, exclude_if=is_absent)
    """What fills out a shorter example, if the feature is a sequence. The first axis of `shape` is then the longest."""
    length: str | None = Field(None, exclude_if=is_absent)
    """The name of that axis's free length, which arrays of equal lengths share. Without one, a batch has all of it."""
    length_of: str | None = Field(None, exclude_if=is_absent)
    """The sequence whose length in each example this feature is. The device makes the feature, and no data holds it."""
    mask_of: str | None = Field(None, exclude_if=is_absent)
    """The sequence whose real places this feature marks with 1, and its padding with 0. The device makes it too."""

    @model_validator(mode="after")
    def _is_what_its_encoding_makes(self) -> Self:
        if self.encoding and (self.shape, self.dtype) != (self.encoding.shape, self.encoding.dtype):
            raise ValueError("its shape and dtype are not those that its encoding makes")
        return self

    @property
    def source(self) -> Encoding | tuple[str, ...] | None:
        """What makes the feature: an encoding, columns that are stacked as they are, or else an array of its name."""
        return self.encoding or self.columns

    @property
    def made_from(self) -> str | None:
        """The sequence from which a device makes this feature, or None if the data holds it."""
        return self.length_of or self.mask_of


class Label(Schema):
    """A label as a device stores it: per example, and before any transform."""

    name: str
    shape: Shape
    dtype: DType
    kind: Literal["index", "distribution", "binary", "value"]
    """
    - index: class numbers below `class_count`, or `ignore_index`. The largest along `class_axis` is predicted.
    - distribution: a weight from 0 to 1 for each class along `class_axis`. Class numbers in the data become one-hot.
    - binary: independent targets from 0 to 1. A prediction above `threshold` means 1.
    - value: any finite numbers, or whole ones if the type is int64. There is no accuracy.
    """
    class_count: PositiveInt | None = None
    class_axis: int = 1
    """The axis of the batched predictions along which the classes lie."""
    ignore_index: int | None = None
    threshold: float = 0.5
    shift: Literal[0, 1] = Field(0, exclude_if=lambda shift: not shift)
    """1 if the scores at each place of a sequence are for the label at the next, as a language model's are."""
    trial_range: tuple[float, float] | None = Field(None, exclude_if=lambda limits: limits is None)
    """Where the self-test's labels lie, for a loss that cannot take the usual ones."""
    classes: tuple[str, ...] | None = Field(None, exclude_if=lambda classes: classes is None)
    """The text of each class number, where labels are text."""
    columns: tuple[str, ...] | None = Field(None, exclude_if=lambda columns: columns is None)
    """The columns that are stacked, in this order, to make the label. By default it is stored under its own name."""
    pad: int | float | None = Field(None, exclude_if=is_absent)
    """What fills out a shorter example, if the label is a sequence. The first axis of `shape` is then the longest."""
    length: str | None = Field(None, exclude_if=is_absent)
    """The name of that axis's free length, as a feature has."""


class Part(NamedTuple):
    """One array of a weight, as a bundle's file and a program's slot have it."""

    name: str
    shape: Shape
    dtype: DType | NarrowDType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Weight(Schema):
    """One tensor of the model, under its `state_dict` name."""

    name: str
    shape: Shape
    dtype: DType
    kind: Literal["shared", "buffer", "frozen"]
    """
    - shared: trained, sent back and stepped by the server optimizer.
    - buffer: changed by the forward pass. Floats are sent back and averaged; integers stay as the host has them.
    - frozen: read from the bundle and never sent in either direction.
    """
    aliases: tuple[str, ...] = ()
    """The other `state_dict` names that are tied to this tensor."""
    non_negative: bool = False
    """Whether the tensor is a variance, which noise must not push below zero."""
    local: bool = Field(False, exclude_if=lambda local: not local)
    """Whether each device keeps its own from task to task. It changes as its kind does, but is never sent."""
    by_row: bool = Field(False, exclude_if=lambda by_row: not by_row)
    """Whether it is an embedding table, of which only the rows that have changed need travel."""
    stored_as: NarrowDType | Literal["int4"] | None = Field(None, exclude_if=is_absent)
    """The type of a frozen tensor's codes, if the bundle holds those and not the tensor itself."""
    group: PositiveInt | None = Field(None, exclude_if=is_absent)
    """How many neighbours in a row share a scale, where floats are stored as integers."""

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        if self.stored_as is None and self.group is None:
            return self
        if self.group:
            columns = math.prod(self.shape[1:])
            fits = self.dtype == "float32" and self.stored_as in ("int4", "int8") and len(self.shape) > 1
            fits &= columns > 0 and columns % self.group == 0 and (self.stored_as == "int8" or columns % 2 == 0)
        else:
            fits = self.stored_as != "int4" and self.dtype == ("float32" if self.stored_as == "float16" else "int64")
        if not fits or self.kind != "frozen":
            raise ValueError(f"{self.name!r:.60} cannot be stored as {self.stored_as} in groups of {self.group}")
        return self

    @property
    def parts(self) -> tuple[Part, ...]:
        """The arrays that store the tensor: itself, or else its codes, and then any scales and factors."""
        codes, scales, factors = (f"{self.name}:{part}" for part in ("codes", "scales", "factors"))
        if self.stored_as is None:
            return (Part(self.name, self.shape, self.dtype),)
        if self.stored_as != "int4" and not self.group:
            return (Part(codes, self.shape, self.stored_as),)
        rows, columns = self.shape[0], math.prod(self.shape[1:])
        groups = rows, columns // (self.group or columns)
        if self.stored_as == "int8":
            return Part(codes, (rows, columns), "int8"), Part(scales, groups, "float32")
        packed = Part(codes, (rows, columns // 2), "uint8")
        return packed, Part(scales, (rows, 1), "float32"), Part(factors, groups, "int8")

    @property
    def is_downloaded(self) -> bool:
        return self.kind != "frozen" and not self.local

    @property
    def is_uploaded(self) -> bool:
        return self.is_downloaded and self.dtype == "float32"


class MetricSpec(Schema):
    """Written as `f1`, or as `{type: top_k, k: 3}`."""

    type: Annotated[str, Field(min_length=1, max_length=64)]
    """A built-in metric, or one that a plugin registers as `Metric.<type>`."""
    name: Annotated[str, Field(min_length=1, max_length=64)]
    """Its key among the scores. By default the type, or for `top_k` a name like `top_5`."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """The metric's keywords, which may also stand beside `type`."""

    @model_validator(mode="before")
    @classmethod
    def _as_written(cls, value: Any) -> Any:
        keys = {"type": value} if isinstance(value, str) else value
        if not isinstance(keys, Mapping) or not isinstance(kind := keys.get("type"), str):
            raise ValueError(f"should be a name such as f1, or a map such as {{type: top_k, k: 3}}, not {value!r:.60}")
        if not isinstance(args := keys.get("args", {}), Mapping):
            return keys
        kind = kind.removeprefix("Metric.")
        args = {**args, **{key: each for key, each in keys.items() if key not in ("type", "name", "args")}}
        name = keys.get("name", f"top_{args.get('k', 'k')}" if kind == "top_k" else kind)
        return {"type": kind, "name": name, "args": args}
