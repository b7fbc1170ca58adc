"""The mean of a round's updates, in memory that does not grow with their number."""

from dataclasses import dataclass, field

import numpy as np

from device_runtime.tensors import Tensors

_SLICE = 1 << 17  # Values widened at a time. A whole large tensor would leave the cache, and double the memory.


@dataclass
class PartialSum:
    totals: Tensors = field(default_factory=dict)
    """In float64. Empty until something with weight has been added."""
    weight: int = 0


@dataclass(frozen=True)
class Mean:
    """An aggregator is `init`, `add`, `merge` and `finish`. `add` and `merge` use up the sums that they are given."""

    by_examples: bool = True
    """False under differential privacy, where a count of examples would unbound a device's influence."""
    least_weight: int = 1
    """What a lighter sum is divided by. Under differential privacy this is the cohort's size: the last few devices
    that have any budget would otherwise put their noise into the model undiluted."""

    def init(self) -> PartialSum:
        return PartialSum()

    def add(self, partial: PartialSum, update: Tensors, examples: int | None, scale: float = 1.0) -> PartialSum:
        """Fold in a validated update. No reference to it is kept.

        `scale` shrinks the update and not its weight, so a buffer of stale updates takes a shorter step. Dividing by
        the scales would undo that, and let one fresh update among stale ones outgrow its sensitivity.
        """
        weight = examples if self.by_examples and examples is not None else 1
        if not weight:
            return partial
        if not partial.weight:
            partial = PartialSum({name: np.zeros(diff.shape) for name, diff in update.items()})
        for name, diff in update.items():
            total, values = partial.totals[name].reshape(-1), diff.reshape(-1)
            for start in range(0, values.size, _SLICE):
                part = slice(start, start + _SLICE)
                total[part] += np.multiply(values[part], weight * scale, dtype=np.float64)
        partial.weight += weight
        return partial

    def merge(self, left: PartialSum, right: PartialSum) -> PartialSum:
        if not left.weight:
            return right
        for name, total in right.totals.items():
            left.totals[name] += total
        left.weight += right.weight
        return left

    def finish(self, partial: PartialSum) -> Tensors:
        """The mean update, in float64. It is empty if the total weight is zero."""
        weight = max(partial.weight, self.least_weight)
        return {name: total / weight for name, total in partial.totals.items()}
