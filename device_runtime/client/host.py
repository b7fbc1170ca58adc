"""The requests of the protocol, and what each kind of answer means to a device.

Only a typed `Refusal` is the host's own. Any other failure comes from a proxy or a portal, and may pass.
"""

import copy
from collections.abc import Callable, Generator
from contextlib import suppress
from http import HTTPStatus
from typing import Self, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, ValidationError
from urllib3 import HTTPResponse

from device_runtime.bundle.signers import KeyHistory
from device_runtime.client.transport import CHUNK_BYTES, HostUnavailable, Transport
from device_runtime.client.waiting import AbortSignal
from device_runtime.errors import EdgeError
from device_runtime.failures import stop_if_aborted
from device_runtime.privacy.secagg.messages import Stage
from device_runtime.protocol import link as routes
from device_runtime.protocol import population
from device_runtime.protocol.link import JoinLink, Session
from device_runtime.protocol.messages import (
    Acknowledgement,
    Blob,
    CheckInResponse,
    Enrolment,
    EnrolmentResponse,
    LeaveResponse,
    Refusal,
    SecAggResponse,
    Version,
)
from device_runtime.protocol.population import Listing, Member, MemberEnrolment
from device_runtime.schema import explain

MAX_ANSWER_BYTES = 1 << 20
_NEVER_ACCEPTED = (411, 413, 414, 415, 431)
"""A proxy that answers with one of these statuses will never take the same request."""
_LASTING_REFUSALS = (*_NEVER_ACCEPTED, 301, 308, 400, 401, 403, 405, 406, 407, 410, 422, 426, 451, 501, 505)
"""Statuses that seldom go away. 404 is not one, since some proxies give it while their host restarts."""

Expected = TypeVar("Expected", bound=BaseModel)


class HostRefusal(EdgeError):
    """The host has refused a request for good."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class HostBusy(HostUnavailable):
    """The host itself has asked the device to try again later."""


class ProxyRefusal(HostUnavailable):
    """Something in front of the host has refused the request, with a status that seldom goes away by itself."""


class WrongBlob(Exception):
    """The host serves something else under the hash that was asked for."""


class HostClient:
    """A device's client of its host, for one thread at a time.

    A request that does not succeed raises HostRefusal, HostUnavailable or Aborted.
    """

    current_session: Callable[[], Session] | None = None
    """Gives the session of the device that is using this client. Emulated devices take turns with one."""

    def __init__(self, link: JoinLink, signal: AbortSignal) -> None:
        self._link, self._signal = link, signal
        self._transport = Transport(link, signal)

    def for_job(self, link: JoinLink) -> Self:
        """Return a client of one of the population's jobs, which shares this one's connection."""
        client = copy.copy(self)
        client._link = link
        return client

    def enrol(self, enrolment: Enrolment) -> EnrolmentResponse:
        return self._enrol(EnrolmentResponse, routes.ENROL, enrolment)

    def enrol_member(self, enrolment: MemberEnrolment) -> Member:
        return self._enrol(Member, population.ENROL, enrolment)

    def listing(self, credential: str) -> Listing:
        return self._ask(Listing, "POST", self._path(population.CHECK_IN), _bearer(credential))

    def keys(self, credential: str) -> KeyHistory:
        return self._ask(KeyHistory, "GET", self._path(population.KEYS), _bearer(credential))

    def check_in(self, credential: str, last_ticket: str | None = None) -> CheckInResponse:
        shown = {routes.TICKET_HEADER: quote(last_ticket, safe="")} if last_ticket else {}
        return self._ask(CheckInResponse, "POST", self._path(routes.CHECK_IN), self._device_headers(credential) | shown)

    def stand_by(self, credential: str, reason: routes.IdleReason) -> CheckInResponse:
        path = self._path(routes.STAND_BY, reason=reason)
        return self._ask(CheckInResponse, "POST", path, self._device_headers(credential))

    def leave(self, credential: str) -> None:
        route = population.LEAVE if self._link.is_of_population else routes.LEAVE
        self._ask(LeaveResponse, "POST", self._path(route), self._device_headers(credential))

    def newest(self, credential: str) -> Version:
        return self._ask(Version, "GET", self._path(routes.NEWEST), self._device_headers(credential))

    def upload(self, credential: str, ticket: str, body: bytes | memoryview) -> Acknowledgement:
        headers = self._device_headers(credential) | {"Content-Type": "application/octet-stream"}
        return self._ask(Acknowledgement, "PUT", self._path(routes.UPLOAD, ticket=ticket), headers, body)

    def secagg_exchange(
        self, credential: str, ticket: str, alias: str, answer: tuple[Stage, bytes] | None
    ) -> SecAggResponse:
        """Send the answer to a stage of a secure sum, if there is one, and return what the sum needs next."""
        if answer is None:
            path = self._path(routes.SECAGG, ticket=ticket, alias=alias)
            return self._ask(SecAggResponse, "GET", path, self._device_headers(credential))
        stage, body = answer
        media_type = "application/octet-stream" if stage == "upload" else "application/json"
        path = self._path(routes.SECAGG_STAGE, ticket=ticket, alias=alias, stage=stage)
        return self._ask(
            SecAggResponse, "PUT", path, self._device_headers(credential) | {"Content-Type": media_type}, body
        )

    def download(self, credential: str, blob: Blob, start: int) -> Generator[bytes, None, None]:
        """Yield the blob from `start` to its end, and never a byte more."""
        headers = self._device_headers(credential) | ({"Range": f"bytes={start}-"} if start else {})
        route = population.BLOB if self._link.is_of_population else routes.BLOB
        with self._transport.request("GET", self._path(route, sha256=blob.sha256), headers) as response:
            if response.status == 416:
                raise WrongBlob
            is_page = response.headers.get("Content-Type", "").lower().startswith("text/html")
            if response.status not in (200, 206) or is_page:
                raise self._failure(response, response.read(MAX_ANSWER_BYTES))
            position = start if response.status == 206 else 0  # A proxy may ignore the range.
            if response.length_remaining not in (None, blob.size - position):
                raise WrongBlob
            while position < blob.size:
                chunk = response.read1(min(CHUNK_BYTES, blob.size - position))
                stop_if_aborted(self._signal)
                if not chunk:
                    raise HostUnavailable("a download was cut short")
                yield chunk[max(start - position, 0) :]
                position += len(chunk)

    def patch(self, credential: str, blob: Blob, held: str) -> bytes | None:
        """Return the patch to `blob` from the weights with the hash `held`, or None if none comes."""
        path, headers = self._path(routes.PATCH, sha256=blob.sha256, held=held), self._device_headers(credential)
        with suppress(HostUnavailable), self._transport.request("GET", path, headers) as answer:
            content = answer.read(blob.size)
            return content if answer.status == 200 else None
        return None

    def close(self) -> None:
        self._transport.close()

    def _enrol(self, expected: type[Expected], route: str, enrolment: BaseModel) -> Expected:
        headers = _bearer(self._link.token) | {"Content-Type": "application/json"}
        return self._ask(expected, "POST", self._path(route), headers, enrolment.model_dump_json().encode())

    def _device_headers(self, credential: str) -> dict[str, str]:
        return _bearer(credential) | (
            {routes.SESSION_HEADER: self.current_session().text()} if self.current_session else {}
        )

    def _path(self, route: str, **parts: str) -> str:
        quoted = {key: quote(part, safe="") for key, part in parts.items()}
        return route.format(job=self._link.id, population=self._link.id, **quoted)

    def _ask(
        self, expected: type[Expected], method: str, path: str, headers: dict[str, str], body: bytes | memoryview = b""
    ) -> Expected:
        with self._transport.request(method, path, headers, body) as response:
            content = response.read(MAX_ANSWER_BYTES)
        if not 200 <= response.status < 300:
            raise self._failure(response, content, len(body))
        try:
            return expected.model_validate_json(content)
        except ValidationError as error:
            if error.errors()[0]["type"] in ("literal_error", "unknown_key"):
                raise EdgeError(f"{self._link.base} needs a newer release of this device: {explain(error)}") from None
            raise self._failure(response, content) from None

    def _failure(self, response: HTTPResponse, content: bytes, sent: int = 0) -> Exception:
        """Return the exception for a response that is not a success. `sent` is the size of the request's body."""
        stop_if_aborted(self._signal)
        with suppress(ValidationError):
            refusal = Refusal.model_validate_json(content)
            if refusal.retry_after is not None or response.status >= 500:
                return HostBusy(refusal.message[:500], refusal.retry_after)
            return HostRefusal(f"{self._link.base} refused this device: {refusal.message[:500]}", refusal.code)
        status, hint = response.status, response.headers.get("Retry-After", "")
        retry_after = float(hint) if hint.isdecimal() else None
        if status not in _LASTING_REFUSALS:
            return HostUnavailable(
                f"an answer with HTTP status {status} was not the host's own, or not whole", retry_after
            )
        reason = f"a proxy refused a request of {sent:,} bytes with HTTP status {status} ({HTTPStatus(status).phrase})"
        if status in _NEVER_ACCEPTED and retry_after is None:
            return cannot_get_through(self._link, reason)
        return ProxyRefusal(reason, retry_after)


def cannot_get_through(link: JoinLink, reason: object, kind: type[EdgeError] = EdgeError) -> EdgeError:
    """Return the error for requests that something in front of the host keeps refusing or losing."""
    return kind(
        f"cannot get through to {link.base}: {reason}; ask the host's operator to let such requests through, of any "
        "size (in nginx, `client_max_body_size 0`), and start again. Any unsent update is kept, and goes first"
    )


def _bearer(secret: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {secret}"}
