"""The server's half of federated averaging: from a round's total to the next version of the model.

In FedAvg (McMahan et al., 2017), each round sends the weights w to m devices, where m is `devices_per_round`. Device k
trains them on its n_k examples, and returns the difference Δ_k (`device_runtime/components/trainer.py`). The server
takes the weighted mean Δ = Σ n_k Δ_k / Σ n_k (`mean.py`), and the next version is w + Δ. That equals the paper's
weighted mean of the devices' new weights.

A closed round passes through three steps, which are just that for a default job whose devices are sound:

1. `screen` leaves out any update that dwarfs the rest of its round.
2. `release` divides the two sums to get Δ, after adding any noise that the host owes.
3. `apply` adds Δ to w, through a server optimizer (FedOpt; Reddi et al., 2021) that by default leaves Δ as it is.

What one version hands on to the next is its `state`: named arrays, empty at first, each under the prefix of the step
that owns it. A driver saves the state with the version, all or nothing, and never publishes it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.config.plugins import Components
from device_runtime.errors import EdgeError
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.randomness import Randomness
from device_runtime.rows import rows_of
from device_runtime.specs import Weight
from device_runtime.tensors import Tensors, is_finite
from host.aggregation.layout import UpdateLayout
from host.aggregation.mean import Mean, PartialSum
from host.aggregation.optimizers import SGD, ServerOptimizer, optimizer_for
from host.aggregation.outliers import GroupedSum, Outliers, ScreenedMean
from host.aggregation.robust import SpoolingAccumulator, UpdateSpool, aggregator_for
from host.settings import Federation

IF_HOSTILE = "If devices may be faulty or hostile, set federation.guard, or choose a robust federation.aggregator"

_OPTIMIZER_PREFIX = "optimizer/"
"""The optimizer's entries in a version's state are `optimizer/<its own name>/<the tensor's name>`."""

Total = PartialSum | GroupedSum | UpdateSpool
"""A round's updates so far: one sum, a sum for each order of magnitude, or every update on disk."""

T = TypeVar("T", bound=Total)


class Diverged(EdgeError):
    """The next version would not be finite."""


class Accumulator(Protocol[T]):
    """Folds updates into a total, in memory that does not grow with their number, and reduces that to one update.

    `add`, `merge` and `finish` may change the totals that they are given, so use only what they return.
    """

    def init(self) -> T: ...

    def add(self, total: T, update: Tensors, examples: int | None, scale: float = 1.0, /) -> T: ...

    def merge(self, left: T, right: T, /) -> T: ...

    def finish(self, total: T, /) -> Tensors: ...


@dataclass(frozen=True)
class ServerUpdate:
    """How a job turns a round's total into its next version."""

    specs: tuple[Weight, ...]
    accumulator: Accumulator[Any]
    optimizer: ServerOptimizer
    rate: Callable[[int], float]
    """The server's learning rate in the round that starts from a version."""
    layout: UpdateLayout
    host_noise: Guarantee | None = None
    """The guarantee, if it trusts the host to noise each sum."""
    screens_outliers: bool = False

    @classmethod
    def of(
        cls,
        federation: Federation,
        manifest: Manifest,
        guarantee: Guarantee | None,
        components: Mapping[str, type] = {},
    ) -> Self:
        settings = federation.server_optimizer
        return cls(
            specs=tuple(manifest.weights),
            optimizer=optimizer_for(settings, components),
            accumulator=accumulator_for(federation, manifest, guarantee, components),
            rate=partial(settings.schedule.rate, settings.lr),
            layout=UpdateLayout(manifest.uploads),
            host_noise=guarantee if guarantee and guarantee.trusts_host else None,
            # A private job's guarantee rests on a fixed clip and a fixed divisor, so nothing is left out of its sum.
            screens_outliers=guarantee is None and not federation.aggregator.keep_outliers,
        )

    def accumulator_after(self, weights: Tensors, state: Tensors) -> Accumulator[Any]:
        """Return what folds the updates of the round that starts from the version with these weights and this state."""
        if self.screens_outliers and isinstance(self.accumulator, Mean):
            return ScreenedMean.after(self.accumulator, self.layout, weights, state)
        return self.accumulator

    def screen(self, total: Total, weights: Tensors, state: Tensors) -> tuple[Total, Outliers, Tensors]:
        """Return a round's total without its outliers, their count, and what the state gains if the step is taken."""
        if not isinstance(total, GroupedSum):
            return total, Outliers(), {}
        return cast(ScreenedMean, self.accumulator_after(weights, state)).screen(total)

    def release(self, total: Total, state: Tensors, randomness: Randomness) -> tuple[Tensors, Tensors]:
        """Return the round's update Δ, with any noise that the host owes, and the next state.

        Nothing later sees `total`, so under privacy the rest of the step is post-processing.
        """
        if self.host_noise:
            assert isinstance(total, PartialSum), "the host's noise hides a device only in a sum"
            sums = total.totals or {name: np.zeros(shape) for name, shape in self.layout.shapes.items()}
            noised, state = self.host_noise.noise_sum(sums, state, randomness.key("host noise"))
            total = PartialSum(noised, total.weight)
        return self.accumulator.finish(total), state

    def state_after_rollback(self, state: Tensors, randomness: Randomness) -> Tensors:
        """Return the state of a version that goes back to older weights.

        The optimizer's moments and the usual size of an update belong to the weights that are given up, and start
        afresh. Correlated noise takes one step, on no updates, and that step is published nowhere. Its steps so stay in
        line with the versions, by which a device's updates are kept apart.
        """
        return self.release(PartialSum(), _unpacked(state)[1], randomness)[1] if self.host_noise else {}

    @np.errstate(all="ignore")  # The outcome is checked instead.
    def apply(self, version: int, weights: Tensors, update: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        """Step the weights of `version` by the update Δ, and return the next version's weights and state.

        A tensor that has no update stays as it is. Raise Diverged if any other would not be finite.
        """
        moved, lr, (by_tensor, others) = dict(weights), self.rate(version), _unpacked(state)
        for spec in self.specs:
            if (name := spec.name) not in update:
                continue
            change, rows = update[name], rows_of(update, name)
            if rows and not self._steps_by_row:
                change, rows = rows.whole(spec.shape), None
            weight = weights[name][rows.indices] if rows else weights[name]
            # A buffer is a statistic and its update is no gradient: momentum would carry a variance past zero.
            if spec.kind == "shared":
                before = by_tensor.get(name) or self.optimizer.init(weight)
                change, by_tensor[name] = self.optimizer.step(weight, change, before, lr)
            tensor = np.add(weight, change, out=np.empty(weight.shape, spec.dtype))  # This is w + Δ.
            if not all(map(is_finite, (tensor, *by_tensor[name].values()))):
                raise Diverged(
                    f"this round would take {name!r} to infinity, so it was not saved; "
                    f"lower federation.server_optimizer.lr or the trainer's lr. {IF_HOSTILE}"
                )
            if rows:
                moved[name] = weights[name].copy()
                moved[name][rows.indices] = tensor
            else:
                moved[name] = np.maximum(tensor, 0, out=tensor) if spec.non_negative else tensor
        return moved, others | _packed(by_tensor)

    @property
    def _steps_by_row(self) -> bool:
        """Whether a row that no device has changed stays as it is. Momentum and weight decay move it all the same."""
        return isinstance(self.optimizer, SGD) and not (self.optimizer.momentum or self.optimizer.weight_decay)


def accumulator_for(
    federation: Federation, manifest: Manifest, guarantee: Guarantee | None, components: Components
) -> Accumulator[Any]:
    """Return the accumulator of the job's aggregator, with the weighting and clipping that its privacy calls for."""
    settings = federation.aggregator
    least_weight = federation.cohort if guarantee and guarantee.is_noised else 1
    bounds = settings.max_norm, guarantee.clip_norm if guarantee and guarantee.trusts_host else None
    clip_norm = min(filter(None, bounds), default=None)
    layout = UpdateLayout(manifest.uploads)
    buffer_layout = None if guarantee else layout
    if settings.needs_each_update:
        aggregator = aggregator_for(settings, federation.cohort, components)
        return SpoolingAccumulator(aggregator, layout, least_weight, clip_norm, buffer_layout)
    by_examples = guarantee is None and settings.weighting != "equal"
    return Mean(by_examples, least_weight, clip_norm, buffer_layout)


def sums_in(total: Total) -> list[PartialSum]:
    """Return the sums in a total that are not empty. A spool holds single updates, and so has none."""
    if isinstance(total, GroupedSum):
        return [group.sum for group in total.groups.values()]
    return [total] if isinstance(total, PartialSum) and total.weight else []


def _unpacked(state: Tensors) -> tuple[dict[str, Tensors], Tensors]:
    """Split a version's state into the optimizer's state for each tensor, and the entries that other steps own."""
    by_tensor: dict[str, Tensors] = defaultdict(dict)
    others = {}
    for entry, array in state.items():
        if entry.startswith(_OPTIMIZER_PREFIX):
            _, key, name = entry.split("/", 2)
            by_tensor[name][key] = array
        else:
            others[entry] = array
    return by_tensor, others


def _packed(by_tensor: dict[str, Tensors]) -> Tensors:
    return {
        f"{_OPTIMIZER_PREFIX}{key}/{name}": np.asarray(array)
        for name, arrays in by_tensor.items()
        for key, array in arrays.items()
    }
