"""From a run's last checkpoint to its last round: play a round, make a version, save it."""

import logging
import time
from dataclasses import replace

from device_runtime.errors import EdgeError
from device_runtime.pipeline.interfaces import Signal
from device_runtime.randomness import SeededRandomness
from edge_sdk.emulator.observer import Observer
from edge_sdk.emulator.preparation import Plan
from edge_sdk.emulator.rounds import DevicePool, Round, Rounds
from host.aggregation.server_step import next_version
from host.coordinator.machine import Coordinator
from host.coordinator.records import RoundRecord
from host.store.database import Checkpoint
from host.store.folder import RunFolder

logger = logging.getLogger(__name__)


class RoundFailed(EdgeError):
    """Too few devices could train."""


def train(plan: Plan, run: RunFolder, pool: DevicePool, observer: Observer, stop: Signal) -> None:
    """Returns once the rounds are done, the budgets are spent or `stop` fires. The outcome is whatever `run` holds."""
    checkpoint = run.checkpoint()
    coordinator = Coordinator(
        plan.federation,
        lr=plan.model.manifest.lr,
        secret=SeededRandomness(plan.fleet.seed).key("tickets"),
        version=checkpoint.version,
        retired=run.retired(),
    )
    rounds = Rounds(coordinator, pool, plan.fleet, run.state_of)
    lap_began, has_warned = time.perf_counter(), False
    while not (coordinator.is_finished or stop.triggered):
        played = rounds.play(checkpoint.weights)
        checkpoint = replace(checkpoint, epsilon=_most_spent(plan, checkpoint, played))
        if not played.is_complete:
            if played.gave_up or not coordinator.retired:
                raise _failure(plan, checkpoint, played)
            run.commit(replace(checkpoint, exhausted=True), None, played.states, played.retired)
            return
        if played.tally.failed and not has_warned:
            logger.warning("Devices that fail are counted and left out. The first was %s", played.tally.first_error)
            has_warned = True
        checkpoint = _advance(plan, checkpoint, played)
        seconds = time.perf_counter() - lap_began
        is_due = checkpoint.version % plan.federation.evaluate_every == 0 or coordinator.is_finished
        record = _record(checkpoint, played, seconds, plan.score(checkpoint.weights) if is_due else None)
        lap_began = time.perf_counter()  # So the time to save a round counts towards the next.
        run.commit(checkpoint, record, played.states, played.retired)
        observer.advanced(record)


def _advance(plan: Plan, checkpoint: Checkpoint, played: Round) -> Checkpoint:
    update = plan.fleet.aggregator.finish(played.total)
    weights = next_version(checkpoint.weights, update, plan.model.manifest.weights, plan.federation.server_optimizer)
    return replace(checkpoint, version=checkpoint.version + 1, weights=weights)


def _most_spent(plan: Plan, checkpoint: Checkpoint, played: Round) -> float | None:
    if not plan.terms:
        return None
    return max(
        [checkpoint.epsilon or 0.0, *(state.ledger.epsilon(plan.terms.delta) for state in played.states.values())]
    )


def _record(checkpoint: Checkpoint, played: Round, seconds: float, metrics: dict[str, float] | None) -> RoundRecord:
    tally = played.tally
    return RoundRecord(
        version=checkpoint.version,
        updates=tally.updates,
        failed=tally.failed,
        declined=tally.declined,
        examples=tally.examples,
        lr=played.lr,
        stats=tally.stats,
        metrics=metrics,
        bytes_up=played.bytes_up,
        bytes_down=played.bytes_down,
        seconds=seconds,
        epsilon=checkpoint.epsilon,
    )


def _failure(plan: Plan, checkpoint: Checkpoint, played: Round) -> RoundFailed:
    tally = played.tally
    outcome = f"only {tally.updates} of the {plan.federation.min_updates} updates that federation.min_updates asks for"
    return RoundFailed(
        f"round {checkpoint.version + 1} got {outcome if tally.updates else 'no updates'}: "
        f"{tally.failed:,} of the devices failed. The first was {tally.first_error}"
    )
