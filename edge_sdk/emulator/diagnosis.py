"""Why an emulated run cannot go on, or has learnt nothing, in words for its user.

The emulator sees more than a host can: each device's own error, and the failures that privacy hides.
"""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from device_runtime.errors import EdgeError
from device_runtime.protocol.messages import Cause
from device_runtime.tensors import Tensors
from edge_sdk.emulator.preparation import Plan
from edge_sdk.emulator.rounds import RoundOutcome
from edge_sdk.emulator.timeline import Timeline
from host.aggregation.server_update import IF_HOSTILE
from host.records import RoundRecord, RunSummary

logger = logging.getLogger(__name__)

_DEVICES_TOLERATED = 100
_ROUNDS_TO_LEARN = 10


class RoundFailed(EdgeError):
    """Too few devices could train."""


def is_out_of_budget(timeline: Timeline) -> bool:
    """Whether a round is short of updates only because budgets are spent, so that nothing is wrong with the job."""
    coordinator = timeline.coordinator
    has_faults = timeline.is_unheard or coordinator.tally.first_error
    is_limited = coordinator.participation and coordinator.participation.most and not has_faults
    return not timeline.has_given_up and bool(coordinator.retired or is_limited)


def fault_in(plan: Plan, timeline: Timeline) -> RoundFailed:
    """Explain a round that has nobody left to ask, and too few updates for a version."""
    explain = _failure if timeline.coordinator.tally.first_error else _silence
    return RoundFailed(f"round {timeline.coordinator.version + 1} {explain(plan, timeline)}")


def _failure(plan: Plan, timeline: Timeline) -> str:
    federation, tally = plan.federation, timeline.coordinator.tally
    key = "min_updates" if federation.mode == "sync" else "devices_per_round"
    shortfall = f"only {tally.updates} of the {getattr(federation, key)} updates that federation.{key} asks for"
    if (quorum := timeline.coordinator.federation.min_updates) > federation.min_updates:
        shortfall = f"only {tally.updates} of the {quorum} updates that privacy.secure_aggregation needs"
    # Honest devices overflow too, on a version that another's update has wrecked.
    may_be_wrecked = timeline.coordinator.version and not federation.guard and "NaN" in (tally.first_error or "")
    return (
        f"got {shortfall if tally.updates else 'no updates'}: "
        f"{tally.failed:,} of the devices failed. The first was {tally.first_error}"
        + (f". {IF_HOSTILE}" if may_be_wrecked else "")
    )


def _silence(plan: Plan, timeline: Timeline) -> str:
    costs = timeline.costs
    if 2 * costs.dropped > costs.wasted_tasks:
        cause = "their devices dropped out; lower fleet.dropout, raise fleet.availability.hours"
    else:
        cause = f"they took over {plan.federation.round_timeout:g} s; raise federation.round_timeout"
    return (
        f"gave up after {costs.wasted_tasks:,} tasks that brought no update, "
        f"mostly since {cause}, or make the fleet faster"
    )


class HiddenFailures:
    """Ends a run that learns nothing, though every round gets its updates.

    Under privacy a device that fails sends an update with no training in it, and a host cannot tell. The emulator can.
    """

    def __init__(self, population: int) -> None:
        self._tolerated = min(population, _DEVICES_TOLERATED)
        self._failing: set[str] = set()
        """The devices that have failed since the last round in which any trained."""
        self._has_warned = False

    def count(self, version: int, outcome: RoundOutcome) -> dict[Cause, int]:
        """Count the round's hidden failures by cause. Raise RoundFailed once no device seems able to train."""
        causes = Counter(failure.cause for _, failure in outcome.untrained)
        have_all_failed = len(outcome.untrained) == len(outcome.counted)
        self._failing = self._failing.union(task.device for task in outcome.counted) if have_all_failed else set()
        if not causes:
            return {}
        device, failure = outcome.untrained[0]
        first = f"The first was device {device!r}: {failure.text}"
        # A device looks for a gradient only in the first round, so no later round would show that none flows.
        if len(self._failing) >= self._tolerated or causes[Cause.NO_GRADIENT] == len(outcome.counted):
            raise RoundFailed(
                f"round {version:,} got no training: {len(self._failing):,} of the devices failed, "
                f"which privacy would hide from a host. {first}"
            )
        if not self._has_warned:
            logger.warning("Under privacy, a device that fails sends an update that holds no training. %s", first)
            self._has_warned = True
        return dict(causes)


def require_learning(plan: Plan, history: Sequence[RoundRecord], weights: Tensors) -> None:
    """Raise RoundFailed if a run that has come to its end, with these `weights`, has learnt nothing in any round."""
    if not history:
        return
    if all(sum(record.untrained.values()) == record.updates for record in history):
        raise RoundFailed(
            "no update of this run held any training, which privacy would hide from a host. "
            f"On the first device, {next(iter(history[0].untrained)).words}"
        )
    bundle, parameters = plan.model.bundle, [each for each in plan.model.manifest.weights if each.kind == "shared"]
    # With a rate of 0 nothing was meant to move, local weights move unseen, and the guard tells of its own refusals.
    if not bundle.manifest.lr or any(each.local for each in parameters) or any(each.collapse for each in history):
        return
    if all(np.array_equal(weights[each.name], bundle.starting_weights[each.name]) for each in parameters):
        raise RoundFailed(
            "no round changed any weight, so the run learnt nothing; check that the loss is above 0 on this data "
            "and depends on the trained parameters, or raise the trainer's lr"
        )


def warn_of_outcome(plan: Plan, summary: RunSummary, affordable_rounds: int) -> None:
    """Say why a run stopped short, or why its model looks useless."""
    if summary.stopped == "privacy_budget":
        logger.warning(
            f"Stopped after {summary.rounds:,} of {plan.federation.rounds:,} rounds, with the model saved: "
            + _budget_advice(plan, is_unaffordable=summary.rounds >= affordable_rounds)
        )
    if summary.metrics is not None and "loss" not in summary.metrics:
        logger.warning(
            "The model's loss on the test data is not finite, so it is left out; try a lower lr, "
            f"or scale any large features or target. {IF_HOSTILE}"
        )
    elif _has_learnt_nothing(plan, summary):
        advice = (
            "Encoded columns usually want Adam, which a `train` section must name, or SGD with an lr of 0.1 or more"
            if plan.model.manifest.encodings
            else "Features are never rescaled for you, so scale any that are large; then try another lr, or more rounds"
        )
        logger.warning(f"The model is hardly more accurate than always guessing the commonest class. {advice}")


def _has_learnt_nothing(plan: Plan, summary: RunSummary) -> bool:
    """Whether a classifier is no better than a constant guess. Privacy and local tensors have their own warnings."""
    manifest, accuracy = plan.model.manifest, (summary.metrics or {}).get("accuracy")
    if accuracy is None or plan.test is None or summary.rounds < _ROUNDS_TO_LEARN:
        return False
    if "accuracy" in manifest.scalars or manifest.label.kind != "index":
        return False
    if plan.guarantee or any(weight.local for weight in manifest.weights):
        return False
    labels = np.concatenate([np.ravel(batch.get_label()) for batch in plan.test.batches(1024)])
    counts = np.unique(labels[labels != manifest.label.ignore_index], return_counts=True)[1]
    return len(counts) > 1 and 1 - accuracy > 0.95 * (1 - counts.max() / counts.sum())


def _budget_advice(plan: Plan, *, is_unaffordable: bool) -> str:
    if is_unaffordable:
        return (
            "another would cost more than privacy.epsilon. For a longer run, start again with more of it, or more noise"
        )
    if (guarantee := plan.model.manifest.privacy) is None:
        remedy = "raise Filter.DP's releases"
    else:
        remedy = "raise privacy.max_participations" + (
            ", or lower min_separation" if guarantee.min_separation > 1 else ""
        )
    return f"too few devices have privacy budget left. For a longer run, add devices or {remedy}"
