"""Train a PyTorch model across phones whose data never leaves them."""

from device_runtime.errors import EdgeError
from edge_sdk.api import RunResult, emulate, package

__all__ = ["EdgeError", "RunResult", "emulate", "package"]
