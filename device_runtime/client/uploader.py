"""Getting a stored answer to the host, as it is or within a secure sum, and storing what became of it.

- Nothing here can train, so whatever the host says, no ticket gets a second update.
- A device that has helped to open a secure sum of a version enters no other sum of that version.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Callable
from typing import Any

from device_runtime.bundle.manifest import Manifest
from device_runtime.client.host import HostClient, HostRefusal
from device_runtime.client.state import Membership, Outgoing, StateStore, Status, Unmasked
from device_runtime.client.waiting import Step, bounded
from device_runtime.privacy.secagg.client import SecAggClient, UnsafeRequest
from device_runtime.privacy.secagg.messages import Stage
from device_runtime.protocol.messages import (
    Cause,
    Report,
    SecAggEntry,
    SecAggResponse,
    pack_upload,
    unpack_upload,
    version_in,
)
from device_runtime.randomness import Randomness

_TOO_LATE = ("stale_ticket", "unknown_ticket")
_BAD_ANSWER = ("bad_update", "bad_request", "too_large")
_UNANSWERABLE_SECONDS = 1.0
_AFTER_UNSAFE_REQUEST_SECONDS = 5.0
"""How long a device keeps away from a host whose request might have exposed its update."""

_log = logging.getLogger(__name__)


class Uploader:
    """Sends one job's answers."""

    def __init__(self, store: StateStore, job: str, counts: Counter[str]) -> None:
        self._store, self._job, self._counts = store, job, counts
        self._attempt: SecAggAttempt | None = None
        self.secure_manifest: Manifest | None = None
        """The job's manifest, once it is known that the job asks for secure sums."""

    def send(self, host: HostClient, outgoing: Outgoing) -> Step:
        """Take the answer as far as it can go without waiting."""
        if attempt := self._attempt_for(outgoing):
            return self._contribute(host, attempt)
        has_unmasked = outgoing.context is not None and self.has_unmasked(version_in(outgoing.context))
        if has_unmasked and outgoing.status != "rejected" and (step := self._await_outcome(host, outgoing)):
            return step
        cause = Cause.ALREADY_UNMASKED if has_unmasked else Cause.ANSWER_LOST
        stored = None if outgoing.status == "rejected" or outgoing.context else self._store.body(outgoing)
        # If the stored answer is unusable, report a failure. Training again would be a second release of the data.
        body = stored or pack_upload(Report(ticket=outgoing.ticket, outcome="failed", error=cause), {})
        try:
            acknowledgement = host.upload(self._membership.credential, outgoing.ticket, body)
        except HostRefusal as refusal:
            return self._give_up(refusal, has_answer=stored is not None)
        self._counts["bytes_up"] += len(body)
        status: Status = "settled" if stored else "rejected"
        if acknowledgement.status == "accepted":
            self._count_update(status)
        else:
            self.settle(status)
        return Step("reported", bounded(acknowledgement.retry_after))

    def has_unmasked(self, version: int) -> bool:
        """Whether the device has helped to open a secure sum of this version, or of a later one."""
        return (unmasked := self._membership.unmasked) is not None and version <= unmasked.version

    def settle(self, status: Status, **changes: Any) -> None:
        """Store what became of the answer, together with these `changes` to the Membership."""
        outgoing = self._membership.outgoing
        self._store.amend(self._job, outgoing=outgoing and outgoing.replace(status=status), **changes)

    @property
    def _membership(self) -> Membership:
        return self._store.memory.jobs[self._job]

    def _attempt_for(self, outgoing: Outgoing) -> "SecAggAttempt | None":
        """Return the attempt under way or a new one, or None unless this is an intact update for a secure sum."""
        if not (outgoing.context and self.secure_manifest) or outgoing.status == "rejected":
            return None
        if self._attempt is None or self._attempt.ticket != outgoing.ticket:
            version = version_in(outgoing.context)
            body = None if self.has_unmasked(version) else self._store.body(outgoing)

            def remember(alias: str) -> None:
                self._store.amend(self._job, unmasked=Unmasked(version=version, ticket=outgoing.ticket, alias=alias))

            self._attempt = SecAggAttempt(self.secure_manifest, outgoing.context, body, remember) if body else None
        return self._attempt

    def _await_outcome(self, host: HostClient, outgoing: Outgoing) -> Step | None:
        """Ask about a sum that the device helped to open before it restarted. None means that it should enter again."""
        if (unmasked := self._membership.unmasked) is None or unmasked.ticket != outgoing.ticket:
            return None
        try:
            response = host.secagg_exchange(self._membership.credential, outgoing.ticket, unmasked.alias, None)
        except HostRefusal as refusal:
            return self._give_up(refusal, has_answer=True)
        if response.status == "answer":
            return Step("waiting", _UNANSWERABLE_SECONDS)
        return None if response.status == "again" else self._step_after(response)

    def _contribute(self, host: HostClient, attempt: "SecAggAttempt") -> Step:
        try:
            response = attempt.advance(host, self._membership.credential)
        except HostRefusal as refusal:
            self._attempt = None
            return self._give_up(refusal, has_answer=True)
        if response.status != "wait":
            self._attempt = None
            self._counts["bytes_up"] += attempt.bytes_up
        return self._step_after(response)

    def _step_after(self, response: SecAggResponse) -> Step:
        if response.status != "accepted":
            return Step("waiting", bounded(response.retry_after))
        self._count_update("settled")
        return Step("reported", bounded(response.retry_after))

    def _count_update(self, status: Status) -> None:
        """Count an accepted update. One that the host asks for again, and accepts again, is still one turn."""
        outgoing = self._membership.outgoing
        is_new = outgoing is not None and outgoing.status == "pending"
        self.settle(status, updates=self._membership.updates + is_new)
        self._counts["updates"] += 1

    def _give_up(self, refusal: HostRefusal, *, has_answer: bool) -> Step:
        """Give up the ticket. A refusal that concerns neither the ticket nor its answer is raised."""
        if refusal.code in _TOO_LATE:
            self._counts["late"] += 1
            self.settle("settled")
        elif refusal.code in _BAD_ANSWER and has_answer:
            _log.warning("%s", refusal)
            self._counts["failed"] += 1
            self.settle("rejected")
        else:
            raise refusal
        return Step("waiting", bounded(0))


class SecAggAttempt:
    """A device's side of one attempt at a secure sum, over the network.

    The secrets are in this object and nowhere else, so a device that restarts has dropped out. Each stage's answer is
    made once, and those bytes are resent until the host has them. The last is resent only if the host asks for it
    again, since after an abort it would open a sum that no version will hold.
    """

    def __init__(
        self,
        manifest: Manifest,
        context: str,
        body: bytes | memoryview,
        on_unmask: Callable[[str], None] = lambda alias: None,
    ) -> None:
        """`body` is the upload that a job without a secure sum would have been sent.

        `on_unmask` is given the attempt's alias before any share leaves.
        """
        assert manifest.privacy and manifest.privacy.secure_aggregation
        report, self._update = unpack_upload(body)
        self.ticket, self._alias = report.ticket, secrets.token_hex(16)
        self._encoding = manifest.fixed_point
        # The keys are never seeded, even in an emulated device: each attempt needs keys of its own.
        self._client = SecAggClient(manifest.privacy.secure_aggregation, context, Randomness())
        entry = SecAggEntry(keys=self._client.keys, report=report)
        self._unsent: tuple[Stage, bytes] | None = "keys", entry.model_dump_json(exclude_defaults=True).encode()
        self._withheld: tuple[Stage, bytes] | None = None
        self._on_unmask = on_unmask
        self.bytes_up = 0

    def advance(self, host: HostClient, credential: str) -> SecAggResponse:
        """Answer all that the host asks. The attempt is over unless the response's status is `wait`."""
        while True:
            if (answer := self._unsent) and answer[0] == "unmask":
                self._unsent, self._withheld = None, answer
            response = host.secagg_exchange(credential, self.ticket, self._alias, answer)
            if answer:
                self.bytes_up += len(answer[1])
                self._unsent = self._withheld = None
            if response.status != "answer":
                return response
            try:
                self._unsent = self._answer(response)
            except UnsafeRequest as error:
                _log.warning("Left a secure sum, which might have exposed this device's update: %s", error)
                return SecAggResponse(status="again", retry_after=_AFTER_UNSAFE_REQUEST_SECONDS)

    def _answer(self, response: SecAggResponse) -> tuple[Stage, bytes]:
        if response.roster:
            return "shares", self._client.share(response.roster).model_dump_json().encode()
        if response.inbox:
            return "upload", self._client.upload(response.inbox, self._encoding.encode(self._update)).tobytes()
        if response.survivors:
            if self._withheld:
                return self._withheld
            revealed = self._client.reveal(response.survivors)
            self._on_unmask(self._alias)
            return "unmask", revealed.model_dump_json().encode()
        raise UnsafeRequest("the host wants an answer, and has asked nothing")
