"""From a train config, in NVFlare's grammar, to live components. It names registered types and imports nothing."""

from device_runtime.config.resolver import ComponentResolver, process_train_config
from device_runtime.config.train_config import TrainConfig

__all__ = ["ComponentResolver", "TrainConfig", "process_train_config"]
