"""A served job from the outside: the settings that it is given, and the status that its operator sees."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import Field

from device_runtime.config.plugins import Components
from device_runtime.metrics.scorecard import Scorecard
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.modes import AnyGuarantee
from device_runtime.schema import Schema
from host.records import DeviceMetrics, RoundRecord
from host.reporting.pipeline import PipelineFacts
from host.rounds.monitor import Rules
from host.rounds.run import Score
from host.service.roster import Caller
from host.store.identity import JobIdentity
from host.store.interface import JobFailure

Phase = Literal["running", "paused", "finished", "cancelled", "privacy_budget", "failed"]

UNDER_WAY = ("running", "paused")
DEFAULT_KEEP_VERSIONS = 10


@dataclass(frozen=True)
class JobSettings:
    identity: JobIdentity
    """The job's identity, whose `data` is None: the devices hold the data, and the host's test data may change."""
    pipeline: PipelineFacts
    keep_versions: int = DEFAULT_KEEP_VERSIONS
    """How many of the newest versions stay on disk, beside any that a device is training on."""
    score: Score | None = None
    """The function that scores weights on the test data. It is called on a thread, one call at a time."""
    rest: float = 0.0
    """Seconds that a device is asked to wait after each report, beyond what the load calls for."""
    components: Components = field(default_factory=dict)
    """The plugins' types, among which the job may name a server optimizer or an aggregator."""
    rules: Rules = field(default_factory=Rules)
    scorecard: Scorecard | None = None
    """The metrics that turn devices' totals into scores. A job with `evaluation.devices` needs it."""
    retries_failure: bool = True
    """Whether opening a job that has failed tries it again. If not, only its operator's `resume` does."""
    is_exhausted: bool = False
    """Whether the job has already given up waiting for devices with budget left. If not, opening it waits again."""
    identify: Callable[[str], Caller] | None = None
    """In a population's job, the function that gives the member which holds a credential, or refuses it."""
    on_round: Callable[[RoundRecord], None] | None = None
    """A callback for each new round in order, once it has scores. It runs on the event loop, and must not block."""

    @property
    def guarantee(self) -> Guarantee | None:
        return self.pipeline.guarantee


class Counters(Schema):
    """Counts since this host started. They only rise."""

    check_ins: int = 0
    assignments: int = 0
    accepted: int = 0
    noted: int = 0
    duplicates: int = 0
    commits: int = 0
    failed_commits: int = 0
    commit_seconds: float = 0.0


class Hindrance(Schema):
    """Why a job that is running makes no version."""

    kind: Literal["waiting", "failing"]
    reason: str


class JobStatus(Schema):
    id: str
    name: str
    population: str | None = None
    """The name of the job's population. A job of `serve` has none, and no time of submission."""
    submitted_at: float | None = None
    state: Phase
    failure: JobFailure | None
    hindrance: Hindrance | None
    available: bool
    """Whether the job can save. It cannot from a failed commit to the next good one, or while its results fail."""
    repairs: tuple[str, ...]
    """The latest damage to its files that this host has found, and what it did, in words."""
    version: int
    seconds_since_version: float
    """The time is on the job's clock, which stops while it is paused or the host is down."""
    rounds: int
    versions: tuple[int, ...]
    """The versions whose weights can be fetched."""
    enrolled: int
    seen: int
    """Devices that have asked for work, or answered, in the last `seen_seconds`. None is retired or revoked."""
    seen_seconds: float
    working: int
    """Devices that hold an open assignment."""
    buffered: int
    """Updates towards the next version."""
    devices_per_round: int
    round_timeout: float
    lr: float
    """The devices' learning rate, before any schedule."""
    pending: tuple[str, ...] = ()
    """Which of those three settings have been changed, and apply only from the next round."""
    retired: int
    revoked: int
    left: int
    """Devices that have left, and have not joined again."""
    standing_by: dict[str, int] = Field({}, exclude_if=lambda counts: not counts)
    """How many devices take no training task, by the reason that they have given since this host started."""
    updates: int
    """The updates in all the versions so far. The two totals of bytes are of those versions too."""
    bytes_up: int
    bytes_down: int
    metrics: dict[str, float] | None
    """The test scores of the newest version that has any."""
    device_metrics: DeviceMetrics | None = Field(None, exclude_if=lambda metrics: metrics is None)
    """The devices' scores of the newest version that has any."""
    guarantee: AnyGuarantee | None = None
    """The job's privacy terms, if it has any."""
    epsilon: float | None
    counters: Counters

    @classmethod
    def unopened(cls, id: str, name: str, reason: str) -> Self:
        """Return the status of a job whose run cannot be read, and whose figures are therefore unknown."""
        counts = {name: 0 for name, field in cls.model_fields.items() if field.annotation in (int, float)}
        unknown = dict.fromkeys(("hindrance", "metrics", "epsilon")) | dict.fromkeys(("repairs", "versions"), ())
        failure = JobFailure(cause="its run cannot be opened", message=reason)
        facts = {"id": id, "name": name, "state": "failed", "failure": failure, "available": True}
        return cls.model_validate(counts | unknown | facts | {"counters": Counters()})
