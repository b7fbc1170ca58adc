"""What a run says of itself: a `RoundRecord` for each line of its history, and the `RunSummary` of them all.

Their fields are the keys of `history.jsonl` and of `--json`. Every number is finite, so they are always valid JSON, and
no score is that of any one device. The coordinator counts an open round in a `Tally`, from which its record is made.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from device_runtime.compression import Codec
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.protocol.messages import Cause, Code, Report
from device_runtime.schema import Schema
from device_runtime.tensors import Tensors
from host.settings import ScoreSource

TurnedAway = Literal["no_place", "had_its_share", "resting", "privacy", "paused"]
FailureKind = Literal["error", "aborted", "no_answer", "revoked", "discarded"]
Stopped = Literal["finished", "privacy_budget", "interrupted", "failed"]
SeededNoise = Literal["protects nobody"] | None
"""The mark beside an epsilon whose noise anyone can recompute. It is in words, for whoever reads the JSON alone."""

PROTECTS_NOBODY: Final = "protects nobody"
_HOUR = 3600


@dataclass
class Tally:
    """Who asked for work in one round, and what became of the tasks that ended in it."""

    lr: float
    """The learning rate that goes out with the round's tasks."""
    updates: int = 0
    failed: int = 0
    declined: int = 0
    late: int = 0
    staleness: int = 0
    """How many versions behind the updates were, in sum."""
    examples: int | None = None
    stats: dict[str, float] = field(default_factory=dict)
    """The mean of each statistic, over the updates that came with it."""
    senders: dict[str, int] = field(default_factory=dict)
    """How many updates came with each statistic."""
    first_error: str | None = None
    assigned: int = 0
    turned_away: Counter[TurnedAway] = field(default_factory=Counter)
    failures: Counter[FailureKind] = field(default_factory=Counter)
    refused: Counter[Code] = field(default_factory=Counter)
    damage: str | None = None
    """What damage to the run's files has cost it during this round, in words."""

    def count_update(self, report: Report, staleness: int) -> None:
        self.updates += 1
        self.staleness += staleness
        if report.examples is not None:
            self.examples = (self.examples or 0) + report.examples
        for name, value in report.stats.items():
            self.senders[name] = senders = self.senders.get(name, 0) + 1
            mean = self.stats.get(name, 0.0)
            # A running mean, because a sum of finite values can overflow.
            self.stats[name] = mean + (value / senders - mean / senders)

    def count_failure(self, device: str, kind: FailureKind, reason: str) -> None:
        self.failed += 1
        self.failures[kind] += 1
        if self.first_error is None:
            self.first_error = f"device {device!r}: {reason}"

    def discard_updates(self) -> None:
        """Count the updates so far as failures, since they will be in no version."""
        if self.updates:
            self.failed += self.updates
            self.failures["discarded"] += self.updates
        self.updates, self.staleness, self.examples = 0, 0, None
        self.stats, self.senders = {}, {}

    def note_damage(self, words: str) -> None:
        if words not in (self.damage or ""):
            self.damage = f"{self.damage}; {words}" if self.damage else words


class FleetRecord(Schema):
    """What the tasks that ended in an emulated round would have cost its fleet, in simulated time.

    A task is wasted if it brings no update that counts.
    """

    clock: NonNegativeFloat
    """Seconds from the start of the run to the end of this round."""
    device_seconds: NonNegativeFloat
    """The seconds spent downloading, training and uploading, summed over the devices."""
    dropped: NonNegativeInt
    """The wasted tasks that their devices abandoned."""
    wasted_tasks: NonNegativeInt
    wasted_seconds: NonNegativeFloat
    wasted_bytes: NonNegativeInt


class FleetSummary(Schema):
    """What a whole emulated run would have cost its fleet, in simulated time."""

    hours: NonNegativeFloat
    device_hours: NonNegativeFloat
    dropped: NonNegativeInt
    wasted_tasks: NonNegativeInt
    wasted_device_hours: NonNegativeFloat
    wasted_bytes: NonNegativeInt
    target_accuracy: float | None
    rounds_to_target: PositiveInt | None = None
    """The first version whose accuracy met the target. If none did, this and the two below are None."""
    hours_to_target: NonNegativeFloat | None = None
    bytes_to_target: NonNegativeInt | None = None
    """The bytes down and up until that version, whether wasted or not."""

    @classmethod
    def of(cls, history: Sequence[RoundRecord], target_accuracy: float | None) -> Self:
        rounds = [record.fleet for record in history if record.fleet]
        summary = cls(
            hours=rounds[-1].clock / _HOUR if rounds else 0.0,
            device_hours=sum(each.device_seconds for each in rounds) / _HOUR,
            dropped=sum(each.dropped for each in rounds),
            wasted_tasks=sum(each.wasted_tasks for each in rounds),
            wasted_device_hours=sum(each.wasted_seconds for each in rounds) / _HOUR,
            wasted_bytes=sum(each.wasted_bytes for each in rounds),
            target_accuracy=target_accuracy,
        )
        traffic = 0
        for record in history:
            traffic += record.bytes_down + record.bytes_up
            if target_accuracy and record.fleet and (record.metrics or {}).get("accuracy", 0) >= target_accuracy:
                hours = record.fleet.clock / _HOUR
                return summary.replace(rounds_to_target=record.version, hours_to_target=hours, bytes_to_target=traffic)
        return summary


class Traffic(Schema):
    """What went to and from some clients, in a run that was emulated under `use_sizing`."""

    clients: NonNegativeInt = 0
    elements_down: NonNegativeInt = 0
    bits_down: NonNegativeInt = 0
    elements_up: NonNegativeInt = 0
    bits_up: NonNegativeInt = 0

    @classmethod
    def of_client(cls, down: Codec, up: Codec, update: Tensors) -> Self:
        """Return one client's traffic. Its `update` is empty if it sent none."""
        return cls(
            clients=1,
            elements_down=down.elements,
            bits_down=8 * down.payload_bytes,
            elements_up=up.elements if update else 0,
            bits_up=8 * up.bytes_of(update) if update else 0,
        )


class RoundSizing(Traffic):
    version: PositiveInt
    workers: tuple[Traffic, ...]


class Sizing(Traffic):
    """The totals of those rounds that were sized."""

    rounds: tuple[RoundSizing, ...]

    @classmethod
    def of(cls, workers_by_version: Mapping[int, Sequence[Traffic]]) -> Self:
        rounds = tuple(
            RoundSizing(version=version, workers=tuple(workers), **_totals(workers))
            for version, workers in workers_by_version.items()
        )
        return cls(rounds=rounds, **_totals(rounds))


def by_worker(clients: Sequence[tuple[int, Traffic]]) -> tuple[Traffic, ...]:
    """Add up the traffic of single clients, each given with the index of its worker."""
    shares: list[list[Traffic]] = [[] for _ in range(max((worker + 1 for worker, _ in clients), default=0))]
    for worker, traffic in clients:
        shares[worker].append(traffic)
    return tuple(Traffic(**_totals(share)) for share in shares)


def _totals(parts: Sequence[Traffic]) -> dict[str, int]:
    return {key: sum(getattr(part, key) for part in parts) for key in Traffic.model_fields}


class Collapse(Schema):
    """Why the guard refused a round's model. The round's version then has the weights of the one before."""

    reason: str
    metrics: dict[str, float] | None = None
    """The scores of the model that was refused, or None if its weights were not finite."""


class Best(Schema):
    """The version that scored best, by one `metric` from one `source`."""

    version: PositiveInt
    metric: str
    source: ScoreSource
    metrics: dict[str, float]
    """All the version's scores from that source."""


class EarlyStop(Schema):
    version: PositiveInt
    """The version whose score used up the patience."""
    metric: str
    source: ScoreSource
    improved_at: PositiveInt | None
    """The last version that was an improvement, or None if the score was never finite."""


class Spread(Schema):
    """One metric over the devices that it is defined on, each of which counts once."""

    count: PositiveInt
    mean: float
    p10: float
    p50: float
    p90: float


class DeviceMetrics(Schema):
    """One version's scores on the examples that devices hold back."""

    version: PositiveInt
    devices: NonNegativeInt
    """How many devices' scores count."""
    examples: NonNegativeInt = 0
    pooled: dict[str, float] = Field(default_factory=dict)
    """The scores of all their held-back examples together. One that is not finite is left out."""
    spread: dict[str, Spread] = Field(default_factory=dict)
    rounds: PositiveInt | None = Field(None, exclude_if=lambda rounds: rounds is None)
    """Under privacy: how many rounds, up to this version's, are pooled. Their devices scored the weights that they were
    given, so the figures are those of the versions before this one. Each device, or under DP-SGD each example, weighs
    the same, and `examples` and `spread` are withheld."""
    intervals: dict[str, tuple[float, float]] = Field(default_factory=dict, exclude_if=lambda intervals: not intervals)
    """Under privacy: the range in which each score would lie without its noise, with 95% confidence."""
    outliers: NonNegativeInt = 0
    """Devices whose numbers were not finite, or were out of all proportion to the others'."""
    empty: NonNegativeInt = 0
    """Devices that hold nothing back."""
    declined: NonNegativeInt = 0
    """Devices whose privacy policy lets no score leave."""
    failed: NonNegativeInt = 0
    """Devices that raised, or did not answer in time."""

    @property
    def scores(self) -> dict[str, float] | None:
        """The pooled scores, or None if nothing was learnt of the version, not even that they are not finite."""
        if self.rounds:
            return self.pooled or None
        return self.pooled if self.devices or self.outliers else None


class Funnel(Schema):
    """How many devices got through each step of a round, from asking for work to answering.

    A task is `assigned` in the round in which it begins, and may end in a later one. It ends once, as one of that
    round's `updates`, `failed`, `declined` or `late`.
    """

    checked_in: NonNegativeInt = 0
    """Requests for a new task, so a device that waits counts again each time that it asks."""
    assigned: NonNegativeInt = 0
    reported: NonNegativeInt = 0
    """Answers that came in time, with an update or without."""
    turned_away: dict[TurnedAway, PositiveInt] = Field(default_factory=dict)
    """Why the other check-ins got no task."""
    failures: dict[FailureKind, PositiveInt] = Field(default_factory=dict)
    """The round's `failed`, by cause."""
    refused: dict[Code, PositiveInt] = Field(default_factory=dict)
    """Requests that a service refused, by the protocol's code."""

    @classmethod
    def of(cls, tally: Tally) -> Self:
        unused = tally.declined + tally.failures["error"] + tally.failures["aborted"] + tally.failures["discarded"]
        return cls(
            checked_in=tally.assigned + tally.turned_away.total(),
            assigned=tally.assigned,
            reported=tally.updates + unused,
            turned_away=tally.turned_away,
            failures=tally.failures,
            refused=tally.refused,
        )


class OpenRound(Schema):
    """The counts so far of the round that will produce `version`, named as its record will have them."""

    version: PositiveInt
    updates: NonNegativeInt
    failed: NonNegativeInt
    declined: NonNegativeInt
    late: NonNegativeInt
    funnel: Funnel
    damage: str | None = None
    changed: dict[str, int | float] = Field(default_factory=dict, exclude_if=lambda changed: not changed)
    bytes_up: NonNegativeInt = 0
    bytes_down: NonNegativeInt = 0

    @classmethod
    def of(cls, version: int, tally: Tally) -> Self:
        counts = {"updates": tally.updates, "failed": tally.failed, "declined": tally.declined, "late": tally.late}
        return cls(version=version, funnel=Funnel.of(tally), damage=tally.damage, **counts)


class RoundRecord(Schema):
    """One line of the history: the round that produced `version`."""

    version: PositiveInt
    updates: NonNegativeInt
    outliers: NonNegativeInt = Field(0, exclude_if=lambda outliers: not outliers)
    """How many of the `updates` dwarfed the rest, and were left out of the mean and of `examples`."""
    untrained: dict[Cause, PositiveInt] = Field(default_factory=dict, exclude_if=lambda untrained: not untrained)
    """How many of the `updates` came from tasks that failed under privacy, by cause. Only the emulator knows."""
    failed: NonNegativeInt = 0
    """Devices that raised, sent an invalid update, aborted or ran out of time."""
    declined: NonNegativeInt = 0
    """Devices whose privacy budget was spent."""
    late: NonNegativeInt = 0
    """Devices still at work when this version left their task too old to count."""
    funnel: Funnel | None = Field(None, exclude_if=lambda funnel: funnel is None)
    """How far devices got in the round, or None for a round that the first release saved."""
    staleness: NonNegativeFloat = 0.0
    """How many versions behind its updates were, on average."""
    examples: NonNegativeInt | None = None
    """The examples behind the updates, or None under differential privacy, where devices withhold their counts."""
    lr: NonNegativeFloat | None = None
    """The learning rate that went out with its tasks."""
    stats: dict[str, float] = Field(default_factory=dict)
    """The mean of each statistic over the devices that sent it, such as `loss` and `seconds`."""
    metrics: dict[str, float] | None = None
    """This version's scores on the test data, if it was evaluated. A score that is not finite is left out."""
    device_metrics: DeviceMetrics | None = Field(None, exclude_if=lambda metrics: metrics is None)
    """This version's scores on the examples that devices hold back, if they were asked."""
    collapse: Collapse | None = Field(None, exclude_if=lambda collapse: collapse is None)
    """Why the guard refused this round's model, if it did. `metrics` are then those of the last good one."""
    damage: str | None = Field(None, exclude_if=lambda damage: damage is None)
    """What damage to the run's files cost it during this round, in words."""
    sum_lost: bool = Field(False, exclude_if=lambda is_lost: not is_lost)
    """Whether the round's secure sum was lost once unmasking had begun, so that it ended with no updates."""
    restored_from: NonNegativeInt | None = Field(None, exclude_if=lambda version: version is None)
    """The version whose weights this one took, with no updates: in a rollback, or after the newest were lost."""
    rolled_back: bool = Field(False, exclude_if=lambda is_rollback: not is_rollback)
    """Whether the job's operator asked for that."""
    changed: dict[str, int | float] = Field(default_factory=dict, exclude_if=lambda changed: not changed)
    """The new value of each setting that was changed in mid-run, if this is the first round to go by it."""
    bytes_up: NonNegativeInt = 0
    bytes_down: NonNegativeInt = 0
    seconds: NonNegativeFloat = 0.0
    """The round's wall time, without evaluation."""
    epsilon: NonNegativeFloat | None = None
    """The most that any device has spent so far."""
    seeded_noise: SeededNoise = Field(None, exclude_if=lambda mark: mark is None)
    """The mark of every round from the first whose noise the emulator drew from the job's seed."""
    fleet: FleetRecord | None = None
    """The round's cost to its fleet, if the run is emulated and its job describes one."""
    sizing: tuple[Traffic, ...] | None = Field(None, exclude_if=lambda sizing: sizing is None)
    """The traffic of each of the stack's workers, under `emulator.use_sizing`."""

    @classmethod
    def of(cls, version: int, tally: Tally, epsilon: float | None) -> Self:
        """Begin the record of a round that has just closed. The driver adds its traffic, its time and its scores."""
        return cls(
            version=version,
            updates=tally.updates,
            failed=tally.failed,
            declined=tally.declined,
            late=tally.late,
            funnel=Funnel.of(tally),
            staleness=tally.staleness / max(tally.updates, 1),
            damage=tally.damage,
            examples=tally.examples,
            lr=tally.lr,
            stats=tally.stats,
            epsilon=epsilon,
        )


def seeded_noise_in(history: Sequence[RoundRecord]) -> SeededNoise:
    return history[-1].seeded_noise if history else None


class PrivacySpent(Schema):
    epsilon: NonNegativeFloat
    delta: NonNegativeFloat
    seeded_noise: SeededNoise = Field(None, exclude_if=lambda mark: mark is None)

    @classmethod
    def under(cls, guarantee: Guarantee | None, epsilon: float | None) -> Self | None:
        return cls(epsilon=epsilon or 0.0, delta=guarantee.delta) if guarantee and guarantee.is_noised else None


class Baseline(Schema):
    """The same model, trained in one place on the pooled data."""

    examples: NonNegativeInt
    """The examples that it trained on, which are as many as the run's updates had, counting repeats."""
    metrics: dict[str, float]
    """The baseline's scores on the test data, which are empty if it diverged."""


class RunSummary(Schema):
    """A run's totals, across resumes."""

    rounds: NonNegativeInt
    updates: NonNegativeInt
    updates_per_second: NonNegativeFloat
    """The rate from the first task to the last version, without the time spent on evaluation."""
    bytes_up: NonNegativeInt
    bytes_down: NonNegativeInt
    metrics: dict[str, float] | None
    """The final model's scores, as in `RoundRecord`, or None without test data."""
    privacy: PrivacySpent | None
    stopped: Stopped
    failure: str | None = Field(None, exclude_if=lambda failure: failure is None)
    """Why a served job has `failed`."""
    cancelled: Literal[True] | None = Field(None, exclude_if=lambda cancelled: cancelled is None)
    """Whether its operator `interrupted` a served job, which then goes on only if it is given more rounds."""
    device_metrics: DeviceMetrics | None = Field(None, exclude_if=lambda metrics: metrics is None)
    """The devices' scores of the newest version that they were asked about, since any rollback."""
    early_stop: EarlyStop | None = Field(None, exclude_if=lambda stop: stop is None)
    """Why a run has `finished` short of its rounds."""
    best: Best | None = Field(None, exclude_if=lambda best: best is None)
    """The best version, or None if no version has been scored."""
    collapses: NonNegativeInt | None = Field(None, exclude_if=lambda collapses: collapses is None)
    """How many rounds the guard refused, or None without a guard."""
    outliers: PositiveInt | None = Field(None, exclude_if=lambda outliers: outliers is None)
    """The updates that were left out of the mean, if any were."""
    baseline: Baseline | None = Field(None, exclude_if=lambda baseline: baseline is None)
    fleet: FleetSummary | None = None
    sizing: Sizing | None = Field(None, exclude_if=lambda sizing: sizing is None)

    @classmethod
    def of(
        cls,
        history: Sequence[RoundRecord],
        *,
        metrics: dict[str, float] | None,
        privacy: PrivacySpent | None,
        stopped: Stopped,
    ) -> Self:
        updates, seconds = sum(record.updates for record in history), sum(record.seconds for record in history)
        last_rollback = max((record.version for record in history if record.rolled_back), default=0)
        evaluated = [record.device_metrics for record in history if record.version >= last_rollback]
        sized = {record.version: record.sizing for record in history if record.sizing}
        return cls(
            rounds=len(history),
            updates=updates,
            updates_per_second=updates / seconds if seconds else 0.0,
            bytes_up=sum(record.bytes_up for record in history),
            bytes_down=sum(record.bytes_down for record in history),
            metrics=metrics,
            privacy=privacy and privacy.replace(seeded_noise=seeded_noise_in(history)),
            stopped=stopped,
            outliers=sum(record.outliers for record in history) or None,
            device_metrics=next(filter(None, reversed(evaluated)), None),
            sizing=Sizing.of(sized) if sized else None,
        )
