"""The top of a report: its headline figures, and the funnel from check-ins to the updates that counted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from device_runtime.schema import Schema
from host import figures
from host.records import Baseline, FleetSummary, OpenRound, RoundRecord, Tally
from host.reporting.run import ReportedRun

UNITS = {"hour": 3600, "minute": 60, "second": 1}


class Headline(Schema):
    title: str
    value: str
    note: str


def headlines_of(run: ReportedRun) -> list[Headline]:
    return [Headline(title=title, value=value, note=note) for title, value, note in (*_quality(run), *_cost(run))]


def _quality(run: ReportedRun) -> Iterator[tuple[str, str, str]]:
    summary = run.summary
    scored = next((record for record in reversed(run.history) if record.metrics is not None), None)
    # A run that has not stopped may not have scored its last version.
    metrics = (scored.metrics if scored and summary.metrics is None else summary.metrics) or {}
    whose = f"after round {scored.version:,}" if scored and scored.version < summary.rounds else "of the last model"
    for name in figures.in_order(metrics):
        yield f"Test {name}", figures.score(name, metrics[name]), whose
    if scored and "loss" not in metrics:
        yield "Test loss", "not finite", "training has diverged"
    if evaluated := summary.device_metrics:
        note = f"pooled over {figures.count(evaluated.devices, 'device')}, after round {evaluated.version:,}"
        models = figures.scored_models(evaluated.version, evaluated.rounds or 1)
        if evaluated.rounds and not evaluated.pooled:
            yield "Devices' scores", "Lost in noise", "raise evaluation.devices or evaluation.share"
        for name in figures.in_order(evaluated.pooled):
            if bounds := evaluated.intervals.get(name):
                note = f"{figures.interval(name, bounds)} given its noise, for {models}"
            yield f"Devices' {name}", figures.score(name, evaluated.pooled[name]), note
    if best := summary.best:
        value = figures.score(best.metric, best.metrics[best.metric])
        whose = "test" if best.source == "test" else "devices'"
        yield f"Best {whose} {best.metric}", value, f"after round {best.version:,}"
    if rollbacks := run.rollbacks:
        yield "Rounds refused", f"{rollbacks:,}", "by the guard, which kept the model as it was"
    if latest := next((record for record in reversed(run.history) if record.rolled_back), None):
        yield "Operator's rollback", f"To version {latest.restored_from:,}", f"which made version {latest.version:,}"
    if summary.outliers:
        yield "Outliers", f"{summary.outliers:,}", "updates that dwarfed the rest, and were left out"
    if summary.baseline:
        yield _baseline(summary.baseline)


def _baseline(baseline: Baseline) -> tuple[str, str, str]:
    metrics, note = baseline.metrics, f"on {figures.count(baseline.examples, 'example')} of the pooled data"
    if "accuracy" in metrics:
        return "Baseline accuracy", figures.percent(metrics["accuracy"]), note
    return "Baseline loss", figures.number(metrics["loss"]) if metrics else "diverged", note


def _cost(run: ReportedRun) -> Iterator[tuple[str, str, str]]:
    summary = run.summary
    if spent := summary.privacy:
        yield "Most privacy spent", f"ε = {figures.number(spent.epsilon)}", f"at δ = {spent.delta:g}"
    if run.is_seeded:
        yield "Seeded noise", "Protects nobody", "anyone can recompute it"
    if run.is_emulated and run.pipeline.privacy:
        yield "Devices", "Emulated", "one machine held all their data"
    unclosed = run.unclosed_round or OpenRound.of(summary.rounds + 1, Tally(lr=0))
    failed = sum(record.failed for record in run.history) + unclosed.failed
    no_failures = "privacy hides any that failed" if summary.privacy else "none failed"
    pending = f"{unclosed.updates:,} more in the open round; " if unclosed.updates else ""
    yield "Updates", f"{summary.updates:,}", pending + (f"{failed:,} more failed" if failed else no_failures)
    rate = figures.number(summary.updates_per_second)
    if run.held_up and summary.rounds:
        yield "Updates a second", "–", f"held up; it was {rate}"
    else:
        yield "Updates a second", rate, "without evaluation"
    up, down = summary.bytes_up + unclosed.bytes_up, summary.bytes_down + unclosed.bytes_down
    yield "Traffic", figures.size(up + down), f"{figures.size(up)} uploaded"
    if summary.fleet:
        yield from fleet_facts(summary.fleet)


def fleet_facts(fleet: FleetSummary) -> Iterator[tuple[str, str, str]]:
    """Yield a simulated fleet's costs, each as a title, a figure and the rest of a sentence."""
    yield "Simulated time", _span(fleet.hours), f"with {_span(fleet.device_hours)} of devices' work"
    if fleet.target_accuracy:
        title = f"To {figures.percent(fleet.target_accuracy)}"
        if fleet.hours_to_target is None:
            yield title, "Not reached", "by any version that was scored"
        else:
            traffic = figures.size(fleet.bytes_to_target or 0)
            yield title, _span(fleet.hours_to_target), f"and {traffic}, at round {fleet.rounds_to_target:,}"
    share = figures.percent(fleet.wasted_device_hours / fleet.device_hours if fleet.device_hours else 0)
    tasks = f"{figures.count(fleet.wasted_tasks, 'task')} ({fleet.dropped:,} dropped out)"
    yield "Wasted", share, f"of that work: {tasks} and {figures.size(fleet.wasted_bytes)}"


def unit_for(seconds: float) -> tuple[str, int]:
    """Return the largest unit of which `seconds` holds a few, so that an axis has several whole ones to mark."""
    return next((unit for unit in UNITS.items() if seconds >= 3 * unit[1]), ("second", 1))


def _span(hours: float) -> str:
    unit, seconds = unit_for(hours * 3600)
    return f"{figures.number(hours * 3600 / seconds)} {unit}s"


REASONS = {
    "no_place": "every place was taken",
    "had_its_share": "the device had had its share",
    "resting": "the device was resting after a failure",
    "privacy": "the device had no turn or budget left",
    "paused": "the job was paused",
    "error": "the device reported an error",
    "aborted": "the device gave up",
    "no_answer": "no answer came in time",
    "revoked": "the device was revoked",
    "discarded": "the update was discarded with its round's sum",
    "bad_update": "the update was invalid",
    "bad_token": "the token was wrong",
    "incapable": "the device cannot run this job",
    "stale_ticket": "the task had already ended",
    "too_large": "the request was too large",
    "too_slow": "the request was too slow",
    "copied": "another copy of the device was running",
    "too_many": "there were too many requests",
    "newer_protocol": "the device is newer than this host",
    "unavailable": "the host could not save",
}
"""Why a task or a request came to nothing, in words. A reason that is missing here goes by its name in the protocol."""


class FunnelStage(Schema):
    title: str
    count: int
    reasons: dict[str, int] = {}


class FunnelView(Schema):
    stages: list[FunnelStage]
    losses: list[FunnelStage]
    """The ways in which tasks were lost, leaving out those that never happened."""
    note: str


def funnel_of(
    closed: Sequence[RoundRecord], open_round: OpenRound | None = None, *, is_under_way: bool = True
) -> FunnelView | None:
    history: Sequence[RoundRecord | OpenRound] = [*closed, open_round] if open_round else closed
    if not history:
        return None
    funnels = [record.funnel for record in history if record.funnel]
    rounds = [record for record in history if record.funnel] or history
    stages = [
        FunnelStage(title="Checked in", count=sum(each.checked_in for each in funnels)),
        FunnelStage(title="Assigned", count=sum(each.assigned for each in funnels)),
        FunnelStage(title="Reported", count=sum(each.reported for each in funnels)),
    ]
    outliers = sum(record.outliers for record in closed)
    unused = open_round.updates if open_round and not is_under_way else 0
    used = FunnelStage(title="Used", count=sum(record.updates for record in rounds) - outliers - unused)
    failed = _explained("Failed", (each.failures for each in funnels))
    losses = [
        _explained("Turned away", (each.turned_away for each in funnels)),
        failed.replace(count=sum(record.failed for record in rounds)),
        _because("Outliers", "the update dwarfed the rest of its round", outliers),
        _because("Late", "the task could no longer count", sum(record.late for record in rounds)),
        _because("Declined", "the device's privacy budget was spent", sum(record.declined for record in rounds)),
        _because("Unused", "the run stopped before the update's round closed", unused),
        _explained("Refused", (each.refused for each in funnels)),
    ]
    ended = sum(record.updates + record.failed + record.late + record.declined for record in rounds)
    if (unfinished := sum(each.assigned for each in funnels) - ended) > 0:
        when = "the run stopped" if open_round else "the last round closed"
        why = "the task is still out" if open_round and is_under_way else f"the task was still out when {when}"
        losses.append(_because("Unfinished", why, unfinished))
    if not funnels:  # The first release's records have no funnel.
        note = "This run is from a release that counted only how tasks ended"
    elif len(funnels) < len(history):
        note = f"Over the {len(funnels):,} of {len(history):,} rounds that kept count"
    else:
        which = (
            f"all rounds, with the one that {'is' if is_under_way else 'was left'} open" if open_round else "all rounds"
        )
        note = f"Over {which}. A device counts each time that it asks for work."
    return FunnelView(
        stages=[*stages, used] if funnels else [used], losses=[each for each in losses if each.count], note=note
    )


def _explained(title: str, rounds: Iterable[Mapping[Any, int]]) -> FunnelStage:
    totals: Counter[str] = Counter()
    for counts in filter(None, rounds):
        totals.update(counts)
    reasons = {REASONS.get(reason, reason.replace("_", " ")): count for reason, count in totals.most_common()}
    return FunnelStage(title=title, count=totals.total(), reasons=reasons)


def _because(title: str, reason: str, count: int) -> FunnelStage:
    return FunnelStage(title=title, count=count, reasons={reason: count})
