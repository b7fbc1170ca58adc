"""The audit's games. Each runs a few rounds of the real code in one of two worlds, and gives the adversary's score.

One game is for noise that a device adds, and one for noise that the host adds. The canary changes sign from round to
round, so noise that is used twice cancels out of the score, and shows.
"""

import hashlib
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from device_runtime.bundle.archive import WEIGHTS, Bundle
from device_runtime.bundle.manifest import Manifest
from device_runtime.client.cache import BlobCache
from device_runtime.client.host import HostClient
from device_runtime.client.loop import DeviceLoop
from device_runtime.client.runtime import DeviceOptions, JobRuntime
from device_runtime.client.state import StateStore
from device_runtime.client.transport import HostUnavailable
from device_runtime.client.waiting import AbortSignal
from device_runtime.compression import Codec
from device_runtime.engines.compiled import CompiledModel
from device_runtime.interfaces import DataSource, Signal
from device_runtime.pipeline.runner import Pipeline
from device_runtime.pipeline.state import DeviceState
from device_runtime.privacy import ftrl
from device_runtime.privacy.accounting import mu_for
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.secagg.client import SecAggClient
from device_runtime.privacy.secagg.messages import SecureTerms
from device_runtime.protocol.link import JoinLink
from device_runtime.protocol.messages import (
    Acknowledgement,
    Blob,
    CheckInResponse,
    Enrolment,
    EnrolmentResponse,
    Task,
    unpack_upload,
)
from device_runtime.randomness import Randomness
from device_runtime.tensors import Tensors
from edge_sdk.privacy.audit.canary import Canary, Planted
from host.aggregation.mean import PartialSum
from host.aggregation.server_update import ServerUpdate
from host.privacy.secagg import SecAggServer, sum_in_process
from host.privacy.statement import Statement
from host.settings import Federation

ROUNDS = 2
CORRELATED_ROUNDS = 4
LOST_ACKNOWLEDGEMENTS = 3
"""A device that drew new noise for each of so many retries would in effect have halved it."""

_CONTEXT = "audit"


class Game(Protocol):
    claim: float
    """The most μ that the guarantee allows the score."""
    signs: Sequence[int]
    """The canary's sign in each round. It is 0 where its device does not take part."""

    def score(self, is_present: bool) -> float: ...


@dataclass(frozen=True)
class GameSetup:
    bundle: Bundle
    statement: Statement
    federation: Federation
    options: DeviceOptions
    entropy: Callable[[], Randomness]
    """Makes a new source of randomness at each call, as a real device or host would have."""

    @property
    def guarantee(self) -> Guarantee:
        return self.statement.guarantee

    def game(self, scratch: Path, *, is_held_back: bool = False) -> Game:
        draws = self.entropy().generator("canary")
        canary = Canary(self.bundle.manifest, self.guarantee.clip_norm, draws, is_held_back=is_held_back)
        return replace(self, options=replace(self.options, in_filters=[canary])).game_of(canary, scratch)

    def game_of(self, canary: Planted, scratch: Path) -> Game:
        return _HostNoiseGame(self, canary) if self.guarantee.trusts_host else _DeviceNoiseGame(self, canary, scratch)

    def task(self, version: int) -> Task:
        return Task(ticket=f"canary-{version}", version=version, lr=self.bundle.manifest.lr)


class _DeviceNoiseGame:
    """The adversary is the host. The other world has the opposite canary or, under DP-SGD, no example."""

    def __init__(self, setup: GameSetup, canary: Planted, scratch: Path) -> None:
        self._setup, self._canary, terms = setup, canary, setup.guarantee
        self._host = _RecordingHost(setup.bundle, setup.options, scratch)
        self.signs = _alternating(setup)
        turns = len(self.signs)
        if terms.noises_steps:  # DP-SGD's ε goes by way of Rényi divergences, whose slack would hide a fault.
            assert terms.sample_rate == 1 and terms.steps
            self.claim, self._otherwise = math.sqrt(turns * terms.steps) / terms.noise_multiplier, 0
        else:
            self.claim, self._otherwise = _claim(terms, self.signs), -1

    def score(self, is_present: bool) -> float:
        setup, canary, store, score = self._setup, self._canary, StateStore(), 0.0
        for version, sign in enumerate(self.signs):
            canary.sign = sign if is_present else sign * self._otherwise
            updates = self._host.extract(setup.task(version), store, canary.data, setup.entropy)
            score += sign * sum(canary.projection(update, sign) / len(updates) for update in updates)
        return score


class _HostNoiseGame:
    """The adversary sees each round's published mean. In the other world the canary's device sends zeros."""

    def __init__(self, setup: GameSetup, canary: Planted) -> None:
        self._setup, self._canary, terms, own = setup, canary, setup.guarantee, setup.options
        self._pipeline = Pipeline(CompiledModel(setup.bundle, own.engine), own.components, own.in_filters)
        self._codec = Codec.of_uploads(setup.bundle.manifest)
        self._server_update = ServerUpdate.of(
            setup.federation, setup.bundle.manifest, setup.statement.update_terms, own.components
        )
        if terms.is_correlated:
            rounds = min(setup.federation.rounds, CORRELATED_ROUNDS)
            # Its sensitivity is that of a device which keeps its sign, and takes part as early as it may.
            turns = range(0, rounds, terms.min_separation)[: terms.most_participations(rounds)]
            self.signs: Sequence[int] = [int(version in turns) for version in range(rounds)]
            self._weights = decorrelating(self.signs)
        else:
            self.signs = self._weights = _alternating(setup)
        self.claim = _claim(terms, self.signs)

    def score(self, is_present: bool) -> float:
        setup, canary, device, score = self._setup, self._canary, DeviceState(), 0.0
        state: Tensors = {}
        for version, (sign, weight) in enumerate(zip(self.signs, self._weights, strict=True)):
            update: Tensors = {}
            if sign:
                canary.sign = sign * is_present
                task, weights = setup.task(version), setup.bundle.starting_weights
                _, update, device = self._pipeline.run(task, weights, canary.data, device, setup.entropy(), Signal())
            mean, state = self._server_update.release(self._total(update), state, setup.entropy())
            score += weight * canary.projection(mean, sign)
        return score

    def _total(self, update: Tensors) -> PartialSum:
        """Return the round's total. It leaves out the other devices, whose updates the adversary would subtract."""
        setup, mean = self._setup, self._server_update.accumulator
        if not update:
            return mean.init()
        update = self._codec.decode(update)
        if setup.guarantee.secure_aggregation:
            return _secure_total(update, setup.bundle.manifest, setup.entropy)
        return mean.add(mean.init(), update, None)


def _alternating(setup: GameSetup) -> Sequence[int]:
    turns = setup.guarantee.most_participations(min(setup.federation.rounds, ROUNDS))
    return [(-1) ** turn for turn in range(turns)]


def _claim(terms: Guarantee, signs: Sequence[int]) -> float:
    """Return the μ of the very ε that a run would report, so that the accounting is on trial too."""
    return mu_for(terms.epsilon_after(sum(map(abs, signs)), len(signs)), terms.delta)


def decorrelating(signs: Sequence[int]) -> Sequence[float]:
    """Return the weights of the rounds that best undo correlated noise.

    The published means y are x + C⁻¹z. So C·y has independent noise, and the best score is (C·x)·(C·y).
    """
    index = np.arange(len(signs))
    strategy = np.tril(ftrl.coefficients(len(signs))[index[:, None] - index])
    return (strategy.T @ strategy @ signs).tolist()


def _secure_total(update: Tensors, manifest: Manifest, entropy: Callable[[], Randomness]) -> PartialSum:
    """Return the secure sum of `update` and one other device's zeros, which is the smallest cohort that has one."""
    terms, encoding = SecureTerms(), manifest.fixed_point
    vectors = {"canary": encoding.encode(update), "other": np.zeros(encoding.length, np.int64)}
    host = SecAggServer(terms, _CONTEXT, encoding.length, entropy())
    clients = {name: SecAggClient(terms, _CONTEXT, entropy()) for name in vectors}
    return PartialSum(encoding.decode(sum_in_process(host, clients, vectors.items())), len(clients))


class _RecordingHost(HostClient):
    """A host that does its worst to a real device within the protocol, and keeps all uploads. It has no sockets."""

    def __init__(self, bundle: Bundle, options: DeviceOptions, scratch: Path) -> None:
        self._content = bundle.path.read_bytes()
        self._bundle = Blob(sha256=hashlib.sha256(self._content).hexdigest(), size=len(self._content))
        self._weights = Blob(sha256=bundle.manifest.files[WEIGHTS], size=bundle.unpacked_size(WEIGHTS))
        self._link = JoinLink("http://127.0.0.1", "audit", "", bundle.signer)
        self._runtime = JobRuntime(BlobCache(scratch), self._link.signers, options)
        self._codec = Codec.of_uploads(bundle.manifest)
        self._task: Task | None = None
        self._bodies: list[bytes] = []

    def extract(
        self, task: Task, store: StateStore, data: DataSource, entropy: Callable[[], Randomness]
    ) -> list[Tensors]:
        """Return every different update that the device with this `store` can be made to send for one task.

        Its uploads go unacknowledged, and it is restarted. Then one is acknowledged, and it is set the same task again.
        """
        self._task, self._bodies = task, []
        for steps in (LOST_ACKNOWLEDGEMENTS, 2):
            device = DeviceLoop(self._link, store, self._runtime, lambda _: data, AbortSignal(), lambda _: entropy())
            for _ in range(steps):
                device.step(self)
        return [self._codec.decode(sent) for _, sent in map(unpack_upload, dict.fromkeys(self._bodies)) if sent]

    def enrol(self, enrolment: Enrolment) -> EnrolmentResponse:
        return EnrolmentResponse(device="canary", bundle=self._bundle)

    def download(self, credential: str, blob: Blob, start: int) -> Generator[bytes, None, None]:
        yield self._content[start:]  # The weights are always the starting ones, which come with it.

    def check_in(self, credential: str, last_ticket: str | None = None) -> CheckInResponse:
        return CheckInResponse(status="task", task=self._task, weights=self._weights)

    def upload(self, credential: str, ticket: str, body: bytes | memoryview) -> Acknowledgement:
        self._bodies.append(bytes(body))
        if len(self._bodies) <= LOST_ACKNOWLEDGEMENTS:
            raise HostUnavailable("the acknowledgement was lost")
        return Acknowledgement(status="accepted")
