"""A sweep's page: which trial is best, what differs between the trials, and how the leading ones learnt."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from edge_sdk.job import Job
from edge_sdk.job.sweep import Range
from edge_sdk.results import SweepResult
from edge_sdk.sweeping import wording
from edge_sdk.sweeping.folder import SweepFolder, Trial
from edge_sdk.sweeping.privacy import statement
from edge_sdk.sweeping.stopping import rule_in_words
from host import figures
from host.reporting.charts import Chart, Curve, chart_of_scores
from host.reporting.comparison import MAX_RUNS
from host.reporting.page import page_of
from host.rounds.monitor import Criterion
from host.store.names import REPORT, RunFolderError
from host.store.reading import read_history


class TrialRow(NamedTuple):
    number: int
    link: str | None
    is_best: bool
    score: str
    outcome: str
    values: list[tuple[str, bool]]
    """Each key's value, and whether the best trial has another."""
    error: str | None


class KeyRow(NamedTuple):
    key: str
    best: str
    tried: list[str]


class SweepView(NamedTuple):
    title: str
    is_interrupted: bool
    ending: str
    metric: str
    best: TrialRow | None
    keys: list[KeyRow]
    charts: list[Chart]
    trials: list[TrialRow]
    notes: dict[str, list[str]]


def report_of(job: Job, folder: SweepFolder, ranked: Sequence[Trial], result: SweepResult) -> bytes:
    criterion = folder.terms.criterion
    best = folder.trials[result.best["number"] - 1] if result.best else None
    rows = [_trial_row(trial, best, folder) for trial in ranked]
    view = SweepView(
        title=f"{job.name}: a sweep",
        is_interrupted=result.stopped == "interrupted",
        ending=wording.tally(trial.state for trial in ranked),
        metric=criterion.metric if criterion else "score",
        best=next((row for row in rows if row.is_best), None),
        keys=[
            KeyRow(key, wording.spelt(best.values[key]) if best else "–", _tried(key, values, ranked, best, criterion))
            for key, values in job.sweep.over.items()
        ],
        charts=list(_charts(ranked[:MAX_RUNS], folder, criterion)) if criterion else [],
        trials=rows,
        notes=dict(_notes(job, result)),
    )
    return page_of("sweep.html", view)


def _score(trial: Trial, criterion: Criterion | None) -> str:
    score = wording.score_of(trial, criterion)
    return figures.score(criterion.metric, score) if criterion and score is not None else "–"


def _trial_row(trial: Trial, best: Trial | None, folder: SweepFolder) -> TrialRow:
    report = folder.run_of(trial.number) / REPORT
    return TrialRow(
        number=trial.number,
        link=report.relative_to(folder.path).as_posix() if report.exists() else None,
        is_best=trial is best,
        score=_score(trial, folder.terms.criterion),
        outcome=f"{wording.STATES[trial.state]}, {figures.count(trial.rounds, 'round')}",
        values=[(wording.spelt(each), bool(best and best.values[key] != each)) for key, each in trial.values.items()],
        error=trial.error,
    )


def _tried(
    key: str, values: list[Any] | Range, ranked: Sequence[Trial], best: Trial | None, criterion: Criterion | None
) -> list[str]:
    """Say how each listed value fared, or where in its range the best value lies."""
    if isinstance(values, Range):
        drawn = sorted(trial.values[key] for trial in ranked)
        lines = [f"{drawn[0]} to {drawn[-1]}, drawn from {values.low} to {values.high}{' on a log scale' * values.log}"]
        if best and len(drawn) > 2 and best.values[key] in (drawn[0], drawn[-1]):
            lines.append("The best is at one end, so a wider range may do better.")
        return lines
    lines = []
    for value in values:
        own = [trial for trial in ranked if trial.values[key] == value]
        outcome = f"{_score(own[0], criterion)} at best" if own and own[0].state == "finished" else "none finished"
        count = f"{outcome}, in {figures.count(len(own), 'trial')}" if own else "not tried"
        lines.append(f"{wording.spelt(value)}: {count}")
    return lines


def _charts(trials: Sequence[Trial], folder: SweepFolder, criterion: Criterion) -> Iterator[Chart]:
    scored = {}
    for trial in trials:
        with suppress(RunFolderError):  # It failed before its first round, or its folder has been removed.
            history = read_history(folder.run_of(trial.number))
            scored[trial.number] = [(record.version, criterion.scores_in(record) or {}) for record in history]
    for metric in dict.fromkeys([criterion.metric, "loss"]):
        curves = [
            Curve(f"trial {number}", [(version, scores.get(metric)) for version, scores in points], colour)
            for colour, (number, points) in enumerate(scored.items(), 1)
        ]
        if chart := chart_of_scores(metric, f"On {wording.SOURCES[criterion.source]}", curves):
            yield chart


def _notes(job: Job, result: SweepResult) -> Iterator[tuple[str, list[str]]]:
    if result.chosen_by:
        yield "The choice", wording.how_chosen(**result.chosen_by)
    yield "The search", ["A grid of every combination." if job.sweep.is_grid else "Optuna's TPE, under the job's seed."]
    if job.sweep.stop_early:
        yield "Stopping", [rule_in_words(job.sweep.stop_early)]
    if result.privacy and result.chosen_by:
        yield "Privacy", statement(result.privacy, result.chosen_by["source"])
    if result.job:
        is_secret = result.privacy and "seeded_noise" not in result.privacy
        repeats = (
            "trains as the best trial did, but for fresh noise" if is_secret else "repeats the best trial bit for bit"
        )
        yield "The best job", [f"{result.job.name}, beside this page, is a plain job that {repeats}."]
