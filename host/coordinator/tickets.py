"""Tickets that carry their own proof, so that an old one can be told from an invented one without keeping either."""

import hashlib
import hmac
import re

_TICKET = re.compile(r"([0-9]{1,18})\.([0-9]{1,24})\.[0-9a-f]{32}")


class Tickets:
    def __init__(self, secret: bytes) -> None:
        """The `secret`, of up to 64 bytes, is what binds a ticket to its job."""
        self._secret = secret

    def issue(self, device: str, version: int, serial: int) -> str:
        claim = f"{version}.{serial}"
        seal = hashlib.blake2b(f"{claim}.{device!a}".encode(), key=self._secret, digest_size=16)
        return f"{claim}.{seal.hexdigest()}"

    def version_of(self, ticket: str, device: str) -> int | None:
        """The version that `ticket` was issued for, or None if it was never issued to `device`."""
        if not (match := _TICKET.fullmatch(ticket)):
            return None
        version, serial = map(int, match.groups())
        return version if hmac.compare_digest(ticket, self.issue(device, version, serial)) else None
