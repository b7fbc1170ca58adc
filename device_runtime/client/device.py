"""`Device`, which an app embeds to train in a job or a population, to get and personalise a model, and to leave."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NoReturn, Self

from pydantic import ValidationError

from device_runtime.bundle.eligibility import Attributes, checked_attributes
from device_runtime.bundle.resources import Size, Threads
from device_runtime.bundle.signers import Signers
from device_runtime.client.cache import BlobCache
from device_runtime.client.checked_data import CheckedData
from device_runtime.client.folder import BLOBS, STATE, StateFolder
from device_runtime.client.follower import Follower
from device_runtime.client.host import HostClient
from device_runtime.client.leaving import Departure, leave_job, leave_population
from device_runtime.client.loop import DeviceLoop
from device_runtime.client.member import Member, MemberFolder, MemberRecord, SignInToken
from device_runtime.client.promoted import InferenceModel, ModelKeeper
from device_runtime.client.room import Allowance
from device_runtime.client.runtime import DeviceOptions, JobRuntime
from device_runtime.client.state import StateStore, job_key, listed_job_key
from device_runtime.client.waiting import AbortSignal, Step
from device_runtime.data.device_data import DeviceData
from device_runtime.errors import DataError, EdgeError
from device_runtime.files import open_file
from device_runtime.interfaces import Filter
from device_runtime.personal import PersonalModel
from device_runtime.pipeline.state import local_tensors
from device_runtime.privacy.policy import PrivacyPolicy
from device_runtime.protocol.link import JoinLink
from device_runtime.protocol.messages import Blob, BundleParts
from device_runtime.schema import Schema, explain

_FIX = "run a Device with keep_model=True while the job's host is up"

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class Summary:
    """What a device did in one run."""

    stopped: str
    """`finished`, `retired` or `aborted`. A population's device stops only when it is aborted."""
    device: str | None
    """The id by which the host's operator knows the device."""
    updates: int
    failed: int
    late: int
    bytes_up: int
    bytes_down: int
    privacy: dict[str, float] | None
    """The `epsilon` that this state folder has ever spent, at the job's `delta`. None without differential privacy.

    It is infinite once the folder has made an `unprotected` answer.
    """
    privacy_scope: str | None = None
    """What that `epsilon` protects, in words: a device or an example, and whether it rests on trust in hosts."""
    unprotected: int = 0
    """How many answers this state folder has ever made with no epsilon, in any job."""
    last_failure: str | None = None
    """Why its latest task failed, if it did. This may quote the data, and the host is never sent it."""
    job_failed: bool = False
    """Whether the job has `finished` because it failed. Its operator has the cause, and may serve it again."""
    why_idle: str | None = None
    """Why it was asking for no training task when it stopped, as `Device.why_idle` says."""


class _Limits(Schema):
    threads: Threads | None
    max_memory: Size | None
    max_disk: Size | None

    @classmethod
    def of(cls, **given: object) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise EdgeError(explain(error)) from None


class Device:
    """One device in the job or the population that `link` names. A mistake, or the host's refusal, raises `EdgeError`.

    `link` is the join link, or a file that holds it. `data` is an `ExampleStore` or its path, an npz or a table,
    which is read again when it changes, a dict of arrays, or a DataSource. A device that never trains may give None.

    The folder `state` keeps the privacy spent on that data, so keep it for as long as the data, from job to job.
    `may_train` is asked before each step and throughout it. A `privacy` policy is stored, and holds until another
    replaces it or `PrivacyPolicy.any_terms()` lifts it. A device that has none accepts the job's privacy settings,
    including none. With `keep_model` it holds on to the latest version that it has seen, and fetches the last when the
    job ends, for `personalize`. A job's `eligibility` is tested on `attributes`, which never leave the device. They are
    a dict, or a function that returns one and is asked before each check-in.

    It trains on so many `threads`, by default the job's, up to its cores. A job that needs more memory or disk than the
    system has free raises `ResourceError` before its weights are downloaded. `max_memory` and `max_disk`, in bytes or
    as in `"400MB"`, take the place of the system's figures.

    A population's device goes from job to job, and skips any that is below the link's privacy floor or does not fit it.
    Where users must sign in, `sign_in_token` is the JWT from the app's back end, or a function that returns a fresh
    one. It is used only to enrol, and is never stored.
    """

    def __init__(
        self,
        link: AnyPath,
        data: DeviceData | None,
        state: AnyPath,
        *,
        components: Mapping[str, type] | None = None,
        in_filters: Sequence[Filter] = (),
        out_filters: Sequence[Filter] = (),
        may_train: Callable[[], bool] = lambda: True,
        privacy: PrivacyPolicy | None = None,
        keep_model: bool = False,
        attributes: Attributes | Callable[[], Attributes] | None = None,
        sign_in_token: SignInToken = None,
        threads: int | None = None,
        max_memory: int | str | None = None,
        max_disk: int | str | None = None,
    ) -> None:
        if not isinstance(privacy, PrivacyPolicy | None):
            raise EdgeError(f"privacy is a {type(privacy).__name__}; give a PrivacyPolicy, such as PrivacyPolicy()")
        self._link, self._state, self._policy = JoinLink.read(link), Path(state), privacy
        self._data, self._components, self._keeps_model = data, components or {}, keep_model
        self._attributes = attributes if callable(attributes) else checked_attributes(attributes or {})
        self._signal, self._sign_in_token = AbortSignal(may_train), sign_in_token
        self._host = HostClient(self._link, self._signal)
        limits = _Limits.of(threads=threads, max_memory=max_memory, max_disk=max_disk)
        allowance = Allowance(limits.max_memory, limits.max_disk)
        self._options = DeviceOptions("onnx", self._components, in_filters, out_filters, limits.threads, allowance)
        self._member_folder = MemberFolder(self._state, self._link)
        sibling = self._member_folder.model_files if self._link.is_of_population else None
        self._cache = BlobCache(self._state / BLOBS, self._pinned, sibling=sibling)
        self._reset_runtime()
        self._open: tuple[StateFolder, DeviceLoop | Follower] | None = None

    def run(self) -> Summary:
        """Take steps until the job is over, this device is retired, or `abort` is called. A population has no end."""
        with self:
            (folder, loop), downloaded = self._opened(), self._cache.bytes_down
            while not (step := self.step()).is_last:
                self._signal.sleep(step.retry_after)
            ledger = folder.memory.device.ledger
            return Summary(
                stopped=step.status,
                job_failed=isinstance(loop, DeviceLoop) and loop.stopped == "failed",
                device=loop.name,
                bytes_down=self._cache.bytes_down - downloaded + loop.counts["bytes_down"],
                privacy=loop.privacy,
                privacy_scope=ledger.scope if loop.privacy else None,
                unprotected=ledger.unprotected,
                last_failure=loop.last_failure,
                why_idle=loop.why_idle,
                **{key: loop.counts[key] for key in ("updates", "failed", "late", "bytes_up")},
            )

    def step(self) -> Step:
        """Do all that can be done without waiting, up to one task. The state folder stays locked until `close`."""
        self._signal.release()
        step = self._opened()[1].step(self._host)
        if step.status == "aborted":
            self._signal.is_aborted = False
        return step

    @property
    def last_failure(self) -> str | None:
        """Why the latest task since `step` was first called failed, if it did, even where privacy hid the failure."""
        return self._open[1].last_failure if self._open else None

    @property
    def why_idle(self) -> str | None:
        """Why the latest `step` asked for no training task, if the device is ineligible or has nothing to train on.

        In a population it gives the reason for each job under way that the device stands by in, or skips.
        """
        return self._open[1].why_idle if self._open else None

    def promoted_model(self, *, refresh: bool = True) -> InferenceModel | None:
        """The model that the population's operator has promoted to this device, verified, or None if there is none.

        It needs no data, and is safe during a `run`, from any thread or process. If the host is away or offers a bad
        model, it is the one that was kept, and having none is then an error. With `refresh=False` no host is asked.
        """
        if not self._link.is_of_population:
            raise EdgeError(
                "that link is a single job's, and only a population has a promoted model; use the link from "
                "`edge-sdk link`, or take the job's model from its host with `edge-sdk export`"
            )
        keeper = ModelKeeper(self._member_folder)
        if not refresh:
            return keeper.kept()
        with closing(HostClient(self._link, AbortSignal())) as host:
            return keeper.newest(Member(self._member_folder, self._sign_in_token), host)

    def personalize(
        self,
        epochs: int = 1,
        *,
        lr: float | None = None,
        only: str | Sequence[str] = (),
        seed: int | None = None,
        job: str | None = None,
    ) -> PersonalModel:
        """The version that it holds, with its own local tensors, after `PersonalModel.fine_tune` on its data.

        In a population, `job` is a job's id, by default that of the latest one that it holds a version of.
        It needs no host, spends no privacy, and changes nothing that a task will use. Do not call it during a `run`.
        """
        path, data = self._state, self._require_data()
        if not any((path / name).exists() for name in (STATE, BLOBS)) and not self._open:  # Opening would create it.
            raise EdgeError(f"{path} is not a device's state folder; check the path, or {_FIX}")
        with nullcontext(self._open[0]) if self._open else closing(StateFolder(path, sends=False)) as folder:
            model = _cached_model(path, *self._held_job(folder, job), self._options, folder)
        return model.fine_tune(data, epochs=epochs, lr=lr, only=only, seed=seed)

    def leave(self) -> Departure:
        """Give back any task, tell the host, and erase all of this job or population but the privacy spent.

        It reads no data, and goes ahead if the host is away. The device may join again. Do not call it during a `run`.
        """
        self.close()
        if not ((self._state / STATE).exists() or self._member_folder.path.exists()):
            raise EdgeError(f"{self._state} is not a device's state folder, so it has joined nothing; check the path")
        with self, closing(StateFolder(self._state, self._policy)) as folder:
            if self._link.is_of_population:
                departure = leave_population(self._member_folder, folder, self._host)
            else:
                departure = leave_job(job_key(self._link), folder, self._host)
            self._reset_runtime()
            BlobCache(self._state / BLOBS, folder.memory.blobs).clear()
        return departure

    def abort(self) -> None:
        """End the `run` or `step` in progress at once, or else the next. Safe from any thread or signal handler."""
        self._signal.abort()

    def close(self) -> None:
        """Let go of the connection and the state folder. A later `run` or `step` takes them again."""
        self._host.close()
        if self._open:
            self._open[0].close()
            self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reset_runtime(self) -> None:
        """Start with a new runtime, which holds no model in memory."""
        self._runtime = JobRuntime(self._cache, self._link.signers, self._options)
        self._examples = None if self._data is None else CheckedData(self._data, self._runtime, self._signal)

    def _opened(self) -> tuple[StateFolder, DeviceLoop | Follower]:
        if self._open is None:
            data = self._require_data()
            assert self._examples
            if self._link.is_of_population and isinstance(data, str | PathLike):
                open_file(Path(data), DataError).close()  # A wrong path should not have to wait for a job.
            folder = StateFolder(self._state, self._policy)
            if self._link.is_of_population:
                self._open = folder, self._follower(folder, self._examples.generation)
            else:
                self._open = folder, self._loop(self._link, folder, self._runtime, self._examples)
        return self._open

    def _follower(self, folder: StateFolder, generation: Callable[[], str | None]) -> Follower:
        def new_loop(link: JoinLink, record: MemberRecord) -> DeviceLoop:
            runtime = JobRuntime(self._cache, self._member_folder.signers(record), self._options, floors=record.floors)
            return self._loop(link, folder, runtime, CheckedData(self._require_data(), runtime, self._signal))

        member = Member(self._member_folder, self._sign_in_token)
        return Follower(
            member, folder, new_loop, self._signal, keeps_model=self._keeps_model, store_generation=generation
        )

    def _loop(self, link: JoinLink, folder: StateFolder, runtime: JobRuntime, examples: CheckedData) -> DeviceLoop:
        return DeviceLoop(
            link,
            folder,
            runtime,
            examples.ready,
            self._signal,
            keeps_model=self._keeps_model,
            attributes=self._current_attributes,
            store_generation=examples.generation,
            population=self._link if self._link.is_of_population else None,
        )

    def _require_data(self) -> DeviceData:
        if self._data is None:
            raise DataError("data is None, so this device cannot train; give a path, a store, a DataSource or arrays")
        return self._data

    def _held_job(self, store: StateStore, job: str | None) -> tuple[str, Signers]:
        """Return the key of the job to personalise, and whose signature its bundle needs."""
        link = self._link
        if not link.is_of_population:
            if job not in (None, link.id):
                raise EdgeError(f"this device's link is for the job {link.id} alone; leave out `job`")
            return job_key(link), link.signers
        held = [id for id, each in store.memory.jobs_of(link).items() if each.cached_model]
        record = self._member_folder.read()
        signers = self._member_folder.signers(record) if record else link.signers
        return listed_job_key(link, job or (held[-1] if held else "")), signers

    def _current_attributes(self) -> Attributes:
        return checked_attributes(self._attributes()) if callable(self._attributes) else self._attributes

    def _pinned(self) -> set[str]:
        if self._open is None:
            return set()
        folder, loop = self._open
        return folder.memory.blobs() | (loop.needed if isinstance(loop, Follower) else set())


def _cached_model(path: Path, job: str, signers: Signers, options: DeviceOptions, store: StateStore) -> PersonalModel:
    """Open the version that a state folder keeps, with no host. The hashes, signer and self-test are checked again."""
    if not (job in store.memory.jobs and (cached := store.memory.jobs[job].cached_model)):
        raise EdgeError(f"{path} holds no model of this job; {_FIX}")

    def offline(blob: Blob, start: int) -> NoReturn:
        raise EdgeError(f"{path / BLOBS / blob.sha256} is missing or damaged, and with it the model; {_FIX}")

    # The model gets a runtime of its own, so that it shares no program with a later task.
    options = DeviceOptions(components=options.components, threads=options.threads)
    runtime = JobRuntime(BlobCache(path / BLOBS, evicts=False), signers, options)
    runtime.inspect(BundleParts(bundle=cached.bundle, detached=cached.detached), offline)
    runtime.load(offline)
    runtime.run_self_test()
    weights = runtime.weights(cached.weights, offline) | local_tensors(runtime.model.bundle, store.state(job))
    return PersonalModel(runtime.model, weights, options.components, cached.version)
