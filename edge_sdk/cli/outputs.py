"""The commands that make a file to hand on, or look inside one: `package`, `inspect`, `export` and `report`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from device_runtime.console import AsJson, answer, tell, working
from edge_sdk import api
from edge_sdk.cli.options import JobFile, Overrides
from edge_sdk.extras import require_host
from edge_sdk.results import ExportResult


def package(
    job: JobFile,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="F.edge", help="Where to write the bundle.")],
    engines: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="The engines to compile for, with commas. Default: all installed."),
    ] = None,
    key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An Ed25519 private key in PEM. Default: your own.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Compile a job into a signed bundle for phones."""
    with working():
        from edge_sdk.cli.bundle_facts import BundleFacts

        loaded = api.load(job, {}, overrides)
        tell("Compiling the model and checking it against PyTorch")
        facts = BundleFacts.read(api.package(loaded, out, engines=engines, key=key))
    answer(facts.as_json(), facts.as_sheet(), as_json=as_json)


def inspect(
    bundle: Annotated[Path, typer.Argument(metavar="F.edge", help="A bundle that `package` wrote.")],
    no_measure: Annotated[
        bool, typer.Option("--no-measure", help="Leave out step time and peak memory, and run no program.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Verify a bundle, and show what it holds and what shipping it costs."""
    with working():
        from edge_sdk.cli.bundle_facts import BundleFacts

        facts = BundleFacts.read(bundle)
        facts = facts if no_measure else facts.with_measurements()
    answer(facts.as_json(), facts.as_sheet(), as_json=as_json)


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    kind: Annotated[
        str, typer.Option("--format", metavar="NAME", help="onnx, executorch, pytorch, numpy, keras or peft.")
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="Where to write the model. For peft, a folder.")
    ],
    best: Annotated[bool, typer.Option("--best", help="The version that scored best, and not the last.")] = False,
    version: Annotated[
        int | None, typer.Option("--version", metavar="N", help="A version that the run keeps, and not the last.")
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Store weights in a quarter of the room. For onnx and executorch.")
    ] = False,
    max_batch: Annotated[
        int | None,
        typer.Option(metavar="ROWS", help="The largest batch that executorch plans memory for. Default: up to 1024."),
    ] = None,
    no_transforms: Annotated[
        bool, typer.Option("--no-transforms", help="Leave the trainer's transforms out, for the app to apply.")
    ] = False,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="LAYER", help="For keras: a layer to leave out. It may be repeated.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's trained model for inference, checked against PyTorch."""
    with working():
        result = api.export(
            run,
            out,
            format=kind,
            best=best,
            version=version,
            int8=int8,
            max_batch=max_batch,
            transforms=not no_transforms,
            skip=skip or (),
        )
    paths = {"path": str(result.path), "encoding": result.encoding and str(result.encoding)}
    answer(asdict(result) | paths, dict(_export_sheet(result)), as_json=as_json)


def _export_sheet(result: ExportResult) -> Iterator[tuple[str, str | list[str]]]:
    from host import figures
    from host.privacy.statement import SEEDED_NOISE
    from host.reporting.pipeline import listing

    yield "Model", f"{result.path} ({result.format}, {figures.size(result.bytes)})"
    if result.version is not None:
        yield "Version", f"{result.version:,}"
    if result.seeded_noise:
        yield "Privacy", SEEDED_NOISE
    if result.inputs and result.outputs:
        yield "Inputs", _tensors(result.inputs)
        yield "Output", _tensors(result.outputs)
        yield "Batch", f"1 to {result.max_batch:,} rows" if result.max_batch else "any number of rows"
    for name, (least, most) in (result.lengths or {}).items():
        yield "Length", f"{name} from {least:,} to {most:,}"
    if result.encoding:
        yield "Encoding", f"{result.encoding}, by which `Encoder` makes the inputs of raw records"
    if result.transforms:
        yield "Includes", result.transforms
    if result.pre_transforms:
        yield "Apply first", result.pre_transforms
    if result.post_transforms:
        yield "Apply after", result.post_transforms
    if isinstance(result.classes, dict):
        yield "Classes", [f"{label}: {listing(classes)}" for label, classes in result.classes.items()]
    elif result.classes:
        yield "Classes", listing(result.classes)
    if sizes := ", ".join(map(str, result.checked_batches)):
        yield "Checked", f"against PyTorch{' on the rounded weights' if result.drift else ''}, in batches of {sizes}"
    elif result.format != "peft":
        written = "arranged for Keras" if result.format == "keras" else "trained"
        yield "Checked", f"every tensor reads back as it was {written}"
    if result.drift:
        error, agreement = result.drift["error"], result.drift["agreement"]
        same = "" if agreement is None else f", with the same class for {figures.percent(agreement)}"
        yield "int8", f"predictions are {error:.2%} from the float model's{same}, on synthetic inputs"


def _tensors(specs: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return [f"{name}: {spec['dtype']} [{', '.join(map(str, spec['shape']))}]" for name, spec in specs.items()]


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs' folders. They may still be going.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page to write.")] = Path("runs.html"),
    as_json: AsJson = False,
) -> None:
    """Write a page that compares runs, or that shows one as it stands."""
    with working():
        require_host(("jinja2",))
        from edge_sdk.comparing import Comparison

        comparison = Comparison.write(folders, out)
    answer(comparison.as_json(), comparison.as_sheet(), as_json=as_json)
