"""What an analysis finds, as `statistics.json` has it, and the rules for `data.columns` that follow from it."""

from collections.abc import Iterator
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from device_runtime.schema import Schema
from device_runtime.tensors import Array
from host.records import SeededNoise


class Estimate(Schema):
    """A figure, and the range in which it would lie without its noise, with 95% confidence."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, draws: Array) -> Self:
        """The first of the `draws` is the figure, and each other is the figure again with a fresh draw of its noise."""
        low, high = np.percentile(draws[1:], [2.5, 97.5])
        value, low, high = (float(f"{each:.8g}") for each in (draws[0], min(low, draws[0]), max(high, draws[0])))
        return cls(value=value, low=low, high=high)


class Bin(Schema):
    """The records from `low` up to `high`. Whole numbers include `high`, as does a bin of one number."""

    low: float
    high: float
    count: Estimate


class Value(Schema):
    value: str
    count: Estimate


class NumberStatistics(Schema):
    type: Literal["number"] = "number"
    count: Estimate
    """The records that have a number."""
    missing: Estimate
    range: tuple[float, float]
    """The range to which every number is clamped for the `mean`, the `std` and the `quantiles`."""
    outside: Estimate
    """The records that lie outside that range, and so in no bin."""
    mean: Estimate
    std: Estimate
    quantiles: dict[str, Estimate]
    """By their share, as in `0.5`. Their ranges also span the bins that they fall in."""
    histogram: list[Bin]


class TextStatistics(Schema):
    type: Literal["category"] = "category"
    count: Estimate
    """The records that have a value."""
    missing: Estimate
    values: list[Value]
    """The common values, the commonest first."""
    other: Estimate
    threshold: float
    """The noised number of devices that a value had to pass to be shown. A device with k values counts as 1/√k."""


class NoStatistics(Schema):
    """A column of which nothing stood out of the noise."""

    type: Literal["unknown"] = "unknown"


ColumnStatistics = NumberStatistics | TextStatistics | NoStatistics


class Spent(Schema):
    mode: str
    epsilon: float
    delta: float
    secure_aggregation: bool
    seeded_noise: SeededNoise = Field(None, exclude_if=lambda mark: mark is None)


class Statistics(Schema):
    name: str
    devices: int
    """How many devices answered the last pass."""
    examples: Estimate
    max_examples: int
    """A device with more records than this counts as if it had only so many, in the same proportions."""
    min_devices: int
    privacy: Spent
    is_emulated: bool
    statistics: dict[str, ColumnStatistics]

    def rows(self) -> Iterator[tuple[str, str, str, float, float, float]]:
        """Yield each figure as a row of a table: its column, its kind, what it is of, its value and its range."""
        for name, found in self.statistics.items():
            listed = [(kind, "", each) for kind, each in found if isinstance(each, Estimate)]
            if isinstance(found, NumberStatistics):
                listed += [("quantile", share, each) for share, each in found.quantiles.items()]
                listed += [("bin", f"from {each.low:g} to {each.high:g}", each.count) for each in found.histogram]
            elif isinstance(found, TextStatistics):
                listed += [("value", each.value, each.count) for each in found.values]
            yield from ((name, kind, subject, each.value, each.low, each.high) for kind, subject, each in listed)

    @property
    def rules(self) -> dict[str, dict[str, Any]]:
        """A rule for each column that a model could learn from."""
        rules: dict[str, dict[str, Any]] = {}
        for name, found in self.statistics.items():
            if isinstance(found, NumberStatistics):
                # Noise can take a deviation to nothing, and to divide by that would blow the column up.
                std = max(found.std.value, 0.75 * found.std.high) or 1.0
                mean = found.mean.value
                rules[name] = {"type": "number", "fill": mean, "clip": list(found.range), "mean": mean, "std": std}
            elif isinstance(found, TextStatistics) and found.values:
                rules[name] = {"type": "category", "values": [each.value for each in found.values]}
        return rules
