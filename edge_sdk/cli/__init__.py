"""The `edge-sdk` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

import os
import sys
from typing import Annotated

import typer

from edge_sdk.cli import demo, emulate, export, init, inspect, package
from edge_sdk.cli.session import divert_stdout

# Plain help and usage errors: Rich's boxes would wrap messages, and read the user's arguments as markup.
app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (demo.demo, init.init, package.package, inspect.inspect, emulate.emulate, export.export):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("edge-sdk", version("edge-sdk"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train a PyTorch model across phones whose data never leaves them."""


def main() -> None:
    """Run as a process of its own, whose streams and environment are ours to arrange."""
    if not sys.warnoptions:
        os.environ["PYTHONWARNINGS"] = "ignore"  # For worker processes.
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")  # A legacy code page has no ε.
    try:
        app(prog_name="edge-sdk")
    finally:
        divert_stdout()  # Exit hooks and the buffers of C libraries have yet to speak.
