"""What a device must not forget: the privacy that it has spent, who it is to each job, and what it has answered.

An answer, its privacy charge and the tensors that its task left behind are saved together or not at all. The fields of
these classes are the keys of `state.json`, so a change to one needs a migration in `migrations.py`.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt

from device_runtime import tensors
from device_runtime.files import sha256_of
from device_runtime.pipeline.state import DeviceState
from device_runtime.protocol.link import JoinLink, Session
from device_runtime.protocol.messages import Blob, EnrolmentResponse
from device_runtime.schema import Digest, Schema
from device_runtime.tensors import Tensors

Parts = Sequence[memoryview]
"""The bytes of an answer, in parts, so that a large update is stored without a copy."""

Status = Literal["pending", "settled", "rejected"]
"""An answer is `settled` once it is acknowledged or too late, and `rejected` if it will never be sent."""


class Outgoing(Schema):
    """The answer to the latest ticket. It is kept until the next, in case the host gives the same task again."""

    ticket: str
    sha256: Digest
    """The digest of the answer's body."""
    status: Status = "pending"
    context: str | None = None
    """The context of the secure sum that the update is for, if any. The body is then only ever sent masked."""


class CachedModel(Schema):
    """The version of the model that a device keeps for its app. The cache never evicts its files."""

    version: int
    bundle: Blob
    detached: tuple[Blob, ...] = Field((), exclude_if=lambda detached: not detached)
    """The files that complete the bundle, if that is a lean one."""
    weights: Blob


class Unmasked(Schema):
    """The latest secure sum that a device has helped to open. It enters no other of that version, or of an earlier."""

    version: int
    ticket: str
    alias: str


class Membership(Schema):
    """A device's part in one job."""

    credential: str
    welcome: EnrolmentResponse | None = None
    session: Session = Session()
    outgoing: Outgoing | None = None
    last_ticket: str | None = None
    """The ticket of the latest answer. It outlasts `outgoing`, which is erased when the job is over."""
    is_over: bool = False
    """Whether the host last said that it has no more work for this device."""
    updates: NonNegativeInt = 0
    """How many of this device's updates the host has accepted."""
    counted: bool = False
    """Whether the device has answered a task in a private job, whose host counts participations by this credential."""
    local_tensors: Digest | None = None
    """The digest of the tensors that the job's latest task left for the next."""
    store_generation: str | None = None
    """The generation of the `ExampleStore` that those tensors and the latest answer came from."""
    unmasked: Unmasked | None = None
    cached_model: CachedModel | None = None

    @property
    def is_pending(self) -> bool:
        """Whether there is an answer that has yet to reach the host."""
        return self.outgoing is not None and self.outgoing.status == "pending"

    def bare(self) -> "Membership":
        """Return only what stops the device from getting fresh turns, should it come back to the job."""
        return Membership(
            credential=self.credential,
            updates=self.updates,
            counted=self.counted,
            unmasked=self.unmasked,
            session=self.session,
        )


class Following(Schema):
    """A device's training in one population, besides its membership of each job."""

    session: Session = Session()
    """A session that no forgotten job's is ahead of. Each new job starts from it, since it may be one of those."""
    floors: NonNegativeInt = 0
    """How many of the population's privacy floors the stored answers have passed."""


def job_key(link: JoinLink) -> str:
    """Return the key of a link's job in `ClientState.jobs`. A new address or a new token leaves it the same."""
    return f"{link.id}.{link.signer}"


def listed_job_key(population: JoinLink, job: str) -> str:
    """Return the key of a population's job. Whatever id the host lists, it is the key of no other link's job."""
    return f"{job_key(population)}/{job}"


class ClientState(Schema):
    """All that a device stores: its ledger and policy, and its membership of each job."""

    device: DeviceState
    jobs: dict[str, Membership]
    populations: dict[str, Following] = Field(default_factory=dict, exclude_if=lambda populations: not populations)

    @classmethod
    def new(cls) -> Self:
        return cls(device=DeviceState(), jobs={})

    def with_job(self, job: str, membership: Membership) -> Self:
        return self.replace(jobs=self.jobs | {job: membership})

    def jobs_of(self, population: JoinLink) -> dict[str, Membership]:
        """Return the memberships of a population's jobs by id, in the order in which they were joined."""
        prefix = listed_job_key(population, "")
        return {key.removeprefix(prefix): job for key, job in self.jobs.items() if key.startswith(prefix)}

    def with_population(self, link: JoinLink, following: Following | None, jobs: dict[str, Membership]) -> Self:
        """Return the state with these in place of all that it held of a population."""
        key, prefix = job_key(link), listed_job_key(link, "")
        others = {name: job for name, job in self.jobs.items() if not name.startswith(prefix)}
        populations = {name: each for name, each in (self.populations | {key: following}).items() if each}
        return self.replace(jobs=others | {prefix + id: job for id, job in jobs.items()}, populations=populations)

    def blobs(self) -> set[str]:
        """Return the digests of the downloads that the cached models need, and the jobs under way in populations."""
        models = [job.cached_model for job in self.jobs.values() if job.cached_model]
        blobs = [blob for model in models for blob in (model.bundle, *model.detached, model.weights)]
        for key, job in self.jobs.items():
            if job.welcome and key.partition("/")[0] in self.populations:
                blobs += job.welcome.bundle, *((lean.bundle, *lean.detached) if (lean := job.welcome.lean) else ())
        return {blob.sha256 for blob in blobs}


class StateStore:
    """Keeps a `ClientState` for the life of the process. `StateFolder` extends it to keep one on disk."""

    def __init__(self) -> None:
        self.memory = ClientState.new()
        self._body: bytes | None = None
        self._kept: Tensors = {}

    def state(self, job: str) -> DeviceState:
        """Return the state that a task of `job` starts from, with the tensors that the last task left."""
        digest = self.memory.jobs[job].local_tensors
        return self.memory.device.replace(kept=self._recall(digest)) if digest else self.memory.device

    def amend(self, job: str, **changes: Any) -> None:
        """Store these changes to the membership of `job`."""
        self.save(self.memory.with_job(job, self.memory.jobs[job].replace(**changes)))

    def forget_if_cleared(self, job: str, generation: str | None) -> None:
        """Erase all that came of a store's examples if it has been cleared, even while the device was not running."""
        membership = self.memory.jobs[job]
        if generation in (None, membership.store_generation):
            return
        if membership.store_generation:
            outgoing = membership.outgoing and membership.outgoing.replace(status="rejected")
            self.amend(job, outgoing=outgoing, local_tensors=None, store_generation=generation)
        else:
            self.amend(job, store_generation=generation)

    def answer(self, job: str, outgoing: Outgoing, body: Parts, state: DeviceState, *, counted: bool) -> None:
        """Store a task's answer together with the state that it left, all or nothing."""
        before = self.memory.jobs[job]
        membership = before.replace(
            outgoing=outgoing,
            last_ticket=outgoing.ticket,
            local_tensors=self._keep(state.kept) if state.kept else None,
            session=before.session.answered(),
            counted=counted,
        )
        self.save(self.memory.with_job(job, membership).replace(device=state.replace(kept={})), body)

    def save(self, memory: ClientState, body: Parts | None = None) -> None:
        """Store `memory`, together with the `body` of a new `Outgoing` in it, all or nothing."""
        is_pending = any(job.is_pending for job in memory.jobs.values())
        self.memory, self._body = memory, (b"".join(body or ()) or self._body) if is_pending else None

    def body(self, outgoing: Outgoing) -> bytes | memoryview | None:
        """Return the bytes of an answer, or None if they have been lost or discarded."""
        return self._body

    def _keep(self, kept: Tensors) -> str:
        """Store a job's local tensors, and return the digest by which `_recall` finds them."""
        self._kept = kept
        return sha256_of(tensors.encode_in_parts(kept))

    def _recall(self, digest: str) -> Tensors:
        return self._kept
