"""The `analyze` command."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from device_runtime.console import AsJson, answer, narrating, working
from edge_sdk import api
from edge_sdk.cli.options import HOST_HELP, JobFile, Overrides, TokenInPlainHttp, option
from edge_sdk.results import AnalysisResult


def analyze(
    job: JobFile,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder for the results.")],
    to: Annotated[str | None, option("HOST", f"Ask real devices, and not emulated ones. {HOST_HELP}")] = None,
    population: Annotated[str | None, option("NAME", "With --to: the population to ask.")] = None,
    overrides: Overrides = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start afresh, even if DIR has results that devices have paid for.")
    ] = False,
    key: Annotated[
        Path | None, option("FILE", "The key that the population trusts. Default: the one that this machine keeps.")
    ] = None,
    plain_http: TokenInPlainHttp = False,
    as_json: AsJson = False,
) -> None:
    """Find private statistics of the devices' columns, with a page of charts and rules for data.columns."""
    with working(), narrating("edge_sdk.analytics"):
        loaded = api.load(job, {}, overrides, for_analysis=True)
        result = api.analyze(
            loaded, out, to=to, population=population, overwrite=overwrite, key=key, plain_http=plain_http
        )
    answer(asdict(result) | {"folder": str(result.folder)}, dict(_rows(result)), as_json=as_json)


def _rows(result: AnalysisResult) -> Iterator[tuple[str, str | list[str]]]:
    from edge_sdk.analytics.page import privacy_lines, records_in, summary
    from edge_sdk.analytics.statistics import Statistics
    from edge_sdk.job.columns import FILE_IN_FOLDER
    from host.store.names import REPORT

    found = Statistics.model_validate({key: getattr(result, key) for key in Statistics.model_fields})
    records, likely = records_in(found)
    yield "Devices", f"{found.devices:,}, with about {records} records ({likely})"
    yield "Columns", [f"{name}: {summary(each, found.examples.value)}" for name, each in found.statistics.items()]
    yield "Privacy", privacy_lines(found)
    yield "Rules", str(result.folder / FILE_IN_FOLDER)
    yield "Report", str(result.folder / REPORT)
