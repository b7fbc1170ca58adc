"""What `emulate`, `serve` and `demo` print when a run ends: its facts as JSON, or a sheet for people."""

from collections.abc import Iterator
from typing import Any

import typer

from device_runtime.console import INTERRUPTED, answer, tell
from edge_sdk.results import RunResult


def conclude_run(result: RunResult, *, overwrite: bool, as_json: bool) -> None:
    answer(run_facts(result), run_sheet(result), as_json=as_json)
    if result.stopped == "interrupted":
        tell(how_to_resume(overwrite=overwrite))
        raise typer.Exit(INTERRUPTED)


def run_facts(result: RunResult) -> dict[str, Any]:
    from host.records import RunSummary

    fields = RunSummary.model_fields.items()
    return {key: value for key, field in fields if (value := getattr(result, key)) is not None or field.is_required()}


def run_sheet(result: RunResult) -> dict[str, str | list[str]]:
    return dict(_rows(result))


def how_to_resume(*, overwrite: bool, what: str = "run") -> str:
    return f"The {what} is saved. To resume, run the same command again{', without --overwrite' * overwrite}."


def _rows(result: RunResult) -> Iterator[tuple[str, str | list[str]]]:
    from host import figures
    from host.privacy.statement import SEEDED_NOISE
    from host.records import FleetSummary
    from host.reporting.summary import fleet_facts
    from host.store.names import COLUMNS, MODEL, REPORT

    ending = figures.ending("cancelled" if result.cancelled else result.stopped, result.rounds, result.early_stop)
    yield "Run", ending + figures.if_untrained(result.rounds, result.collapses)
    if result.metrics:
        yield "Test", figures.scores(result.metrics)
    if result.device_metrics:
        yield "Devices", figures.of_devices(result.device_metrics)
    if result.best and result.best["version"] != result.rounds:
        yield "Best", f"{figures.best_of(result.best)}; `export --best` takes it"
    if result.collapses:
        yield "Guard", f"refused {figures.count(result.collapses, 'round')}, whose models had collapsed"
    if result.outliers:
        yield "Outliers", f"left out {figures.count(result.outliers, 'update')} that dwarfed the rest of a round"
    if baseline := result.baseline:
        scores = figures.scores(baseline["metrics"]) or "diverged"
        yield "Baseline", f"{scores}, on {figures.count(baseline['examples'], 'example')} of the pooled data"
    failed = sum(record["failed"] for record in result.history)
    speed = figures.number(result.updates_per_second)
    yield "Updates", f"{result.updates:,} at {speed} a second" + (f"; {failed:,} more failed" if failed else "")
    yield "Traffic", f"{figures.size(result.bytes_down)} down, {figures.size(result.bytes_up)} up"
    if result.fleet:
        yield from ((title, f"{figure} {rest}") for title, figure, rest in fleet_facts(FleetSummary(**result.fleet)))
    if sizing := result.sizing:
        ways = (
            f"{sizing[f'elements_{way}']:,} elements {way} ({sizing[f'bits_{way}']:,} bits)" for way in ("down", "up")
        )
        yield "Sizing", ", ".join(ways)
    if result.privacy:
        epsilon, delta = figures.number(result.privacy["epsilon"]), result.privacy["delta"]
        spent = f"ε = {epsilon}, at δ = {delta:g}, for the device that has spent the most"
        yield "Privacy", [spent, f"but {SEEDED_NOISE}"] if "seeded_noise" in result.privacy else spent
    if (result.folder / COLUMNS).exists():
        yield "Columns", str(result.folder / COLUMNS)
    yield "Model", str(result.folder / MODEL)
    yield "Report", str(result.folder / REPORT)
