"""Train a PyTorch model across phones whose data never leaves them."""

from device_runtime.errors import EdgeError
from edge_sdk.api import ExportResult, RunResult, emulate, export, package, serve

__all__ = ["EdgeError", "ExportResult", "RunResult", "emulate", "export", "package", "serve"]
