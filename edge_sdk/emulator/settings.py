"""The `emulator` section of a job. Nothing here changes what a run learns."""

from pydantic import field_validator

from device_runtime.engines import ENGINES
from device_runtime.errors import suggest
from device_runtime.schema import Count, Schema


class EmulatorSettings(Schema):
    engine: str = "onnx"
    workers: Count | None = None
    """The most processes to train in. By default, one for each core that this process may use."""

    @field_validator("engine")
    @classmethod
    def _engine_exists(cls, engine: str) -> str:
        if engine not in ENGINES:
            raise ValueError(f"unknown engine {engine!r}; {suggest(engine, ENGINES)}")
        return engine
