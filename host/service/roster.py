"""The devices that a served job knows, and how long it waits for new ones once too few have any privacy budget left.

It is all in memory, at up to 450 bytes for each device, so that a check-in reads no disk.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import NamedTuple, get_args

from device_runtime.bundle.manifest import Manifest
from device_runtime.protocol.abilities import why_incapable
from device_runtime.protocol.link import TAKES_NO_TASK, IdleReason, Session
from device_runtime.protocol.messages import Enrolment
from host.privacy.participation import Participation
from host.rounds.coordinator import Coordinator
from host.service.errors import Refused
from host.settings import Federation
from host.store.interface import StoredDevices

MAX_DEVICES = 5_000_000
LEAST_WAIT_SECONDS = 10.0
"""The fewest seconds for which a job waits for new devices. A job that has run for longer waits longer."""


_PAST_ANY_COUNT = 10**15


class Caller(NamedTuple):
    """The device that a credential belongs to."""

    device: str
    install: int = 0
    """How often it has enrolled in its population again. Each time, it may have lost all that it had stored."""


def session_of_install(session: Session, install: int) -> Session:
    """Return a session with counts that follow those of any earlier install, since a new one counts from nothing."""
    offset = install * _PAST_ANY_COUNT
    return session._replace(starts=session.starts + offset, answers=session.answers + offset)


def device_id(job: str, credential: str) -> str:
    """Return a device's id. It is the hash of its credential, of which nothing else is kept.

    A credential is 256 random bits, which a slow hash would make no harder to guess.
    """
    return hashlib.sha256(f"{job}.{credential!a}".encode()).hexdigest()[:32]


def require_capable(enrolment: Enrolment, manifest: Manifest) -> None:
    if reason := why_incapable(enrolment, manifest):
        raise Refused("incapable", reason)


class DeviceRegistry:
    """The devices that have enrolled in a job, and the standing of each."""

    def __init__(self, stored: StoredDevices, retired: set[str]) -> None:
        self.updates, self.revoked, self.left, self.sessions = stored
        self.gone = self.revoked | retired | self.left
        """The devices that are revoked, have retired or have left."""
        self.unheard = {device for device, count in self.updates.items() if not count} - self.gone
        """The devices that take no task, or have not yet asked for work. One whose data is unfit never will."""
        self.idle: dict[IdleReason, set[str]] = {reason: set() for reason in get_args(IdleReason)}
        """The devices that stand by, by their reason. They say so again and again, so it is not stored."""
        self.barred: set[str] = set()
        """The devices that are not gone, but that the limits on participation keep out of this round."""
        self.recent: OrderedDict[str, float] = OrderedDict()
        """When each device that is not gone was last heard, oldest first, as far back as `forget_before` has left."""
        self.contributors = sum(count > 0 for device, count in self.updates.items() if device not in self.gone)

    @property
    def active(self) -> int:
        return len(self.updates) - len(self.gone)

    @property
    def willing(self) -> int:
        """How many devices ask for work, and may be given some."""
        return self.active - len(self.unheard) - len(self.barred)

    @property
    def empty(self) -> int:
        """How many of the willing devices have nothing to train on. They may still evaluate."""
        return sum(len(devices) for reason, devices in self.idle.items() if reason not in TAKES_NO_TASK)

    def are_everyone(self, devices: Collection[str]) -> bool:
        """Whether no other device that asks for work is left."""
        if len(devices) < self.willing:
            return False
        return sum(device not in self.gone and device not in self.unheard for device in devices) >= self.willing

    def is_reinstalled(self, device: str) -> bool:
        return device in self.sessions and self.sessions[device].starts >= _PAST_ANY_COUNT

    def require(self, device: str) -> None:
        self.require_enrolled(device)
        if device in self.left:  # A request that was on its way must not take the task that it has just given back.
            raise Refused("bad_token", "this device has left the job; enrol again with the join link")

    def require_enrolled(self, device: str) -> None:
        if device not in self.updates:
            raise Refused("bad_token", "this job knows no device with that credential; enrol with the join link")
        if device in self.revoked:
            raise Refused("revoked", "the operator has revoked this device; ask them why")

    def follow(self, device: str, session: Session) -> bool:
        """Note a session, and return whether it is new. One that cannot follow from the last is a copied device's."""
        if (last := self.sessions.get(device)) and not session.follows(last):
            raise Refused(
                "copied",
                "another copy of its state has been in use, and the two would spend one privacy budget twice; "
                "keep the copy that still runs, and give every other device a new, empty state folder",
            )
        self.sessions[device] = session
        return session != last

    def add(self, device: str) -> None:
        if len(self.updates) >= MAX_DEVICES:
            raise Refused("too_many", f"this job has reached the limit of {MAX_DEVICES:,} devices")
        self.updates[device] = 0
        self.unheard.add(device)

    def hear(self, device: str, now: float) -> None:
        """Note that a device has asked for work, or is answering."""
        if self._takes_no_task(device):
            return
        self.unheard.discard(device)
        if device not in self.gone:
            self.recent[device] = now
            self.recent.move_to_end(device)

    def stand_by(self, device: str, reason: IdleReason | None) -> bool:
        """Note why a device takes no training task, or with None that it does, and return whether that is news."""
        was = next((each for each, devices in self.idle.items() if device in devices), None)
        if reason == was or device in self.gone:
            return False
        if was:
            self.idle[was].remove(device)
        if reason:
            self.idle[reason].add(device)
        if reason in TAKES_NO_TASK:
            self.unheard.add(device)
            self.recent.pop(device, None)
        else:
            self.unheard.discard(device)
        return True

    def forget_before(self, moment: float) -> None:
        while self.recent and next(iter(self.recent.values())) < moment:
            self.recent.popitem(last=False)

    def lose(self, device: str) -> None:
        self.stand_by(device, None)
        self.contributors -= self.updates[device] > 0 and device not in self.gone
        self.recent.pop(device, None)
        self.gone.add(device)
        self.barred.discard(device)
        self.unheard.discard(device)

    def regain(self, device: str) -> None:
        self.gone.remove(device)
        if self.updates[device]:
            self.contributors += 1
        else:
            self.unheard.add(device)

    def review(self, devices: Iterable[str], participation: Participation | None) -> None:
        """Bar or readmit `devices`, whose standing under the limits on participation may have changed."""
        for device in devices:
            is_out = device in self.gone or self._takes_no_task(device)
            if participation and not participation.allows(device) and not is_out:
                self.barred.add(device)
            else:
                self.barred.discard(device)

    def count_update(self, device: str) -> None:
        self.unheard.discard(device)
        self.contributors += not self.updates[device] and device not in self.gone
        self.updates[device] += 1

    def _takes_no_task(self, device: str) -> bool:
        return any(device in self.idle[reason] for reason in TAKES_NO_TASK)


class EnrolmentTimeout:
    """How long a job waits for new devices, once spent privacy budgets have left it too few."""

    def __init__(self, coordinator: Coordinator, roster: DeviceRegistry, now: float, *, is_private: bool) -> None:
        self._coordinator, self._roster, self._is_private = coordinator, roster, is_private
        self._participation = coordinator.participation
        self._quiet_since = self._started = now
        self._spent_here = sum(bool(roster.updates.get(device)) for device in coordinator.retired)
        """How many devices have retired after sending this job an update."""

    def note_retired(self, device: str) -> None:
        self._spent_here += self._roster.updates[device] > 0

    def renew(self, now: float) -> None:
        """Begin the wait again, since a device has come or gone."""
        self._quiet_since = now

    def silence(self, now: float) -> float:
        """Return the seconds after which a device that has not been heard is taken to be away."""
        return max(self._federation.round_timeout, LEAST_WAIT_SECONDS, now / 10)

    def fleet(self, now: float) -> int:
        """Return how many devices could still send an update.

        Silent devices are left out of the count only while they are no more than those whose budget this job has spent.
        A fleet that is mostly asleep has not run out of budget.
        """
        roster = self._roster
        roster.forget_before(now - self.silence(now))
        is_settled = now - self._started > self.silence(now)  # A host that has just started has heard from nobody.
        if not is_settled or len(roster.recent) - len(roster.barred) >= self._federation.cohort:
            return roster.willing
        present = len(roster.recent) - len(roster.recent.keys() & roster.barred)
        spent = self._spent_here + len(roster.barred)
        return present if roster.willing - present <= spent else roster.willing

    def deadline(self, now: float) -> float | None:
        """Return when the wait ends, or None unless only a new device could make a full round possible."""
        if not (self._any_are_spent and self.fleet(now) < self._federation.cohort):
            return None
        return self._quiet_since + min(self._federation.round_timeout, max(LEAST_WAIT_SECONDS, self._quiet_since / 10))

    def next_review(self, now: float) -> float | None:
        """Return when time alone could next change the fleet, or end the wait for it."""
        if (deadline := self.deadline(now)) is not None and deadline > now:
            return deadline
        return now + self.silence(now) / 10 if self._any_are_spent else None

    @property
    def _federation(self) -> Federation:
        return self._coordinator.federation

    @property
    def _any_are_spent(self) -> bool:
        return self._is_private and (bool(self._coordinator.retired) or self._has_run_out)

    @property
    def _has_run_out(self) -> bool:
        """Whether this job has used up any budget. Devices that spent theirs elsewhere say nothing about newcomers."""
        has_spent_turns = self._participation is not None and self._participation.any_are_spent
        return bool(self._spent_here) or has_spent_turns

    def is_too_few(self, fleet: int | None) -> bool:
        federation = self._federation
        needs_a_cohort = self._participation and federation.mode == "async"  # No device may send two updates.
        needed = federation.cohort if needs_a_cohort else federation.min_updates
        return fleet is not None and fleet < needed and self._has_run_out
