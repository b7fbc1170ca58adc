"""A device's connection to its host. urllib3 speaks HTTP and TLS, and this file decides whom to trust and when to stop.

- No byte is sent before the host's certificate has matched the link's pin or, without a pin, the system's trust.
- A credential goes nowhere else: no redirect is followed, and a proxy only ever carries TLS.
- An abort breaks off whatever the connection is doing. That needs the socket, which a pool would hide.
"""

import http.client
import queue
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from urllib.parse import SplitResult, unquote

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from device_runtime.client.waiting import AbortSignal
from device_runtime.errors import EdgeError
from device_runtime.failures import Aborted, stop_if_aborted
from device_runtime.mapping import in_chunks
from device_runtime.protocol.link import JoinLink, split_url

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 60.0
CHUNK_BYTES = 256 << 10

_NETWORK_FAULTS = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError)
_NO_USER_AGENT = {"User-Agent": urllib3.util.SKIP_HEADER}  # The host has no need to know what a device has installed.


class HostUnavailable(Exception):
    """The host gave no answer, or asked the device to wait. The same request may succeed later."""

    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class Transport:
    """One connection to the host, kept alive between requests. It is for one thread at a time."""

    def __init__(self, link: JoinLink, signal: AbortSignal) -> None:
        self._link, self._signal = link, signal
        self._prefix = link.address.path.rstrip("/")
        self._connection: HTTPConnection | None = None

    @contextmanager
    def request(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | memoryview = b""
    ) -> Iterator[urllib3.HTTPResponse]:
        """Yield the response, unread. A fault of the network, here or within the block, raises HostUnavailable."""
        stop_if_aborted(self._signal)
        is_reusable = False
        try:
            response, sock = self._send(method, self._prefix + path, headers, body)
            with response, self._signal.on_abort(partial(_break_off, sock)):
                yield response
                is_reusable = response.length_remaining == 0
        except _NETWORK_FAULTS as error:
            stop_if_aborted(self._signal)
            cause = error.__cause__ or error  # urllib3's own message would name its objects.
            reason = f"{getattr(cause, 'strerror', None) or cause}"[:200] or type(cause).__name__
            raise HostUnavailable(reason) from error
        finally:
            if not is_reusable:
                self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _send(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | memoryview
    ) -> tuple[urllib3.HTTPResponse, socket.socket]:
        def send_over(connection: HTTPConnection) -> tuple[urllib3.HTTPResponse, socket.socket]:
            sock = connection.sock
            with self._signal.on_abort(partial(_break_off, sock)):
                with suppress(ConnectionError):  # A host that refuses a body unread may hang up, and yet have answered.
                    connection.request(
                        method,
                        path,
                        self._chunks(body) if body else None,
                        {**headers, **_NO_USER_AGENT, **({"Content-Length": str(len(body))} if body else {})},
                        preload_content=False,
                        decode_content=False,
                        enforce_content_length=False,  # A download keeps what arrived, and an answer is validated.
                    )
                return connection.getresponse(), sock

        if self._connection and not self._connection.is_closed:
            with suppress(*_NETWORK_FAULTS):  # The host may have closed it while idle. Every request is safe to repeat.
                return send_over(self._connection)
        self.close()
        self._connection = self._connect_abortably()
        return send_over(self._connection)

    def _chunks(self, body: bytes | memoryview) -> Iterator[bytes]:
        """Yield the body in pieces. The time limit is for each, so a slow upload is not taken for a dead one."""
        for chunk in in_chunks(body, CHUNK_BYTES):
            stop_if_aborted(self._signal)
            yield bytes(chunk)

    def _connect_abortably(self) -> HTTPConnection:
        """Connect on a thread that an abort can leave behind, since nothing interrupts the look-up of a name."""
        stop_if_aborted(self._signal)
        outcomes: queue.SimpleQueue[HTTPConnection | Exception] = queue.SimpleQueue()

        def attempt() -> None:
            try:
                outcomes.put(_connect(self._link))
            except Exception as error:
                outcomes.put(error)

        threading.Thread(target=attempt, name="edge-device-connect", daemon=True).start()
        with self._signal.on_abort(lambda: outcomes.put(Aborted())):
            outcome = outcomes.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


def _break_off(sock: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)  # SSLSocket's own would drop TLS under a thread still writing.


def _connect(link: JoinLink) -> HTTPConnection:
    """Connect to the link's host, and raise EdgeError if it is not who it should be."""
    connection = _new_connection(link)
    try:
        connection.connect()
        if link.certificate and not connection.is_verified:  # A link with a pin has been changed to plain HTTP.
            raise urllib3.exceptions.SSLError
    except BaseException as error:
        connection.close()
        if isinstance(error, urllib3.exceptions.SSLError):
            raise EdgeError(
                f"the certificate of {link.base} is not the one in the join link, so nothing was sent; "
                "get a fresh link from the host's operator"
            ) from None
        if isinstance(error, ssl.SSLCertVerificationError):
            raise EdgeError(
                f"this system does not trust the certificate of {link.base} ({error.verify_message}), so nothing was "
                "sent; check that the link is whole, or name the issuer's certificate in SSL_CERT_FILE"
            ) from None
        raise
    connection.timeout = SILENCE_SECONDS
    return connection


def _new_connection(link: JoinLink) -> HTTPConnection:
    host, port = str(link.address.hostname), link.address.port
    if link.address.scheme == "http":
        return HTTPConnection(host, port or 80, timeout=CONNECT_SECONDS)
    context = _tls_context(is_pinned=link.certificate is not None)
    secure = partial(HTTPSConnection, timeout=CONNECT_SECONDS, ssl_context=context, assert_fingerprint=link.certificate)
    if link.is_loopback or not (proxy := _proxy_for(host)):
        return secure(host, port or 443)
    login = unquote(f"{proxy.username}:{proxy.password or ''}").encode().decode("latin-1") if proxy.username else None
    tunnel = secure(str(proxy.hostname), proxy.port or 80)
    tunnel.set_tunnel(host, port or 443, urllib3.make_headers(proxy_basic_auth=login))
    return tunnel


def _proxy_for(host: str) -> SplitResult | None:
    from urllib.request import getproxies, proxy_bypass  # Only a remote host needs these, and they take memory.

    if not (url := getproxies().get("https")) or proxy_bypass(host):
        return None
    return split_url(url if "://" in url else f"http://{url}", "HTTPS_PROXY")


@cache
def _tls_context(*, is_pinned: bool) -> ssl.SSLContext:
    """Return a context that all connections share. A pin takes the place of both an issuer and a name."""
    return urllib3.util.create_urllib3_context(cert_reqs=ssl.CERT_NONE) if is_pinned else ssl.create_default_context()
