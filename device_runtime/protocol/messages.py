"""The bodies of a device's requests and of the host's responses. Tensors travel beside these, never inside them.

The host refuses a field that it does not know. A device ignores one, except inside a `Task`, so that a host can be
upgraded before its devices.
"""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt

from device_runtime import tensors
from device_runtime.privacy.secagg.messages import Inbox, Keys, Roster, Survivors
from device_runtime.schema import Digest, Schema
from device_runtime.tensors import Tensors


class Task(Schema):
    """The work that the host gives a device."""

    ticket: str
    """The host's name for this task. It is valid for one job, device and version."""
    kind: Literal["train", "evaluate"] = "train"
    version: NonNegativeInt
    """The version of the weights to work on. The starting weights are version 0."""
    lr: NonNegativeFloat


class Report(Schema):
    """A device's answer to a task, without its tensors, as the device's gate let it through."""

    ticket: str
    outcome: Literal["done", "failed", "aborted", "declined"]
    """How the task ended. Only `done` comes with tensors.

    `declined` means that the device's privacy terms forbid this kind of task, now and later: its budget for training is
    spent, or it was asked for metrics, which would leave without noise.
    """
    examples: NonNegativeInt | None = None
    """The number of examples. It is withheld under differential privacy, where every update weighs the same."""
    stats: dict[str, float] = Field(default_factory=dict)
    """What the config asked to send, such as `loss` and `seconds`. For an `evaluate` task, the metrics."""
    error: str | None = None
    """With `failed`, the code of a `Cause`."""


class Cause(StrEnum):
    """Why a task failed, as a device tells the host in `Report.error`.

    An exception's text can quote the device's data, so it stays on the device. The host puts the code into words.
    """

    DIVERGED = "diverged"
    BAD_DATA = "bad_data"
    TOO_FEW_EXAMPLES = "too_few_examples"
    NO_LABELS = "no_labels"
    NO_GRADIENT = "no_gradient"
    COMPONENT_FAILED = "component_failed"
    OUT_OF_MEMORY = "out_of_memory"
    BAD_OUTPUT = "bad_output"
    ANSWER_LOST = "answer_lost"
    ALREADY_UNMASKED = "already_unmasked"
    UNKNOWN = "unknown"
    """The report has no code that this host knows. No device sends this one."""

    @property
    def words(self) -> str:
        """What happened on the device, and what the job's operator can do about it."""
        return _WORDS[self]


_SEE_THE_DEVICE = "the device's own log has the details"

_WORDS = {
    Cause.DIVERGED: "training diverged to NaN or infinity; lower the trainer's lr, or scale the features",
    Cause.BAD_DATA: f"its data could not be read, or does not fit the model; mend the data ({_SEE_THE_DEVICE})",
    Cause.TOO_FEW_EXAMPLES: (
        "it has too few examples to take a training step; give devices more data, lower evaluation.holdout, "
        "or replace BatchNorm, which needs two examples in a batch, with LayerNorm or GroupNorm"
    ),
    Cause.NO_LABELS: "the loss ignores every one of its labels; mend the labels, or the loss's ignore_index",
    Cause.NO_GRADIENT: "no gradient moved any weight; check that the loss depends on the trained parameters",
    Cause.COMPONENT_FAILED: f"a component raised an exception; mend it or the train config ({_SEE_THE_DEVICE})",
    Cause.OUT_OF_MEMORY: "it ran out of memory; lower the trainer's batch_size, or train a smaller model",
    Cause.BAD_OUTPUT: f"a component gave a result that cannot be sent; mend that component ({_SEE_THE_DEVICE})",
    Cause.ANSWER_LOST: "its answer was lost from its disk, or was refused; look for `refused` in the host's log",
    Cause.ALREADY_UNMASKED: (
        "it has already helped to open a secure sum of this version, and a second would show an update; "
        "if the run was restored from a backup, start it again with --overwrite"
    ),
    Cause.UNKNOWN: f"it gave no cause that this host knows; {_SEE_THE_DEVICE}",
}


def cause_of(report: Report) -> Cause:
    """Return the cause of a report that has no update. The first release's free text is not read."""
    return next((cause for cause in Cause if cause == report.error), Cause.UNKNOWN)


Name = Annotated[str, Field(max_length=200)]
Credential = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{43}$")]
"""32 random bytes in URL-safe base64. The device stores it first, so asking again enrols nobody new."""


class Enrolment(Schema):
    credential: Credential
    engines: Annotated[tuple[Name, ...], Field(max_length=16)]
    component_types: Annotated[tuple[Name, ...], Field(max_length=1000)]
    """The device's component types, followed by its abilities. It is refused if it lacks any that the job needs."""


class Response(BaseModel):
    """The base of the host's answers."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class Blob(Response):
    sha256: Digest
    size: NonNegativeInt


class BundleParts(Response):
    """The files that make up a bundle: a lean one and its detached files, or a whole one alone."""

    bundle: Blob
    detached: tuple[Blob, ...] = ()
    """A device takes only their sizes from here. The signed manifest says which hashes it needs."""

    @property
    def hashes(self) -> set[str]:
        return {blob.sha256 for blob in (self.bundle, *self.detached)}


class EnrolmentResponse(Response):
    device: str
    """The id by which the operator knows the device."""
    bundle: Blob
    """The whole bundle."""
    lean: BundleParts | None = Field(None, exclude_if=lambda lean: lean is None)
    """The same bundle in parts, if the host offers it so."""


class Version(Response):
    version: NonNegativeInt
    weights: Blob


class CheckInResponse(Response):
    status: Literal["task", "wait", "retired", "finished"]
    """`retired` means that the device has declined and gets no more tasks, and `finished` that the job is over."""
    task: Task | None = None
    weights: Blob | None = None
    retry_after: NonNegativeFloat = 0.0
    """Seconds until the device should check in again. The host has already added jitter."""
    stopped: str | None = Field(default=None, exclude_if=lambda reason: reason is None)
    """With `finished`: `privacy_budget` if that is what ended the job, or `failed` if the job has failed."""
    round: int | None = Field(default=None, exclude_if=lambda number: number is None)
    """With `task` and `wait`: the round that the host is collecting, counted from 1."""
    rounds: int | None = Field(default=None, exclude_if=lambda number: number is None)
    """The job's last round, unless it ends early."""
    paused: bool = Field(default=False, exclude_if=lambda paused: not paused)
    """With `wait`: whether the operator has paused the job."""


class LeaveResponse(Response):
    """The host has stored that the device has left."""

    status: Literal["left"]


class Acknowledgement(Response):
    """The host has stored the report's outcome, so the device may forget the report."""

    status: Literal["accepted", "noted"]
    """`accepted` means that the update is in the model or will be, and `noted` that the report had none."""
    duplicate: bool = False
    retry_after: NonNegativeFloat = 0.0


Code = Literal[
    "bad_request",
    "bad_range",
    "bad_update",
    "bad_token",
    "bad_sign_in",
    "revoked",
    "replaced",
    "copied",
    "incapable",
    "unknown_population",
    "unknown_job",
    "job_over",
    "unknown_blob",
    "unknown_device",
    "unknown_route",
    "wrong_method",
    "unknown_ticket",
    "stale_ticket",
    "conflict",
    "too_large",
    "too_slow",
    "too_many",
    "newer_protocol",
    "unavailable",
]


class Refusal(Response):
    """The body of every answer that is not a success. Nothing has changed on the host."""

    code: Code | str
    fault: Literal["device", "host", "nobody"]
    """Who is to blame. It is `nobody` when an honest device came too late."""
    message: str
    retry_after: NonNegativeFloat | None = None
    """Seconds after which the same request may succeed, or None if it never will."""


ALIAS = r"^[0-9a-f]{32}$"
"""The form of an attempt's name in a secure sum. Each set of keys has a new one, so attempts cannot be confused."""


class SecAggEntry(Schema):
    """The first message of a secure sum, from a device whose update is ready."""

    keys: Keys
    report: Report


class SecAggResponse(Response):
    """What a secure sum needs next. A device answers a stage, and then asks until there is something more to do."""

    status: Literal["wait", "answer", "again", "accepted"]
    """
    - wait: the host has all that it needs from this device for now.
    - answer: one of the three requests is here.
    - again: no attempt has a place for these keys. Enter with new ones.
    - accepted: the update is in a version that is on the host's disk.
    """
    roster: Roster | None = None
    inbox: Inbox | None = None
    survivors: Survivors | None = None
    retry_after: NonNegativeFloat = 0.0


def context_of(job: str, version: int, weights_sha256: str) -> str:
    """Return what a secure sum's keys are bound to, so that masks cancel only among devices given the same weights."""
    return f"{job}.{version}.{weights_sha256}"


def version_in(context: str) -> int:
    """Return the version that a `context_of` names."""
    return int(context.rsplit(".", 2)[1])


def pack_upload(report: Report, update: Tensors) -> bytes:
    """Return an upload, which is one safetensors file of the update with the report as JSON in its metadata."""
    return b"".join(upload_in_parts(report, update))


def upload_in_parts(report: Report, update: Tensors) -> list[memoryview]:
    """Return an upload as views of the update, which is not copied."""
    return [*tensors.encode_in_parts(update, {"report": report.model_dump_json(exclude_defaults=True)})]


def unpack_upload(body: bytes | memoryview) -> tuple[Report, Tensors]:
    """Return an upload's report, and its tensors as views of `body`. A malformed one raises ValueError."""
    update = tensors.decode(body)
    return Report.model_validate_json(tensors.metadata(body).get("report", "")), update
