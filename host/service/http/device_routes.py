"""The routes that the devices of a job call."""

from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from pydantic import ValidationError

from device_runtime.privacy.secagg.messages import Revealed, Shares, Stage
from device_runtime.protocol import link
from device_runtime.protocol.link import Session
from device_runtime.protocol.messages import (
    ALIAS,
    Acknowledgement,
    CheckInResponse,
    Enrolment,
    EnrolmentResponse,
    LeaveResponse,
    SecAggEntry,
    SecAggResponse,
    Version,
)
from device_runtime.schema import explain
from host.service.errors import Refused
from host.service.http import transfers
from host.service.http.context import bearer, documented, preflight, read_enrolment, reply, service_of
from host.service.http.transfers import ANY_ORIGIN, read_small
from host.service.job import ServedJob

router = APIRouter(tags=["device"])
CROSS_ORIGIN_PATHS = (link.ENROL, link.CHECK_IN, link.STAND_BY, link.BLOB, link.PATCH, link.UPLOAD, link.LEAVE)
"""The routes that a web app of any origin may call, so that it can be a device.

That gives a stranger's page nothing, since each of them needs a bearer token and none takes a cookie.
"""

Alias = Annotated[str, Path(pattern=ALIAS)]

_STAGE_MESSAGES: dict[Stage, type[SecAggEntry | Shares | Revealed]] = {
    "keys": SecAggEntry,
    "shares": Shares,
    "unmask": Revealed,
}


_TAKES_NO_BODY = documented("credential")
_TAKES_BYTES = documented("credential", "application/octet-stream", {"type": "string", "format": "binary"})


def _session(request: Request) -> Session | None:
    """Return the request's session, or None for a device of the first release, which sends none."""
    if (text := request.headers.get(link.SESSION_HEADER)) is None:
        return None
    if (parsed := Session.parse(text)) is None:
        raise Refused("bad_request", f"{link.SESSION_HEADER} should be three whole numbers, with dots between them")
    return parsed


def _authenticate(request: Request, job: str) -> tuple[ServedJob, str]:
    """Return the job and the calling device's id, and note both on the request for the log of refusals."""
    served = service_of(request).job(job)
    request.state.job = job
    request.state.device = device = served.authenticate(bearer(request), _session(request))
    return served, device


@router.put(link.UPLOAD, response_model=Acknowledgement, openapi_extra=_TAKES_BYTES)
async def upload(request: Request, job: str, ticket: str) -> Response:
    """Report on a task, as one safetensors file. The answer comes once the outcome is on disk. Safe to repeat."""
    service, (served, device) = service_of(request), _authenticate(request, job)
    served.admit(device, ticket)
    with service.transfers.counting(job, device):
        async with service.uploads.receiving(request, served.max_upload_bytes, served.spool) as body:
            return reply(await served.submit(device, ticket, body), headers=ANY_ORIGIN)


@router.post(link.CHECK_IN, response_model=CheckInResponse, openapi_extra=_TAKES_NO_BODY)
async def check_in(request: Request, job: str) -> Response:
    """Ask for a task. A device that holds an open one gets it again."""
    served, device = _authenticate(request, job)
    return reply(await served.check_in(device, request.headers.get(link.TICKET_HEADER, "")), headers=ANY_ORIGIN)


@router.post(link.STAND_BY, response_model=CheckInResponse, openapi_extra=_TAKES_NO_BODY)
async def stand_by(request: Request, job: str, reason: link.IdleReason) -> Response:
    """Hear whether the job goes on, and take no place in a round until the next check-in. Any task is given back."""
    served, device = _authenticate(request, job)
    return reply(await served.check_in(device, idle=reason), headers=ANY_ORIGIN)


@router.post(link.LEAVE, response_model=LeaveResponse, openapi_extra=_TAKES_NO_BODY)
async def leave(request: Request, job: str) -> Response:
    """Give back any task, and stop counting as active. The device's turns are remembered. Safe to repeat."""
    served = service_of(request).job(job)
    request.state.job = job
    return reply(await served.leave(bearer(request), _session(request)), headers=ANY_ORIGIN)


@router.get(link.NEWEST, response_model=Version, openapi_extra=_TAKES_NO_BODY)
async def fetch_newest(request: Request, job: str) -> Response:
    """The latest version, for a device that keeps the model. It checks in again once it has the weights."""
    served, device = _authenticate(request, job)
    return reply(served.newest(device))


@router.get(link.BLOB, response_class=Response, responses=transfers.DOWNLOAD_RESPONSES, openapi_extra=_TAKES_NO_BODY)
async def fetch_blob(request: Request, job: str, sha256: str) -> Response:
    """The bundle, one of its parts or a version's weights, whole or by `Range`."""
    served, device = _authenticate(request, job)
    transfer = service_of(request).transfers.counting(job, device)
    return transfers.Download(served.blob(sha256), served.suspect_damage, transfer)


@router.get(link.PATCH, response_class=Response, responses=transfers.PATCH_RESPONSES, openapi_extra=_TAKES_NO_BODY)
async def fetch_patch(request: Request, job: str, sha256: str, held: str) -> Response:
    """In a job with embedding tables: what has changed between the weights that a device holds and a version's."""
    served, device = _authenticate(request, job)
    transfer = service_of(request).transfers.counting(job, device)
    return transfers.PatchDownload(served.patch(sha256, held), transfer)


@router.post(
    link.ENROL,
    response_model=EnrolmentResponse,
    openapi_extra=documented("link", "application/json", Enrolment.model_json_schema()),
)
async def enrol(request: Request, job: str) -> Response:
    """Join the job with a credential of the device's own making. Safe to repeat."""
    served = service_of(request).job(job)
    request.state.job = job
    served.require_token(bearer(request))
    enrolment = await read_enrolment(request, job, Enrolment)
    return reply(await served.enrol(bearer(request), enrolment), headers=ANY_ORIGIN)


@router.get(link.SECAGG, response_model=SecAggResponse, openapi_extra=_TAKES_NO_BODY)
async def fetch_cue(request: Request, job: str, ticket: str, alias: Alias) -> Response:
    """In a job with a secure sum: ask what it needs next. It also renews the task."""
    served, device = _authenticate(request, job)
    return reply(await served.secagg_step(device, ticket, alias))


@router.put(link.SECAGG_STAGE, response_model=SecAggResponse, openapi_extra=_TAKES_BYTES)
async def answer_stage(request: Request, job: str, ticket: str, alias: Alias, stage: Stage) -> Response:
    """Answer a stage of a secure sum: `upload` with the masked words, the others with JSON. Safe to repeat."""
    service, (served, device) = service_of(request), _authenticate(request, job)
    served.admit(device, ticket)
    if not served.secure.wants(device, alias, stage):
        return reply(await served.secagg_step(device, ticket, alias))
    with service.transfers.counting(job, device):
        if stage == "upload":
            async with service.uploads.receiving(request, served.secure.max_upload_bytes, served.spool) as masked:
                return reply(await served.secagg_step(device, ticket, alias, (stage, masked)))
        try:
            message = _STAGE_MESSAGES[stage].model_validate_json(await read_small(request, service.limits.json_bytes))
        except ValidationError as error:
            raise Refused("bad_request", f"the body does not answer {stage!r}: {explain(error)!a:.300}") from None
        return reply(await served.secagg_step(device, ticket, alias, (stage, message)))


for _path in CROSS_ORIGIN_PATHS:
    router.add_api_route(_path, preflight, methods=["OPTIONS"], include_in_schema=False)
