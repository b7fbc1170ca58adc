"""Train a PyTorch model across phones that keep their examples and send updates."""

from typing import TYPE_CHECKING, Any

from device_runtime.errors import EdgeError
from edge_sdk.api import analyze, emulate, export, host, link, package, serve, submit, sweep
from edge_sdk.extras import import_lazily
from edge_sdk.results import AnalysisResult, ExportResult, JobFailed, RunResult, SubmitResult, SweepResult

if TYPE_CHECKING:
    from device_runtime.metrics.metric import Metric
    from edge_sdk.emulator.stacks import build_stack
    from exporters.descriptions.hook import torch_hook
    from exporters.exchange import ExchangeFormat, convert_params, validate_format_pair
    from host.aggregation.optimizers import ServerOptimizer
    from host.aggregation.robust import Aggregator

__all__ = [
    "Aggregator",
    "AnalysisResult",
    "EdgeError",
    "ExchangeFormat",
    "ExportResult",
    "JobFailed",
    "Metric",
    "RunResult",
    "ServerOptimizer",
    "SubmitResult",
    "SweepResult",
    "analyze",
    "build_stack",
    "convert_params",
    "emulate",
    "export",
    "host",
    "link",
    "package",
    "serve",
    "submit",
    "sweep",
    "torch_hook",
    "validate_format_pair",
]

_MODULES = dict.fromkeys(["ExchangeFormat", "convert_params", "validate_format_pair"], "exporters.exchange")
_MODULES["build_stack"] = "edge_sdk.emulator.stacks"
_MODULES["Aggregator"] = "host.aggregation.robust"
_MODULES["ServerOptimizer"] = "host.aggregation.optimizers"
_MODULES["Metric"] = "device_runtime.metrics.metric"
_MODULES["torch_hook"] = "exporters.descriptions.hook"


if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        # Every command imports this file, which must not cost it NumPy or torch.
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_lazily(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
