"""Translates between NVFlare's devices and a served job, which sees ordinary devices and alone keeps any state."""

import asyncio
import random
import re

from device_runtime import narrow, tensors
from device_runtime.bundle.manifest import Manifest
from device_runtime.errors import EdgeError
from device_runtime.protocol.messages import Cause, Enrolment, Report, Task, pack_upload
from host.aggregation.layout import InvalidUpdate
from host.service.errors import Refused
from host.service.hosted import HostedJob
from host.service.http.transfers import TokenBucket
from host.service.job import ServedJob
from host.service.nvflare import messages
from host.service.nvflare.messages import NVFlareResponse, NVFlareResult
from host.service.status import JobSettings
from host.store.blobs import CheckedFile

MAX_VALUES = 10_000_000
MAX_SIMULATED = 100_000
_FLEET = re.compile(r"(.+)\?([0-9]+)")


def require_bridgeable(manifest: Manifest, settings: JobSettings) -> None:
    """Refuse a job that asks anything of its devices that NVFlare's cannot do."""
    name = settings.identity.name
    job = f"the job {name!r}"
    if settings.guarantee or "Filter.DP" in manifest.component_types:
        problem = f"{job} is private, but NVFlare's devices neither clip nor add noise, and its routes let anyone in"
    elif any(spec.local for spec in manifest.weights):
        problem = f"{job} has model.local, but NVFlare's devices keep nothing between tasks and send every tensor"
    elif manifest.holdout is not None:
        problem = (
            f"{job} has evaluation.devices or holdout, but NVFlare's devices train on all their examples and score none"
        )
    elif manifest.encodings:
        problem = f"{job} has data.columns, but NVFlare's devices give the model their data as it is"
    elif manifest.compression:
        problem = f"{job} has compression, but NVFlare's devices send and take only JSON"
    elif (values := messages.count_values(manifest)) > MAX_VALUES:
        problem = (
            f"the model of {name!r} has {values:,} values, and the limit for sending them as JSON is {MAX_VALUES:,}"
        )
    else:
        return
    raise EdgeError(f"--nvflare: {problem}; serve this job without --nvflare")


class Bridge:
    """One job, as NVFlare's devices see it. `caller` is the id that a device gives itself, which nothing proves."""

    def __init__(self, hosted: HostedJob, enrolments: TokenBucket) -> None:
        self._hosted, self._enrolments, job = hosted, enrolments, hosted.served
        self._manifest, self._job_data = job.archive.manifest, {"config": job.archive.train_config}
        # These are copies, since a view of the mapped file would show any damage that it comes to.
        self._frozen = {name: array.copy() for name, array in job.archive.frozen.items()}
        self.max_update_bytes = messages.longest_json(self._manifest)
        self._encoding = asyncio.Lock()
        self._encoded: tuple[int, bytes] | None = None

    @property
    def job(self) -> ServedJob:
        return self._hosted.served

    def describe(self) -> NVFlareResponse:
        return NVFlareResponse(status="OK", job_id=self.job.id, job_name=self.job.name, job_data=self._job_data)

    async def check_in(self, caller: str) -> tuple[NVFlareResponse, bytes | None]:
        """Return the answer to a request for a task and, if it gives one, the task's `task_data` as JSON."""
        response = await self.job.check_in(await self._enrol(caller))
        if response.status == "wait":
            return NVFlareResponse.retry(response.retry_after), None
        if not (task := response.task):
            return NVFlareResponse(status="NO_JOB"), None
        cookie = {"model_version": _model_version(task)}
        answer = NVFlareResponse(status="OK", job_id=self.job.id, task_id=task.ticket, task_name="train", cookie=cookie)
        return answer, await self._task_data(task)

    def translate(self, result: NVFlareResult) -> bytes | Refused:
        """Return the upload that our own device would have made, or its refusal. Call it on a thread, as it is slow."""
        if result.status != "OK":
            return _failure(result.task_id, Cause.UNKNOWN)
        try:
            update, examples = messages.decode_update(result.result, self._manifest)
        except InvalidUpdate as error:
            return Refused("bad_update", f"this device's result was left out: {error}")
        return pack_upload(Report(ticket=result.task_id, outcome="done", examples=examples), update)

    async def submit(self, caller: str, ticket: str, translation: bytes | Refused) -> NVFlareResponse:
        device = self.job.authenticate(_credential(caller))
        try:
            if isinstance(translation, Refused):
                raise translation
            await self.job.submit(device, ticket, translation)
        except Refused as refusal:
            if refusal.code == "bad_update":  # The device will not report again, so its place is freed now.
                await self.job.submit(device, ticket, _failure(ticket, Cause.BAD_OUTPUT))
            raise
        return NVFlareResponse(status="OK", task_id=ticket, task_name="train")

    async def _enrol(self, caller: str) -> str:
        """Return the job's id for the caller, and enrol the caller first if it is new."""
        credential, manifest = _credential(caller), self._manifest
        try:
            return self.job.authenticate(credential)
        except Refused as refusal:
            if refusal.code != "bad_token":
                raise
        if not self._enrolments.take():
            raise Refused("too_many", "too many devices are enrolling at once; try again", 5.0)
        # The device trains with code of its own, so it lacks nothing that the bundle needs.
        enrolment = Enrolment.model_construct(
            credential=credential, engines=manifest.engines, component_types=manifest.component_types
        )
        return (await self.job.enrol(self.job.token, enrolment)).device

    async def _task_data(self, task: Task) -> bytes:
        """Return the weights of a task as JSON. They are encoded once for each version."""
        file = self.job.weights_of(task.version)
        self.job.note_download(file.blob.size)
        async with self._encoding:
            if not self._encoded or self._encoded[0] != task.version:
                self._encoded = task.version, await asyncio.to_thread(self._encode, file, task)
            return self._encoded[1]

    def _encode(self, weights: CheckedFile, task: Task) -> bytes:
        state_dict = narrow.state_dict(self._manifest.weights, self._frozen | tensors.decode(weights.read_bytes()))
        return messages.encode_weights(state_dict, {"model_version": _model_version(task), "lr": task.lr})


def _credential(caller: str) -> str:
    """Return a caller's credential. Anyone can guess it, so it holds a line break, which no HTTP header can carry."""
    return f"nvflare\n{caller}"


def _model_version(task: Task) -> int:
    """Return the task's version as NVFlare counts them, with the starting weights as version 1."""
    return task.version + 1


def _failure(ticket: str, cause: Cause) -> bytes:
    return pack_upload(Report(ticket=ticket, outcome="failed", error=cause), {})


def select(job: str, caller: str) -> NVFlareResponse:
    """Tell NVFlare's simulator which devices to wake. It calls itself `PREFIX?N`, and its devices `PREFIX#0` and so on.

    NVFlare's host selects devices, whereas this one gives a place to whoever asks first. So the answer is all of them,
    and the simulator asks for a task for each in turn, as a real fleet would. A simulator that dies then holds no
    places that it had yet to take up.
    """
    if not (fleet := _FLEET.fullmatch(caller)):
        return NVFlareResponse(status="OK", job_id=job, selection={})
    prefix, count = fleet[1], int(fleet[2])
    if count > MAX_SIMULATED:
        raise Refused(
            "bad_request", f"a simulator may have {MAX_SIMULATED:,} devices, not {count:,}; lower num_devices"
        )
    # The order is the same every time, so that each device has one turn before any has two.
    order = random.Random(prefix).sample(range(count), count)
    # The simulator passes over a device whose selection id is the one that it last served.
    turn = random.randrange(1, 2**31)
    # The simulator acts on a selection whatever the status, but after an OK it never names its fleet again. The host
    # would then have to remember every fleet across restarts, and show each to all callers.
    return NVFlareResponse(status="RETRY", job_id=job, selection={f"{prefix}#{index}": turn for index in order})
