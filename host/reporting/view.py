"""All that a page says of one run, or of several side by side, as data for the templates."""

from collections.abc import Iterator, Mapping
from typing import Literal

from device_runtime.schema import Schema
from host import figures
from host.reporting.charts import Chart, charts_of
from host.reporting.comparison import Row, best_among, differences, overlay, table
from host.reporting.pipeline import PipelineStep, bytes_per_round, call, describe_model
from host.reporting.run import ReportedRun, State
from host.reporting.summary import FunnelView, Headline, funnel_of, headlines_of
from host.settings import Federation


class RoundDiagram(Schema):
    """One round from end to end. Each of its three lanes maps the names of its steps, in order, to what they do."""

    before: dict[str, str]
    """What the host does before a device starts."""
    down: str
    device: dict[str, str]
    up: str
    after: dict[str, str]
    """What the host does with the updates."""


class RunView(Schema):
    label: str
    state: State
    ending: str
    progress: float | None
    """The share of the run's rounds that are done, while it is being served."""
    held_up: Literal["waiting", "failing"] | None
    problems: list[str]
    """Why the run failed, and what damage was found in its files."""
    unscored: Literal["yet", "no_round", "in_vain", "unasked"] | None
    """Why the run has no scores, if it has none."""
    is_best: bool = False
    """Whether the run scored best among those that are compared."""
    headlines: list[Headline]
    funnel: FunnelView | None
    picture: RoundDiagram
    facts: dict[str, list[str]]


class PageView(Schema):
    """A page of one run, or of several. Only a page of several has `results`, `differences` and `best_by`."""

    title: str
    runs: list[RunView]
    charts: dict[str, list[Chart]]
    """The charts under each heading."""
    results: list[Row] = []
    differences: list[Row] = []
    best_by: str | None = None
    """The name of the score that marks the best run, if one is marked."""


def view_of(runs: ReportedRun | Mapping[str, ReportedRun]) -> PageView:
    """Build the view of one run, or of several that are given by their labels.

    The work grows with the number of rounds, so do not call this on an event loop.
    """
    labelled = {runs.name: runs} if isinstance(runs, ReportedRun) else runs
    views = [_run_view(label, run) for label, run in labelled.items()]
    charts = {label: charts_of(run) for label, run in labelled.items()}
    first = views[0].label
    if len(views) == 1:
        return PageView(title=labelled[first].name, runs=views, charts=charts[first])
    best, measure = best_among(labelled)
    return PageView(
        title=f"{len(views)} runs compared",
        runs=[view.replace(is_best=view.label in best) for view in views],
        best_by=measure if best else None,
        charts={heading: overlay({label: own[heading] for label, own in charts.items()}) for heading in charts[first]},
        results=table([_results(view) for view in views]),
        differences=differences(list(labelled.values())),
    )


def _run_view(label: str, run: ReportedRun) -> RunView:
    planned = run.planned_rounds if run.job and run.is_under_way else None
    changes = {"Changes": lines} if (lines := run.changes) else {}
    return RunView(
        label=label,
        state=run.standing,
        ending=run.ending,
        progress=run.summary.rounds / planned if planned else None,
        held_up=run.held_up,
        problems=list(dict.fromkeys(_problems(run))),
        unscored=_why_unscored(run),
        headlines=headlines_of(run),
        funnel=funnel_of(run.history, run.unclosed_round, is_under_way=run.is_under_way),
        picture=_round_diagram(run),
        facts=describe_model(run.manifest) | {"Privacy": run.privacy_lines} | changes,
    )


def _problems(run: ReportedRun) -> Iterator[str]:
    if run.summary.failure:
        yield figures.sentence(run.summary.failure)
    recorded = {record.version: record.damage for record in run.history if record.damage}
    if run.open_round and run.open_round.damage:
        recorded[run.open_round.version] = run.open_round.damage
    yield from (f"In round {version:,}, {damage}." for version, damage in recorded.items())
    yield from (figures.sentence(each) for each in run.damage if not any(each in told for told in recorded.values()))


def _why_unscored(run: ReportedRun) -> Literal["yet", "no_round", "in_vain", "unasked"] | None:
    if run.summary.metrics is not None or any(each.metrics is not None or each.device_metrics for each in run.history):
        return None
    if run.is_under_way or run.standing == "saved":
        return "yet"
    if not run.history:
        return "no_round"
    return "in_vain" if run.has_test_data or (run.job and run.job.evaluation.devices) else "unasked"


def _results(view: RunView) -> dict[str, str]:
    losses = {stage.title: f"{stage.count:,}" for stage in view.funnel.losses} if view.funnel else {}
    told = {"Run": view.ending} | ({"Problems": " ".join(view.problems)} if view.problems else {})
    return told | {headline.title: headline.value for headline in view.headlines} | losses


def _round_diagram(run: ReportedRun) -> RoundDiagram:
    traffic, federation = bytes_per_round(run.manifest), run.job.federation if run.job else None
    bound = "at most " * any(weight.by_row for weight in run.manifest.weights)
    return RoundDiagram(
        before={"Hand out tasks": _tasks(federation) if federation else "to the devices that check in"},
        down=bound + figures.size(traffic["down"]),
        device=dict(run.pipeline.steps),
        up=bound + figures.size(traffic["up"]),
        after=dict(_on_the_host(run, federation)),
    )


def _tasks(federation: Federation) -> str:
    places = figures.count(federation.places, "device")
    if federation.mode == "sync":
        return f"to {places}, and wait up to {figures.duration(federation.round_timeout)}"
    return f"to {places} at a time, by FedBuff; an update may be {federation.staleness_limit:,} versions behind"


def _on_the_host(run: ReportedRun, federation: Federation | None) -> Iterator[PipelineStep]:
    if federation is None:
        yield PipelineStep("Combine", "the updates into the next version")
        return
    rule, optimizer = federation.aggregator, federation.server_optimizer
    keys = rule.model_dump(exclude={"type", "args"}, exclude_defaults=True) | rule.args
    yield PipelineStep("Combine", f"{figures.count(federation.cohort, 'update')}, by {call(rule.type, keys)}")
    if (guarantee := run.manifest.privacy) and guarantee.trusts_host:
        yield PipelineStep("Add noise", guarantee.words.host_noise)
    keywords = {key: value for key, value in optimizer.keywords.items() if value}
    yield PipelineStep("Step the model", f"with {call(optimizer.type, {'lr': optimizer.lr} | keywords)}")
    if federation.guard:
        yield PipelineStep("Guard it", "go back to the last good version after a collapse")
    if federation.early_stopping:
        yield PipelineStep("Stop early", f"once {federation.early_stopping.metric} has stopped improving")
