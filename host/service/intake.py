"""From the bytes of an upload to an update that may join the sum."""

import json
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from device_runtime.bundle.manifest import Manifest
from device_runtime.compression import Codec, Malformed
from device_runtime.pipeline.gate import MAX_ERROR_TEXT, MAX_STAT_NAME, MAX_STATS
from device_runtime.protocol.messages import Cause, Report, unpack_upload
from device_runtime.rows import values_in
from device_runtime.schema import explain
from device_runtime.tensors import Array, Tensors, size_in_bytes
from host.aggregation.layout import MAX_EXAMPLES, VECTOR, InvalidUpdate, UpdateLayout, Validator
from host.privacy.statement import Statement
from host.service.errors import Refused

_LENGTH_BYTES = 8
_MAX_REPORT_BYTES = 80 << 10  # The longest that the limits allow, with every character escaped twice over.


class Intake:
    """Reads uploads, on one thread. An update is valid until the next `read`, since all files share one buffer."""

    def __init__(self, manifest: Manifest, privacy: Statement | None) -> None:
        self.layout, self.codec = UpdateLayout(manifest.uploads), Codec.of_uploads(manifest)
        entries = self.layout.header, *({name: self.layout.header[name]} for name in self.layout.tables)
        self.max_header_bytes = _MAX_REPORT_BYTES + 2 * sum(len(json.dumps(each)) for each in entries)
        self.max_bytes = _LENGTH_BYTES + self.max_header_bytes + self.codec.payload_bytes
        self.rest()
        self._validator, self._privacy = Validator(manifest.uploads), privacy
        self._is_secure = bool(manifest.privacy and manifest.privacy.secure_aggregation)

    def rest(self) -> None:
        """Take a fresh buffer, which holds no memory until the next upload, so that a new version can have the old."""
        self._buffer = np.empty(self.max_bytes + 1, np.uint8).data

    def read(self, body: Path | bytes, ticket: str) -> tuple[Report, Tensors | None]:
        """Return an upload's report, and any update in the form that a sum takes. Raise Refused if it is not valid."""
        content = self._load(body) if isinstance(body, Path) else body
        if len(content) > self.max_bytes:
            raise Refused("too_large", f"an upload for this job takes at most {self.max_bytes:,} bytes")
        try:
            report, update = self._as_vector(content) or self._tensor_by_tensor(content)
            report = self.check_report(report, ticket)
            if self._is_secure and update is not None:
                raise InvalidUpdate("it has no mask, and this job takes updates only into a secure sum")
        except InvalidUpdate as error:
            raise Refused("bad_update", f"this device's upload was left out: {error}") from None
        if report.outcome == "done" and report.examples == 0:  # A released device says so if it took no step.
            return Report(ticket=ticket, outcome="failed", error=Cause.TOO_FEW_EXAMPLES), None
        return report, update

    def _load(self, path: Path) -> memoryview:
        try:
            with path.open("rb") as file:
                return self._buffer[: file.readinto(self._buffer)]
        except OSError as error:
            raise lost(error) from None

    def _as_vector(self, content: bytes | memoryview) -> tuple[Report, Tensors] | None:
        """Read without a copy a valid update that is laid out as the vector already. Return None for anything else."""
        start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
        if self.codec.encoding or self.layout.tables or len(content) != start + 4 * self.layout.size:
            return None
        with suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
            header = json.loads(bytes(content[_LENGTH_BYTES:start]))
            report = Report.model_validate_json(header.pop("__metadata__")["report"])
            if header == self.layout.header and report.outcome == "done" and (report.examples or 0) <= MAX_EXAMPLES:
                vector = np.frombuffer(content, "<f4", offset=start)
                return (report, {VECTOR: vector}) if _has_finite_norm(vector) else None
        return None

    def _tensor_by_tensor(self, content: bytes | memoryview) -> tuple[Report, Tensors | None]:
        report, update = self.unpack(content)
        if report.outcome != "done":
            if update:
                raise InvalidUpdate(f"it has tensors, although its outcome is {report.outcome!r}")
            return report, None
        try:
            update = self.codec.decode(update)
        except Malformed as error:
            raise InvalidUpdate(f"its update {error}") from None
        self._validator.check(update, report.examples)
        update = self.layout.by_row(update) if self.layout.tables else {VECTOR: self.layout.join(update)}
        if not all(map(_has_finite_norm, values_in(update).values())):
            raise InvalidUpdate("its update has a norm past 1e19")
        return report, update

    def unpack(self, content: bytes | memoryview) -> tuple[Report, Tensors]:
        header_bytes = int.from_bytes(content[:_LENGTH_BYTES], "little")
        if header_bytes > self.max_header_bytes:
            raise InvalidUpdate(f"it is not safetensors with a header of up to {self.max_header_bytes:,} bytes")
        try:
            report, update = unpack_upload(content)
        except ValidationError as error:
            raise InvalidUpdate(f"its report is not valid ({explain(error, quote=False)!a:.200})") from None
        except (OverflowError, ValueError):
            raise InvalidUpdate("it is truncated, or is not safetensors") from None
        if len(content) != _LENGTH_BYTES + header_bytes + size_in_bytes(update):
            raise InvalidUpdate("its length is not that of its tensors")
        return report, update

    def check_report(self, report: Report, ticket: str) -> Report:
        """Return what the host may keep of a valid report. A released device sends raw statistics under privacy."""
        if report.ticket != ticket:
            raise InvalidUpdate("its report is for another ticket than the one that it was sent to")
        if len(report.stats) > MAX_STATS or any(len(name) > MAX_STAT_NAME for name in report.stats):
            raise InvalidUpdate(f"the limit is {MAX_STATS} statistics, with names of up to {MAX_STAT_NAME} characters")
        if len(report.error or "") > MAX_ERROR_TEXT:
            raise InvalidUpdate(f"its error is past the limit of {MAX_ERROR_TEXT} characters")
        if self._privacy is None:
            return report
        if report.examples is not None:
            raise InvalidUpdate("it has a count of examples, which a private job withholds")
        has_noised_loss = self._privacy.private_loss and "loss" in report.stats
        return report.replace(stats={"loss": report.stats["loss"]} if has_noised_loss else {})


def lost(error: OSError) -> Refused:
    """Return the refusal of an upload whose spooled body could not be read."""
    return Refused("unavailable", f"the host lost the upload ({error.strerror}); send it again", 1.0)


def _has_finite_norm(vector: Array) -> bool:
    """Finite values are not enough, since a few near the top of float32 would overflow the model and end the job."""
    with np.errstate(over="ignore", invalid="ignore"):
        return math.isfinite(np.vdot(vector, vector))
