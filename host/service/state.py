"""All that a served job knows, in memory: its `RunState`, and what only a service has.

That is the clock, the enrolled devices, the open round's total, and the phases that an operator or a fault brings on.
The state is ahead of the disk by its `changes`. If those cannot be saved, the committer drops it and reads it again.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from device_runtime.bundle.manifest import Manifest
from device_runtime.protocol.link import TAKES_NO_TASK, IdleReason, Session
from device_runtime.protocol.messages import Blob, Cause, Code, Report, Task, cause_of
from device_runtime.tensors import Array, read_only
from host.aggregation.layout import VECTOR
from host.aggregation.mean import PartialSum
from host.aggregation.outliers import GroupedSum, ScreenedMean
from host.aggregation.robust import UpdateSpool
from host.aggregation.server_update import Total
from host.records import RoundRecord
from host.reporting.pipeline import bytes_per_round
from host.rounds.coordinator import NoTask, Receipt
from host.rounds.evaluation import EvaluationRound, Scoring
from host.rounds.failures import FailureStreak
from host.rounds.run import RunSettings, RunSnapshot, RunState, StepResult
from host.rounds.steering import Steering, Tuning
from host.service.errors import Refused
from host.service.roster import DeviceRegistry, EnrolmentTimeout
from host.service.status import UNDER_WAY, Phase
from host.settings import Federation
from host.store.interface import Changes, JobFailure, Outcome, Progress
from host.store.recovery import Losses
from host.store.served import Saved

MAX_STATS_PER_ROUND = 256
MAX_LOST_SUMS = 5
"""How many rounds in a row may lose their secure sum, counted since the state was last read."""

_NOTHING_TO_LEARN = (Cause.TOO_FEW_EXAMPLES, Cause.NO_LABELS, Cause.NO_GRADIENT)

_SUMS_LOST = (
    "round after round lost its secure sum in the last stage; look for `secure sum aborted` in the host's log, "
    "and raise federation.round_timeout if devices drop out, or revoke one that sends wrong shares"
)

_RESTORED = (
    "its run folder is an older copy, since a device has trained on a later version, and to repeat rounds would reveal "
    "more than the job's privacy allows; this copy cannot go on, so put back the newest"
)

_SEE_THE_LOG = "look for `refused` in the host's log"

_UNFIT: dict[Code, str] = {
    "bad_update": f"its upload was refused as invalid; {_SEE_THE_LOG}",
    "bad_request": f"its upload was refused as malformed, which a proxy can cause; {_SEE_THE_LOG}",
    "too_large": f"its upload was refused as too large; {_SEE_THE_LOG}",
}

_TOO_SLOW = "its answer came after the task had expired; raise federation.round_timeout"


class Clock:
    """A job's own time, which passes only while devices could make use of it.

    It is a stopwatch, and begins stopped at the `reading` that was last saved.
    """

    def __init__(self, reading: float) -> None:
        self._reading = self.started_at = reading
        self._started: float | None = None
        self._held: float | None = None

    def now(self) -> float:
        return self._elapsed() if self._held is None else self._held

    def run(self, should: bool) -> None:
        """Start the clock or, if it `should` not run, stop it."""
        self._reading, self._started = self._elapsed(), time.monotonic() if should else None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Freeze the reading during the block, so that no task expires in it. The clock catches up afterwards."""
        self._held = self._elapsed()
        try:
            yield
        finally:
            self._held = None

    def _elapsed(self) -> float:
        return self._reading + (0.0 if self._started is None else time.monotonic() - self._started)


class ServedState:
    """A served job's state. Use it from the event loop alone. Nothing here waits or touches a disk."""

    def __init__(
        self, saved: Saved, submitted: Tuning, settings_for: Callable[[Tuning], RunSettings], manifest: Manifest
    ) -> None:
        """Go on from what was `saved`, with the job's `submitted` settings wherever its operator has changed none."""
        self.progress = progress = saved.progress
        self._submitted, self._settings_for = submitted, settings_for
        if progress.steering:
            self._steer(progress.steering.reopened_with(submitted))
        settings = settings_for(self.steering.in_force)
        snapshot = RunSnapshot(
            weights=saved.weights,
            server_state=saved.state,
            history=saved.history,
            kept=saved.versions,
            coordinator=progress.coordinator,
            retired=saved.retired,
            turns=saved.turns,
            evaluations=progress.evaluations,
            answers=saved.answers,
        )
        self.run = run = RunState(settings, snapshot, secret=bytes.fromhex(progress.secret))
        self.coordinator = run.coordinator
        self.versions = saved.versions
        """The files of the weights that the next commit may keep."""
        self.total = saved.total
        # A stored sum has no groups if it is empty, or if its round was begun by a release that kept outliers.
        if isinstance(run.accumulator, ScreenedMean) and isinstance(saved.total, PartialSum):
            self.total = GroupedSum.unmeasured(saved.total)
        self._is_secure = bool(manifest.privacy and manifest.privacy.secure_aggregation)
        self._payload = bytes_per_round(manifest)
        self._has_tables = any(spec.by_row for spec in manifest.weights)
        """Whether downloads differ in size, and so are counted as they begin, and not as tasks are given."""
        self.clock, self.changes, self.is_dirty = Clock(progress.clock), Changes(), True
        self.roster = DeviceRegistry(saved.devices, saved.retired)
        self.roster.review(saved.turns, run.budget.participation)
        self._enrolment = EnrolmentTimeout(
            self.coordinator, self.roster, progress.clock, is_private=settings.guarantee is not None
        )
        self.streak = FailureStreak(self.coordinator)
        self._lost_sums = 0
        self._unable: set[str] = set()
        """The devices that have said in this round that they have nothing to learn from."""
        self._refused: set[str] = set()
        """The devices whose upload was refused. When they report that failure, it is not counted a second time."""
        self.losses = saved.losses
        if saved.losses:
            self._absorb(saved.losses)
        self.review_evaluations()

    @property
    def federation(self) -> Federation:
        return self.run.federation

    @property
    def steering(self) -> Steering:
        return self.progress.steering or Steering.at(self._submitted)

    @property
    def phase(self) -> Phase:
        if self.progress.failure:
            return "failed"
        ending = self.run.ending
        if ending != "finished" and self.federation.rounds <= (self.progress.cancelled_with or 0):
            return "cancelled"
        return ending or ("paused" if self.progress.paused else "running")

    @property
    def public_phase(self) -> Phase:
        """The phase that devices and operators see, in which a job runs until devices have scored its last version."""
        if (phase := self.phase) == "finished" and not self.run.evaluations.are_done_with(self.run.version):
            return "paused" if self.progress.paused else "running"
        return phase

    @property
    def is_over(self) -> bool:
        return self.phase not in UNDER_WAY

    @property
    def is_held_up(self) -> bool:
        """Whether the limits on participation leave too few devices for a full round."""
        return not self.is_over and bool(self.roster.barred) and self.roster.willing < self.federation.cohort

    @property
    def is_unmasking(self) -> bool:
        """Whether devices may have been asked to open a secure sum of this round, which can then have no other."""
        return self.progress.unmasking == self.run.version

    @property
    def room(self) -> int:
        """How many more updates the round can take."""
        return max(self.federation.cohort - self.coordinator.tally.updates, 0)

    def amend(self, **changes: Any) -> None:
        self.progress, self.is_dirty = self.progress.replace(**changes), True

    def enrol(self, device: str, when: float) -> None:
        self.roster.add(device)
        self.changes.enrolled[device] = when
        self._enrolment.renew(self.clock.now())
        self.is_dirty = True

    def follow(self, device: str, session: Session) -> None:
        """Note a device's session. That needs no commit of its own, since a task or a receipt waits for the next."""
        if self.roster.follow(device, session):
            self.changes.sessions[device] = session

    def revoke(self, device: str, *, keeps_task: bool = False) -> None:
        self.roster.revoked.add(device)
        if not keeps_task:
            self.coordinator.release(device)
        self.run.evaluations.receive(device, Scoring("failed"))
        self.changes.revoked.append(device)
        self._lose(device)

    def leave(self, device: str, *, keeps_task: bool) -> None:
        """Let a device leave. Its turns stay counted, so it gains none by coming back."""
        if device in self.roster.left:
            return
        self.roster.left.add(device)
        if not keeps_task:
            self.coordinator.release(device, gave_back="it left the job")
        self.run.evaluations.receive(device, Scoring("failed"))
        self.changes.left[device] = True
        self._lose(device)

    def rejoin(self, device: str) -> None:
        """Enrol a known device again, as it asks at each start."""
        self.roster.require_enrolled(device)
        if device not in self.roster.left:
            return
        self.roster.left.remove(device)
        self.changes.left[device], self.is_dirty = False, True
        if device not in self.coordinator.retired:
            self.roster.regain(device)
            self.roster.review([device], self.run.budget.participation)
            self._enrolment.renew(self.clock.now())

    def stand_by(self, device: str, reason: IdleReason | None) -> bool:
        """Note why a device takes no training task, or with None that it does, and return whether that is news."""
        if not self.roster.stand_by(device, reason):
            return False
        self.roster.review([device], self.run.budget.participation)
        self._unable.discard(device)
        if reason:
            self.coordinator.release(device, gave_back="it gave its task back to stand by")
        if reason in TAKES_NO_TASK:
            self.run.evaluations.receive(device, Scoring("failed"))
        self.is_dirty = True
        return True

    def hear(self, device: str) -> None:
        """Note that a device has been seen now, and forget those that have been silent for long."""
        self.roster.hear(device, now := self.clock.now())
        self.roster.forget_before(now - self.silence)

    @property
    def silence(self) -> float:
        """The seconds for which a device that was heard counts as recently seen."""
        return self._enrolment.silence(self.clock.now())

    def check_in(self, device: str) -> tuple[Task | NoTask, bool]:
        """Return a device's task, or why it has none, and whether the task is a new one."""
        self.hear(device)
        if self.phase == "paused":
            self.coordinator.tally.turned_away["paused"] += 1
        if self.phase != "running":
            return NoTask.WAIT if self.public_phase in UNDER_WAY else NoTask.FINISHED, False
        now = self.clock.now()
        self.coordinator.tick(now)
        vacancies = self.coordinator.vacancies
        answer = NoTask.RETIRED if self._has_forgotten_its_turns(device) else self.coordinator.check_in(device, now)
        if answer is NoTask.RETIRED and device not in self.coordinator.retired:  # Only now has it been told to stop.
            self._retire(device)
        if is_new := self.coordinator.vacancies < vacancies:
            began = now if self.progress.round_began is None else self.progress.round_began
            bytes_down = self.progress.bytes_down + (0 if self._has_tables else self._payload["down"])
            self.amend(round_began=began, bytes_down=bytes_down)
            self.changes.turns |= self.run.budget.charge(device, 1, self.run.version + 1)
        return answer, is_new

    def note_download(self, size: int) -> None:
        if self._has_tables and not self.is_over:
            self.amend(bytes_down=self.progress.bytes_down + size)

    def has_work_for(self, device: str) -> bool:
        """Whether a check-in would get a device a task, or end its part in the job.

        A device that is told that there is none counts as if it had checked in, provided that it has asked before.
        """
        roster, coordinator, now = self.roster, self.coordinator, self.clock.now()
        if self.public_phase != "running" or device in roster.revoked or device in coordinator.retired:
            return False
        if self.run.evaluations.has_place_for(device):
            return True
        coordinator.tick(now)
        if device not in roster.updates or device in roster.unheard or device in roster.left:
            return self.phase == "running" and coordinator.vacancies > 0
        if self.phase == "running" and coordinator.turn_away(device, now) is not NoTask.WAIT:
            return True
        self.hear(device)
        return False

    def task_for(self, device: str, ticket: str) -> Task | None:
        """Return the task of a ticket, or None if its assignment has ended in any way."""
        self.roster.require(device)
        self.hear(device)
        expected = self.coordinator.expected(device, ticket, self.clock.now())
        if expected is Receipt.UNKNOWN:
            raise Refused("unknown_ticket", "this job never gave that ticket to this device; check in for a task")
        return expected if isinstance(expected, Task) and not self.is_over else None

    def receive(self, device: str, report: Report, size: int | None = None) -> Outcome:
        """Take the report of an open assignment. Any update, which came in `size` bytes, must be in `total` already."""
        receipt = self.coordinator.receive(device, self._without_new_stats(report), self.clock.now())
        if receipt not in (Receipt.ACCEPTED, Receipt.NOTED):
            raise RuntimeError(f"an assignment became {receipt} while its update was being added")
        outcome: Outcome = "accepted" if receipt is Receipt.ACCEPTED else "noted"
        self.changes.receipts[device], self.is_dirty = (report.ticket, outcome), True
        if outcome == "accepted":
            self.roster.count_update(device)
            self.streak.note_update()
            self.changes.total = self.total
            self.amend(bytes_up=self.progress.bytes_up + (self._payload["up"] if size is None else size))
        elif report.outcome == "declined":
            self.changes.turns |= self.run.budget.charge(device, -1, self.run.version + 1)
            self._retire(device)
        elif report.outcome == "failed" and device not in self._refused:
            self._note_failure(device, cause_of(report).words)
        self._refused.discard(device)
        self._unable.discard(device)
        if report.outcome == "failed" and cause_of(report) in _NOTHING_TO_LEARN:
            self._unable.add(device)
        return outcome

    def note_refusal(self, code: Code, device: str | None) -> None:
        self.coordinator.tally.refused[code] += 1
        if device and code in _UNFIT and self.coordinator.is_at_work(device):
            self._refused.add(device)
            self._note_failure(device, _UNFIT[code])

    def note_late_answer(self, device: str, ticket: str) -> None:
        if self.phase == "running" and self.coordinator.has_expired(device, ticket, since=self.run.restored_at):
            self._note_failure(device, _TOO_SLOW)

    def fail(self, cause: str, message: str | None = None, *, is_final: bool = False) -> None:
        self.coordinator.dismiss()  # If it is served again, its tasks may have another rate and deadline.
        self.amend(failure=JobFailure(cause=cause, message=message or cause, is_final=is_final), round_began=None)

    def retry(self) -> None:
        """Clear the job's failure, and the count of failures that led to it."""
        self._take_up_changes()
        self.amend(failure=None)
        self._forget_failures()

    def change(self, asked: Tuning) -> None:
        """Go by settings that have been checked: at once as far as the open round allows, and else from the next."""
        stays_cancelled = self.phase == "cancelled" and asked.rounds <= self.federation.rounds
        self._steer(self.steering.replace(asked=asked))
        self.amend(cancelled_with=asked.rounds if stays_cancelled else None)
        self._take_up_changes()
        if self.is_over:
            self.amend(round_began=None)

    def roll_back(self, version: int, step: StepResult, file: Blob | None) -> None:
        """Make a version of a kept `version`'s weights, which `step` holds. `file` has its server state, if any."""
        self._fall_back(version, is_asked=True)
        self.advance(step, file)
        self._forget_failures()

    def note_restored(self, device: str) -> None:
        """Act on a ticket from a round that this run has forgotten, which shows that it was restored from a backup.

        To go on would give a step a second noise, or a version a second secure sum. Where devices add the noise, their
        own ledgers hold, and only the stated ε would be too low.
        """
        if self.run.budget.participation or self._is_secure:
            if not self.is_over:
                self.fail(_RESTORED, is_final=True)
        elif turns := self.run.budget.charge_in_full(device, self.run.version + 1):
            self.changes.turns |= turns
            self.is_dirty = True

    def fail_if_hopeless(self) -> None:
        if self.phase == "running" and self.streak.is_conclusive(self.roster.contributors):
            self.fail(str(self.streak))

    def is_open(self, device: str, ticket: str) -> bool:
        return isinstance(self.coordinator.expected(device, ticket, self.clock.now()), Task) and not self.is_over

    def receive_sum(self, reports: Mapping[str, Report], vector: Array) -> bool:
        """Take a secure sum as the whole of a round, and return whether it counts: only if every update in it can."""
        with self.clock.held():
            if not all(self.is_open(device, report.ticket) for device, report in reports.items()):
                return False
            # If the commit fails, the same vector is received again, so the round's step must not change it.
            self.total = PartialSum({VECTOR: read_only(vector)}, len(reports))
            for device, report in reports.items():
                self.receive(device, report)
        self.coordinator.dismiss()
        return True

    def close_if_ready(self) -> Total | None:
        """Close the round if it is ready, and return its total. Call `advance` before the next commit."""
        now = self.clock.now()
        fleet = self.coordinator.tally.updates if self._is_secure else self.final_fleet(now) or self._able_fleet
        if self.is_over or not self.coordinator.is_ready(now, fleet=fleet):
            return None
        self._note_version(self.run.close_round(now, fleet=fleet), now)
        self._lost_sums = 0
        return self._take_total()

    def abandon_round(self) -> Total:
        """Close a round whose secure sum is lost, and return an empty total. Call `advance` before the next commit."""
        self._note_version(self.run.abandon_round().replace(sum_lost=True), self.clock.now())
        self._lost_sums += 1
        has_learnt_nothing = self.coordinator.is_finished and not any(self.roster.updates.values())
        if self._lost_sums >= MAX_LOST_SUMS or has_learnt_nothing:
            self.fail(_SUMS_LOST)
        return self._take_total()

    def advance(self, step: StepResult, file: Blob | None) -> None:
        """Go on from the version that a closed round has led to. `file` holds its server state, if it has any."""
        self.changes.records[-1] = self.run.advance(self.changes.records[-1], step)
        self.amend(state=file)

    def review_evaluations(self) -> None:
        """Open the evaluation that is due, or wait for no more answers if the job has been cut short."""
        if self.is_over and self.phase != "finished":
            self.run.evaluations.cut_short()
        else:
            self.run.schedule_evaluation(self.clock.now())

    def close_evaluations(self) -> list[EvaluationRound]:
        return self.run.evaluations.close(self.clock.now(), self.roster.are_everyone)

    def tick(self) -> None:
        """Act on a deadline that has passed."""
        self.coordinator.tick(self.clock.now())
        self.is_dirty = True

    def give_up_if_exhausted(self) -> None:
        """End the job if too few devices have any budget left. That is not saved: a restarted host waits again."""
        if self._enrolment.is_too_few(self.final_fleet(self.clock.now())):
            self.run.budget.is_exhausted = self.is_dirty = True

    def drop_unfinished_sum(self) -> None:
        """Discard the open round's sum once the job is over, since nothing will add the noise that it lacks."""
        if self.is_over and self.coordinator.participation and self.total.weight:
            self.discard_updates()

    def discard_updates(self) -> None:
        self.coordinator.discard_updates()
        self._take_total()
        self.is_dirty = True

    def final_fleet(self, now: float) -> int | None:
        """Return how many devices are left, or None unless the job has stopped waiting for more."""
        deadline = None if self.is_over else self._enrolment.deadline(now)
        return self._enrolment.fleet(now) if deadline is not None and now >= deadline else None

    def seconds_to_deadline(self) -> float | None:
        """Return the seconds until time alone could change something, or None if it cannot."""
        now, evaluation_ends = self.clock.now(), self.run.evaluations.next_end(self.roster.are_everyone)
        if evaluation_ends is not None and evaluation_ends <= now:
            return 0.0
        if self.phase != "running":
            return None if evaluation_ends is None or self.progress.paused else evaluation_ends - now
        fleet = self.final_fleet(now)
        if self._enrolment.is_too_few(fleet) or self.coordinator.is_ready(now, fleet=fleet):
            return 0.0
        review = self._enrolment.next_review(now)
        moments = [each for each in (self.coordinator.next_deadline(), review, evaluation_ends) if each is not None]
        return max(min(moments) - now, 0.0) if moments else None

    def snapshot(self) -> tuple[Progress, Changes]:
        """Return what a commit saves: the coordinator, the sum and the tickets in it, all as of this moment."""
        state, (evaluations, self.changes.answers) = self.coordinator.snapshot(), self.run.evaluations.snapshot()
        progress = self.progress.replace(clock=self.clock.now(), coordinator=state, evaluations=evaluations).holding(
            self.total
        )
        changes, self.changes, self.is_dirty = self.changes, Changes(), False
        return progress, changes

    @property
    def _able_fleet(self) -> int | None:
        """The number of willing devices, less those that have nothing to learn from.

        It is None if there are none of the latter, or if fewer than a cohort are willing.
        """
        willing, unable = self.roster.willing, len(self._unable) + self.roster.empty
        return willing - unable if unable and willing >= self.federation.cohort else None

    def _has_forgotten_its_turns(self, device: str) -> bool:
        """Whether a device has had all the tasks that its budget allows, but has a new ledger that would allow more."""
        is_spent = self.roster.is_reinstalled(device) and self.run.budget.has_paid_in_full(device)
        return is_spent and not self.coordinator.is_at_work(device)

    def _note_failure(self, device: str, cause: str) -> None:
        self.streak.note_failure(device, cause, self.clock.now(), has_contributed=self.roster.updates[device] > 0)

    def _note_version(self, record: RoundRecord, now: float) -> None:
        """Complete the record of a round that has just closed, and begin to measure the next."""
        progress = self.progress
        seconds = 0.0 if progress.round_began is None else now - progress.round_began
        self.changes.records.append(
            record.replace(
                changed=progress.changed, bytes_up=progress.bytes_up, bytes_down=progress.bytes_down, seconds=seconds
            )
        )
        self._unable.clear()
        if participation := self.run.budget.participation:
            self.changes.turns |= participation.latest
            self.roster.review([*participation.latest, *participation.returned], participation)
            if any(map(participation.is_spent, participation.latest)):
                self._enrolment.renew(now)
        self.amend(round_began=None if self.is_over else now, changed={}, bytes_up=0, bytes_down=0)
        self._go_by(self.steering.asked)

    def _take_up_changes(self) -> None:
        has_begun = self.coordinator.devices_at_work or (self.coordinator.tally.updates and not self.is_over)
        self._go_by(self.steering.due_in_mid_round(is_secure=self._is_secure) if has_begun else self.steering.asked)

    def _go_by(self, tuning: Tuning) -> None:
        if tuning != self.steering.in_force:
            self._steer(self.steering.replace(in_force=tuning))
            self.run.retune(self._settings_for(tuning))

    def _steer(self, steering: Steering) -> None:
        changed = steering.in_force.changed_from(self.steering.in_force)
        self.amend(steering=steering, changed=self.progress.changed | changed)

    def _forget_failures(self) -> None:
        self.streak, self._lost_sums = FailureStreak(self.coordinator), 0

    def _fall_back(self, version: int, *, is_asked: bool = False) -> None:
        self._note_version(self.run.fall_back(version).replace(rolled_back=is_asked), self.clock.now())
        self._take_total()
        self.versions[self.run.version] = self.versions[version]

    def _absorb(self, losses: Losses) -> None:
        """Go on without what damage has taken. The next commit saves all of this, or none."""
        self.run.withdraw(losses.versions, str(losses))
        if losses.sum:
            self.discard_updates()
        if losses.fallback is not None:
            self._fall_back(losses.fallback)

    def _take_total(self) -> Total:
        """Return the round's total, and leave an empty one in its place."""
        total = self.total
        self.total = total.emptied() if isinstance(total, UpdateSpool) else self.run.accumulator.init()
        self.changes.total = self.total
        return total

    def _retire(self, device: str) -> None:
        self.coordinator.retired.add(device)
        self.changes.retired.append(device)
        self._enrolment.note_retired(device)
        self._lose(device)

    def _lose(self, device: str) -> None:
        self.roster.lose(device)
        self._unable.discard(device)
        self._enrolment.renew(self.clock.now())
        self.is_dirty = True

    def _without_new_stats(self, report: Report) -> Report:
        """Drop new statistics past the round's limit, so that invented names cannot swell the history."""
        known = self.coordinator.tally.stats
        if len(known) < MAX_STATS_PER_ROUND:
            return report
        return report.replace(stats={name: value for name, value in report.stats.items() if name in known})
