"""The commands that state a job's privacy guarantee and test it: `privacy` and `audit`."""

from typing import Annotated

import typer

from device_runtime.console import AsJson, answer, narrating, tell, working
from edge_sdk import api
from edge_sdk.cli.options import JobFile, Overrides

REFUTED = 1
"""The exit status of an audit that refutes the guarantee."""


def privacy(
    job: JobFile,
    population: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The number of devices, in place of the job's data.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """State a job's privacy guarantee before it runs, and find the noise that its epsilon needs."""
    with working():
        loaded = api.load(job, {}, overrides)
        from edge_sdk.privacy.review import NO_EPSILON, NO_PRIVACY, Review

        review = Review.of(loaded, population)
    if review is None:
        answer(NO_EPSILON, NO_PRIVACY, as_json=as_json)
        return
    answer(review.as_json(), review.as_sheet(), as_json=as_json)
    for warning in review.outlook.warnings():
        tell(f"warning: {warning}")


def audit(
    job: JobFile,
    trials: Annotated[
        int, typer.Option(metavar="N", min=100, max=1_000_000, help="In each world. More find smaller faults.")
    ] = 5_000,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Draw repeatable noise, in place of the operating system's.")
    ] = None,
    analysis: Annotated[
        bool, typer.Option("--analysis", help="Audit `analyze`, and not training. A job with no model implies it.")
    ] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Try to refute a job's privacy guarantee, with a canary in its own pipeline. Exits 1 if that succeeds."""
    with working(), narrating("edge_sdk.privacy.audit"):
        loaded = api.load(job, {}, overrides, for_analysis=True)
        from edge_sdk.analytics.audit import audit_analysis
        from edge_sdk.job.loading import NO_MODEL
        from edge_sdk.privacy.audit.run import run_audit

        if analysis or loaded.model.build == NO_MODEL:
            verdict = audit_analysis(loaded, trials, seed)
        else:
            verdict = run_audit(api.load(job, {}, overrides), trials, seed)
    answer(verdict.as_json(), verdict.as_sheet(), as_json=as_json)
    if verdict.outcome == "refuted":
        raise typer.Exit(REFUTED)
