"""The state of one run, which the emulator and the service both drive.

This is where a round closes and a version is made. It also decides why the run stops, what ε it has spent, which
versions it keeps, which devices score one, and what its summary says. It has no socket, clock or disk: a driver brings
the time, carries tasks and updates, and saves what changes.

A driver repeats these steps until the run has an `ending`:

1. It hands out the `coordinator`'s tasks, and folds the updates that count into a total with the `accumulator`.
2. Once the coordinator is ready, it calls `close_round`, which returns the round's record.
3. It calls `server_step` on the total, and `advance` with the result.
4. It saves the new version with its record, and only then gives that version to any device.
5. It shows the record to the `monitor`, and shows it again whenever the record gains scores.
"""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Literal, NamedTuple, TypeVar

from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.ledger import Ledger
from device_runtime.privacy.scores import SCORES
from device_runtime.protocol.messages import Task
from device_runtime.randomness import Randomness
from device_runtime.tensors import Tensors
from host.aggregation.mean import Mean, PartialSum
from host.aggregation.outliers import Outliers
from host.aggregation.server_update import Diverged, ServerUpdate, Total
from host.privacy.participation import Participation, ParticipationCount, Spending
from host.privacy.planning import with_quorum
from host.records import Collapse, DeviceMetrics, PrivacySpent, RoundRecord, RunSummary, Stopped, Tally
from host.rounds.coordinator import Coordinator, CoordinatorState
from host.rounds.evaluation import Answers, EvaluationRounds, EvaluationState
from host.rounds.monitor import Monitor, Rules
from host.rounds.private_scores import PooledScores
from host.settings import EvaluationSettings, Federation

T = TypeVar("T")

Ending = Literal["finished", "privacy_budget"]
Score = Callable[[Tensors], dict[str, float] | None]
"""A function that scores some weights on the test data. It returns None without test data, or if scoring failed."""


@dataclass(frozen=True)
class RunSettings:
    """What a run goes by. Only a served run's can change, through `RunState.retune`."""

    federation: Federation
    evaluation: EvaluationSettings
    guarantee: Guarantee | None
    lr: float
    """The devices' learning rate, before any schedule."""
    server_update: ServerUpdate
    rules: Rules
    private_scores: PooledScores | None = None


@dataclass(frozen=True)
class RunSnapshot:
    """What a driver has saved of a run. With only `weights`, it is a run at its start."""

    weights: Tensors
    server_state: Tensors = field(default_factory=dict)
    history: Sequence[RoundRecord] = ()
    kept: Container[int] = ()
    """The versions whose weights the driver still has."""
    coordinator: CoordinatorState | None = None
    retired: Iterable[str] = ()
    turns: Mapping[str, ParticipationCount] = field(default_factory=dict)
    ledger_epsilon: float | None = None
    """The most ε in any device's ledger, or None if the driver cannot read those."""
    is_exhausted: bool = False
    evaluations: EvaluationState | None = None
    answers: Answers = field(default_factory=dict)


class StepResult(NamedTuple):
    """The next version, and what was learnt in making it."""

    weights: Tensors
    server_state: Tensors
    outliers: Outliers
    metrics: dict[str, float] | None = None
    """The version's scores on the test data, if the guard or early stopping could not wait for them."""
    collapse: Collapse | None = None
    device_metrics: DeviceMetrics | None = None
    """The scores that came with a private job's updates, if they are due."""


class RunBudget:
    """The ε that a run's devices have spent, and whether the run can pay for another version.

    The stated ε is that of the device which has spent the most. It is found in one of three ways:

    - Where the host adds the noise, it counts each device's updates in `participation`, and enforces the limits itself.
    - Where devices add the noise, each keeps a ledger. The emulator can read those, and passes them to `note_ledgers`.
    - A service cannot read the ledgers, so it counts every task that it hands out, with `charge`.
    """

    def __init__(self, guarantee: Guarantee | None, rounds: int, saved: RunSnapshot) -> None:
        self._guarantee, version = guarantee, saved.coordinator.version if saved.coordinator else 0
        self.participation = Participation.under(guarantee, saved.turns, version)
        self._spending = Spending.under(guarantee, saved.turns)
        self._ledger_epsilon = saved.ledger_epsilon if self._spending else None
        self.plan_for(rounds)
        self.is_exhausted = saved.is_exhausted
        """The driver sets this once too few of its devices have any budget left to make a version."""

    def plan_for(self, rounds: int) -> None:
        self.affordable_rounds = self._guarantee.affordable_rounds(rounds) if self._guarantee else rounds

    def allows(self, version: int) -> bool:
        return not self.is_exhausted and version <= self.affordable_rounds

    def epsilon(self, version: int) -> float | None:
        """Return the most that any device has spent on this job by `version`, or None if the job adds no noise."""
        if self._ledger_epsilon is not None:
            return self._ledger_epsilon
        counts = self.participation or self._spending
        return self._guarantee.epsilon_after(counts.most, version) if self._guarantee and counts else None

    def note_ledgers(self, ledgers: Iterable[Ledger]) -> None:
        """Take account of the devices' ledgers that have changed."""
        if self._guarantee and self._ledger_epsilon is not None:
            delta = self._guarantee.delta
            self._ledger_epsilon = max([self._ledger_epsilon, *(ledger.epsilon(delta) for ledger in ledgers)])

    def charge(self, device: str, tasks: int, version: int) -> dict[str, ParticipationCount]:
        """Count `tasks` towards `version`, or -1 as a refund. Return the counts that changed, which must be saved."""
        return {device: self._spending.add(device, tasks, version)} if self._spending else {}

    def has_paid_in_full(self, device: str) -> bool:
        """Whether a device that adds its own noise has been given as many tasks as an empty ledger would allow."""
        return self._spending is not None and self._spending.is_spent(device)

    def charge_in_full(self, device: str, version: int) -> dict[str, ParticipationCount]:
        """Charge a device whose tasks have gone uncounted with all that its own ledger would allow."""
        return self.charge(device, self._guarantee.max_participations or 0, version) if self._guarantee else {}


class RunState:
    """The newest version of a run, and the rules that lead to the next. `now` is in seconds, on the driver's clock."""

    def __init__(self, settings: RunSettings, saved: RunSnapshot, *, secret: bytes) -> None:
        """Go on from what was `saved`. The `secret` seals the run's tickets."""
        self.federation = with_quorum(settings.federation, settings.guarantee)
        self.budget = RunBudget(settings.guarantee, self.federation.rounds, saved)
        self.coordinator = Coordinator(
            self.federation,
            lr=settings.lr,
            secret=secret,
            retired=saved.retired,
            state=saved.coordinator,
            participation=self.budget.participation,
        )
        self._private_scores = settings.private_scores  # They come with updates, and need no tasks of their own.
        self.evaluations = EvaluationRounds(
            settings.evaluation.replace(devices=None) if self._private_scores else settings.evaluation,
            self.federation,
            secret=secret,
            state=saved.evaluations,
            answers=saved.answers,
        )
        self.monitor = Monitor(settings.rules, saved.history, saved.kept)
        self._server_update = self._closed_under = settings.server_update
        self.restored_at = max((each.version for each in saved.history if each.restored_from is not None), default=0)
        """The latest version that went back to older weights, or 0."""
        self._unreleased = len([*takewhile(lambda each: each.restored_from is not None, reversed(saved.history))])
        """How many of the newest versions only repeat older weights, and so have cost no privacy."""
        self._start_from(saved.weights, saved.server_state)

    def retune(self, settings: RunSettings) -> None:
        """Go on under other settings. A round that has closed still makes its version under those that it had."""
        self.federation = with_quorum(settings.federation, settings.guarantee)
        self.budget.plan_for(self.federation.rounds)
        self.coordinator.retune(self.federation, settings.lr)
        self.evaluations.retune(self.federation)
        self._server_update, self._private_scores = settings.server_update, settings.private_scores
        self._start_from(self.weights, self.server_state)

    @property
    def version(self) -> int:
        """The newest version. From `close_round` until `advance`, `weights` are still those of the one before."""
        return self.coordinator.version

    @property
    def ending(self) -> Ending | None:
        """Why the run is over, or None while it can make another version."""
        if self.coordinator.is_finished or self.monitor.early_stop:
            return "finished"
        return None if self.budget.allows(self.version + 1) else "privacy_budget"

    @property
    def epsilon(self) -> float | None:
        """The most that any device has spent, or None if the job adds no noise."""
        return self.budget.epsilon(self.version - self._unreleased)

    def close_round(self, now: float, *, fleet: int | None = None) -> RoundRecord:
        """Close a round that is ready, and return its record so far. `fleet` is as in `Coordinator.is_ready`."""
        return self._record_of(self.coordinator.close(now, fleet=fleet))

    def abandon_round(self) -> RoundRecord:
        """Close a round without its updates. Step on an empty total next, so that correlated noise keeps its place."""
        return self._record_of(self.coordinator.abandon())

    def server_step(self, total: Total, randomness: Randomness, score: Score) -> StepResult:
        """Make the next version from the total of the round that has just closed. This is slow, and may be on a thread.

        Without a guard, this raises Diverged if the weights would not be finite. A round that the guard refuses has
        still drawn its noise and spent its budget, and only its step is undone.
        """
        server, monitor = self._closed_under, self.monitor
        total, outliers, usual_size = server.screen(total, self.weights, self.server_state)
        update, state = server.release(total, self.server_state, randomness)
        state, device_metrics = self._pool_scores(total, update, state)
        unchanged = StepResult(self.weights, state, outliers, device_metrics=device_metrics)
        score_last = partial(score, self.weights)
        try:
            weights, state = server.apply(self.version - 1, self.weights, update, state | usual_size)
            proposal = unchanged._replace(weights=weights, server_state=state)
        except Diverged:
            if not monitor.has_guard:
                raise
            return unchanged._replace(collapse=Collapse(reason="its weights were not finite"), metrics=score_last())
        if not monitor.needs_scores(self.version):
            return proposal
        metrics = score(proposal.weights)
        if collapse := monitor.judge(self.version, metrics, score_last):
            return unchanged._replace(collapse=collapse, metrics=score_last())
        return proposal._replace(metrics=metrics)

    def advance(self, record: RoundRecord, step: StepResult) -> RoundRecord:
        """Take `step` as the newest version, and return the round's record with what the step found."""
        self._start_from(step.weights, step.server_state)
        examples = record.examples and max(record.examples - step.outliers.examples, 0)
        return record.replace(
            metrics=step.metrics,
            device_metrics=step.device_metrics,
            collapse=step.collapse,
            outliers=step.outliers.updates,
            examples=examples,
        )

    def schedule_evaluation(self, now: float) -> None:
        """Open the devices' evaluation of the newest version, if it is due one. A finished run's last version is."""
        self.evaluations.open_if_due(self.version, now, is_last=self.ending == "finished")

    def assign_evaluation(self, device: str) -> Task | None:
        """Return an evaluation task for a device that has turned up, or None if no evaluation has a place for it.

        The evaluators are the first to turn up that have not retired, so a driver decides only their order.
        """
        return None if device in self.coordinator.retired else self.evaluations.assign(device)

    def versions_to_keep(
        self, versions: Mapping[int, T], *, newest: int = 1, also: Container[int] = ()
    ) -> dict[int, T]:
        """Return those of `versions` that a device is training on or scoring, the best, the `newest` few and `also`."""
        in_use = (
            self.coordinator.versions_in_use() | self.evaluations.versions_in_use() | self.monitor.versions_in_use()
        )
        return {
            version: each
            for version, each in versions.items()
            if version > self.version - newest or version in in_use or version in also
        }

    def withdraw(self, versions: Collection[int], damage: str) -> None:
        """Go on without `versions`, whose weights are lost. The open round's record will tell of the `damage`."""
        self.coordinator.withdraw(versions)
        self.evaluations.withdraw(versions)
        self.coordinator.tally.note_damage(damage)

    def step_back(self, weights: Tensors, randomness: Randomness, score: Score) -> StepResult:
        """Prepare a rollback to older `weights`, for `fall_back` and `advance`. This is slow, and changes nothing."""
        state = self._server_update.state_after_rollback(PooledScores.without(self.server_state), randomness)
        return StepResult(weights, state, Outliers(), score(weights) if self.monitor.has_guard else None)

    def fall_back(self, version: int) -> RoundRecord:
        """Close the round without its updates, as a version that has `version`'s weights, and return its record.

        After damage, the run was restored with those weights. In a rollback, the driver gives them to `advance`.
        """
        tally = self.coordinator.abandon()
        self.evaluations.withdraw(range(version + 1, self.version))
        self.restored_at, self._unreleased = self.version, self._unreleased + 1
        return RoundRecord.of(self.version, tally, self.epsilon).replace(restored_from=version)

    def _pool_scores(self, total: Total, update: Tensors, state: Tensors) -> tuple[Tensors, DeviceMetrics | None]:
        """Return the state with the noised scores in a round's mean `update`, and their figures if those are due."""
        if not (pool := self._private_scores) or SCORES not in update:
            return state, None
        mean = self._closed_under.accumulator
        assert isinstance(total, PartialSum) and isinstance(mean, Mean)
        state = pool.add(state, update[SCORES] * max(total.weight, mean.least_weight), int(total.weight))
        return state, pool.result(self.version, state) if self.federation.evaluates(self.version) else None

    def _record_of(self, tally: Tally) -> RoundRecord:
        self._closed_under, self._unreleased = self._server_update, 0
        return RoundRecord.of(self.version, tally, self.epsilon)

    def _start_from(self, weights: Tensors, server_state: Tensors) -> None:
        self.weights, self.server_state = weights, server_state
        self.accumulator = self._server_update.accumulator_after(weights, server_state)
        """What folds the updates of the open round."""


def summarise(
    rules: Rules,
    guarantee: Guarantee | None,
    history: Sequence[RoundRecord],
    kept: Container[int],
    *,
    metrics: dict[str, float] | None,
    epsilon: float | None,
    stopped: Stopped,
) -> RunSummary:
    """Sum up a run from what was saved of it, so that the summary agrees with a resume however the run ended.

    `kept` holds the versions whose weights are saved, and `metrics` are the last version's scores.
    """
    monitor, privacy = Monitor(rules, history, kept), PrivacySpent.under(guarantee, epsilon)
    return RunSummary.of(history, metrics=metrics, privacy=privacy, stopped=stopped).replace(
        best=monitor.best_of(history),
        early_stop=monitor.early_stop,
        collapses=sum(record.collapse is not None for record in history) if monitor.has_guard else None,
    )
