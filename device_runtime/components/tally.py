"""`Executor.Tally`, which answers an analysis: it counts a device's records, and gives the counts as its update.

The host asks a list of questions about the cells that the `cell` rules of the bundle's one input give. Each answer is
clipped to a norm of 1 and multiplied by its `weight`, and the answers make one tensor. The pipeline then clips, masks
and noises that like any other update, so no question, however it is put, can cost more than the job's ε.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from device_runtime.columns import NO_AMOUNT
from device_runtime.data.examples import all_examples
from device_runtime.errors import ConfigError
from device_runtime.interfaces import DXO, Context, ContextKey, DataKind, Executor, Signal
from device_runtime.schema import Schema, explain
from device_runtime.tensors import Array

COUNTS = "counts"
"""The name of an analysis's only weight."""
MAX_COUNTS = 1 << 22
NIBBLES = 16


class Question(Schema):
    at: NonNegativeInt = 0
    """The place in the input that it reads."""
    weight: Annotated[float, Field(ge=0, le=1)] = 1.0
    most: PositiveInt | None = None
    """The most records that a device counts in full. With none, a count is 1 if any record adds to it."""

    @property
    def size(self) -> int:
        raise NotImplementedError

    def count(self, records: Array) -> Array:
        raise NotImplementedError

    def answer(self, records: Array) -> Array:
        counts = self.count(records)
        counts = counts / max(len(records), self.most) if self.most else np.minimum(counts, 1)
        return counts * (self.weight / max(math.sqrt(counts @ counts), 1))


class Bins(Question):
    """A histogram. A value's bin is the number of `edges` that are not above it."""

    type: Literal["bins"] = "bins"
    edges: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.edges) + 1

    def count(self, records: Array) -> Array:
        return np.bincount(np.searchsorted(self.edges, records[:, self.at], "right"), minlength=self.size)


class Size(Question):
    """The bin of the number of records, if there are any."""

    type: Literal["size"] = "size"
    edges: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.edges) + 1

    def count(self, records: Array) -> Array:
        return np.eye(self.size)[np.searchsorted(self.edges, len(records), "right")] * bool(len(records))


class Moments(Question):
    """The sums of z and of 2z² − 1, each over √2, where z runs from -1 to 1 as an amount goes through `bounds`."""

    type: Literal["moments"] = "moments"
    bounds: tuple[float, float]

    @property
    def size(self) -> int:
        return 2

    def count(self, records: Array) -> Array:
        amounts = records[:, self.at]
        z = np.interp(amounts[amounts != NO_AMOUNT], self.bounds, (-1, 1))
        return np.array([z.sum(), (2 * z * z - 1).sum()]) / math.sqrt(2)


class Buckets(Question):
    """A histogram of the remainders of hashes."""

    type: Literal["buckets"] = "buckets"
    buckets: PositiveInt

    @property
    def size(self) -> int:
        return self.buckets

    def count(self, records: Array) -> Array:
        return np.bincount(records[:, self.at].astype(np.int64) % self.buckets, minlength=self.size)


class Values(Question):
    """The count of each of the `hashes`, after that of all others."""

    type: Literal["values"] = "values"
    hashes: tuple[NonNegativeInt, ...]

    @property
    def size(self) -> int:
        return len(self.hashes) + 1

    def count(self, records: Array) -> Array:
        counts = (records[:, self.at, None] == self.hashes).sum(axis=0)
        return np.array([len(records) - counts.sum(), *counts])


class Spelling(Question):
    """The spelling of each value whose hash has one of the `wanted` remainders, marked with that remainder's gain.

    Each half of each byte, up to the first 0, marks one of 16 places. The bytes follow the hash in the input.
    """

    type: Literal["spelling"] = "spelling"
    buckets: PositiveInt
    wanted: tuple[NonNegativeInt, ...]
    gains: tuple[float, ...]
    bytes: PositiveInt

    @property
    def size(self) -> int:
        return len(self.wanted) * self.bytes * 2 * NIBBLES

    def count(self, records: Array) -> Array:
        marks = np.zeros((len(self.wanted), self.bytes, 2, NIBBLES))
        rows, slots = np.nonzero(records[:, self.at, None] % self.buckets == self.wanted)
        spelt = records[rows, self.at + 1 : self.at + 1 + self.bytes].astype(np.int64)
        found, places = np.nonzero(np.cumsum(spelt == 0, axis=1) - (spelt == 0) == 0)
        for half, nibbles in enumerate(np.divmod(spelt[found, places], NIBBLES)):
            marks[slots[found], places, half, nibbles] = np.array(self.gains)[slots[found]]
        return marks.reshape(-1)


AnyQuestion = Annotated[Bins | Size | Moments | Buckets | Values | Spelling, Field(discriminator="type")]


class Tally(Executor):
    def __init__(self, questions: Sequence[Mapping[str, Any]]) -> None:
        try:
            self._questions = TypeAdapter(tuple[AnyQuestion, ...]).validate_python(questions)
        except ValidationError as error:
            raise ConfigError(f"`questions` cannot be read ({explain(error)}); upgrade this device") from None
        if sum(question.size for question in self._questions) > MAX_COUNTS:
            raise ConfigError(f"`questions` ask for more than the limit of {MAX_COUNTS:,} counts")

    def execute(self, task_data: DXO, ctx: Context, abort_signal: Signal) -> DXO:
        dataset = ctx[ContextKey.DATA_SOURCE].get_dataset("train", ctx)
        if not dataset.size():
            return DXO(DataKind.WEIGHT_DIFF, {COUNTS: np.zeros(sum(each.size for each in self._questions), np.float32)})
        records = np.asarray(all_examples(dataset).get_input(), np.float64)
        answers = [question.answer(records) for question in self._questions]
        return DXO(DataKind.WEIGHT_DIFF, {COUNTS: np.concatenate(answers, dtype=np.float32)})
