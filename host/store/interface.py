"""What a run asks of its store, and the values that pass between the two.

`Store` is the part that every run needs. `EmulationStore` and `ServiceStore` add what each driver saves. Any back end
must keep these promises, which `tests/host/store/test_contract.py` checks:

- A method that writes is one transaction. Readers, and a process that starts after a crash, see all of it or none.
- When such a method returns, what it wrote survives the death of the process and a power cut. Only an emulated run
  without secret noise may lose its last rounds to a power cut, since it can play them again to the same bits.
- When such a method raises, nobody knows whether it took effect, so the caller must read the store again.
- Every fault is a `RunFolderError`. It is an `UnreadableDatabase` if the stored data is damaged.
- A run has one writer at a time, which the folder's lock ensures.

A served run's tensors are not in the store. They are in files (`blobs.py` and `sums.py`), which reach the disk before
the commit that names them. The fields of `Progress` are stored as JSON, so a change to one needs a migration.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, Self

from pydantic import Field

from device_runtime.pipeline.state import DeviceState
from device_runtime.protocol.link import Session
from device_runtime.protocol.messages import Blob
from device_runtime.schema import Schema
from device_runtime.tensors import Tensors
from host.aggregation.mean import PartialSum
from host.aggregation.outliers import Group, GroupedSum, Key, Magnitude
from host.aggregation.server_update import Total
from host.privacy.participation import ParticipationCount
from host.records import OpenRound, RoundRecord, Tally
from host.rounds.coordinator import CoordinatorState
from host.rounds.evaluation import Answers, EvaluationState
from host.rounds.steering import Steering
from host.store.identity import JobIdentity
from host.store.recovery import Losses

RECEIPTS_PER_DEVICE = 16
"""How many of a device's outcomes are kept. The device waits only for the last, and the rest answer delayed copies."""

Outcome = Literal["accepted", "noted"]
"""What came of a device's report: its update was `accepted` into a sum, or it had none and was only `noted`."""


@dataclass(frozen=True)
class Checkpoint:
    """All that an emulated run needs to go on from a version, apart from its history and its devices."""

    version: int
    weights: Tensors
    epsilon: float | None = None
    """The most that any device has spent, if the job is private."""
    exhausted: bool = False
    """Whether too few devices have privacy budget left to make another version."""
    older: Mapping[int, Tensors] = field(default_factory=dict)
    """The earlier versions that devices are still training on, and the best. Each was saved when it was the newest."""
    timeline: str | None = None
    """The tasks under way, in the emulator's own encoding."""
    state: Tensors = field(default_factory=dict)
    """The server state: the server optimizer's moments, and any correlated noise."""

    @property
    def versions(self) -> dict[int, Tensors]:
        return {**self.older, self.version: self.weights}


class SumStamp(Schema):
    """Names the file of the open round's sum, and vouches for its content. An empty sum has no file."""

    generation: int = 0
    size: int = 0
    checksum: int = 0


class StoredGroup(Schema):
    """One group of a `GroupedSum`, without its vector."""

    key: Key
    weight: int
    updates: int
    examples: int
    peak: Magnitude


class JobFailure(Schema):
    """Why a served job has failed."""

    cause: str
    """Words that anyone may read, with no name or score in them."""
    message: str
    """The whole message, for the job's operator."""
    is_final: bool = False
    """Whether the failure stands even if the job is served again."""


class Progress(Schema):
    """Where a served run stands. Every commit replaces it, so nothing in it grows with the population or the rounds."""

    id: str
    token: str
    """The token in the job's link."""
    secret: str = Field(pattern="^[0-9a-f]{64}$")
    """The key that seals the job's tickets."""
    clock: float = 0.0
    """Seconds for which the job has been served, and not paused."""
    paused: bool = False
    cancelled_with: int | None = None
    """The rounds that the job had when it was cancelled. If it is given more, it goes on."""
    failure: JobFailure | None = None
    """The failure that ended the job. Unless it is final, it stands until the job is tried again."""
    coordinator: CoordinatorState | None = None
    state: Blob | None = None
    """The file of the server state, if there is any."""
    evaluations: EvaluationState | None = None
    """The devices' evaluations that are open."""
    sum: SumStamp = SumStamp()
    sum_weight: int = 0
    groups: tuple[StoredGroup, ...] = ()
    """Where outliers are left out, the sum's file has a vector for each of these groups, end to end."""
    unmasking: int | None = None
    """The latest version whose secure sum may have reached its last stage. No second sum is made for that version."""
    round_began: float | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    """The bytes that have travelled each way in the open round."""
    steering: Steering | None = Field(None, exclude_if=lambda steering: steering is None)
    """The settings that the operator has changed in mid-run, if any."""
    changed: dict[str, int | float] = Field(default_factory=dict, exclude_if=lambda changed: not changed)
    """Those that have come into force in the open round, for its record."""

    def steered(self, job: JobIdentity) -> JobIdentity:
        """Return the job with the `federation` that is in force."""
        return job.replace(federation=self.steering.in_force.over(job.federation)) if self.steering else job

    def holding(self, total: Total) -> Self:
        """Return a copy that describes `total`. The vectors themselves go to the sum's file."""
        groups = (
            StoredGroup(key=key, weight=each.sum.weight, updates=each.updates, examples=each.examples, peak=each.peak)
            for key, each in (total.groups if isinstance(total, GroupedSum) else {}).items()
        )
        return self.replace(sum_weight=total.weight, groups=tuple(groups))

    def sum_from(self, stored: Sequence[Tensors]) -> PartialSum | GroupedSum:
        """Return the open round's sum, given the totals that its file holds."""
        if not self.groups:
            return PartialSum(stored[0] if stored else {}, self.sum_weight)
        groups = {
            each.key: Group(PartialSum(totals, each.weight), each.updates, each.examples, each.peak)
            for each, totals in zip(self.groups, stored, strict=True)
        }
        return GroupedSum(groups)

    @property
    def open_round(self) -> OpenRound | None:
        return self.open_round_of(self.coordinator.version, self.coordinator.tally) if self.coordinator else None

    def open_round_of(self, version: int, tally: Tally) -> OpenRound:
        counts = OpenRound.of(version + 1, tally)
        return counts.replace(changed=self.changed, bytes_up=self.bytes_up, bytes_down=self.bytes_down)


@dataclass
class Changes:
    """What has changed in a served run since its last commit, apart from its `Progress`."""

    enrolled: dict[str, float] = field(default_factory=dict)
    """The Unix time at which each new device enrolled."""
    revoked: list[str] = field(default_factory=list)
    retired: list[str] = field(default_factory=list)
    left: dict[str, bool] = field(default_factory=dict)
    """Whether each of these devices has left, or has come back."""
    receipts: dict[str, tuple[str, Outcome]] = field(default_factory=dict)
    """Each reporting device's ticket and outcome. A device gets no second ticket until these are saved."""
    total: Total | None = None
    """The open round's total, if it has changed. Nothing may add to it until the commit has ended."""
    records: list[RoundRecord] = field(default_factory=list)
    """New records, and ones that replace those of their versions."""
    turns: dict[str, ParticipationCount] = field(default_factory=dict)
    answers: Answers = field(default_factory=dict)
    sessions: dict[str, Session] = field(default_factory=dict)


class StoredDevices(NamedTuple):
    """The devices that have enrolled in a served run."""

    updates: dict[str, int]
    """How many updates have been accepted from each."""
    revoked: set[str]
    left: set[str]
    """The devices that have left, and may enrol again."""
    sessions: dict[str, Session]
    """The latest session of each device that sends one."""


class DeviceInfo(Schema):
    id: str
    enrolled_at: float
    """The time is in seconds since 1970."""
    updates: int
    state: Literal["active", "retired", "revoked", "left"]


class Store(Protocol):
    """What every run saves: its job, its history, and which devices may still take part."""

    def job(self) -> JobIdentity:
        """Return the job that the run was started or last resumed with."""

    def replace_job(self, job: JobIdentity) -> None:
        """Save the job that the run is resumed with."""

    def history(self) -> list[RoundRecord]:
        """Return the record of every round, in order of version."""

    def record_of(self, version: int) -> RoundRecord:
        """Return the record of a version that has been committed."""

    def amend(self, record: RoundRecord) -> None:
        """Replace the record of a version, to add scores that came after its commit."""

    def retired(self) -> set[str]:
        """Return the devices that have no privacy budget left."""

    def turns(self) -> dict[str, ParticipationCount]:
        """Return how often each device has taken part, in a job whose privacy depends on that."""


class EmulationStore(Store, Protocol):
    """What an emulated run adds: its tensors, and each device's state. It is for one thread, and holds a checkpoint."""

    def commit_round(
        self,
        checkpoint: Checkpoint,
        record: RoundRecord | None,
        states: Mapping[str, DeviceState],
        retired: Iterable[str],
        turns: Mapping[str, ParticipationCount],
        lost: Set[int],
    ) -> None:
        """Save a round, with the `states`, `retired` and `turns` that it changed.

        The store then keeps the checkpoint's versions and, in case of damage, the one before the newest. It drops the
        rest, and any that are `lost`.
        """

    def checkpoint(self, losses: Losses) -> Checkpoint:
        """Return the last checkpoint, without the `losses`. If its own weights are lost, it has the fallback's."""

    def kept_versions(self) -> list[int]:
        """Return the versions whose weights the store keeps, whether or not they are intact."""

    def intact_weights(self, version: int, spares: Iterable[Tensors] = ()) -> Tensors | None:
        """Return a kept version's weights or, if they are damaged, the first of `spares` that is a copy of them."""

    def rewrite_weights(self, version: int, weights: Tensors) -> None:
        """Save a kept version's weights again, from an intact copy."""

    def has_intact_state(self) -> bool:
        """Return whether the checkpoint's server state is undamaged."""

    def state_of(self, device: str) -> DeviceState | None:
        """Return a device's state, or None if it has none yet. Damaged tensors are left out, with a warning."""


class ServiceStore(Store, Protocol):
    """What a served run adds: its progress, the files of its versions, and its devices and their receipts.

    One thread writes. `history`, `record_of`, `outcome_of` and `list_devices` may be called from any thread at the same
    time. They answer as of the last commit, and never wait for the next.
    """

    def start(self, progress: Progress, weights: Blob) -> None:
        """Save a new run's first progress, and the file of its version 0."""

    def commit(self, progress: Progress, changes: Changes, added: Mapping[int, Blob], dropped: Iterable[int]) -> None:
        """Save `progress` and `changes`, and the versions that have been `added` to those kept or `dropped` from them.

        An accepted receipt counts towards its device's updates. What a single device answered to an evaluation is kept
        only while that evaluation is open in `progress`.
        """

    def progress(self) -> Progress | None:
        """Return the progress of the last commit, or None before `start`."""

    def version_files(self) -> dict[int, Blob]:
        """Return the file of each version that is kept, oldest first."""

    def devices(self) -> StoredDevices:
        """Return all the devices that have enrolled."""

    def answers(self) -> Answers:
        """Return the devices' answers to the evaluations that are open."""

    def outcome_of(self, device: str, ticket: str) -> Outcome | None:
        """Return what came of a report, or None if it is not among the device's last `RECEIPTS_PER_DEVICE`."""

    def list_devices(self, after: str, limit: int) -> list[DeviceInfo]:
        """Return up to `limit` devices whose ids come `after` that one, in order of id."""

    def is_in_place(self) -> bool:
        """Return whether the store is still where a restart would look for it. The check is cheap."""

    def put_back(self) -> None:
        """Write a store that is no longer in place afresh, as of its last commit, or raise `Damaged`."""
