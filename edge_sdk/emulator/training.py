"""The emulator as a driver of `RunState`: it plays each round in virtual time, on worker processes, and saves it.

A round is saved in one transaction, before anybody hears of it. So whenever a run is stopped, its folder holds a whole
number of rounds, and a resumed run equals an unbroken one.
"""

import logging
import time
from dataclasses import replace

from device_runtime.interfaces import Signal
from device_runtime.randomness import SeededRandomness
from device_runtime.tensors import Tensors
from edge_sdk.emulator.diagnosis import HiddenFailures, fault_in, is_out_of_budget
from edge_sdk.emulator.preparation import Plan
from edge_sdk.emulator.rounds import EmulatedEvaluation, Round, RoundOutcome
from edge_sdk.emulator.stacks import DevicePool, Stacks
from edge_sdk.emulator.timeline import Timeline, TimelineState, with_emulated_timeout
from edge_sdk.tracking import Observer
from host.aggregation.mean import PartialSum
from host.records import RoundRecord, by_worker, seeded_noise_in
from host.rounds.private_scores import PooledScores
from host.rounds.run import RunSettings, RunSnapshot, RunState
from host.store.emulated import EmulatedRun
from host.store.interface import Checkpoint

logger = logging.getLogger(__name__)


def resume(plan: Plan, folder: EmulatedRun, checkpoint: Checkpoint) -> tuple[RunState, Timeline]:
    """Return the run and its virtual time, as they were at `checkpoint`."""
    timeline = TimelineState.model_validate_json(checkpoint.timeline) if checkpoint.timeline else None
    settings = RunSettings(
        federation=with_emulated_timeout(plan.federation, plan.conditions),
        evaluation=plan.identity.evaluation,
        guarantee=plan.guarantee,
        lr=plan.model.manifest.lr,
        server_update=plan.server_update,
        rules=plan.rules,
        private_scores=PooledScores.of(plan.model.manifest, plan.guarantee, plan.identity.evaluation, plan.federation),
    )
    saved = RunSnapshot(
        weights=checkpoint.weights,
        server_state=checkpoint.state,
        history=folder.history(),
        kept=checkpoint.versions,
        coordinator=timeline.coordinator if timeline else None,
        retired=folder.retired(),
        turns=folder.turns(),
        ledger_epsilon=checkpoint.epsilon or 0.0,
        is_exhausted=checkpoint.exhausted,  # An emulated population cannot grow, so this is final.
    )
    run = RunState(settings, saved, secret=SeededRandomness(plan.conditions.seed).key("tickets"))
    return run, Timeline(run.coordinator, plan.fleet.population, plan.conditions, timeline)


def recover(plan: Plan, folder: EmulatedRun) -> None:
    """Mend a damaged checkpoint, or else save one that goes on without what was lost."""
    losses = folder.restore()
    for repair in [*folder.repairs, *([losses] if losses else [])]:
        logger.warning(f"In {folder.path}, {repair}")
    if not losses:
        return
    checkpoint, record = folder.checkpoint(losses), None
    run, timeline = resume(plan, folder, checkpoint)
    run.withdraw(losses.versions, str(losses))
    if losses.fallback is not None:
        fleet = plan.conditions.fleet and timeline.costs.record(timeline.now)
        record = run.fall_back(losses.fallback).replace(fleet=fleet, seeded_noise=seeded_noise_in(folder.history()))
    timeline.drop_ended_tasks()
    checkpoint = replace(checkpoint, version=run.version, timeline=timeline.snapshot().model_dump_json())
    folder.commit(checkpoint, record, {}, (), lost=losses.versions)


class Training:
    """The emulator's loop, which goes on from the last checkpoint in the run's folder."""

    def __init__(self, plan: Plan, folder: EmulatedRun, pool: DevicePool) -> None:
        self._plan, self._folder = plan, folder
        self._checkpoint = folder.checkpoint()
        self.run, self._timeline = resume(plan, folder, self._checkpoint)
        self._stacks = Stacks(plan.stack.settings, pool, self.run.accumulator, folder.path)
        self._evaluation = EmulatedEvaluation(plan, pool, folder.state_of)
        self._hidden = HiddenFailures(len(plan.fleet.population))
        self._seeded_noise = plan.seeded_noise(folder.history())
        self._scoring_seconds, self._has_warned = 0.0, False

    def play_rounds(self, observer: Observer, stop: Signal) -> None:
        """Play rounds until the run has an ending, or `stop` fires."""
        plan, run, saving_seconds = self._plan, self.run, 0.0
        while not (run.ending or stop.triggered):
            began = time.perf_counter() - saving_seconds  # The time to save a round counts towards the next.
            self._stacks.accumulator = run.accumulator
            current = Round(self._timeline, self._checkpoint.versions, self._stacks, self._folder.state_of)
            current.play()
            if not self._timeline.is_ready:
                self._give_up(current.outcome)
                return
            record, self._scoring_seconds = self._close(current), 0.0
            step = run.server_step(current.outcome.total, plan.fleet.seeds.at(run.version - 1), self._timed_score)
            record = run.advance(record, step).replace(seconds=time.perf_counter() - began - self._scoring_seconds)
            record = self._scored(record, current.outcome)
            saving_seconds = self._save(record, current.outcome)
            observer.advanced(record)
            run.monitor.observe(record)
            run.monitor.raise_if_collapsing()

    def _give_up(self, outcome: RoundOutcome) -> None:
        """End a run whose round has nobody left to ask. If budgets are the cause, save that round's privacy charges."""
        if not is_out_of_budget(self._timeline):
            raise fault_in(self._plan, self._timeline)
        self.run.budget.note_ledgers(state.ledger for state in outcome.states.values())
        self.run.budget.is_exhausted = True
        exhausted = replace(self._checkpoint, epsilon=self.run.epsilon, exhausted=True)
        self._folder.commit(exhausted, None, outcome.states, outcome.retired)

    def _close(self, current: Round) -> RoundRecord:
        """Close the round, let the late devices finish, and open any secure sum. Return the round's record so far."""
        plan, run, outcome = self._plan, self.run, current.outcome
        untrained = self._hidden.count(run.version + 1, outcome)
        if (error := run.coordinator.tally.first_error) and not self._has_warned:
            logger.warning("Devices that fail are counted and left out. The first was %s", error)
            self._has_warned = True
        record = run.close_round(self._timeline.now)
        late = self._timeline.next_round()
        devices_pay = plan.guarantee and plan.guarantee.device_adds_noise
        if devices_pay or plan.model.manifest.keeps_tensors:
            current.train_late(late)
        if plan.secure:
            assert isinstance(outcome.total, PartialSum)
            versions = self._checkpoint.versions
            outcome.total = plan.secure.total(outcome.total, outcome.counted, late, self._stacks, versions)
        run.budget.note_ledgers(state.ledger for state in outcome.states.values())
        has_fleet = plan.conditions.fleet is not None
        return record.replace(
            untrained=untrained,
            bytes_up=outcome.bytes_up + (current.costs.late_bytes_up if has_fleet else 0),
            bytes_down=outcome.bytes_down,
            epsilon=run.epsilon,
            seeded_noise=self._seeded_noise,
            fleet=current.costs.record(self._timeline.now) if has_fleet else None,
            sizing=by_worker(outcome.sizing) or None,
        )

    def _timed_score(self, weights: Tensors) -> dict[str, float] | None:
        """Score weights for the server step. A round's `seconds` leave that time out."""
        began = time.perf_counter()
        metrics = self._plan.score(weights)
        self._scoring_seconds += time.perf_counter() - began
        return metrics

    def _scored(self, record: RoundRecord, outcome: RoundOutcome) -> RoundRecord:
        """Add the scores that the new version is due, on the test data and from devices."""
        if record.metrics is None and self._plan.federation.evaluates(record.version):
            record = record.replace(metrics=self._plan.score(self.run.weights))
        self.run.schedule_evaluation(self._timeline.now)
        return record.replace(device_metrics=record.device_metrics or self._evaluation.play(self.run, outcome.states))

    def _save(self, record: RoundRecord, outcome: RoundOutcome) -> float:
        """Commit the new version, and return the seconds that it took."""
        run, began = self.run, time.perf_counter()
        self._checkpoint = Checkpoint(
            version=run.version,
            weights=run.weights,
            state=run.server_state,
            epsilon=run.epsilon,
            older=run.versions_to_keep(self._checkpoint.versions),
            timeline=self._timeline.snapshot().model_dump_json(),
        )
        turns = run.budget.participation.latest if run.budget.participation else None
        self._folder.commit(self._checkpoint, record, outcome.states, outcome.retired, turns)
        if record.collapse:
            logger.warning(f"The guard refused round {record.version:,}, since {record.collapse.reason}")
        return time.perf_counter() - began
