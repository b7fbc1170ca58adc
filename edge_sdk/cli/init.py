import shlex
from pathlib import Path
from typing import Annotated

import typer

from device_runtime.console.session import answer, working
from edge_sdk.cli.options import AsJson


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put the starter. Made if it is missing.")],
    as_json: AsJson = False,
) -> None:
    """Write a starter job that runs as it is."""
    with working():
        from edge_sdk.starters import table

        files = [str(path) for path in table.write(folder)]
    job = str(folder / "job.yaml")
    next_step = shlex.join(["edge-sdk", "emulate", job, "--out", str(folder / "runs" / "first")])
    answer({"job": job, "files": files}, {"Wrote": files, "Next": next_step}, as_json=as_json)
