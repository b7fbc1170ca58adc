"""Reading a request's body within its limit, and within the host's memory."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from starlette.requests import ClientDisconnect, Request

from host.service.errors import Refused
from host.service.http.limits import Limits


async def read_small(request: Request, limit: int) -> bytes:
    return b"".join([chunk async for chunk in _chunks(request, limit)])


class Uploads:
    """Bodies wait in memory while there is room, which spares small ones the disk and writes large ones in few calls.

    Without room they go to disk chunk by chunk, so no upload ever waits for another.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.held_bytes = 0

    @asynccontextmanager
    async def receiving(self, request: Request, limit: int, spool: Path) -> AsyncIterator[bytes | Path]:
        """The whole body, or a file of it that lasts as long as the block."""
        held: list[bytes] = []
        size, file = 0, None
        # A job whose updates go to disk anyway gains little from memory, and needs its own for each new version.
        room = self._limits.memory_for_uploads // (1 if limit <= 2 * self._limits.memory_per_upload else 4)
        try:
            async for chunk in _chunks(request, limit):
                held.append(chunk)
                size += len(chunk)
                self.held_bytes += len(chunk)
                if size > self._limits.memory_per_upload or self.held_bytes > room:
                    file = file or _SpoolFile(spool)
                    await file.append(held)
                    self.held_bytes -= size
                    held, size = [], 0
            body = await file.finish(held) if file else b"".join(held)
            held.clear()
            yield body
        finally:
            self.held_bytes -= size
            if file:
                await file.delete()


class _SpoolFile:
    """Every call to the disk is made on a thread."""

    def __init__(self, spool: Path) -> None:
        self._path = spool / secrets.token_hex(8)
        self._file: BinaryIO | None = None

    async def append(self, chunks: list[bytes], *, is_last: bool = False) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(None, self._write, chunks, is_last)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else "a fault of its disk"
            raise Refused("unavailable", f"the host cannot store an upload ({reason}); send it again", 5.0) from error

    async def finish(self, chunks: list[bytes]) -> Path:
        await self.append(chunks, is_last=True)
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
