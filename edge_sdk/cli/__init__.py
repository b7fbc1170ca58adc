"""The `edge-sdk` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

import atexit
import gc

from device_runtime.console import new_program, run_program
from edge_sdk.cli import admin, analysis, data, outputs, populations, privacy, serving, starting, sweeping, training

app = new_program("Train a PyTorch model across phones that keep their examples and send updates.")
for command in (
    starting.demo,
    starting.init,
    starting.schema,
    outputs.package,
    outputs.inspect,
    privacy.privacy,
    privacy.audit,
    analysis.analyze,
    training.emulate,
    sweeping.sweep,
    training.stack,
    serving.serve,
    serving.host,
    populations.link,
    populations.submit,
    admin.admin,
    outputs.report,
    outputs.export,
):
    app.command()(command)
app.add_typer(data.app, name="data")


def main() -> None:
    # Importing torch makes a million objects that live for good. Not sweeping them over and over saves a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    run_program(app, "edge-sdk")
