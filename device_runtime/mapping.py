"""Files that are mapped into memory, and giving their pages back.

A page of a mapped file counts towards a process's memory from when it is first read. Releasing it changes no value,
since the system maps it again at the next read. So a model far larger than the memory can be used a part at a time.
"""

import hashlib
import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

CHUNK_BYTES = 1 << 20

_MAPPED_TOGETHER = 2 << 20
"""With a page that is read, Linux maps some of its neighbours, within an aligned block of this size."""


class MappedFile(mmap.mmap):
    """A read-only map of a whole file. No other kind of map is ever released, since that could lose its contents."""

    def __new__(cls, file: BinaryIO) -> "MappedFile":
        return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)

    def release(self, start: int = 0, stop: int | None = None) -> None:
        """Give back the pages of the whole file, or those of a part and its neighbours."""
        if not hasattr(mmap, "MADV_DONTNEED"):  # Windows trims a process's pages by itself.
            return
        stop, skew = len(self) if stop is None else stop, _address(self) % _MAPPED_TOGETHER
        start = max(start - (start + skew) % _MAPPED_TOGETHER, 0)
        stop += -(stop + skew) % _MAPPED_TOGETHER
        with suppress(OSError):  # An app may have locked its pages.
            self.madvise(mmap.MADV_DONTNEED, start, stop - start)


def map_verified(path: Path, sha256: str) -> MappedFile | None:
    """Map the file if it has that hash. It is opened once, so the file that was hashed is the one that is mapped."""
    with path.open("rb") as file:
        is_intact = hashlib.file_digest(file, "sha256").hexdigest() == sha256 and file.tell()
        return MappedFile(file) if is_intact else None


def read_verified(path: Path, sha256: str) -> bytes | memoryview | None:
    """Return the file's content if it has that hash. A large file is mapped, and a small one is read."""
    if path.stat().st_size <= _MAPPED_TOGETHER:
        content = path.read_bytes()
        return content if hashlib.sha256(content).hexdigest() == sha256 else None
    return None if (mapped := map_verified(path, sha256)) is None else memoryview(mapped)


def release(views: Iterable[object]) -> None:
    """Give back the pages of each array or memoryview in a large mapped file. Anything else is passed over."""
    for view in views:
        if (file := _file_of(view)) is not None and len(file) > _MAPPED_TOGETHER and (array := np.asarray(view)).size:
            start = array.ctypes.data - _address(file)
            file.release(start, start + array.nbytes)


def in_chunks(content: bytes | memoryview, size: int = CHUNK_BYTES) -> Iterator[memoryview]:
    """Yield `content` a chunk at a time. If it is mapped, each chunk is released when the next is asked for."""
    for start in range(0, len(content), size):
        yield (chunk := memoryview(content)[start : start + size])
        release([chunk])


def _file_of(view: object) -> MappedFile | None:
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    return view if isinstance(view, MappedFile) else None


def _address(file: MappedFile) -> int:
    return np.frombuffer(file, np.uint8).ctypes.data
