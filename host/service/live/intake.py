"""From the bytes of an upload to an update that may join the sum."""

import json
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from device_runtime.bundle.manifest import Manifest
from device_runtime.pipeline.gate import MAX_ERROR_TEXT, MAX_STAT_NAME, MAX_STATS
from device_runtime.protocol import upload
from device_runtime.protocol.messages import Report
from device_runtime.schema import explain
from device_runtime.tensors import Tensors, size_in_bytes
from host.aggregation.validation import InvalidUpdate, Validator
from host.reporting.facts import bytes_per_round
from host.service.errors import Refused

_LENGTH_BYTES = 8
_MAX_REPORT_BYTES = 80 << 10  # The longest that the limits allow, with every character escaped twice over.
_ENTRY_BYTES = 256  # For a tensor's dtype, shape and offsets in the header.


class Intake:
    """For one thread. An update is valid until the next `read`, since all files are read into one buffer."""

    def __init__(self, manifest: Manifest, *, is_private: bool) -> None:
        names = [spec.name for spec in manifest.weights if spec.is_uploaded]
        self._max_header_bytes = _MAX_REPORT_BYTES + sum(len(json.dumps(name)) + _ENTRY_BYTES for name in names)
        self.max_bytes = _LENGTH_BYTES + self._max_header_bytes + bytes_per_round(manifest)["up"]
        self._buffer = np.empty(self.max_bytes + 1, np.uint8).data
        self._validator, self._is_private = Validator(manifest.weights), is_private

    def read(self, body: Path | bytes, ticket: str) -> tuple[Report, Tensors]:
        content = self._load(body) if isinstance(body, Path) else body
        if len(content) > self.max_bytes:
            raise Refused("too_large", f"an upload for this job takes at most {self.max_bytes:,} bytes")
        try:
            report, update = self._unpack(content)
            self._check_report(report, ticket)
            self._check_update(report, update)
        except InvalidUpdate as error:
            raise Refused("bad_update", f"this device's upload was left out: {error}") from None
        return report, update

    def _load(self, path: Path) -> memoryview:
        try:
            with path.open("rb") as file:
                return self._buffer[: file.readinto(self._buffer)]
        except OSError as error:
            raise Refused("unavailable", f"the host lost the upload ({error.strerror}); send it again", 1.0) from None

    def _unpack(self, content: bytes | memoryview) -> tuple[Report, Tensors]:
        header_bytes = int.from_bytes(content[:_LENGTH_BYTES], "little")
        if header_bytes > self._max_header_bytes:
            raise InvalidUpdate(f"it is not safetensors with a header of up to {self._max_header_bytes:,} bytes")
        try:
            report, update = upload.unpack(content)
        except ValidationError as error:
            raise InvalidUpdate(f"its report is not valid ({explain(error)!a:.200})") from None
        except (OverflowError, ValueError):
            raise InvalidUpdate("it is truncated, or is not safetensors") from None
        if len(content) != _LENGTH_BYTES + header_bytes + size_in_bytes(update):
            raise InvalidUpdate("its length is not that of its tensors")
        return report, update

    def _check_report(self, report: Report, ticket: str) -> None:
        if report.ticket != ticket:
            raise InvalidUpdate("its report is for another ticket than the one that it was sent to")
        if len(report.stats) > MAX_STATS or any(len(name) > MAX_STAT_NAME for name in report.stats):
            raise InvalidUpdate(f"the limit is {MAX_STATS} statistics, with names of up to {MAX_STAT_NAME} characters")
        if len(report.error or "") > MAX_ERROR_TEXT:
            raise InvalidUpdate(f"its error is past the limit of {MAX_ERROR_TEXT} characters")
        if self._is_private and report.examples is not None:
            raise InvalidUpdate("it has a count of examples, which a private job withholds")

    def _check_update(self, report: Report, update: Tensors) -> None:
        if report.outcome != "done":
            if update:
                raise InvalidUpdate(f"it has tensors, although its outcome is {report.outcome!r}")
            return
        self._validator.check(update, report.examples)
        # Finite is not enough. A few values near the top of float32 would overflow the model and so end the job.
        with np.errstate(over="ignore"):
            for name, tensor in update.items():
                if np.vdot(tensor, tensor) == np.inf:
                    raise InvalidUpdate(f"its update to {name!r} has a norm past 1e19")
