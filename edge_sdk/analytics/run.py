"""A whole analysis, from the job to the files that it leaves."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from device_runtime.errors import EdgeError
from device_runtime.files import write_atomically
from edge_sdk.analytics.fleets import SUBMITTED, Fleet
from edge_sdk.analytics.page import page_of
from edge_sdk.analytics.passes import Terms
from edge_sdk.analytics.statistics import Statistics
from edge_sdk.analytics.survey import Pass, Sums, Survey, passes_for
from edge_sdk.job import Job, JobError
from edge_sdk.job.analysis import MAX_COLUMNS, ColumnHint
from edge_sdk.job.columns import FILE_IN_FOLDER
from edge_sdk.job.data import column_names
from host import figures
from host.records import PROTECTS_NOBODY
from host.results import write_csv
from host.store.names import DATABASE, REGISTRY, REPORT, explaining_faults

STATISTICS, TABLE = "statistics.json", "statistics.csv"

logger = logging.getLogger(__name__)


def run_analysis(
    job: Job, out: Path, fleet_for: Callable[[Terms], Fleet], *, is_emulated: bool, overwrite: bool
) -> Statistics:
    columns = columns_of(job)
    terms = Terms.of(job, passes_for(columns, job.analysis))
    fleet, played = fleet_for(terms), []
    _prepare_folder(out, overwrite=overwrite, may_replace=is_emulated)

    def play(asked: Pass) -> Sums:
        played.append(asked.name)
        logger.info(
            f"Pass {len(played)} of {terms.passes}, {asked.name}: {figures.count(len(asked.questions), 'question')}"
        )
        return fleet.play(asked)

    found = Survey(columns, job.analysis, terms.delta, play).run()
    mark = PROTECTS_NOBODY if is_emulated and job.emulator.seeded_noise else None
    statistics = Statistics(
        name=job.name,
        min_devices=job.analysis.min_devices,
        privacy=terms.spent(len(played)).replace(seeded_noise=mark),
        is_emulated=is_emulated,
        **found._asdict(),
    )
    _write(out, statistics)
    if lacking := [name for name in columns if name not in statistics.rules]:
        logger.warning(
            f"Nothing stands out of the noise in {', '.join(lacking):.300}, so {FILE_IN_FOLDER} has no rule there. "
            "Ask more devices, name fewer columns or their ranges and values in analysis.columns, or raise epsilon"
        )
    return statistics


def columns_of(job: Job) -> dict[str, ColumnHint]:
    """Return the columns to analyse. Only their names come from the job's data, which an app's author knows anyway."""
    if job.analysis.columns:
        return job.analysis.columns
    if not job.data:
        raise JobError(
            f"{job.origin} has no data to name the columns; list them, as in `analysis: {{columns: [age, country]}}`"
        )
    if not 0 < len(names := column_names(job)) <= MAX_COLUMNS:
        raise JobError(
            f"{job.origin}: an analysis takes 1 to {MAX_COLUMNS} columns, and the data has {len(names):,}; "
            "list some in analysis.columns"
        )
    return dict.fromkeys(names, ColumnHint())


def _prepare_folder(out: Path, *, overwrite: bool, may_replace: bool) -> None:
    """Refuse a folder whose contents would be lost. Statistics of real devices have cost privacy, so they are kept."""
    with explaining_faults(out):
        if (out.exists() and not out.is_dir()) or (out / DATABASE).exists() or (out / REGISTRY).exists():
            raise EdgeError(f"{out} is a file, or a run's or a host's own folder; choose another folder")
        is_ours = (out / SUBMITTED).exists() != may_replace and (out / STATISTICS).exists()
        if not (overwrite or is_ours) and (
            taken := [name for name in (FILE_IN_FOLDER, REPORT) if (out / name).exists()]
        ):
            raise EdgeError(f"{out} has a {taken[0]} of another origin; choose another folder, or pass --overwrite")
        out.mkdir(parents=True, exist_ok=True)
        if overwrite:
            (out / SUBMITTED).unlink(missing_ok=True)


def _write(out: Path, statistics: Statistics) -> None:
    write_atomically(out / STATISTICS, f"{statistics.model_dump_json(indent=2)}\n".encode())
    rules = json.dumps({"columns": statistics.rules}, indent=2, ensure_ascii=False)
    write_atomically(out / FILE_IN_FOLDER, f"{rules}\n".encode())
    write_csv(out / TABLE, [("column", "statistic", "of", "value", "low", "high"), *statistics.rows()])
    write_atomically(out / REPORT, page_of(statistics))
