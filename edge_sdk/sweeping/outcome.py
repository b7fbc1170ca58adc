"""The files that a sweep leaves when it stops: its best job, its table, its summary and its report."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from device_runtime.files import replacing, write_atomically
from edge_sdk.job import Job
from edge_sdk.job.documents import as_yaml
from edge_sdk.job.loading import Draft
from edge_sdk.results import SweepResult
from edge_sdk.sweeping.folder import BEST_DATA, BEST_JOB, SUMMARY, TABLE, SweepFolder, Trial
from edge_sdk.sweeping.privacy import composed
from edge_sdk.sweeping.report import report_of
from edge_sdk.sweeping.wording import score_of, spelt
from host.results import write_csv
from host.store.names import REPORT

logger = logging.getLogger(__name__)


def write_outcome(draft: Draft, job: Job, folder: SweepFolder, *, is_interrupted: bool) -> SweepResult:
    """Write the results from the trials' records, so that they agree with a resume however the sweep ended."""
    criterion, ranked = folder.terms.criterion, _ranked(folder)
    best = next((each for each in ranked if each.state == "finished" and score_of(each, criterion) is not None), None)
    rows = {trial.number: _facts(trial, folder) for trial in folder.trials}
    result = SweepResult(
        stopped="interrupted" if is_interrupted else "finished",
        search="grid" if job.sweep.is_grid else "optuna",
        chosen_by=criterion and {"metric": criterion.metric, "source": criterion.source, "mode": criterion.mode},
        best=rows[best.number] if best else None,
        trials=list(rows.values()),
        privacy=composed([trial.cost for trial in folder.trials if trial.cost]),
        folder=folder.path,
        job=_write_job(draft, best, folder.path) if best else None,
        report=folder.path / REPORT,
    )
    table = [_row(facts, is_best=facts is result.best) for facts in result.trials]
    columns = list(dict.fromkeys(column for row in table for column in row))
    write_csv(folder.path / TABLE, [columns, *(map(row.get, columns) for row in table)])
    write_atomically(folder.path / SUMMARY, json.dumps(as_json(result), indent=2).encode())
    write_atomically(result.report, report_of(job, folder, ranked, result))
    return result


def as_json(result: SweepResult) -> dict[str, Any]:
    return {key: str(value) if isinstance(value, Path) else value for key, value in asdict(result).items()}


def _ranked(folder: SweepFolder) -> list[Trial]:
    """Return the trials from best to worst: the finished, and then the rest by how far they came. Earlier wins ties."""
    criterion = folder.terms.criterion

    def standing(trial: Trial) -> tuple[bool, bool, int, float]:
        is_finished, merit = trial.state == "finished", criterion.merit(trial.metrics or {}) if criterion else 0
        return is_finished, trial.state == "stopped", 0 if is_finished else len(trial.checks), merit

    return sorted(folder.trials, key=standing, reverse=True)


def _facts(trial: Trial, folder: SweepFolder) -> dict[str, Any]:
    run = folder.run_of(trial.number)
    return trial.model_dump(include={"number", "values", "state", "rounds", "metrics", "error"}) | {
        "score": score_of(trial, folder.terms.criterion),
        "folder": str(run) if run.exists() else None,
    }


def _row(facts: dict[str, Any], *, is_best: bool) -> dict[str, Any]:
    values = {key: value if isinstance(value, int | float) else spelt(value) for key, value in facts["values"].items()}
    own = {"best": is_best} | {key: facts[key] for key in ("state", "rounds", "score", "error")}
    metrics = {f"metrics.{name}": value for name, value in (facts["metrics"] or {}).items()}
    return {"trial": facts["number"]} | values | own | metrics


def _write_job(draft: Draft, best: Trial, folder: Path) -> Path:
    """Write the best trial as a job. Its `tracking` is left out, since an address may hold a password."""
    keys = draft.with_values(best.values, "sweep.over").written()
    keys = {key: value for key, value in keys.items() if key not in ("sweep", "tracking")}
    keys["data"] = {key: _in_a_file(value, folder, key) for key, value in keys["data"].items()}
    left_out: list[str] = []
    text = (
        f"# Trial {best.number} of the sweep in this folder, which scored best.\n{as_yaml(_plain(keys, '', left_out))}"
    )
    if left_out:
        note = f"lacks {', '.join(left_out):.200}, which only Python can give; pass each as in model={{'build': ...}}"
        logger.warning(f"{folder / BEST_JOB} {note}")
        text = f"# This job {' '.join(note.split())}\n{text}"
    write_atomically(folder / BEST_JOB, text.encode())
    return folder / BEST_JOB


def _in_a_file(value: Any, folder: Path, key: str) -> Any:
    """Return a key of `data` as it is or, if it is a dict of plain arrays, the name of a file that now holds them."""
    if key not in ("path", "test_path") or isinstance(value, Path):
        return value
    if not isinstance(value, Mapping) or any(
        not isinstance(x, np.ndarray) or x.dtype.hasobject for x in value.values()
    ):
        return _Live()
    name = f"{BEST_DATA}/{key}.npz"
    with replacing(folder / name) as file:
        np.savez(file, **value)
    return name


class _Live:
    """Stands for a value that no file can hold."""


def _plain(value: Any, place: str, left_out: list[str]) -> Any:
    """Return a value as YAML can hold it. Each key that has a live object beneath it goes in `left_out` instead."""
    if isinstance(value, Mapping):
        inner = {key: _plain(item, f"{place}.{key}".lstrip("."), left_out) for key, item in value.items()}
        left_out += [f"{place}.{key}".lstrip(".") for key, item in inner.items() if isinstance(item, _Live)]
        return {key: item for key, item in inner.items() if not isinstance(item, _Live)}
    if isinstance(value, list | tuple | range):
        lost: list[str] = []
        items = [_plain(item, place, lost) for item in value]
        return _Live() if lost or any(isinstance(item, _Live) for item in items) else items
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and place.startswith("train.")):
        return value.tolist()
    if isinstance(value, str | Path):
        return str(value)
    return value if value is None or type(value) in (bool, int, float) else _Live()
