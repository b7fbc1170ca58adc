"""An upload is one safetensors file: the update, with the report as JSON under `report` in its metadata."""

from device_runtime import tensors
from device_runtime.protocol.messages import Report
from device_runtime.tensors import Tensors


def pack(report: Report, update: Tensors) -> bytes:
    return tensors.encode(update, {"report": report.model_dump_json(exclude_defaults=True)})


def unpack(body: bytes | memoryview) -> tuple[Report, Tensors]:
    """The tensors are views of `body`. Raises ValueError, of which pydantic's ValidationError is one."""
    update = tensors.decode(body)
    return Report.model_validate_json(tensors.metadata(body).get("report", "")), update
