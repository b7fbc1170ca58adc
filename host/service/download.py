"""A job's results as one zip for its operator: a version's model, the history, the report and the bundle.

Unpacked, they are a folder that `export` and `report` read. Nothing in them lets anyone join the job or steer it.
"""

import asyncio
import io
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from device_runtime import tensors
from device_runtime.errors import EdgeError
from device_runtime.schema import Schema, Whole
from host.records import OpenRound
from host.reporting import page, view_of
from host.reporting.run import State
from host.service.errors import Refused
from host.service.job import ServedJob
from host.store.blobs import CHUNK_BYTES, CheckedFile
from host.store.names import BUNDLE, HISTORY, MODEL, ORIGIN, REPORT

Chunks = Iterable[bytes | memoryview]

_ENDING_SECONDS = 30.0
"""How long a download waits for the last scores of a job that has just ended."""


class Origin(Schema):
    """Which job a download is of, and which version its model is. The history and the report are of the whole job."""

    format_version: Literal[1] = 1
    job: str
    name: str
    version: Whole


async def download_of(job: ServedJob, version: int | None) -> tuple[Origin, Iterator[bytes]]:
    """Return the zip of a kept version, or else of the newest, in chunks. The job may be closed while they are read."""
    if job.is_over:
        with suppress(EdgeError, OSError, TimeoutError):  # What is saved can be had even if the results cannot.
            await asyncio.wait_for(job.finished(), _ENDING_SECONDS)
    origin = Origin(job=job.id, name=job.name, version=job.status().version if version is None else version)
    weights, bundle = job.weights_of(origin.version), job.blob(job.bundle.sha256)
    try:
        files = await asyncio.to_thread(_files, job, origin, weights, job.standing, job.open_round())
    except OSError:
        job.suspect_damage()
        raise Refused("unavailable", "the host cannot read that version just now; ask again", 1.0) from None
    return origin, _zipped({**files, BUNDLE: _chunks_of(bundle)})


def _files(
    job: ServedJob, origin: Origin, weights: CheckedFile, state: State, open_round: OpenRound
) -> dict[str, Chunks]:
    """Return all but the bundle. The frozen tensors, which are most of a large model, stay in the mapped bundle."""
    model, run = job.archive.model_file(tensors.decode(weights.read_bytes())), job.as_saved()
    run = replace(run, state=state, open_round=open_round if open_round.version > run.summary.rounds else None)
    return {
        ORIGIN: [f"{origin.model_dump_json(indent=2)}\n".encode()],
        MODEL: model,
        HISTORY: (f"{record.model_dump_json()}\n".encode() for record in run.history),
        REPORT: [page(view_of(run), run)],
    }


def _chunks_of(checked: CheckedFile) -> Iterator[bytes]:
    with checked.open() as file:
        yield from map(partial(checked.read_chunk, file), range(len(checked.crcs)))


class _Pipe(io.RawIOBase):
    """A file that cannot seek, and holds what is written to it until that is taken."""

    def __init__(self) -> None:
        self.held = bytearray()

    def write(self, content: Any) -> int:
        self.held += content
        return len(content)

    def take(self) -> bytes:
        taken, self.held = bytes(self.held), bytearray()
        return taken


def _zipped(files: Mapping[str, Chunks]) -> Iterator[bytes]:
    with zipfile.ZipFile(pipe := _Pipe(), "w") as archive:
        for name, chunks in files.items():
            member = zipfile.ZipInfo(name, time.localtime()[:6])
            member.external_attr = 0o644 << 16
            with archive.open(member, "w", force_zip64=True) as file:
                for chunk in chunks:
                    for start in range(0, len(chunk), CHUNK_BYTES):
                        file.write(chunk[start : start + CHUNK_BYTES])
                        if len(pipe.held) >= CHUNK_BYTES:
                            yield pipe.take()
    yield pipe.take()
