"""A program with subcommands."""

import os
import sys
from typing import Annotated

import typer

from device_runtime.console.session import divert_stdout

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]


def new_program(purpose: str) -> typer.Typer:
    # Plain help and usage errors: Rich's boxes would wrap messages, and read the user's arguments as markup.
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(help=purpose)(_root)
    return app


def run_program(app: typer.Typer, name: str) -> None:
    """Run as a process of its own, whose streams and environment are ours to arrange."""
    if not sys.warnoptions:
        os.environ["PYTHONWARNINGS"] = "ignore"  # For worker processes.
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")  # A legacy code page has no ε.
    try:
        app(prog_name=name)
    finally:
        divert_stdout()  # Exit hooks and the buffers of C libraries have yet to speak.


def _print_version(context: typer.Context, wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(context.info_name, version("edge-sdk"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass
