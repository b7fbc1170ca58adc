"""Synchronous FedAvg (McMahan et al., 2017) as a state machine: events in, time among them, and decisions out.

Whatever the order of events:

- a version takes at most one update from each device, and only one that was trained on the version before it;
- it takes from `min_updates` to `devices_per_round` updates, and fewer than all only after the round's deadline;
- each assignment ends once: as an update, a failure or a decline;
- a device that has declined is never given another task.

No tensor passes through here. The driver validates an update, asks `receive` whether it counts, and sums those that
do. Once the round `is_ready`, it calls `close`, and saves the new version before it hands out another task.
"""

from collections import OrderedDict
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from device_runtime.protocol.messages import Report, Task
from host.coordinator.federation import Federation
from host.coordinator.tally import Tally
from host.coordinator.tickets import Tickets


class NoTask(StrEnum):
    WAIT = "wait"
    """The round is full, or the device has had its turn in it."""
    RETIRED = "retired"
    FINISHED = "finished"


class Receipt(StrEnum):
    """What came of a report. Only the first two change anything."""

    ACCEPTED = "accepted"
    """Its update belongs in the sum."""
    NOTED = "noted"
    """The device failed or declined, and its place is free for another."""
    DUPLICATE = "duplicate"
    LATE = "late"
    """Its assignment has expired, or its round is over."""
    UNKNOWN = "unknown"
    """This job never gave that ticket to that device."""


class _Assignment(NamedTuple):
    task: Task
    expires: float


class Coordinator:
    """Every `now` is in seconds, on any clock that does not run backwards."""

    def __init__(
        self, federation: Federation, *, lr: float, secret: bytes, version: int = 0, retired: Iterable[str] = ()
    ) -> None:
        self.federation = federation
        self.version = version
        self.retired = set(retired)
        self._base_lr = lr
        self._tickets = Tickets(secret)
        self._begin_round()

    def _begin_round(self) -> None:
        self.lr = self.federation.lr_schedule.rate(self._base_lr, self.version)
        self.tally = Tally()
        self.deadline: float | None = None  # The first assignment sets it, so waiting for devices costs nothing.
        self._serial = 0
        self._open: OrderedDict[str, _Assignment] = OrderedDict()
        self._answered: set[str] = set()
        self._rests_until: dict[str, float] = {}

    @property
    def is_finished(self) -> bool:
        return self.version >= self.federation.rounds

    @property
    def vacancies(self) -> int:
        """How many more devices the round would give a task to."""
        return 0 if self.is_finished else self.federation.cohort - self.tally.updates - len(self._open)

    def check_in(self, device: str, now: float) -> Task | NoTask:
        """A device asks for work. One that already holds an assignment gets the same one back."""
        self.tick(now)
        if self.is_finished:
            return NoTask.FINISHED
        if device in self.retired:
            return NoTask.RETIRED
        if device in self._open:
            return self._open[device].task
        if not self.vacancies or now < self._rests_until.get(device, now):
            return NoTask.WAIT
        self._serial += 1
        task = Task(ticket=self._tickets.issue(device, self.version, self._serial), version=self.version, lr=self.lr)
        self._open[device] = assignment = _Assignment(task, now + self.federation.round_timeout)
        if self.deadline is None:
            self.deadline = assignment.expires
        return task

    def receive(self, device: str, report: Report, now: float) -> Receipt:
        """A device answers. The driver passes an update that failed validation as a `failed` report."""
        self.tick(now)
        assignment = self._open.get(device)
        if assignment is None or assignment.task.ticket != report.ticket:
            if self._tickets.version_of(report.ticket, device) is None:
                return Receipt.UNKNOWN
            return Receipt.DUPLICATE if report.ticket in self._answered else Receipt.LATE
        del self._open[device]
        self._answered.add(report.ticket)
        if report.outcome == "done":
            self.tally.count_update(report)
            self._rests_until[device] = float("inf")
            return Receipt.ACCEPTED
        if report.outcome == "declined":
            self.tally.declined += 1
            self.retired.add(device)
        else:
            self.tally.count_failure(device, report.error or f"it {report.outcome}, and gave no reason")
            # Otherwise one broken device could take the same place again and again.
            self._rests_until[device] = assignment.expires
        return Receipt.NOTED

    def tick(self, now: float) -> None:
        """Time passes. Assignments all last equally long, so they expire in the order that they were made."""
        while self._open and next(iter(self._open.values())).expires <= now:
            device, _ = self._open.popitem(last=False)
            self.tally.count_failure(device, f"no answer within {self.federation.round_timeout:g} s")

    def is_ready(self, now: float) -> bool:
        """Whether the updates so far make a version. Short of `min_updates`, a round outlasts its deadline."""
        overdue = self.deadline is not None and now >= self.deadline
        return self.tally.updates >= (self.federation.min_updates if overdue else self.federation.cohort)

    def close(self, now: float) -> Tally:
        """End a round that `is_ready`, and begin the next. Devices that are still at work count as failed."""
        if not self.is_ready(now):
            raise RuntimeError(f"round {self.version + 1} cannot close with {self.tally.updates} updates")
        self.tick(float("inf"))
        tally = self.tally
        self.version += 1
        self._begin_round()
        return tally
