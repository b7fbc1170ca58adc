"""One device's side of the protocol, a step at a time. Real and emulated devices both run this.

Whenever it is killed, and whatever the network loses:

- its credential is stored before the host hears of it, so it enrols once;
- an answer, its privacy charge and the tensors that it keeps are stored together before a byte of it leaves;
- only those bytes are ever sent as that ticket's update, so no ticket is noised or charged twice;
- an update that is for a secure sum is stored as such, and leaves only under a mask;
- that it has helped to open a version's sum is stored before a share leaves, and it enters no other of that version.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from device_runtime.bundle.eligibility import Attributes, unmet_condition
from device_runtime.bundle.manifest import Manifest
from device_runtime.client.host import HostBusy, HostClient, HostRefusal, ProxyRefusal, cannot_get_through
from device_runtime.client.runtime import JobRuntime
from device_runtime.client.state import CachedModel, Membership, Outgoing, StateStore, job_key, listed_job_key
from device_runtime.client.transport import HostUnavailable
from device_runtime.client.uploader import Uploader
from device_runtime.client.waiting import AbortSignal, Outage, Step, bounded
from device_runtime.errors import ResourceError, TemporaryError
from device_runtime.failures import Aborted, Failure, stop_if_aborted
from device_runtime.files import sha256_of
from device_runtime.interfaces import DataSource
from device_runtime.pipeline.readiness import Idle
from device_runtime.pipeline.state import DeviceState
from device_runtime.privacy.ledger import Ledger
from device_runtime.privacy.policy import ANY_TERMS, admit_ledger, admit_ledger_above
from device_runtime.protocol.link import IdleReason, JoinLink
from device_runtime.protocol.messages import (
    Blob,
    Cause,
    CheckInResponse,
    EnrolmentResponse,
    Report,
    Task,
    context_of,
    upload_in_parts,
)
from device_runtime.randomness import Randomness
from device_runtime.tensors import Tensors

PAUSE_SECONDS = 1.0
AFTER_END_SECONDS = 15.0
"""How long a device that has heard of the job's end looks for the host, which may be back with more rounds."""

MAX_REFUSALS = 10
"""How many refusals by a proxy, in a row, end the run."""

MAX_LOST_UPLOADS = 5
"""After this many lost uploads in a row, the device checks that the host answers small requests.

If it does, as many again end the run.
"""

_log = logging.getLogger(__name__)


class DeviceLoop:
    """One device in one job: it enrols, checks in, trains and uploads."""

    def __init__(
        self,
        link: JoinLink,
        store: StateStore,
        runtime: JobRuntime,
        examples: Callable[[Manifest], DataSource | None],
        signal: AbortSignal,
        randomness: Callable[[Task], Randomness] = lambda _: Randomness(),
        *,
        keeps_model: bool = False,
        attributes: Callable[[], Attributes] = dict,
        store_generation: Callable[[], str | None] = lambda: None,
        is_emulated: bool = False,
        population: JoinLink | None = None,
    ) -> None:
        """`attributes` and `examples` are asked before each check-in. With no examples ready, it takes no task.

        `store_generation` changes when the owner clears the examples. A device that `is_emulated` has no attributes,
        and is taken to meet any condition on them. `population` is the link that listed the job, if one did.
        """
        self._attributes, self._store_generation, self._is_emulated = attributes, store_generation, is_emulated
        self._store, self._runtime, self._examples, self._signal = store, runtime, examples, signal
        self._link, self._randomness, self._keeps_model = link, randomness, keeps_model
        self._job = listed_job_key(population, link.id) if population else job_key(link)
        self._log_prefix = f"Job {link.id}: " if population else ""
        self._outage: Outage | None = None
        self._lost_uploads = 0
        self._is_enrolled = self._is_loaded = self._is_host_paused = False
        self.stopped: str | None = None
        """Why the host ended the job early, if it has said."""
        self.last_failure: str | None = None
        """Why the latest task failed, if it did. The host is never sent this text."""
        self.idle: Idle | None = None
        """Why the device takes no training task for now, if it is ineligible or has nothing to train on."""
        self.counts: Counter[str] = Counter()
        """The numbers of `updates` accepted, tasks `failed`, answers that came too `late`, and `bytes_up`."""
        self._uploader = Uploader(store, self._job, self.counts)

    @property
    def name(self) -> str | None:
        """The id by which the host's operator knows the device, once it has enrolled."""
        membership = self._store.memory.jobs.get(self._job)
        return membership.welcome.device if membership and membership.welcome else None

    @property
    def why_idle(self) -> str | None:
        return self.idle.text if self.idle else None

    @property
    def needed(self) -> set[str]:
        """The hashes of the files that the job is working with."""
        return self._runtime.needed

    @property
    def ledger(self) -> Ledger:
        return self._store.memory.device.ledger

    @property
    def privacy(self) -> dict[str, float] | None:
        """The `epsilon` that the device has ever spent, at this job's `delta`. It may be infinite."""
        if not (terms := self._runtime.privacy):
            return None
        return {"epsilon": self.ledger.epsilon(terms.delta), "delta": terms.delta}

    def step(self, host: HostClient) -> Step:
        """Do all that can be done without waiting, up to one task. What no retry can mend raises EdgeError."""
        host.current_session = lambda: self._membership.session
        try:
            stop_if_aborted(self._signal)
            step = self._advance(host)
        except Aborted:
            return Step("aborted") if self._signal.is_aborted else Step("paused", PAUSE_SECONDS)
        except HostUnavailable as error:
            return self._retry(error)
        self._outage = None
        return step

    @property
    def _membership(self) -> Membership:
        return self._store.memory.jobs[self._job]

    def _advance(self, host: HostClient) -> Step:
        if self._job not in self._store.memory.jobs:
            self._store.save(self._store.memory.with_job(self._job, Membership(credential=secrets.token_urlsafe(32))))
        try:
            if (outgoing := self._membership.outgoing) and outgoing.status == "pending":
                if outgoing.context and not self._is_enrolled:  # The terms of the sum are in the signed bundle.
                    self._join(host)
                return self._send(host)
            self._forget_if_cleared()
            if not self._is_enrolled:
                self._join(host)
            return self._ask_for_work(host)
        except HostRefusal as refusal:
            if refusal.code == "unknown_blob" and self._is_enrolled:  # The version went with the expired task.
                raise HostUnavailable("the task's weights are gone") from None
            if refusal.code == "bad_token" and self._membership.welcome:  # The host was restored from a backup.
                self._is_enrolled = False
                self._uploader.settle("settled", welcome=None)
                raise HostUnavailable("it no longer knows this device, which will enrol again") from None
            raise

    def _forget_if_cleared(self) -> None:
        self._store.forget_if_cleared(self._job, self._store_generation())

    def _join(self, host: HostClient) -> None:
        """Enrol, and check the job's terms against the device's policy. Its detached files are not fetched yet."""
        welcome = self._enrol(host)
        self._store.amend(self._job, welcome=welcome, session=self._membership.session.restarted())
        device = self._store.memory.device
        policy = device.policy or ANY_TERMS
        download = partial(host.download, self._membership.credential)
        manifest = self._runtime.inspect(self._runtime.choose(welcome), download, policy)
        admit_ledger(policy, device.ledger)
        for floor in self._runtime.floors:
            admit_ledger_above(floor, device.ledger)
        self._uploader.secure_manifest = manifest if manifest.privacy and manifest.privacy.secure_aggregation else None
        self._is_enrolled, self._is_loaded = True, False
        _log.info("%sJoined %r as device %s", self._log_prefix, manifest.name, welcome.device)
        if _log.isEnabledFor(logging.INFO):
            for line in self._runtime.disclosure.lines():
                _log.info("%s", line)
            if self.ledger.unprotected and self._runtime.privacy:
                _log.info("This state folder has made answers with no ε before, so its lifetime ε has no bound")

    def _enrol(self, host: HostClient) -> EnrolmentResponse:
        """Enrol at every start, since the bundle may have changed. An enrolled device outlasts a rotated link."""
        try:
            return host.enrol(self._runtime.enrolment(self._membership.credential))
        except HostRefusal as refusal:
            if refusal.code == "bad_token" and self._membership.welcome:
                return self._membership.welcome
            raise

    def _ask_for_work(self, host: HostClient) -> Step:
        data, idle = None, self._unmet_condition()
        if not idle:
            self._load(host)
            data = self._examples(self._runtime.model.manifest)
            stop_if_aborted(self._signal)
            if data is None:
                return Step("waiting", PAUSE_SECONDS)
            idle = self._runtime.why_idle(data)
            self._runtime.run_self_test()  # This follows the reading of data, or their peaks of memory would add up.
        self._note_idle(idle)
        response = self._check_in(host)
        self.stopped = response.stopped
        if response.status in ("retired", "finished"):
            self._store.amend(self._job, is_over=True, outgoing=None)
            if self._keeps_model:
                self._fetch_newest(host)
            return Step(response.status)
        if self._membership.is_over:
            self._store.amend(self._job, is_over=False)
        if response.paused and not self._is_host_paused:
            _log.info("The host has paused the job")
        self._is_host_paused = response.paused
        is_ineligible = idle is not None and idle.reason == "ineligible"
        if response.task is None or response.weights is None or data is None or is_ineligible:
            return Step("waiting", max(bounded(response.retry_after), PAUSE_SECONDS if idle else 0))
        outgoing = self._membership.outgoing
        if outgoing is None or outgoing.ticket != response.task.ticket:
            self._answer(host, response.task, response.weights, data)
        return self._send(host)

    def _load(self, host: HostClient) -> None:
        if not self._is_loaded:
            if not self._is_emulated:
                self._require_room(host)
            self._runtime.load(partial(host.download, self._membership.credential))
            self._is_loaded = True

    def _require_room(self, host: HostClient) -> None:
        """Refuse a job that does not fit, and tell the host which resource is short, but not by how much."""
        try:
            self._runtime.require_room()
        except ResourceError as error:
            reason: IdleReason = "too_little_memory" if error.resource == "memory" else "too_little_disk"
            with suppress(HostRefusal, HostUnavailable):
                host.stand_by(self._membership.credential, reason)
            raise

    def _unmet_condition(self) -> Idle | None:
        eligibility = self._runtime.model.manifest.eligibility
        text = None if self._is_emulated else unmet_condition(eligibility, self._attributes())
        return Idle("ineligible", text) if text else None

    def _note_idle(self, idle: Idle | None) -> None:
        """Log a reason when it first arises. The count or the attribute in its text may change at every step."""
        was, self.idle = self.idle, idle
        if self._is_emulated or (was and was.reason) == (idle and idle.reason):
            return
        if idle:
            _log.warning(
                "%staking no training task, and looking again until the job ends: %s", self._log_prefix, idle.text
            )
        else:
            _log.info("%sThis device can now train, and asks for work", self._log_prefix)

    def _check_in(self, host: HostClient) -> CheckInResponse:
        """Check in, or stand by if the device is idle. A host of the first release knows only checking in."""
        if self.idle:
            try:
                return host.stand_by(self._membership.credential, self.idle.reason)
            except HostRefusal as refusal:
                if refusal.code != "unknown_route" or self.idle.reason == "ineligible":
                    raise
        return host.check_in(self._membership.credential, self._membership.last_ticket)

    def _send(self, host: HostClient) -> Step:
        """Send the stored answer, and give up on a proxy that hangs up on every upload.

        Only a smaller request tells such a proxy from a host that is away.
        """
        self._forget_if_cleared()
        outgoing = self._membership.outgoing
        assert outgoing
        try:
            step = self._uploader.send(host, outgoing)
        except (ProxyRefusal, HostBusy):
            self._lost_uploads = 0
            raise
        except HostUnavailable as error:
            if self._lost_uploads < MAX_LOST_UPLOADS or self._is_reachable(host):
                self._lost_uploads += 1
            if self._lost_uploads < 2 * MAX_LOST_UPLOADS:
                raise
            self._lost_uploads = 0
            reason = f"the host answers small requests, but uploads are lost ({error})"
            raise cannot_get_through(self._link, reason, TemporaryError) from None
        self._lost_uploads = 0
        return step

    def _is_reachable(self, host: HostClient) -> bool:
        try:
            with suppress(HostRefusal):
                host.enrol(self._runtime.enrolment(self._membership.credential))
        except HostUnavailable:
            self._lost_uploads = MAX_LOST_UPLOADS
            return False
        return True

    def _fetch(self, host: HostClient, version: int, blob: Blob, *, is_newest: bool = True) -> Tensors:
        credential = self._membership.credential
        weights = self._runtime.weights(blob, partial(host.download, credential), partial(host.patch, credential))
        if self._keeps_model and is_newest:
            parts = self._runtime.parts
            cached = CachedModel(version=version, bundle=parts.bundle, detached=parts.detached, weights=blob)
            self._store.amend(self._job, cached_model=cached)
        return weights

    def _fetch_newest(self, host: HostClient) -> None:
        self._load(host)
        newest = host.newest(self._membership.credential)
        self._fetch(host, newest.version, newest.weights)
        with suppress(HostUnavailable):  # This only tells the host that it need not wait.
            self._check_in(host)

    def _answer(self, host: HostClient, task: Task, blob: Blob, data: DataSource) -> None:
        """Run a task, and store its answer together with its privacy charge."""
        if self._uploader.has_unmasked(task.version):  # To train would spend privacy on an update that may not leave.
            cause = Cause.ALREADY_UNMASKED
            self._note(Failure(cause, cause.words))
            report = Report(ticket=task.ticket, outcome="failed", error=cause)
            self._store_answer(report, {}, self._store.state(self._job))
            return
        weights = self._fetch(host, task.version, blob, is_newest=task.kind == "train")
        randomness, before = self._randomness(task), self._store.state(self._job)
        self.last_failure, updates = None, self._membership.updates
        with self._runtime.pipeline() as pipeline:
            report, update, state = pipeline.run(
                task, weights, data, before, randomness, self._signal, updates=updates, on_failure=self._note
            )
        if report.outcome == "aborted":
            stop_if_aborted(self._signal)  # Nothing is reported, so the device keeps the task if it is soon back.
        if not self._runtime.privacy and report.outcome in ("done", "failed"):
            state = state.replace(ledger=state.ledger.expose())
        is_secure = self._uploader.secure_manifest and report.outcome == "done"
        context = context_of(self._link.id, task.version, blob.sha256) if is_secure else None
        self._store_answer(report, update, state, context)
        is_hidden = self.last_failure and report.outcome == "done"
        outcome = "failed, so its private update holds no training" if is_hidden else report.outcome
        kind = "" if task.kind == "train" else "evaluation "
        _log.info("%sVersion %d: %s%s", self._log_prefix, task.version, kind, outcome)

    def _store_answer(self, report: Report, update: Tensors, state: DeviceState, context: str | None = None) -> None:
        body = upload_in_parts(report, update)
        outgoing = Outgoing(ticket=report.ticket, sha256=sha256_of(body), context=context)
        counted = bool(self._membership.counted or self._runtime.privacy or self._runtime.model.manifest.privacy)
        self._store.answer(self._job, outgoing, body, state, counted=counted)
        self.counts["failed"] += report.outcome in ("failed", "aborted")

    def _note(self, failure: Failure) -> None:
        self.last_failure = failure.text
        _log.warning("%sa task failed: %s", self._log_prefix, failure.text)

    def _retry(self, error: HostUnavailable) -> Step:
        """Return how long to wait after a step that did not reach the host, or raise if there is no point."""
        if (outage := self._outage) is None:
            self._outage = outage = Outage.of(self._link)
            _log.info("Waiting for %s: %s", self._link.base, error)
        if self._membership.is_over and outage.seconds >= AFTER_END_SECONDS:
            return Step("finished")
        outage.refusals = outage.refusals + 1 if isinstance(error, ProxyRefusal) else 0
        if outage.refusals >= MAX_REFUSALS:
            # A firewall or a maintenance page may answer so for a while, and a supervisor should outlast that.
            raise cannot_get_through(self._link, error, TemporaryError) from None
        if lasted := outage.reminder():
            _log.warning(
                "still waiting for %s after %s (%s). If its job is over or it has moved, stop this device, "
                "and ask the host's operator for the current link",
                self._link.base,
                lasted,
                error,
            )
        return Step("away", outage.backoff() if error.retry_after is None else bounded(error.retry_after))
