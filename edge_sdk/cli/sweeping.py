"""The command `sweep`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from device_runtime.console import INTERRUPTED, AsJson, answer, tell, working
from device_runtime.errors import EdgeError
from edge_sdk import api
from edge_sdk.cli.options import JobFile, Overrides, option
from edge_sdk.cli.run_summary import how_to_resume
from edge_sdk.results import SweepResult


def sweep(
    job: JobFile,
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="The sweep's folder. The same sweep there resumes.")
    ],
    over: Annotated[
        list[str] | None,
        option("KEY=VALUES", "A key to search, as in 'seed=[1, 2]' or 'KEY={low: 0.01, high: 1.0}'. Repeatable."),
    ] = None,
    trials: Annotated[int | None, option("N", "The most trials, in place of sweep.trials.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start afresh, replacing the sweep in DIR.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Search a job's keys for the values that score best, on emulated devices."""
    with working():
        if malformed := [text for text in over or () if "=" not in text]:
            raise EdgeError(f"--over {malformed[0]}: should be KEY=VALUES, as in --over 'federation.rounds=[10, 20]'")
        changes = [*(overrides or ()), *(f"sweep.over.{text.strip()}" for text in over or ())]
        changes += [] if trials is None else [f"sweep.trials={trials}"]
        result = api.sweep(api.draft(job, {}, changes), out, overwrite=overwrite)
    from edge_sdk.sweeping.outcome import as_json as facts_of

    answer(facts_of(result), dict(_rows(result)), as_json=as_json)
    if result.stopped == "interrupted":
        tell(how_to_resume(overwrite=overwrite, what="sweep"))
        raise typer.Exit(INTERRUPTED)


def _rows(result: SweepResult) -> Iterator[tuple[str, str | list[str]]]:
    from edge_sdk.sweeping import wording
    from edge_sdk.sweeping.folder import TABLE
    from edge_sdk.sweeping.privacy import statement
    from host import figures

    yield "Sweep", wording.tally(trial["state"] for trial in result.trials)
    if (best := result.best) and result.chosen_by:
        values = (f"{key}={wording.spelt(value)}" for key, value in best["values"].items())
        yield "Best", [f"Trial {best['number']:,}: {figures.scores(best['metrics'])}", *values]
        yield "Choice", wording.how_chosen(**result.chosen_by)
    if result.privacy and result.chosen_by:
        yield "Privacy", statement(result.privacy, result.chosen_by["source"])
    if result.job:
        yield "Job", str(result.job)
    yield "Table", str(result.folder / TABLE)
    yield "Report", str(result.report)
