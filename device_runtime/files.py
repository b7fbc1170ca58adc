"""Writing files durably, and reading the text files that people save.

A crash leaves the old file or the new one, never half of either, and every sync goes through this module. `open_text`
is the only place where the encoding of a user's file is decided.
"""

from __future__ import annotations

import errno
import hashlib
import io
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TextIO

from device_runtime.errors import EdgeError

if sys.platform != "win32":
    import fcntl
if TYPE_CHECKING:
    import sqlite3

# The errors with which a system says that it cannot sync something.
_UNSUPPORTED = (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EROFS)
_NO_FULL_SYNC = (*_UNSUPPORTED, errno.ENOTTY, errno.EOPNOTSUPP)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# SQLite reports a spent quota, and a log whose index cannot grow, as I/O errors.
_NO_ROOM_IN_SQLITE = ("SQLITE_FULL", "SQLITE_IOERR")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SAMPLE_BYTES = 2**20


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block has finished and its bytes are on disk."""
    draft = path.parent / f".{path.name}.{secrets.token_hex(4)}.part"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch(0o600 if private else 0o666)
            with draft.open("w+b") as file:
                yield file
                file.flush()
                sync(file.fileno())
            draft.replace(path)
            sync_folder(path.parent)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        fix = "make room on its disk" if is_disk_full(error) else "choose another path or free it"
        raise EdgeError(f"cannot write {path}: {error.strerror or error}; {fix}") from error


def sync(descriptor: int, *, data_only: bool = False) -> None:
    """Make an open file survive a power cut. `data_only` is for one that was overwritten in place.

    On macOS `fsync` stops at the drive's own cache, and only `F_FULLFSYNC` empties that. Network shares may lack it.
    """
    if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _NO_FULL_SYNC:
                raise
    (getattr(os, "fdatasync", os.fsync) if data_only else os.fsync)(descriptor)


def sync_fully(connection: sqlite3.Connection) -> None:
    """Have SQLite sync as `sync` does, in its commits and its checkpoints alike."""
    connection.execute("PRAGMA fullfsync = ON")


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` survive a power cut. Windows, and some file systems, offer no way to ask."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def write_atomically(path: Path, content: bytes | Iterator[memoryview], *, private: bool = False) -> None:
    with replacing(path, private=private) as file:
        file.writelines(content if isinstance(content, Iterator) else [content])


def sha256_of(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error`, or one that it was raised from, was caused by a lack of room."""
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return True
    if getattr(error, "sqlite_errorname", "").startswith(_NO_ROOM_IN_SQLITE):
        return True
    return error.__cause__ is not None and is_disk_full(error.__cause__)


def open_file(path: Path, error: type[EdgeError]) -> BinaryIO:
    """Open a user's file for reading, or raise `error`. Pipes and devices are refused, since they may never end."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise error(f"{path} is {'a folder' if path.is_dir() else 'not an ordinary file'}; name a file")
        return path.open("rb")
    except FileNotFoundError:
        raise error(f"{path} does not exist; check the path") from None
    except (OSError, ValueError) as cause:
        raise error(f"cannot read {path}: {getattr(cause, 'strerror', cause)}; check the path") from cause


@contextmanager
def open_text(path: Path, max_mebibytes: float, error: type[EdgeError]) -> Iterator[TextIO]:
    """Yield a file in UTF-8, UTF-16 or Windows-1252 as text, with no byte-order mark and only line feeds."""
    with open_file(path, error) as file:
        if path.stat().st_size > max_mebibytes * 2**20:
            raise error(f"{path} is over {max_mebibytes:,} MiB, the limit for a file of its kind; use a smaller one")
        text = io.TextIOWrapper(file, encoding) if (encoding := _encoding_of(file)) else None
        if text is None or not _is_text(text):
            raise error(f"{path} is damaged or is not text; save it as plain text in UTF-8")
        text.seek(0)
        yield text


def read_text(path: Path, max_mebibytes: int, error: type[EdgeError]) -> str:
    with open_text(path, max_mebibytes, error) as text:
        return text.read()


def _encoding_of(file: BinaryIO) -> str | None:
    # A table may not fit in memory, so the library is given the first blocks that are not plain ASCII.
    sample = bytearray()
    for block in iter(lambda: file.read(4096), b""):
        sample += b"" if block.isascii() else block
        # The sample must end with a whole character, which such bytes do in all three encodings.
        if len(sample) >= _SAMPLE_BYTES and block[-1:].isascii() and block[-2:] < b"\xd8":
            break
    if not sample:  # Loading the library takes 3 MB, which a device that reads only its join link should not spend.
        return "utf_8"
    from charset_normalizer import from_bytes

    # With no chunk to take statistics from, the first encoding that fits every byte wins. Statistics misread `1,£`.
    match = from_bytes(sample, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if match is None:
        return None
    return "utf_8_sig" if match.bom and match.encoding == "utf_8" else match.encoding


def _is_text(text: TextIO) -> bool:
    """Return whether the whole file decodes, and holds no zero character."""
    text.seek(0)
    try:
        return not any("\0" in piece for piece in iter(lambda: text.read(2**15), ""))
    except UnicodeError:
        return False
