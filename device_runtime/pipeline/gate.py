"""What leaves a device: the gate between a task and the network, and the disclosure that tells the device's owner.

The gate builds an answer from what is allowed to leave, and drops the rest. The disclosure is worked out from the
signed bundle, the app's own filters and the policy, so it says what will happen, and not what the host claims.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.failures import BadOutput, TaskFailed
from device_runtime.interfaces import DXO, DataKind, MetaKey
from device_runtime.metrics.scorecard import Scorecard
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.protocol.messages import Cause, Report
from device_runtime.rows import rows_of
from device_runtime.tensors import Tensors, is_finite

MAX_STATS = 64
MAX_STAT_NAME = 64
MAX_ERROR_TEXT = 500
_MOST_LISTED = 12


class Gate:
    def __init__(self, manifest: Manifest) -> None:
        self._shapes = {weight.name: weight.shape for weight in manifest.uploads}
        self._tables = {weight.name for weight in manifest.uploads if weight.by_row and not manifest.privacy}

    def tensors(self, output: DXO) -> Tensors:
        """Return exactly the manifest's uploaded tensors, as finite float32. A table may stay in its form by row."""
        if output.kind != DataKind.WEIGHT_DIFF:
            raise BadOutput(f"the update is of kind {output.kind}; give WEIGHT_DIFF, the new weights minus the old")
        tensors = {}
        for name, shape in self._shapes.items():
            if name not in output.data:
                raise BadOutput(f"the update has no {name}; give zeros for a tensor that should not move")
            tensors[name] = tensor = np.asarray(output.data[name], np.float32)
            if name in self._tables and (rows := rows_of(output.data, name)) and not rows.misfit(shape):
                tensors |= rows.named(name)
            elif tensor.shape != shape:
                raise BadOutput(f"the update of {name} has shape {tensor.shape}, not {shape}")
            if not is_finite(tensor):
                problem = f"the update of {name} holds NaN or infinity; a lower learning rate may help"
                raise TaskFailed(Cause.DIVERGED, problem)
        return tensors

    def totals(self, output: DXO, sizes: Mapping[str, int]) -> Tensors:
        """Return exactly the totals of the job's metrics. They may be NaN, which tells the host of a broken model."""
        totals = {name: np.asarray(output.data.get(name, ()), np.float64) for name in sizes}
        for name, size in sizes.items():
            if totals[name].shape != (size,):
                raise BadOutput(f"the evaluation's data should have the {size:,} totals of {name}; pass METRICS on")
        return totals

    def zeros(self) -> Tensors:
        return {name: np.zeros(shape, np.float32) for name, shape in self._shapes.items()}


def open_report(ticket: str, meta: Mapping[str, Any]) -> Report:
    """Return the report of a task without privacy, with its example count and its finite statistics."""
    examples = meta.get(MetaKey.EXAMPLES)
    if examples is not None and (not isinstance(examples, Integral) or int(examples) < 0):
        raise BadOutput(f"the example count is {examples!r:.60}, not a whole number")
    stats = _finite_stats(meta)
    if len(stats) > MAX_STATS or any(len(name) > MAX_STAT_NAME for name in stats):
        raise BadOutput(f"the limit is {MAX_STATS} statistics, with names of up to {MAX_STAT_NAME} characters")
    return Report(ticket=ticket, outcome="done", examples=None if examples is None else int(examples), stats=stats)


def loss_in(meta: Mapping[str, Any]) -> float:
    """Return the task's loss, or 0 if it has none, since a missing private loss would reveal a failure."""
    return _finite_stats(meta).get("loss", 0.0)


def _finite_stats(meta: Mapping[str, Any]) -> dict[str, float]:
    stats = meta.get(MetaKey.STATS)
    pairs = stats.items() if isinstance(stats, Mapping) else ()
    return {name: float(value) for name, value in pairs if isinstance(name, str) and _is_finite(value)}


def _is_finite(value: Any) -> bool:
    try:
        return isinstance(value, Real) and math.isfinite(value)
    except OverflowError:  # The integer is too large for a float.
        return False


class Disclosure(NamedTuple):
    """What a job will send from this device, and under what protection."""

    manifest: Manifest
    guarantee: Guarantee | None
    """The guarantee that protects an update as it leaves, which may be that of the app's own filter."""
    sends_raw_reports: bool
    """Whether counts, scores and causes of failure leave as they are."""
    raw_stats: Sequence[str]
    sends_noised_loss: bool

    def lines(self) -> Iterator[str]:
        yield "This job will send:"
        yield from (f"  - {each}" for each in self._sent())
        yield f"Protection: {self._protection()}"

    def _sent(self) -> Iterator[str]:
        uploaded = [weight for weight in self.manifest.weights if weight.is_uploaded]
        size = sum(math.prod(weight.shape) for weight in uploaded if weight.kind == "shared")
        if self.manifest.is_analysis:
            columns = _listed([column for each in self.manifest.encodings.values() for column in each.columns])
            yield f"once, {size:,} counts of the values in these columns, which can spell those values out: {columns}"
        else:
            yield f"in each round, how training here changed the model's {size:,} shared weights"
        if tables := [weight.name for weight in uploaded if weight.by_row]:
            yield f"with them, which rows the examples look up in these tables: {_listed(tables)}"
        if buffers := [weight.name for weight in uploaded if weight.kind == "buffer"]:
            yield f"with them, these buffers, which the model fills from the examples: {_listed(buffers)}"
        if self.sends_noised_loss:
            yield "the training loss, with noise, within the same budget"
        if terms := self.manifest.private_scores:
            scores = _listed([metric.name for metric in terms.metrics])
            yield f"in each update, and protected as it is, these scores on examples that are held back: {scores}"
        if self.raw_stats:
            yield f"figures about the training, with no noise: {_listed(self.raw_stats)}"
        if self.sends_raw_reports:
            yield "the number of examples, and the kind of fault if a task fails"
            scores = _listed([*Scorecard.of(self.manifest).sizes, *(metric.name for metric in self.manifest.metrics)])
            if self.manifest.holdout is None:
                yield f"if asked, these scores of the model on any test examples: {scores}"
            else:
                yield f"if asked, the exact sums behind these scores, which can count each class's examples: {scores}"
        yield "a random id; the host also sees this device's address, when it takes part and how long it takes"

    def _protection(self) -> str:
        terms, job = self.guarantee, self.manifest.privacy
        secure = job and job.secure_aggregation
        if secure:
            least = secure.min_survivors or 2
            seen = f"a host that follows the protocol sees only sums of {least:,} or more updates"
        else:
            seen = "the host sees each update"
        if terms is None:
            return (
                "none. Updates leave as they are, and can reveal this device's examples to the host and to anyone "
                "with the model"
            )
        return terms.words.disclosure.format(budget=_budget(terms), seen=seen)


def _budget(terms: Guarantee) -> str:
    most = terms.max_participations
    updates = f"at most {most:,} update{'' if most == 1 else 's'}" if most else "any number of updates"
    if not terms.has_price or terms.ceiling is None:
        return f"with no limit on ε, over {updates}"
    return f"ε = {terms.ceiling:.3g} at δ = {terms.delta:g} for this job, over {updates}"


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names) if rest < 2 else f"{', '.join(names[:_MOST_LISTED])} and {rest:,} more"
