"""The weighted mean of federated averaging (McMahan et al., 2017): Δ = Σ n_k Δ_k / Σ n_k.

Δ_k is the update of device k, its new weights minus the old, and n_k is the number of its examples. Each update joins
the two sums as it arrives, and is then dropped, so memory does not grow with the cohort. The sums are in float64, and
`merge` adds two of them, so a round can be summed in parts. `server_update.py` steps the model by the result.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from device_runtime.rows import Rows, indices_in, rows_of, values_in
from device_runtime.tensors import Array, Tensors
from host.aggregation.layout import UpdateLayout, bounded

_SLICE = 1 << 14
"""How many values are widened at a time. A whole large tensor would leave the cache, and double the memory."""

Contribution = tuple[Tensors, int | None, float]
"""What `add` takes: an update, its count of examples and its scale."""


@dataclass
class PartialSum:
    """The two sums of the mean, over some of a round's updates."""

    totals: Tensors = field(default_factory=dict)
    """Σ n_k Δ_k, in float64. It is empty until an update with some weight has been added."""
    weight: int = 0
    """Σ n_k."""


@dataclass(frozen=True)
class Mean:
    """The `Accumulator` of FedAvg."""

    by_examples: bool = True
    """Whether n_k is a device's count of examples, or 1. Under privacy it is 1, to bound each device's influence."""
    least_weight: int = 1
    """The least that the sum is divided by. Under differential privacy this is the cohort's size: the last few devices
    that have any budget would otherwise put their noise into the model undiluted."""
    clip_norm: float | None = None
    """The norm that each update is clipped to, for `max_norm` or the host's noise, whatever its device has done."""
    buffer_layout: UpdateLayout | None = None
    """The layout whose buffers the clip leaves alone. Under privacy there is none, since the clip must cover all."""

    def init(self) -> PartialSum:
        return PartialSum()

    def add(self, partial: PartialSum, update: Tensors, examples: int | None, scale: float = 1.0) -> PartialSum:
        """Add n_k Δ_k and n_k to the sums. The update has been validated, and no reference to it is kept.

        `scale` shrinks the update and not its weight, so a buffer of stale updates takes a shorter step. Dividing by
        the scales would undo that, and let one fresh update among stale ones outgrow its sensitivity.
        """
        if not (weight := self.weight_of(examples)):
            return partial
        return _added(partial, bounded(update, self.clip_norm, self.buffer_layout), weight, weight * scale)

    def fold(self, contributions: Iterable[Contribution]) -> PartialSum:
        """Sum many updates. The result is what `add` makes of them one by one, to rounding, and it comes sooner.

        The first update's factor is taken out of the sum until the end. Those that share it, as devices with equally
        many examples do, then need no multiplying, which is half the work.
        """
        partial, unit = self.init(), 0.0
        for update, examples, scale in contributions:
            if weight := self.weight_of(examples):
                unit = unit or weight * scale
                update = bounded(update, self.clip_norm, self.buffer_layout)
                partial = _added(partial, update, weight, weight * scale / unit)
            del update  # The next device can then train in this memory, which is still in the cache.
        return _scaled(partial, unit)

    def merge(self, left: PartialSum, right: PartialSum) -> PartialSum:
        if not left.weight:
            return right
        return _added(left, right.totals, right.weight, 1)

    def finish(self, partial: PartialSum) -> Tensors:
        """Return the mean update Δ, in float64 and in the sum's own memory. It is empty if the total weight is zero."""
        weight = max(partial.weight, self.least_weight)
        return partial.totals | {name: _divided(total, weight) for name, total in values_in(partial.totals).items()}

    def weight_of(self, examples: int | None) -> int:
        """Return n_k."""
        return examples if self.by_examples and examples is not None else 1


def _added(partial: PartialSum, update: Tensors, weight: int, factor: float) -> PartialSum:
    """Add `factor` times `update` to the totals, and `weight` to their weight."""
    if not partial.weight:
        indices = {name: array.copy() for name, array in indices_in(update).items()}
        totals = {name: np.array(diff, np.float64, order="C") for name, diff in values_in(update).items()}
        return _scaled(PartialSum(indices | totals, weight), factor)
    for name, diff in values_in(update).items():
        if (so_far := rows_of(partial.totals, name)) and (rows := rows_of(update, name)):
            partial.totals |= so_far.plus(Rows(rows.indices, diff * np.float64(factor))).named(name)
            continue
        total = partial.totals[name]
        if factor == 1:
            total += diff
            continue
        total, values = total.reshape(-1), diff.reshape(-1)
        for start in range(0, values.size, _SLICE):
            widened = values[start : start + _SLICE].astype(np.float64)
            widened *= factor
            total[start : start + _SLICE] += widened
    partial.weight += weight
    return partial


def _divided(total: Array, weight: int) -> Array:
    is_ours = isinstance(total, np.ndarray) and total.flags.writeable  # A worker's or a secure sum may be read-only.
    return np.divide(total, weight, out=total if is_ours else None)


def _scaled(partial: PartialSum, factor: float) -> PartialSum:
    if factor != 1:
        for total in values_in(partial.totals).values():
            total *= factor
    return partial
