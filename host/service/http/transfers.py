"""Uploads and downloads, and the limits on what devices can ask of the host.

No limit is a slot that devices share, so slow phones cannot keep others out.
"""

import asyncio
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from host.service.errors import Refused
from host.store.blobs import CHUNK_BYTES, CheckedFile
from host.store.patches import Patch

ANY_ORIGIN = {"access-control-allow-origin": "*"}


@dataclass(frozen=True)
class Limits:
    head_bytes: int = 16 << 10
    json_bytes: int = 256 << 10
    submission_bytes: int = 7 << 30
    stall_seconds: float = 60.0
    least_bytes_per_second: float = 256.0
    """The rate that a body must average. It is far below any real network, and only ends a trickle."""
    transfers_per_device: int = 4
    """A device is allowed several, since a phone that changes networks leaves a dead connection behind."""
    memory_per_upload: int = 1 << 20
    memory_for_uploads: int = 64 << 20
    """A body goes to disk once it passes `memory_per_upload`, or all bodies together pass this."""
    enrolments_per_second: float = 500.0
    enrolment_burst: int = 5000


class TokenBucket:
    """A limit on a rate, which allows a burst."""

    def __init__(self, per_second: float, burst: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_second, self._burst, self._clock = per_second, burst, clock
        self._tokens, self._counted_at = float(burst), clock()

    def take(self) -> bool:
        """Take a token, and return whether there was one."""
        now = self._clock()
        self._tokens = min(self._burst, self._tokens + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Transfers:
    """A count of the uploads and downloads that each device has open."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open = Counter[tuple[str, str]]()

    def __len__(self) -> int:
        return self._open.total()

    @contextmanager
    def counting(self, job: str, device: str) -> Iterator[None]:
        """Count a transfer for as long as the block lasts, or refuse it if the device is at its limit."""
        key = job, device
        if self._open[key] >= self._limit:
            raise Refused("too_many", f"this device has {self._limit} transfers open already; let one end", 1.0)
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]


async def read_small(request: Request, limit: int) -> bytes:
    """Read a whole body of up to `limit` bytes into memory."""
    return b"".join([chunk async for chunk in _chunks(request, limit)])


class Uploads:
    """The bodies that are arriving, within a budget of memory.

    A body waits in memory while there is room, which spares a small one the disk and writes a large one in few calls.
    Without room it goes to disk chunk by chunk, so no upload ever waits for another.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.bytes_in_memory = 0

    @asynccontextmanager
    async def receiving(self, request: Request, limit: int, spool: Path) -> AsyncIterator[bytes | Path]:
        """Yield the whole body, or else a file of it in `spool` that lasts as long as the block."""
        pending: list[bytes] = []
        size, file = 0, None
        # A job whose updates go to disk anyway gains little from memory, and needs its own for each new version.
        room = self._limits.memory_for_uploads // (1 if limit <= 2 * self._limits.memory_per_upload else 4)
        try:
            async for chunk in _chunks(request, limit):
                pending.append(chunk)
                size += len(chunk)
                self.bytes_in_memory += len(chunk)
                if size > self._limits.memory_per_upload or self.bytes_in_memory > room:
                    file = file or _BodyFile(spool)
                    await file.append(pending)
                    self.bytes_in_memory -= size
                    pending, size = [], 0
            body = await file.append(pending, is_last=True) if file else b"".join(pending)
            pending.clear()
            yield body
        finally:
            self.bytes_in_memory -= size
            if file:
                await file.delete()


class _BodyFile:
    """The file that a large body is written to. Every call to the disk is made on a thread."""

    def __init__(self, spool: Path) -> None:
        self._path = spool / secrets.token_hex(8)
        self._file: BinaryIO | None = None

    async def append(self, chunks: list[bytes], *, is_last: bool = False) -> Path:
        try:
            await asyncio.get_running_loop().run_in_executor(None, self._write, chunks, is_last)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else "a fault of its disk"
            raise Refused("unavailable", f"the host cannot store an upload ({reason}); send it again", 5.0) from error
        return self._path

    async def delete(self) -> None:
        await asyncio.get_running_loop().run_in_executor(None, self._delete)

    def _write(self, chunks: list[bytes], is_last: bool) -> None:
        self._file = self._file or self._path.open("xb")
        self._file.writelines(chunks)
        if is_last:
            self._file.close()

    def _delete(self) -> None:
        with suppress(OSError):  # A full disk fails the flush too.
            if self._file:
                self._file.close()
        with suppress(OSError):  # The next start empties the spool.
            self._path.unlink()


async def _chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    if int(request.headers.get("content-length", "0").lstrip("0") or 0) > limit:
        raise _too_large(limit)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refused("bad_request", "the host takes no Content-Encoding; send the bytes as they are")
    received = 0
    try:
        async for chunk in request.stream():
            received += len(chunk)
            if received > limit:
                raise _too_large(limit)
            if chunk:
                yield chunk
    except ClientDisconnect:
        raise Refused("too_slow", "the connection closed before the body ended; send it again", 1.0) from None


def _too_large(limit: int) -> Refused:
    return Refused("too_large", f"this request's body may take {limit:,} bytes")


DOWNLOAD_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The file.", "content": {"application/octet-stream": {}}},
    206: {"description": "The `Range` of it.", "content": {"application/octet-stream": {}}},
    304: {"description": "The copy that `If-None-Match` names is current."},
}
"""The answers of a `Download`, for the OpenAPI document."""

# A model is private to the browser's cache, since a shared cache would hand the model to anyone who knew its hash.
_MODEL_HEADERS = {"cache-control": "private, max-age=31536000, immutable", **ANY_ORIGIN}
_RANGE = re.compile(r"bytes=(\d{0,18})-(\d{0,18})", re.ASCII | re.IGNORECASE)


class Download(Response):
    """A response that sends a file, whole or by `Range`, and checks each chunk against its hash.

    Starlette's FileResponse cannot check what it sends, and refuses in plain text. `transfer` is held until the last
    byte has gone, and `on_damage` is called if the file is not as it should be.
    """

    def __init__(
        self,
        file: CheckedFile,
        on_damage: Callable[[], None] = lambda: None,
        transfer: AbstractContextManager[None] | None = None,
        headers: Mapping[str, str] = _MODEL_HEADERS,
    ) -> None:
        super().__init__()
        self._file, self._on_damage, self._extra_headers = file, on_damage, headers
        self._etag, self._transfer = f'"{file.blob.sha256}"', transfer or nullcontext()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked, size = Headers(scope=scope), self._file.blob.size
        headers = {"etag": self._etag, **self._extra_headers}
        if self._etag in asked.get("if-none-match", ""):
            return await Response(status_code=304, headers=headers)(scope, receive, send)
        part = _parse_range(asked.get("range", ""), size) if asked.get("if-range", self._etag) == self._etag else None
        headers |= {"accept-ranges": "bytes", "content-length": str(len(part) if part else size)}
        if part:
            headers["content-range"] = f"bytes {part[0]}-{part[-1]}/{size}"
        head = Response(headers=headers, media_type="application/octet-stream").raw_headers
        start: Message = {"type": "http.response.start", "status": 206 if part else 200, "headers": head}
        with self._transfer:
            await self._send(start, part or range(size), receive, send)
        return None

    async def _send(self, start: Message, part: range, receive: Receive, send: Send) -> None:
        """Send the bytes in `part`. Damage past the first chunk cuts the answer short, and the rest is then refused."""

        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        loop, position = asyncio.get_running_loop(), part.start
        gone = loop.create_task(wait_for_disconnect())
        try:
            with self._file.open() as file:
                while position < part.stop and not gone.done():
                    index, offset = divmod(position, CHUNK_BYTES)
                    chunk = await loop.run_in_executor(None, self._file.read_chunk, file, index)
                    if position == part.start:
                        await send(start)
                    position += len(body := chunk[offset : offset + part.stop - position])
                    await send({"type": "http.response.body", "body": body, "more_body": position < part.stop})
        except OSError:
            self._on_damage()
            if position == part.start:
                raise Refused("unavailable", "the host cannot read that file just now; ask again", 1.0) from None
        finally:
            gone.cancel()


PATCH_RESPONSES: dict[int | str, dict[str, Any]] = {200: DOWNLOAD_RESPONSES[200] | {"description": "The patch."}}


class PatchDownload(StreamingResponse):
    """A response that sends a patch, and holds `transfer` meanwhile.

    Damage cuts it short. The device then asks for the whole file, whose `Download` reports the damage.
    """

    def __init__(self, patch: Patch, transfer: AbstractContextManager[None]) -> None:
        headers = {"content-length": str(patch.size), "cache-control": "no-store", **ANY_ORIGIN}
        super().__init__(patch.chunks(), headers=headers, media_type="application/octet-stream")
        self._transfer = transfer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._transfer, suppress(OSError, ClientDisconnect):
            await super().__call__(scope, receive, send)


def _parse_range(header: str, size: int) -> range | None:
    """Return the bytes that a `Range` asks for, or None for the whole file.

    HTTP lets a server ignore a header that it does not understand, such as one with several ranges.
    """
    if not (match := _RANGE.fullmatch(header)) or not any(match.groups()):
        return None
    first, last = match.groups()
    if first:
        part = range(int(first), min(int(last) + 1, size) if last else size)
    else:
        part = range(max(size - int(last), 0), size)
    if not part:
        raise Refused("bad_range", f"the file has {size:,} bytes, and none in that Range; ask for the whole")
    return part
