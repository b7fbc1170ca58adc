"""One round: emulated devices check in with the coordinator, train in the workers, and report.

Time is virtual. Devices answer at once, so the clock moves only when nobody is left to ask, to the round's deadline.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from device_runtime.pipeline.state import DeviceState
from device_runtime.protocol.messages import Task
from device_runtime.tensors import Tensors, size_in_bytes
from edge_sdk.emulator.cohorts import arrivals
from edge_sdk.emulator.devices import Answer, FleetSetup, Turn
from edge_sdk.emulator.pool import WorkerPool
from edge_sdk.emulator.shares import Branch, depth_for
from host.aggregation.mean import PartialSum
from host.coordinator.machine import Coordinator
from host.coordinator.tally import Tally

DevicePool = WorkerPool[Tensors, tuple[Sequence[Turn], int], tuple[PartialSum, list[Answer]]]

# A round stops replacing failed devices after this many, so that a broken job does not try a million of them.
_FAILURES_TOLERATED = 100
_FAILURES_TOLERATED_PER_PLACE = 10


@dataclass
class Round:
    tally: Tally
    total: PartialSum
    lr: float
    is_complete: bool = False
    """Whether it had enough updates to make a version."""
    gave_up: bool = False
    """Whether so many devices failed that the rest were not asked."""
    states: dict[str, DeviceState] = field(default_factory=dict)
    retired: list[str] = field(default_factory=list)
    bytes_up: int = 0
    bytes_down: int = 0


class Rounds:
    def __init__(
        self,
        coordinator: Coordinator,
        pool: DevicePool,
        setup: FleetSetup,
        state_of: Callable[[str], DeviceState | None],
    ) -> None:
        self._coordinator, self._pool, self._setup, self._state_of = coordinator, pool, setup, state_of

    def play(self, weights: Tensors) -> Round:
        """Fill the coordinator's current round, replacing devices that fail or decline while others remain."""
        coordinator = self._coordinator
        played = Round(coordinator.tally, self._setup.aggregator.init(), coordinator.tally.lr)
        waiting = arrivals(len(self._setup.population), self._setup.seed, coordinator.version)
        patience = max(_FAILURES_TOLERATED, _FAILURES_TOLERATED_PER_PLACE * coordinator.federation.cohort)
        now = 0.0  # Nothing that the coordinator times outlives a round, so each has a clock of its own.
        while not played.gave_up and (turns := list(self._assign(waiting, now))):
            for turn, answer in zip(turns, self._train(turns, weights, played), strict=True):
                coordinator.receive(turn.device, answer.report, now)
                played.bytes_up += answer.bytes_up
                if answer.state is not None:
                    played.states[turn.device] = answer.state
                if turn.device in coordinator.retired:
                    played.retired.append(turn.device)
            played.bytes_down += len(turns) * size_in_bytes(weights)
            played.gave_up = played.tally.failed >= patience
        now = coordinator.federation.round_timeout
        if coordinator.is_ready(now):
            coordinator.close(now)
            played.is_complete = True
        return played

    def _assign(self, waiting: Iterator[int], now: float) -> Iterator[Turn]:
        while self._coordinator.vacancies and (place := next(waiting, None)) is not None:
            device = str(self._setup.population.ids[place])
            if isinstance(task := self._coordinator.check_in(device, now), Task):
                yield Turn(place, device, task, self._state_of(device))

    def _train(self, turns: Sequence[Turn], weights: Tensors, played: Round) -> list[Answer]:
        """Add these devices' updates to the round's total. The coordinator will accept each, as none can be late."""
        root, depth = Branch.root(len(turns)), depth_for(self._pool.size)
        work = (([turns[place] for place in branch.places], branch.share_size) for branch in root.cut(depth))
        answers: list[Answer] = []

        def sums() -> Iterator[PartialSum]:
            for partial, their_answers in self._pool.map(weights, work):
                answers.extend(their_answers)
                yield partial

        merge = self._setup.aggregator.merge
        played.total = merge(played.total, root.merge(sums(), merge, depth))
        return answers
