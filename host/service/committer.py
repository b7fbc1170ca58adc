"""The one task that adds to a served job's sum and writes to its disk. This is where an upload becomes durable.

That an update counts exactly once rests on the order of the steps in `Committer._turn`:

1. Carry out an operator's rollback or change of settings, if one is waiting. Then fold the uploads that are waiting
   into the round's total, one at a time.
2. Close the round if it is ready, and write the next version's weights and server state.
3. Commit a snapshot of the job's state, with the sum. Until then nobody can fetch the new version, so its noise may be
   drawn again.
4. Only now answer those uploads, and whoever else was waiting for the disk.

What arrives meanwhile waits for the next turn, so the slower the disk, the more each commit carries. Nothing is folded
during a commit, so the sum needs no copy. If any step fails, or damage has taken a file for good, everybody who has had
no answer gets a 503, and the state is read again from the disk.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from device_runtime.config.plugins import PluginFailed
from device_runtime.errors import EdgeError
from device_runtime.protocol.messages import Blob, Report
from device_runtime.randomness import Randomness
from device_runtime.tensors import Array
from host import figures
from host.aggregation.robust import UpdateSpool
from host.aggregation.server_update import Diverged, ServerUpdate, Total, sums_in
from host.records import RoundRecord
from host.rounds.monitor import KeepsCollapsing
from host.rounds.private_scores import PooledScores
from host.rounds.run import RunSettings, StepResult
from host.rounds.steering import SettingsChange, Steering, Tuning, check_change
from host.service.errors import Refused
from host.service.intake import Intake
from host.service.logs import log
from host.service.results import OwnThread, Results
from host.service.state import ServedState
from host.service.status import UNDER_WAY, JobSettings
from host.service.uploads import UploadQueue, refuse
from host.store.interface import JobFailure, Outcome
from host.store.names import BeyondRepair, Damaged, UnreadableDatabase, explaining_faults
from host.store.recovery import Losses
from host.store.served import InMemory, ServedRun

RETRY_SECONDS = 0.5
MAX_DAMAGED_COMMITS = 5
"""Commits that may find the database damaged before the job gives up. Some damage shows only in a write."""

_REPAIRS_REMEMBERED = 20
_GATHERING = 4
"""While uploads keep coming, a turn goes on folding them for this many times as long as the last commit took."""


class OpenedSum(NamedTuple):
    """A secure sum that has been unmasked, with the reports of the devices in it."""

    reports: Mapping[str, Report]
    vector: Array


@dataclass
class Unmasking:
    """A secure sum in its last stage. It outlives a failed commit, since its version can have no other sum."""

    version: int
    survivors: Set[str]
    opened: OpenedSum | None = None


class _Order(NamedTuple):
    """Something that an operator has asked for, which must not fall in the middle of a fold or of a step."""

    carry_out: Callable[[], Awaitable[None]]
    reply: asyncio.Future[Outcome | None]


class Committer:
    """The owner of a job's `state`. Only `work` saves it, and a request waits for that in `durable` or `submit`."""

    def __init__(self, store: ServedRun, settings: JobSettings, results: Results) -> None:
        self._store, self._settings, self._results = store, settings, results
        manifest, job = store.bundle.manifest, settings.identity
        self._submitted = Tuning.of(job.federation, store.lr)
        self._settings_for = lru_cache(maxsize=1)(self._run_settings)
        self.intake = Intake(manifest, settings.pipeline.privacy)
        self.counts: Counter[str] = Counter()
        self._fault: EdgeError | None = None
        """What the last attempt at a version raised. It ends the job."""
        with explaining_faults(store.path):
            self.state = self._load()
        self.saved, self.saved_phase = self.state.progress, self.state.public_phase
        """The job's progress and phase at the last commit, which is all that may be revealed."""
        results.resume(self.state.federation)
        results.note_evaluations(self.state.run.evaluations.versions_in_use())
        results.epsilon = self.state.run.epsilon
        self.is_available = True
        self.is_over = asyncio.Event()
        self.commit_seconds = 0.0
        self.between_folds = asyncio.Lock()
        """The lock to hold while ending an assignment, whose update might otherwise be half added."""
        self.unmasking: Unmasking | None = None
        """The secure sum in its last stage. Once opened it makes a version in one turn, and never reaches the disk."""
        self._thread = OwnThread("edge-commit")
        self._uploads = UploadQueue(self.intake, self._thread)
        self._orders: deque[_Order] = deque()
        self._wake, self._is_stopping = asyncio.Event(), False
        self.repairs: deque[str] = deque(maxlen=_REPAIRS_REMEMBERED)
        self._is_damaged = False
        self._last_fault = ""
        self._damaged_commits = 0
        self._last_commit_seconds = 0.0

    @property
    def has_disk_fault(self) -> bool:
        """Whether a commit has failed, and none has worked since."""
        return bool(self._last_fault)

    @property
    def steering(self) -> Steering:
        """The settings that may change in mid-run, at the last commit."""
        return self.saved.steering or Steering.at(self._submitted)

    def require_available(self) -> None:
        if not self.is_available or self._is_stopping:
            raise _unavailable()

    def require_state(self) -> ServedState:
        """Return the state for a request that may change it. After an `await` it may be replaced, so ask again."""
        self.require_available()
        return self.state

    def is_being_unmasked(self, device: str) -> bool:
        """Whether a device's update is in a secure sum that is being opened, which cannot be made again without it."""
        return bool(self.unmasking and device in self.unmasking.survivors)

    def is_saving(self, device: str, ticket: str) -> bool:
        return (device, ticket) in self._uploads.saving

    def wake(self) -> None:
        self._wake.set()

    async def durable(self) -> None:
        """Wait until the disk has all that the state has now."""
        self.require_available()
        self._wake.set()
        await self._uploads.next_commit()

    async def submit(self, device: str, ticket: str, body: Path | bytes) -> Outcome | None:
        """Return an upload's outcome once that is on disk, or None if its assignment had already ended.

        If an earlier copy of the upload ended the assignment, that copy's outcome is on disk by then.
        """
        self.require_available()
        self._wake.set()
        return await self._uploads.add(device, ticket, body)

    async def roll_back(self, version: int) -> None:
        """Make a new version from the weights of one that is kept, and wait until it is on disk."""
        await self._order(partial(self._roll_back, version))

    async def change(self, change: SettingsChange) -> None:
        """Make all of a change of settings, or refuse all of it, and wait until it is on disk."""
        await self._order(partial(self._change, change))

    def retry(self) -> None:
        """Clear the job's failure. The caller must then wait until that is `durable`."""
        self.require_state().retry()
        self._fault = None

    async def scrub(self) -> None:
        """Check the files that the last commit named, one at a time between commits. The next turn mends any damage."""
        with suppress(OSError):  # A file that is out of reach is for a commit to complain of.
            for is_intact in self._store.checks():
                if self.is_available and not await self._thread.run(is_intact):
                    self._is_damaged = True
                    self._wake.set()
                    return

    def stop(self) -> None:
        """Take no more requests. `work` returns once it has saved those that it had taken, and the clock."""
        self._is_stopping = self.state.is_dirty = True
        self._wake.set()

    async def work(self) -> None:
        try:
            while True:
                self._wake.clear()
                try:
                    await self._turn()
                except BeyondRepair:
                    raise
                except (Diverged, PluginFailed) as error:
                    self._fault = error  # The state has closed a round that makes no version.
                    self._refuse_all()
                    continue
                except (EdgeError, OSError) as error:
                    await self._recover(error)
                if self._uploads.pending or self._orders:
                    continue
                has_work = self._uploads.waiting or self.state.is_dirty or self._is_damaged
                if self._is_stopping and not (self.is_available and has_work):
                    return
                await self._sleep()
        except Exception as error:
            cause = "its files are damaged beyond repair" if isinstance(error, Damaged) else "the host has a fault"
            self.saved = self.saved.replace(failure=JobFailure(cause=cause, message=str(error) or cause))
            self.saved_phase, self._last_fault = "failed", ""
            raise
        finally:
            self._refuse_all()
            self._thread.shutdown()

    async def _sleep(self) -> None:
        try:
            async with asyncio.timeout(self.state.seconds_to_deadline() if self.is_available else 0):
                await self._wake.wait()
        except TimeoutError:
            self.state.tick()

    async def _turn(self) -> None:
        """Fold, close, commit and answer, in that order."""
        if self._is_damaged:
            self._is_damaged, self.state.is_dirty = False, True
            if await self._thread.run(self._store.restore, self._in_memory()):
                self._refuse_all()  # Something is lost for good, and the state must go on without it.
        if not self.is_available:
            # The commit that failed may have reached the disk, so reload and commit again before writing any sum.
            self.state = await self._thread.run(self._load, self._in_memory())
        state, began = self.state, time.perf_counter()
        async with self.between_folds:
            if self._orders:
                await self._carry_out(self._orders[0])
                self._orders.popleft()  # Not sooner, so that it is refused with the rest if the disk fails.
            while self._uploads.pending and state.room:
                await self._uploads.fold(state)
                if time.perf_counter() - began > _GATHERING * self._last_commit_seconds:
                    break
        evaluated = await self._results.with_device_scores(state.close_evaluations())
        if total := self._settle_secure_sum(state) or state.close_if_ready():
            state.versions[state.run.version] = await self._advance(total)
        state.fail_if_hopeless()
        state.give_up_if_exhausted()
        state.drop_unfinished_sum()
        answering = len(self._uploads.waiting)
        if state.is_dirty or self._results.scored or evaluated:
            await self._commit(evaluated)
        self._uploads.release(answering)

    async def _order(self, carry_out: Callable[[], Awaitable[None]]) -> None:
        self.require_available()
        self._orders.append(order := _Order(carry_out, asyncio.get_running_loop().create_future()))
        self._wake.set()
        await order.reply

    async def _carry_out(self, order: _Order) -> None:
        try:
            await order.carry_out()
        except Refused as refusal:
            refuse(order.reply, refusal)
        else:
            self._uploads.waiting.append((order.reply, None))

    async def _roll_back(self, version: int) -> None:
        """Do the slow work first and then change the state in one step, so that no request meets half a rollback."""
        state = self.state
        if version not in state.versions:
            kept = figures.versions(state.versions)
            raise Refused("unknown_blob", f"version {version} is not kept; roll back to one that is: {kept}")
        weights = await self._thread.run(self._store.weights.read, state.versions[version])
        step = await self._thread.run(state.run.step_back, weights, Randomness(), self._results.score)
        state.roll_back(version, step, await self._write_state(step))

    async def _change(self, change: SettingsChange) -> None:
        state, settings = self.state, self._settings
        was = state.steering.asked
        if (asked := was.replace(**change.model_dump(exclude_none=True))) == was:
            return
        if (stop := state.run.monitor.early_stop) and asked.rounds > was.rounds:
            raise Refused(
                "conflict",
                f"the job stopped early, since its {stop.metric} had stopped improving, and more rounds would not undo "
                "that; start a new job from this one's model",
            )
        try:
            check_change(was, asked, settings.identity.federation, settings.guarantee, state.run.version)
            if isinstance(state.total, UpdateSpool) and asked.devices_per_round > was.devices_per_round:
                state.total.require_room(asked.devices_per_round, self._store.path)
            self._settings_for(asked)  # A plugin that cannot be built again must fail here, and not between rounds.
        except EdgeError as error:
            raise Refused("conflict", str(error)) from None
        state.change(asked)

    def _settle_secure_sum(self, state: ServedState) -> Total | None:
        """Add a secure sum that has been opened. If it was lost in its last stage, return an empty total instead."""
        if not state.is_unmasking or state.is_over:
            return None
        if self.unmasking:
            if (opened := self.unmasking.opened) is None:
                return None
            if state.receive_sum(*opened):
                self._uploads.saving.update((device, report.ticket) for device, report in opened.reports.items())
                return None
        log("secure sum lost", logging.WARNING, job=state.progress.id, version=state.run.version + 1)
        return state.abandon_round()

    async def _advance(self, total: Total) -> Blob:
        """Make the version of a round that has closed, and write its files. Only the next commit makes them count."""
        state = self.state
        self.intake.rest()
        await self._thread.run(self._store.require_intact, total)
        for each in sums_in(total):
            each.totals = self.intake.layout.named(each.totals)
        step = await self._thread.run(state.run.server_step, total, Randomness(), self._results.score)
        state.advance(step, await self._write_state(step))
        blob = await self._thread.run(self._store.weights.write, step.weights)
        self._results.at_hand = {blob.sha256: step.weights}
        return blob

    async def _write_state(self, step: StepResult) -> Blob | None:
        return await self._thread.run(self._store.states.write, step.server_state) if step.server_state else None

    async def _commit(self, evaluated: list[RoundRecord]) -> None:
        """Save the state in one transaction, with the records that have gained scores."""
        state, scored, began = self.state, list(self._results.scored), time.perf_counter()
        for record in (*evaluated, *state.changes.records, *scored):
            state.run.monitor.observe(record, is_kept=record.version in state.versions)
        try:
            if state.changes.records:
                state.run.monitor.raise_if_collapsing()
        except KeepsCollapsing as error:
            state.fail("its model collapsed in too many rounds in a row", str(error))
        state.review_evaluations()
        (progress, changes), phase = state.snapshot(), state.public_phase
        closed, epsilon, evaluating = list(changes.records), state.run.epsilon, state.run.evaluations.versions_in_use()
        changes.records += scored + evaluated
        state.versions = state.run.versions_to_keep(
            state.versions, newest=self._settings.keep_versions, also=self._results.versions_in_use()
        )
        stamp = await self._thread.run(self._store.commit, progress, changes, state.versions)

        # The snapshot is durable from here on, and with it every upload in its sum.
        state.progress = state.progress.replace(sum=stamp)
        state.clock.run(phase == "running")
        self.saved, self.saved_phase, self._results.epsilon = progress, phase, epsilon
        if self.unmasking and (state.is_over or self.unmasking.version < state.run.version):
            self.unmasking = None
        del self._results.scored[: len(scored)]
        self._results.federation = state.federation
        self._results.note_evaluations(evaluating)
        self.counts.update(["commits", *(outcome for _, outcome in changes.receipts.values())])
        self._last_commit_seconds = time.perf_counter() - began
        self.commit_seconds += self._last_commit_seconds
        self._publish(closed)

    def _publish(self, closed: list[RoundRecord]) -> None:
        """Log and pass on what a commit has made safe to tell."""
        state, progress = self.state, self.saved
        for repair in [*self._store.repairs, *([str(state.losses)] if state.losses else [])]:
            log("damage repaired", logging.WARNING, job=progress.id, reason=repair)
            self.repairs.append(repair)
        self._store.repairs, state.losses = [], Losses()
        if not self.is_available:
            if self._last_fault:
                log("recovered", job=progress.id)
            self.is_available, self._last_fault = True, ""
            closed = self._store.history()[self._results.version :]  # A commit that raised may have saved a version.
        for record in closed:
            self._results.add(record)
            log("version", job=progress.id, version=record.version, updates=record.updates, failed=record.failed)
        if closed and state.is_held_up:
            log("too few devices may take part", logging.WARNING, job=progress.id, eligible=state.roster.willing)
        if progress.failure and not self.is_over.is_set():
            log("failed", logging.ERROR, job=progress.id, reason=progress.failure.message)
        if self.saved_phase not in UNDER_WAY:
            self.is_over.set()

    async def _recover(self, error: Exception) -> None:
        self._damaged_commits += isinstance(error, UnreadableDatabase)
        if self._damaged_commits >= MAX_DAMAGED_COMMITS:
            raise error
        if self.is_available or str(error) != self._last_fault:
            log("commit failed", logging.ERROR, job=self.saved.id, reason=str(error))
        self._last_fault = str(error) or repr(error)
        self.counts["failed_commits"] += 1
        self._refuse_all()
        await asyncio.sleep(0 if self._is_stopping else RETRY_SECONDS)

    def _in_memory(self) -> InMemory:
        return InMemory(self.state.run.weights, self.state.run.server_state, self.state.total)

    def _run_settings(self, tuning: Tuning) -> RunSettings:
        settings, job, manifest = self._settings, self._settings.identity, self._store.bundle.manifest
        federation = tuning.over(job.federation)
        server_update = ServerUpdate.of(federation, manifest, settings.pipeline.update_terms, settings.components)
        scores = PooledScores.of(manifest, settings.guarantee, job.evaluation, federation)
        return RunSettings(
            federation, job.evaluation, settings.guarantee, tuning.lr, server_update, settings.rules, scores
        )

    def _load(self, memory: InMemory | None = None) -> ServedState:
        state = ServedState(self._store.load(memory), self._submitted, self._settings_for, self._store.bundle.manifest)
        state.run.budget.is_exhausted = self._settings.is_exhausted
        may_retry = self._settings.retries_failure and not self.counts["commits"]
        if isinstance(self._fault, Diverged):
            state.discard_updates()  # They would only diverge again.
            state.fail("training diverged: the next version would not have been finite", str(self._fault))
        elif self._fault:
            state.fail("its own aggregator or server optimizer failed", str(self._fault))
        elif (failure := state.progress.failure) and not failure.is_final and may_retry:
            log("trying again", job=state.progress.id, after=failure.message)
            state.retry()
        return state

    def _refuse_all(self) -> None:
        self.is_available = False
        self._uploads.refuse_all(_unavailable)
        while self._orders:
            refuse(self._orders.popleft().reply, _unavailable())


def _unavailable() -> Refused:
    return Refused("unavailable", "the host cannot save anything just now; send the same again", 2 * RETRY_SECONDS)
