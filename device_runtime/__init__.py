"""All that a device runs. It needs NumPy and ONNX Runtime, and never torch."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from device_runtime.errors import ConfigError, EdgeError, ResourceError

if TYPE_CHECKING:
    from device_runtime.client.device import Device
    from device_runtime.client.promoted import InferenceModel
    from device_runtime.config import ComponentResolver, process_train_config
    from device_runtime.data.store import ExampleStore
    from device_runtime.encoder import Encoder
    from device_runtime.interfaces import (
        DXO,
        Batch,
        Context,
        Dataset,
        DataSource,
        EventHandler,
        EventType,
        Executor,
        Filter,
        Signal,
        Transform,
    )
    from device_runtime.metrics.metric import Metric
    from device_runtime.personal import PersonalModel
    from device_runtime.privacy.policy import PrivacyPolicy

# ONNX Runtime's official builds report their use to Microsoft, under a lasting id, and a device should speak to its
# host alone. They begin as they are imported, which an app or a model's file may do long before our engine does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = [
    "DXO",
    "Batch",
    "ComponentResolver",
    "ConfigError",
    "Context",
    "DataSource",
    "Dataset",
    "Device",
    "EdgeError",
    "Encoder",
    "EventHandler",
    "EventType",
    "ExampleStore",
    "Executor",
    "Filter",
    "InferenceModel",
    "Metric",
    "PersonalModel",
    "PrivacyPolicy",
    "ResourceError",
    "Signal",
    "Transform",
    "process_train_config",
]

_MODULES = {
    "ComponentResolver": "config",
    "process_train_config": "config",
    "Device": "client.device",
    "Encoder": "encoder",
    "ExampleStore": "data.store",
    "InferenceModel": "client.promoted",
    "Metric": "metrics.metric",
    "PersonalModel": "personal",
    "PrivacyPolicy": "privacy.policy",
}


if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        # Every command imports `device_runtime.errors`, and so this file, which must not cost it NumPy.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _MODULES.get(name, "interfaces")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return __all__
