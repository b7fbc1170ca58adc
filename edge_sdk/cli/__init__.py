"""The `edge-sdk` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

from device_runtime.console.program import new_program, run_program
from edge_sdk.cli import demo, emulate, export, init, inspect, package

app = new_program("Train a PyTorch model across phones whose data never leaves them.")
for command in (demo.demo, init.init, package.package, inspect.inspect, emulate.emulate, export.export):
    app.command()(command)


def main() -> None:
    run_program(app, "edge-sdk")
