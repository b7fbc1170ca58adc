"""How a device addresses its host: the join link, the routes beneath it, and the session that its requests show.

Every request carries `Authorization: Bearer ...`. An enrolment has the link's token there, and the rest have the
device's own credential. Every request is safe to repeat.
"""

import base64
import ipaddress
import re
import secrets
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple, Self
from urllib.parse import SplitResult, urlsplit

from device_runtime.bundle.signers import Signers
from device_runtime.errors import EdgeError
from device_runtime.files import read_text
from device_runtime.privacy.policy import PrivacyPolicy

POPULATION_PREFIX = "p-"
"""How a population's id begins. A job's id is all hex."""

_LINK = re.compile(
    r"(?P<base>https?://[^\s/?#@]+(?:/[^\s?#]*)?)/join/(?P<id>[\w-]{1,64})"
    r"#(?P<token>[\w-]{16,128})(?:~(?P<floor>[\w-]{1,1000}))?"
    r"\.(?P<signer>[0-9a-f]{64})(?:\.(?P<certificate>[0-9a-f]{64}))?",
    re.ASCII,
)

# A link that was copied in part must not be quoted in a message as the name of a missing file.
_LIKE_A_LINK = re.compile(r"://|/join/[\w-]+#|\.[0-9a-f]{64}|^\s*$")


@dataclass(frozen=True)
class JoinLink:
    """All that a device needs to find a job or a population, enrol in it, and know that it is the right one.

    It is written `BASE/join/ID#TOKEN[~FLOOR].SIGNER[.CERTIFICATE]`. A browser never sends what follows `#`, and a shell
    needs no quotes around it. The floor comes before the signer, so that no link which is cut short loses only that.
    """

    base: str
    id: str
    token: str = field(repr=False)
    signer: str
    """The fingerprint of the key that signs the bundles, or that did when a population began."""
    certificate: str | None = None
    """The SHA-256 of the host's self-signed certificate, in DER, which is then the only one to trust."""
    floor: PrivacyPolicy | None = None
    """The least privacy that a population's jobs may have. It is written as JSON in URL-safe base64."""

    @classmethod
    def parse(cls, text: str) -> Self:
        broken = EdgeError("that is not a whole join link; copy all of the one line in the host's join.txt")
        if not (match := _LINK.fullmatch(text.strip("\ufeff \t\r\n\"'<>"))):
            raise broken
        try:
            written = base64.urlsafe_b64decode(f"{match['floor'] or ''}==").decode()
            floor = PrivacyPolicy.parse(written) if match["floor"] else None
        except (EdgeError, ValueError):
            raise broken from None
        return cls(match["base"], match["id"], match["token"], match["signer"], match["certificate"], floor)

    @classmethod
    def read(cls, source: str | PathLike[str]) -> Self:
        """Read the link from a file, or take `source` as the link itself. A file keeps it out of `ps`."""
        if isinstance(source, str) and _LIKE_A_LINK.search(source):
            return cls.parse(source)
        text = read_text(Path(source), 1, EdgeError)
        try:
            return cls.parse(text)
        except EdgeError:
            raise EdgeError(f"{source} does not hold a whole join link; copy the host's join.txt again") from None

    @property
    def is_of_population(self) -> bool:
        return self.id.startswith(POPULATION_PREFIX)

    @property
    def signers(self) -> Signers:
        return Signers(self.signer)

    @property
    def address(self) -> SplitResult:
        return split_url(self.base, "the join link")

    @property
    def is_loopback(self) -> bool:
        name = self.address.hostname or ""
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return name.rstrip(".").rpartition(".")[2] == "localhost"

    def text(self) -> str:
        """Return the whole link. This is not `__str__`, so that the token reaches no log by accident."""
        floor = f"~{base64.urlsafe_b64encode(self.floor.text().encode()).decode().rstrip('=')}" if self.floor else ""
        pins = ".".join(filter(None, (self.signer, self.certificate)))
        return f"{self.base}/join/{self.id}#{self.token}{floor}.{pins}"


def split_url(url: str, origin: str) -> SplitResult:
    """Split a URL that can be connected to, or raise an EdgeError that names its `origin`."""
    try:
        parts = urlsplit(url)
        if not parts.hostname or not url.isprintable() or not parts.path.isascii() or parts.port == 0:
            raise ValueError
        parts.hostname.encode("idna")
    except ValueError:
        raise EdgeError(f"{origin} has no valid host, port and path; correct it, or copy it again") from None
    return parts


PROTOCOL = 1
JOB = f"/v{PROTOCOL}/jobs/{{job}}"
ENROL = f"{JOB}/devices"
"""POST an `Enrolment`, for an `EnrolmentResponse`."""

CHECK_IN = f"{JOB}/check-in"
"""POST with no body, for a `CheckInResponse`."""

STAND_BY = f"{JOB}/stand-by/{{reason}}"
"""POST with no body, for a `CheckInResponse`, in place of checking in. The device takes no training task for now."""

IdleReason = Literal["ineligible", "too_few_examples", "no_labels", "too_little_memory", "too_little_disk"]
"""Why a device stands by."""

TAKES_NO_TASK: tuple[IdleReason, ...] = "ineligible", "too_little_memory", "too_little_disk"
"""The reasons that keep a device out of a job altogether. With any other, it may still be asked to evaluate."""

NEWEST = f"{JOB}/newest"
"""GET the latest `Version`, to keep. A host whose job is over then waits for the device to check in once more."""

BLOB = f"{JOB}/blobs/{{sha256}}"
"""GET the bundle or a version's weights, whole or by `Range`."""

PATCH = f"{BLOB}/since/{{held}}"
"""GET a patch from the weights with the hash `held` to a version's. On any refusal, get the whole blob instead."""

UPLOAD = f"{JOB}/reports/{{ticket}}"
"""PUT the bytes of `pack_upload`, for an `Acknowledgement`."""

LEAVE = f"{JOB}/leave"
"""POST with no body, for a `LeaveResponse`. Any task is given back, and the device must enrol again to return."""

SECAGG = f"{JOB}/sums/{{ticket}}/{{alias}}"
"""GET a `SecAggResponse`. In a job with a secure sum, this route and the next take the place of `UPLOAD`."""

SECAGG_STAGE = f"{SECAGG}/{{stage}}"
"""PUT the answer to a stage of the secure sum, for a `SecAggResponse`."""

SESSION_HEADER = "Edge-Session"
TICKET_HEADER = "Edge-Ticket"
"""A check-in shows the latest ticket that the device answered. A host that never issued it is an older copy."""

_SESSION = re.compile(r"([0-9]{1,15})\.([0-9]{1,15})\.([0-9]{1,15})")
_NONCE_BITS = 48


class Session(NamedTuple):
    """The counts by which a host notices that a device's state, and so its credential, has been copied.

    A device stores a session before it sends it, and the counts only rise. So whatever is lost or killed, one state
    folder never sends a session that is behind an earlier one, whereas one of two copies soon does.
    """

    starts: int = 0
    """How many times the device has started on this job."""
    nonce: int = 0
    """A random number that is drawn at each start."""
    answers: int = 0
    """How many of the job's tasks the device has answered."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        return cls(*map(int, match.groups())) if (match := _SESSION.fullmatch(text)) else None

    def text(self) -> str:
        return ".".join(map(str, self))

    def restarted(self) -> Self:
        return self._replace(starts=self.starts + 1, nonce=secrets.randbits(_NONCE_BITS))

    def answered(self) -> Self:
        return self._replace(answers=self.answers + 1)

    def follows(self, last: "Session") -> bool:
        """Whether the state that sent `last` could have become the one that sends this."""
        is_same_start = (self.starts, self.nonce) == (last.starts, last.nonce)
        return (is_same_start or self.starts > last.starts) and self.answers >= last.answers
