"""Opening a connection to the host that the link names, and to nobody else.

This is `http.client`, since a device needs the socket itself: to check a pinned certificate before it sends a byte,
and to break off a transfer from another thread. It also starts in a fraction of the time that httpx takes.
"""

import base64
import hashlib
import http.client
import ipaddress
import ssl
from functools import cache
from urllib.parse import SplitResult, unquote, urlsplit

from device_runtime.errors import EdgeError
from device_runtime.protocol.link import JoinLink

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 60.0


def is_loopback(link: JoinLink) -> bool:
    name = address_of(link.base, "the join link").hostname or ""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.rstrip(".").rpartition(".")[2] == "localhost"


def address_of(url: str, origin: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if not parts.hostname or not url.isprintable() or not parts.path.isascii() or parts.port == 0:
            raise ValueError
        parts.hostname.encode("idna")
    except ValueError:
        raise EdgeError(f"{origin} has no valid host, port and path; correct it, or copy it again") from None
    return parts


def dial(link: JoinLink) -> http.client.HTTPConnection:
    """Raises OSError or HTTPException if trying again may help, and EdgeError if the host is not who it should be."""
    connection = _route(link)
    connection.auto_open = False  # It would reconnect by itself, past the check of the pin.
    try:
        connection.connect()
        if link.certificate and _fingerprint(connection) != link.certificate:
            raise EdgeError(
                f"the certificate of {link.base} is not the one in the join link, so nothing was sent; "
                "get a fresh link from the host's operator"
            )
    except ssl.SSLCertVerificationError as error:
        raise EdgeError(
            f"this system does not trust the certificate of {link.base} ({error.verify_message}), so nothing was "
            "sent; check that the link is whole, or name the issuer's certificate in SSL_CERT_FILE"
        ) from None
    except BaseException:
        connection.close()
        raise
    connection.sock.settimeout(SILENCE_SECONDS)
    return connection


def _route(link: JoinLink) -> http.client.HTTPConnection:
    """Only TLS goes through a proxy, which would otherwise read the credential."""
    host = address_of(link.base, "the join link")
    name, port = str(host.hostname), host.port or (443 if host.scheme == "https" else 80)
    if host.scheme == "http":
        return http.client.HTTPConnection(name, port, timeout=CONNECT_SECONDS)
    trust = _trust(is_pinned=link.certificate is not None)
    if is_loopback(link) or not (proxy := _proxy_for(name)):
        return http.client.HTTPSConnection(name, port, timeout=CONNECT_SECONDS, context=trust)
    tunnel = http.client.HTTPSConnection(str(proxy.hostname), proxy.port or 80, timeout=CONNECT_SECONDS, context=trust)
    login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
    tunnel.set_tunnel(name, port, {"Proxy-Authorization": f"Basic {login}"} if proxy.username else None)
    return tunnel


def _proxy_for(name: str) -> SplitResult | None:
    from urllib.request import getproxies, proxy_bypass

    if not (url := getproxies().get("https")) or proxy_bypass(name):
        return None
    return address_of(url if "://" in url else f"http://{url}", "HTTPS_PROXY")


@cache
def _trust(*, is_pinned: bool) -> ssl.SSLContext:
    if not is_pinned:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # The pin takes the place of both an issuer and a name.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _fingerprint(connection: http.client.HTTPConnection) -> str | None:
    if not isinstance(connection.sock, ssl.SSLSocket):
        return None
    return hashlib.sha256(connection.sock.getpeercert(binary_form=True) or b"").hexdigest()
