"""One worker process of `emulate --join`, whose devices each run the real client against a real service.

The devices take turns, as each falls due, on a few threads with a connection each.
"""

import hashlib
import heapq
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from device_runtime import tensors
from device_runtime.bundle.manifest import Manifest
from device_runtime.client.cache import BlobCache
from device_runtime.client.host import HostClient, HostRefusal
from device_runtime.client.loop import DeviceLoop
from device_runtime.client.runtime import DeviceOptions, JobRuntime
from device_runtime.client.state import StateStore
from device_runtime.client.waiting import AbortSignal, Step
from device_runtime.errors import DataError, EdgeError
from device_runtime.interfaces import DataSource
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.protocol.link import JoinLink
from device_runtime.protocol.messages import Task
from device_runtime.randomness import Randomness, SeededRandomness, SplitRandomness
from device_runtime.tensors import Tensors
from edge_sdk.data.population import Population
from edge_sdk.job.data import JobData
from edge_sdk.job.settings import Plugin
from edge_sdk.job.user_code import load_plugins

POLL_SECONDS = 0.2
_CONNECTIONS = 8
_VERSIONS_KEPT = 4  # One thread may be told of a version just after another has fetched a later one.


class _ScratchStore(StateStore):
    """An emulated device's store. The tensors that it keeps go to disk, since a process has thousands of devices.

    The device ends with its process, so its one file need not survive a crash.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def _keep(self, kept: Tensors) -> str:
        content = tensors.encode(kept)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(content)
        except OSError as error:
            raise EdgeError(f"cannot write {self._path}: {error.strerror}; make room there, or set TMPDIR") from error
        return hashlib.sha256(content).hexdigest()

    def _recall(self, digest: str) -> Tensors:
        return tensors.decode(self._path.read_bytes())


@dataclass(frozen=True)
class FleetWorkerSetup:
    link: JoinLink
    data: JobData
    places: range
    """Its devices' indices in the population."""
    engine: str
    plugins: Sequence[Plugin]
    seed: int
    cache: Path


@dataclass
class WorkerStatus:
    """All that has happened in a worker so far."""

    counts: Counter[str] = field(default_factory=Counter)
    """The devices' own counts, `bytes_down`, and how many devices are `enrolled`, `retired` and `revoked`."""
    versions: int = 0
    """The newest version that a device has been given, or has sent an update for."""
    first_task: float | None = None
    last_update: float | None = None
    privacy: dict[str, float] | None = None
    """The most that any device's own ledger holds."""
    guarantee: Guarantee | None = None
    most_updates: int = 0
    """The most updates that the host has accepted from any one device."""
    endings: frozenset[str | None] = frozenset()
    """The reasons that devices have been given for the job's end."""
    why_all_idle: str | None = None
    """Why one of the worker's devices takes no training task, if none of them does."""
    is_away: bool = False
    is_over: bool = False
    is_done: bool = False


class FleetWorker:
    """Plays its devices on threads of its own, from the moment that it is made. Call it for their status."""

    def __init__(self, setup: FleetWorkerSetup, gap: float = 0.0) -> None:
        """With a `gap`, devices that have reported come back one at a time, that many seconds apart."""
        self._gap, self._last_turn = gap, 0.0
        self._setup, self._abort, self._status = setup, AbortSignal(), WorkerStatus()
        options = DeviceOptions(setup.engine, load_plugins(setup.plugins))
        self._runtime = JobRuntime(BlobCache(setup.cache), setup.link.signers, options, versions_kept=_VERSIONS_KEPT)
        self._devices = {place: self._new_device(place) for place in setup.places}
        self._due = [(0.0, place) for place in setup.places]
        self._fitted: tuple[Manifest, Callable[[int], DataSource]] | None = None
        self._updates = Counter[int]()
        self._idle: set[int] = set()
        self._version_made: dict[int, int] = {}
        """The version that each device's latest task leads to, by its place."""
        self._changed = threading.Condition()
        self._error: Exception | None = None
        self._ended = threading.Event()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in setup.places[:_CONNECTIONS]]
        for thread in self._threads:
            thread.start()

    def __call__(self, _: None, is_over: bool) -> WorkerStatus:
        """Return the status to the parent, which passes on whether another worker has heard that the job is over."""
        if is_over:
            self._wind_up()
        self._ended.wait(POLL_SECONDS)
        with self._changed:
            if self._error:
                raise self._error
            counts = self._status.counts + Counter(bytes_down=self._runtime.bytes_down)
            return replace(self._status, counts=counts, is_done=not self._devices)

    def close(self) -> None:
        """Stop every device where it stands."""
        self._abort.abort()
        self._wind_up()
        for thread in self._threads:
            thread.join()

    def _new_device(self, place: int) -> DeviceLoop:
        fit, randomness = partial(self._source, place), partial(self._randomness, place)
        store = _ScratchStore(self._setup.cache / "kept" / str(place))
        return DeviceLoop(self._setup.link, store, self._runtime, fit, self._abort, randomness, is_emulated=True)

    def _source(self, place: int, manifest: Manifest) -> DataSource:
        with self._changed:
            if self._fitted is None or self._fitted[0] is not manifest:
                self._fitted = manifest, cache(_fit(self._setup.data, manifest).source)
                self._status.guarantee = manifest.privacy
            return self._fitted[1](place)

    def _randomness(self, place: int, task: Task) -> Randomness:
        """Return the emulator's own draws, so that the same cohorts learn the same model here as there.

        Noise is always secret, as on a real device: the host states an epsilon, and could not know otherwise.
        """
        with self._changed:
            self._status.versions = max(self._status.versions, task.version)
            self._version_made[place] = task.version + (task.kind == "train")
            self._status.first_task = self._status.first_task or time.time()
        draws = SeededRandomness(self._setup.seed, task.version, self._setup.data.ids[place])
        return SplitRandomness(keys=Randomness(), draws=draws)

    def _work(self) -> None:
        host = HostClient(self._setup.link, self._abort)
        try:
            while (place := self._next()) is not None:
                self._play(place, host)
        except Exception as error:
            self._error = self._error or error
            self._abort.abort()
        finally:
            host.close()
            self._ended.set()

    def _next(self) -> int | None:
        with self._changed:
            while self._devices and not self._error:
                wait = self._due[0][0] - time.monotonic() if self._due else None
                if wait is not None and (wait <= 0 or self._status.is_over):
                    return heapq.heappop(self._due)[1]
                self._changed.wait(wait)
            self._changed.notify_all()
            return None

    def _play(self, place: int, host: HostClient) -> None:
        device = self._devices[place]
        was_enrolled, is_last_call = device.name is not None, self._status.is_over
        try:
            step = device.step(host) if was_enrolled or not is_last_call else Step("finished")
        except HostRefusal as refusal:
            if refusal.code != "revoked":
                raise
            device.counts["revoked"] += 1
            step = Step("aborted")
        device.counts.update(enrolled=device.name is not None and not was_enrolled, retired=step.status == "retired")
        with self._changed:
            self._record(place, device, step)
            if step.is_last or (is_last_call and step.status == "away"):
                del self._devices[place]
            else:
                heapq.heappush(self._due, (self._next_turn(step), place))
            self._changed.notify()
        if step.status == "finished":
            self._wind_up()
        elif step.status == "away" and not is_last_call:
            self._abort.sleep(min(step.retry_after, 1.0))  # The next device would fare no better.

    def _next_turn(self, step: Step) -> float:
        due = time.monotonic() + step.retry_after
        if self._gap and step.status == "reported":
            due = self._last_turn = max(due, self._last_turn + self._gap)
        return due

    def _record(self, place: int, device: DeviceLoop, step: Step) -> None:
        status = self._status
        if device.counts["updates"] or device.counts["late"]:
            status.versions = max(status.versions, self._version_made.get(place, 0))
        if device.counts["updates"]:
            self._updates[place] += 1
            status.last_update, status.most_updates = time.time(), max(status.most_updates, self._updates[place])
            if spent := device.privacy:
                status.privacy = max(spent, status.privacy or spent, key=lambda each: each["epsilon"])
        if device.idle:  # An emulated device's examples never change, so it stays idle.
            self._idle.add(place)
            if len(self._idle) == len(self._setup.places):
                status.why_all_idle = device.idle.text
        status.is_away = step.status == "away"
        status.endings |= {device.stopped}
        status.counts.update(device.counts)
        device.counts.clear()

    def _wind_up(self) -> None:
        """Have every device ask once more now, whenever it was due, since the host leaves soon after the end."""
        with self._changed:
            self._status.is_over = True
            self._changed.notify_all()


def fleet_worker_at(setups: Sequence[FleetWorkerSetup], index: int) -> FleetWorker:
    return FleetWorker(setups[index])


def _fit(data: JobData, manifest: Manifest) -> Population:
    for name, wanted in manifest.features.items():
        own = data.features.get(name)
        if own is None or (own.columns and own.columns != wanted.columns):
            source = f"the columns {', '.join(wanted.columns):.300}" if wanted.columns else f"an array {name!r}"
            raise DataError(f"the served job takes {source}, unlike this job's data.features; join with the same job")
    if data.encodings != manifest.encodings:
        raise DataError("the served job has other data.columns than this one; join with the same job and data")
    if manifest.holdout_time and not data.devices.examples.times:
        raise DataError("the served job has an evaluation.time_column, unlike this one; join with the same job")
    return data.fit(manifest).population
