"""One served job, as its devices and its operator meet it. The HTTP routes only translate to and from these calls.

Whatever an answer reveals or promises is on disk before that answer is given. A method changes the state in memory, and
then waits for the committer to make it durable. Only a device that is told to wait gets its answer without the disk.
"""

import asyncio
import hmac
import math
import random
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from device_runtime.bundle.archive import Bundle
from device_runtime.protocol.link import TAKES_NO_TASK, IdleReason, Session
from device_runtime.protocol.messages import (
    Acknowledgement,
    CheckInResponse,
    Code,
    Enrolment,
    EnrolmentResponse,
    LeaveResponse,
    SecAggResponse,
    Task,
    Version,
)
from device_runtime.schema import explain
from host import figures
from host.records import OpenRound, RoundRecord, RunSummary
from host.reporting import ReportedRun
from host.reporting.run import State as Standing
from host.rounds.coordinator import NoTask
from host.rounds.policies import Pacer
from host.rounds.steering import SettingsChange
from host.service.committer import Committer
from host.service.diagnosis import hindrance_in, seconds_since_version
from host.service.errors import Refused
from host.service.evaluation import EvaluationDriver
from host.service.lifecycle import JobTasks, ShutdownDrain
from host.service.offer import host_model
from host.service.results import Results
from host.service.roster import Caller, device_id, require_capable, session_of_install
from host.service.secagg import SecAggDriver, StageAnswer
from host.service.status import UNDER_WAY, Counters, JobSettings, JobStatus
from host.store.blobs import CheckedFile
from host.store.folder import RunFolder
from host.store.interface import DeviceInfo, Outcome
from host.store.patches import Patch
from host.store.served import ServedRun, new_token

_CUT_SHORT = ("privacy_budget", "failed")
"""The ways for a job to end that a device is told the reason for."""


class ServedJob:
    """A job, for the event loop alone. Its methods refuse by raising `Refused`, as `unavailable` if the disk fails."""

    def __init__(self, run: ServedRun, results: Results, committer: Committer, settings: JobSettings) -> None:
        self._run, self._results, self._committer = run, results, committer
        self._pacer, self._rest, self._identify_member = Pacer(), settings.rest, settings.identify
        self._guarantee = settings.guarantee
        self.assigned_at = -math.inf
        """When the job last handed out a task, on the monotonic clock."""
        self.id, self.name = self._committer.saved.id, settings.identity.name
        self.bundle, self.archive, self.signer = run.bundles.served.blob, run.bundle, run.bundle.signer
        """The bundle's hash, content and signer. On a resume they are the run's own, which devices have pinned."""
        self._evaluation, self.spool = EvaluationDriver(run, self._committer, settings), run.spool
        self.max_upload_bytes = max(self._committer.intake.max_bytes, self._evaluation.max_upload_bytes)
        privacy = run.bundle.manifest.privacy
        self._secure = (
            SecAggDriver(run, self._committer, self._hint) if privacy and privacy.secure_aggregation else None
        )
        self.drain, self._tasks = ShutdownDrain(self._committer), JobTasks(self._committer, results)
        self.controls = Controls(self._committer, self.drain)

    @classmethod
    @asynccontextmanager
    async def open(
        cls, folder: Path, bundle: Bundle, settings: JobSettings, *, overwrite: bool = False
    ) -> AsyncIterator[Self]:
        """Begin or resume the run in `folder`. Leaving the block commits what is pending, and writes the results."""

        def read() -> tuple[ServedRun, Results, Committer, JobSettings]:
            """Read and verify the run's files, which would hold up the devices of other jobs if the loop did it."""
            run_folder = RunFolder(folder, settings.identity, host_model(bundle), overwrite=overwrite)
            run = ServedRun(stack.enter_context(run_folder))
            resumed = replace(settings, rules=replace(settings.rules, test_changes=run_folder.job.test_changes))
            results = stack.enter_context(closing(Results(run, resumed)))
            return run, results, Committer(run, resumed, results), resumed

        with ExitStack() as stack:
            job = cls(*await asyncio.to_thread(read))
            try:
                with suppress(Refused):
                    await job._committer.durable()
                yield job
            finally:
                await job._tasks.shut_down()

    @property
    def token(self) -> str:
        """The token in the job's link, with which a device enrols."""
        return self._committer.saved.token

    @property
    def round_settings(self) -> dict[str, int | float]:
        """What the open round waits for, and for how long."""
        return self._committer.steering.in_force.model_dump(include={"devices_per_round", "round_timeout"})

    @property
    def is_over(self) -> bool:
        return self._committer.is_over.is_set()

    @property
    def devices_gathered(self) -> int:
        """How many devices are waiting in a secure sum that needs more."""
        coordinator = self._committer.state.coordinator
        return len(coordinator.devices_at_work) if self._secure and coordinator.vacancies else 0

    def knows(self, device: str) -> bool:
        return device in self._committer.state.roster.updates

    def has_work_for(self, device: str) -> bool:
        """Whether a member of the job's population should check in. It need not have enrolled in the job yet."""
        return self._committer.is_available and self._committer.state.has_work_for(device)

    def require_token(self, token: str) -> None:
        """Refuse a token that enrols nobody. That is any but the link's or, in a population, a member's credential."""
        if self._identify_member:
            self._identify_member(token)
        elif not hmac.compare_digest(ascii(token), ascii(self._committer.state.progress.token)):
            raise Refused("bad_token", "that is not the current link's token; ask the host's operator for the link")

    async def enrol(self, token: str, enrolment: Enrolment) -> EnrolmentResponse:
        """Enrol a device, or take back one that has enrolled before, as each does whenever it starts."""
        state = self._committer.require_state()
        self.require_token(token)
        require_capable(enrolment, self._run.bundle.manifest)
        if (device := self._identify(enrolment.credential).device) in state.roster.updates:
            state.rejoin(device)
        else:
            state.enrol(device, time.time())
        await self._committer.durable()
        return EnrolmentResponse(device=device, bundle=self.bundle, lean=self._run.bundles.parts)

    def authenticate(self, credential: str, session: Session | None = None) -> str:
        """Return the id of the device that holds `credential`, or refuse it."""
        (device, install), state = self._identify(credential), self._committer.state
        state.roster.require(device)
        if session or install:
            state.follow(device, session_of_install(session or Session(), install))
        return device

    async def leave(self, credential: str, session: Session | None = None) -> LeaveResponse:
        device, install = self._identify(credential)
        await self.release(device, session and session_of_install(session, install))
        return LeaveResponse(status="left")

    async def release(self, device: str, session: Session | None = None) -> None:
        """Let a device leave, and take back its task."""
        async with self._committer.between_folds:
            state = self._committer.require_state()
            state.roster.require_enrolled(device)
            if session:
                state.follow(device, session)
            state.leave(device, keeps_task=self._committer.is_being_unmasked(device))
        await self._committer.durable()
        self.drain.forget(device)

    async def check_in(self, device: str, last_ticket: str = "", *, idle: IdleReason | None = None) -> CheckInResponse:
        """Give a device a task, or tell it why there is none. One that is `idle` stands by, and is not to train.

        A `last_ticket` from a round that the run has not reached shows that its folder was restored from a backup. Only
        this job can have sealed that ticket, so no device can end the job by lying.
        """
        if self._committer.require_state().coordinator.is_from_later_round(device, last_ticket):
            async with self._committer.between_folds:
                self._committer.require_state().note_restored(device)
            await self._committer.durable()
        response = await self._assign(device, idle)
        if response.status not in ("task", "wait"):
            return response
        state = self._committer.state
        rounds, is_paused = state.federation.rounds, response.status == "wait" and state.public_phase == "paused"
        round_facts = {"round": min(state.coordinator.version + 1, rounds), "rounds": rounds, "paused": is_paused}
        return response.model_copy(update=round_facts)

    async def _assign(self, device: str, idle: IdleReason | None) -> CheckInResponse:
        state, counts = self._committer.require_state(), self._committer.counts
        state.roster.require(device)
        counts["check_ins"] += 1
        if state.stand_by(device, idle) and idle:  # A round or an evaluation may have been waiting for it alone.
            await self._committer.durable()
            state = self._committer.require_state()
        if idle not in TAKES_NO_TASK and (evaluation := await self._evaluation.check_in(device)):
            return evaluation
        if idle:
            state.hear(device)
        no_task = NoTask.WAIT if state.public_phase in UNDER_WAY else NoTask.FINISHED
        answer, is_new = (no_task, False) if idle else state.check_in(device)
        if is_new:
            self.assigned_at = time.monotonic()
        if answer is not NoTask.WAIT:
            await self._committer.durable()
            counts["assignments"] += is_new
        if answer is NoTask.FINISHED:
            self.drain.note_told(device)
            return CheckInResponse(status="finished", stopped=state.phase if state.phase in _CUT_SHORT else None)
        if not isinstance(answer, Task):
            return CheckInResponse(status=answer.value, retry_after=self._hint() if answer is NoTask.WAIT else 0.0)
        if state.task_for(device, answer.ticket) is None:  # Its round closed while it was being saved.
            return CheckInResponse(status="wait")
        return CheckInResponse(status="task", task=answer, weights=self._run.offer(answer.version))

    def newest(self, device: str) -> Version:
        """Return the newest version. The device is about to fetch it, so a host that is draining waits for it again."""
        self.drain.forget(device)
        version = max(self._run.versions)
        return Version(version=version, weights=self._run.offer(version))

    def blob(self, sha256: str) -> CheckedFile:
        """Return the bundle, one of its parts, or the download of a version that is kept, by its hash."""
        if file := self._run.bundles.by_hash.get(sha256):
            return file
        if file := self._run.downloads.find(sha256, reversed(self._run.versions.values())):
            self.note_download(file.blob.size)
            return file
        raise Refused("unknown_blob", "this job has no such file, or has it no longer; check in for a task")

    def patch(self, sha256: str, held: str) -> Patch:
        """Return what a device that holds one version's download lacks of that of another, which is kept."""
        file = self._run.downloads.find(sha256, reversed(self._run.versions.values()))
        if not (patch := file and self._run.patch(held, file)):
            raise Refused("unknown_blob", "this job has no patch between those versions; fetch the whole file")
        self.note_download(patch.size)
        return patch

    def note_download(self, size: int) -> None:
        """Count the bytes of weights that a device is sent, in a job whose downloads differ in size."""
        self._committer.state.note_download(size)

    def suspect_damage(self) -> None:
        """Have the job's files checked now, because one that `blob` or `weights_of` gave could not be read."""
        self._tasks.scrub_now.set()

    def admit(self, device: str, ticket: str) -> None:
        """Refuse an upload before its body is read, if it cannot count. A duplicate passes, and `submit` ignores it."""
        if self._evaluation.issued(device, ticket):
            return
        if self._task_for(device, ticket) is None and not self._committer.is_saving(device, ticket):
            self._outcome_of(device, ticket)

    async def submit(self, device: str, ticket: str, body: Path | bytes) -> Acknowledgement:
        """Take a report, and acknowledge it once it is durable. If `body` is a file, the caller deletes it after."""
        if self._evaluation.issued(device, ticket):
            return await self._evaluation.submit(device, ticket, body)
        if outcome := await self._committer.submit(device, ticket, body):
            return Acknowledgement(status=outcome, retry_after=self._rest + self._hint())
        outcome = self._outcome_of(device, ticket)
        self._committer.counts["duplicates"] += 1
        return Acknowledgement(status=outcome, duplicate=True, retry_after=self._rest + self._hint())

    @property
    def secure(self) -> SecAggDriver:
        if self._secure is None:
            raise Refused("bad_request", "this job makes no secure sum; send the update as an ordinary upload")
        return self._secure

    async def secagg_step(
        self, device: str, ticket: str, alias: str, answer: StageAnswer | None = None
    ) -> SecAggResponse:
        """Take a device's `answer` to a stage of the secure sum, if any, and tell it what to do next."""
        secure = self.secure
        if self._task_for(device, ticket):
            response = await secure.hear(device, ticket, alias, answer)
            if self._task_for(device, ticket):
                return response
        if self._committer.is_saving(device, ticket):
            return secure.wait()
        if self._outcome_of(device, ticket) != "accepted":
            raise Refused("stale_ticket", "this device has reported that it has no update; check in for another task")
        return SecAggResponse(status="accepted", retry_after=self._rest + self._hint())

    def note_refusal(self, code: Code, device: str | None = None) -> None:
        """Count a refused request. The count waits for the next commit, unless the refusal might end the job."""
        self._committer.state.note_refusal(code, device)
        if self._committer.state.streak.length:
            self._committer.wake()

    def status(self) -> JobStatus:
        committer, state, totals = self._committer, self._committer.state, self._results.totals
        saved, versions = committer.saved.coordinator, tuple(sorted(self._run.versions))
        state.roster.forget_before(state.clock.now() - state.silence)
        steering = committer.steering
        return JobStatus(
            id=self.id,
            name=self.name,
            state=committer.saved_phase,
            failure=committer.saved.failure,
            hindrance=hindrance_in(state, self._results.round_seconds) if committer.saved_phase == "running" else None,
            available=not (committer.has_disk_fault or self._tasks.cannot_write_results),
            repairs=tuple(committer.repairs),
            version=versions[-1],
            seconds_since_version=seconds_since_version(state),
            rounds=steering.asked.rounds,
            versions=versions,
            enrolled=len(state.roster.updates),
            seen=len(state.roster.recent),
            seen_seconds=state.silence,
            working=len(saved.assignments) if saved else 0,
            buffered=saved.tally.updates if saved else 0,
            devices_per_round=steering.asked.devices_per_round,
            round_timeout=steering.asked.round_timeout,
            lr=steering.asked.lr,
            pending=tuple(steering.asked.changed_from(steering.in_force)),
            retired=len(state.coordinator.retired),
            revoked=len(state.roster.revoked),
            left=len(state.roster.left),
            standing_by={reason: len(devices) for reason, devices in state.roster.idle.items() if devices},
            updates=totals["updates"],
            bytes_up=totals["bytes_up"],
            bytes_down=totals["bytes_down"],
            metrics=self._results.metrics,
            device_metrics=self._results.device_metrics,
            guarantee=self._guarantee,
            epsilon=self._results.epsilon,
            counters=Counters(**committer.counts, commit_seconds=committer.commit_seconds),
        )

    def devices(self, after: str = "", limit: int = 100) -> list[DeviceInfo]:
        """Return a page of the enrolled devices, in order of id."""
        return self._run.list_devices(after, limit)

    def weights_of(self, version: int) -> CheckedFile:
        """Return the exact weights of a version that is kept, for the operator."""
        blob = (versions := self._run.versions).get(version)
        if not (blob and (file := self._run.weights.checked.get(blob.sha256))):
            kept = figures.versions(versions)
            raise Refused("unknown_blob", f"version {version} is not among those kept; choose one that is: {kept}")
        return file

    def history(self) -> list[RoundRecord]:
        return self._run.history()

    @property
    def standing(self) -> Standing:
        return self._tasks.standing

    def open_round(self) -> OpenRound:
        """Return the open round's counts from memory, since refusals and waits are saved only with something else."""
        state = self._committer.state
        return state.progress.open_round_of(state.coordinator.version, state.coordinator.tally)

    def as_saved(self) -> ReportedRun:
        """Return the run for a report. It reads the whole history, so this one method is called off the loop."""
        return self._results.as_saved(self._committer.saved, self._tasks.summary)

    async def finished(self) -> None:
        """Wait until the job is over and its results are written. Only a fault of the host or its files raises."""
        await self._tasks.finished()

    def summary(self) -> RunSummary:
        """Return the summary so far. It can still be asked for once the job has been closed."""
        results, committer = self._results, self._committer
        return self._tasks.summary or results.summarise(
            self.history(), results.metrics, committer.saved_phase, committer.saved
        )

    def _identify(self, credential: str) -> Caller:
        return self._identify_member(credential) if self._identify_member else Caller(device_id(self.id, credential))

    def _task_for(self, device: str, ticket: str) -> Task | None:
        return self._committer.require_state().task_for(device, ticket)

    def _hint(self) -> float:
        """Return the seconds for which a device should stay away."""
        return round(self._pacer.hint(time.monotonic(), random.random()), 3)

    def _outcome_of(self, device: str, ticket: str) -> Outcome:
        """Return the saved outcome of a ticket that is no longer open, or refuse the ticket as stale."""
        if outcome := self._run.outcome_of(device, ticket):
            return outcome
        self._committer.state.note_late_answer(device, ticket)
        raise Refused("stale_ticket", "that task has expired, or its round is over; check in for another")


class Controls:
    """What an operator can do to a job. Each change is on disk before its method returns."""

    def __init__(self, committer: Committer, drain: ShutdownDrain) -> None:
        self._committer, self._drain = committer, drain

    async def pause(self) -> None:
        """Stop giving out tasks, and stop the job's clock. Tasks that are out may still be reported."""
        self._committer.require_state().amend(paused=True)
        await self._committer.durable()

    async def resume(self) -> None:
        """Go on after a pause, or try again after a failure that is not final."""
        state = self._committer.require_state()
        if failure := state.progress.failure:
            if failure.is_final:
                raise Refused("conflict", f"this job cannot be tried again: {failure.message}")
            self._committer.retry()
        state.amend(paused=False)
        await self._committer.durable()

    async def rollback(self, version: int) -> None:
        """Take training back to a kept version, by making a new version of its weights. That uses one of the rounds.

        The open round's updates and the tasks that are out never reach the model. The privacy spent stays spent.
        """
        await self._committer.roll_back(version)

    async def change(self, **settings: float | None) -> None:
        """Change any of `rounds`, `devices_per_round`, `round_timeout` and `lr`: all that are given, or else none."""
        try:
            change = SettingsChange.model_validate(settings)
        except ValidationError as error:
            raise Refused("bad_request", f"{explain(error):.300}") from None
        await self._committer.change(change)

    async def cancel(self) -> None:
        async with self._committer.between_folds:
            state = self._committer.require_state()
            if not state.is_over:
                state.amend(cancelled_with=state.federation.rounds, round_began=None)
            state.run.evaluations.cut_short()
        await self._committer.durable()

    async def revoke(self, device: str) -> None:
        async with self._committer.between_folds:
            state = self._committer.require_state()
            if device not in state.roster.updates:
                raise Refused("unknown_device", "this job has no device of that id; list its devices")
            state.revoke(device, keeps_task=self._committer.is_being_unmasked(device))
        await self._committer.durable()
        self._drain.forget(device)

    async def rotate_token(self) -> str:
        self._committer.require_state().amend(token=new_token())
        await self._committer.durable()
        return self._committer.saved.token
