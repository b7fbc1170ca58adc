"""What a worker does: it plays devices, each through the pipeline that a real one runs, and sums their updates.

A device's result is a function of its task, its state and the run's `Seeds`. So any worker can compute it, again if
need be, to the same bits.
"""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from device_runtime.bundle.archive import Bundle
from device_runtime.compression import Codec
from device_runtime.data import ArraySource
from device_runtime.data.examples import TimedBatch
from device_runtime.failures import Failure
from device_runtime.interfaces import Batch, DataSource, Signal, arrays_in, rows_in, take
from device_runtime.pipeline.runner import Pipeline, TaskResult
from device_runtime.pipeline.state import DeviceState
from device_runtime.protocol.messages import Cause, Report, Task
from device_runtime.randomness import Randomness, SeededRandomness, SplitRandomness
from device_runtime.tensors import Tensors, size_in_bytes
from edge_sdk.data.population import Population
from edge_sdk.emulator.engines import Engine
from edge_sdk.emulator.tree import Branch, ClientWorker, Stack
from edge_sdk.job import Job
from edge_sdk.job.settings import Plugin
from edge_sdk.job.user_code import load_plugins
from host.aggregation.layout import VECTOR, InvalidUpdate, Norms, UpdateLayout, Validator
from host.aggregation.mean import Contribution
from host.aggregation.outliers import ScreenedMean
from host.records import Traffic

_VALUES_PER_CALL = 1 << 19
"""About how many values a worker sends back at once, where it sends single updates."""

_CACHE_BYTES = 256 << 20
_ARRAY_OVERHEAD = 512
"""The cache counts this for each array too, or a million tiny devices would outgrow its bound in Python objects."""


class Folding(Protocol):
    """What a worker makes of a share's updates, and of two such results. It is a `Mean` or `CollectUpdates`."""

    def fold(self, contributions: Iterable[Contribution]) -> Any: ...

    def merge(self, left: Any, right: Any) -> Any: ...


@dataclass(frozen=True)
class CollectUpdates:
    """Sums nothing, for an aggregator that needs every update. Workers may share no disk, so they send theirs back.

    Each update becomes one vector, which is quick to send and shares no memory with its device.
    """

    layout: UpdateLayout

    def fold(self, contributions: Iterable[Contribution]) -> list[Contribution]:
        return [({VECTOR: self.layout.vector(update)}, examples, scale) for update, examples, scale in contributions]

    def merge(self, left: list[Contribution], right: list[Contribution]) -> list[Contribution]:
        return left + right


def small_shares(stack: Stack, values_per_update: int) -> list[Branch]:
    """Cut each worker's share into small pieces, whose order follows from the stack and not from the processes."""
    most = max(_VALUES_PER_CALL // values_per_update, 1)
    return [
        Branch((ClientWorker(worker.index, worker.clients[start : start + most]),))
        for worker in stack.workers
        for start in range(0, worker.num_clients, most)
    ]


@dataclass(frozen=True)
class Seeds:
    """What an emulated run draws from: the job's seed, and for privacy noise a secret.

    The secret is made at each start, and is never saved. A resume needs no old noise: a round is committed before
    anything of it is published, so only a round that nobody has seen is ever drawn again.
    """

    seed: int
    secret: str | None = field(repr=False)
    """The seed of the noise, or None under `emulator.seeded_noise`."""

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.seed, None if job.emulator.seeded_noise else secrets.token_hex(32))

    def at(self, *coordinates: int | str) -> Randomness:
        seeded = SeededRandomness(self.seed, *coordinates)
        if self.secret is None:
            return seeded
        return SplitRandomness(keys=SeededRandomness(self.secret, *coordinates), draws=seeded)


class ClientTask(NamedTuple):
    """One device's part in a round."""

    place: int
    """The device's index in the population."""
    device: str
    task: Task
    state: DeviceState | None
    """The device's state, or None if it is still as new."""
    repeat: int = 0
    """How many tasks the device has had before on the same version."""
    scale: float = 1.0
    """The discount of its update for staleness."""


class ClientResult(NamedTuple):
    report: Report
    state: DeviceState | None
    """The device's next state, or None if the task left it unchanged."""
    bytes_up: int
    sizing: tuple[int, Traffic] | None = None
    """Under `use_sizing`: the index of its worker in the stack, and what it was sent and sent back."""
    failure: Failure | None = None
    """All that a real device would know of its task's failure. Under privacy the report is `done` all the same."""


class Work(NamedTuple):
    """What a worker is given in one call."""

    branch: Branch | None
    """The part of the stack to sum, or None for an evaluation, of which nothing is summed."""
    clients: Sequence[ClientTask]
    """A task for each of `branch.clients()`."""
    screened: ScreenedMean | None = None
    """The round's own accumulator, if it leaves out outliers. It takes the place of the run's `folding`."""


@dataclass(frozen=True)
class FleetSetup:
    """All that a worker needs to know of a run."""

    bundle: Path
    engine: Engine
    plugins: Sequence[Plugin]
    population: Population
    folding: Folding
    seeds: Seeds
    use_sizing: bool = False
    use_caching: bool = False
    holds_back_by_row: bool = False
    """Whether the first release began the run, and so holds back examples by row. A fresh bundle would not say so."""


class DeviceWorker:
    """A worker's handler. A call plays some `Work`, and returns its sum or its evaluations, and its results."""

    def __init__(self, setup: FleetSetup, index: int = 0) -> None:
        bundle = Bundle(setup.bundle)
        self._setup = setup
        model = setup.engine.open(bundle, index)
        if setup.holds_back_by_row:
            model.manifest = model.manifest.replace(holdout_by="row")
        self._pipeline = Pipeline(model, load_plugins(setup.plugins))
        self._validator, self._layout = Validator(bundle.manifest.uploads), UpdateLayout(bundle.manifest.uploads)
        self._up, self._down = Codec.of_uploads(bundle.manifest), Codec.of_downloads(bundle.manifest)
        self._new_state = DeviceState()
        self._data = DataCache(setup.population.examples) if setup.use_caching else setup.population

    def __call__(self, versions: Mapping[int, Tensors], work: Work) -> tuple[Any, list[ClientResult]]:
        versions = {version: self._down.decode(self._down.encode(weights)) for version, weights in versions.items()}
        for weights in versions.values():  # Every device here starts from these very arrays.
            for tensor in weights.values():
                tensor.flags.writeable = False
        if work.branch is None:
            scorings = (self._run(client, versions[client.task.version], "evaluate") for client in work.clients)
            return [(result.report, result.tensors, failure) for result, failure in scorings], []
        results: list[ClientResult] = []
        clients, folding = iter(work.clients), self._setup.folding

        def sum_of(worker: ClientWorker) -> Any:
            updates = self._updates(worker.index, islice(clients, worker.num_clients), versions, results)
            return work.screened.fold(updates) if work.screened else folding.fold(map(itemgetter(0), updates))

        return work.branch.total(sum_of, (work.screened or folding).merge), results

    def _updates(
        self, worker: int, share: Iterable[ClientTask], versions: Mapping[int, Tensors], results: list[ClientResult]
    ) -> Iterator[tuple[Contribution, Norms]]:
        """Play each client of a share, and append its result to `results`. Yield the updates that are valid."""
        for client in share:
            result, update, norms = self._play(client, versions[client.task.version])
            if self._setup.use_sizing:
                result = result._replace(sizing=(worker, Traffic.of_client(self._down, self._up, update)))
            results.append(result)
            if norms:
                yield (self._layout.by_row(update), result.report.examples, client.scale), norms
            del update  # Before the next device trains, so that it finds this memory free and in the cache.

    def _play(self, client: ClientTask, weights: Tensors) -> tuple[ClientResult, Tensors, Norms | None]:
        """Train one device, and check its update as a host would. Only an update that counts has norms."""
        repeat = (client.repeat,) if client.repeat else ()  # Two releases must never share their noise.
        (report, sent, state), failure = self._run(client, weights, *repeat)
        update, norms = self._up.decode(sent) if sent else {}, None
        if report.outcome == "done":
            try:
                norms = self._validator.check(update, report.examples)
            except InvalidUpdate as fault:
                failure = Failure(Cause.BAD_OUTPUT, str(fault))
                report = Report(ticket=report.ticket, outcome="failed", error=failure.cause)
        changed = None if state is (client.state or self._new_state) else state
        return ClientResult(report, changed, size_in_bytes(sent), failure=failure), update, norms

    def _run(self, client: ClientTask, weights: Tensors, *occasion: int | str) -> tuple[TaskResult, Failure | None]:
        data, state = self._data.source(client.place), client.state or self._new_state
        randomness = self._setup.seeds.at(client.task.version, client.device, *occasion)
        failures: list[Failure] = []
        result = self._pipeline.run(client.task, weights, data, state, randomness, Signal(), on_failure=failures.append)
        return result, next(iter(failures), None)


class DataCache:
    """Keeps devices' data decoded from one task to the next, and drops the least recently used past `capacity` bytes.

    A source serves copies, so no task can alter the data of the next.
    """

    def __init__(self, read: Callable[[int], Batch], capacity: int = _CACHE_BYTES) -> None:
        self._read, self._capacity = read, capacity
        self._kept: OrderedDict[int, Batch] = OrderedDict()
        self._held = 0

    def source(self, place: int) -> DataSource:
        if place in self._kept:
            self._kept.move_to_end(place)
            return ArraySource(self._kept[place])
        examples = self._read(place)
        if (size := _size(examples)) <= self._capacity:
            self._held += size
            while self._held > self._capacity:
                self._held -= _size(self._kept.popitem(last=False)[1])
            self._kept[place] = _copy(examples)
        return ArraySource(examples)


def _size(examples: Batch) -> int:
    return sum(array.nbytes + _ARRAY_OVERHEAD for array in arrays_in(examples))


def _copy(examples: Batch) -> Batch:
    """Copy the examples, since a view would keep alive all of the block that it was read from."""
    copy = take(examples, np.arange(rows_in(examples)))
    return TimedBatch(copy, examples.times.copy()) if isinstance(examples, TimedBatch) else copy
