"""A served run's files that never change: its versions, its server state, its downloads and its bundle.

A file is synced before any commit names it, and removed only after a commit has stopped naming it. No damaged byte is
ever served. A SHA-256 vouches only for a whole file, and a download may ask for any part, so each chunk's CRC is noted
while that hash is taken, and checked whenever the chunk is read.
"""

import errno
import hashlib
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self

from device_runtime import tensors
from device_runtime.bundle.archive import Bundle
from device_runtime.compression import Codec
from device_runtime.files import write_atomically
from device_runtime.mapping import in_chunks
from device_runtime.protocol.messages import Blob, BundleParts
from device_runtime.tensors import Tensors
from host.store.names import BUNDLE, LEAN_BUNDLE, LIVE, SPARE_BUNDLE, damaged
from host.store.recovery import copy_file

CHUNK_BYTES = 256 << 10

_SIGNS_OF_DAMAGE = (errno.ENOENT, errno.EIO, errno.EBADMSG)


@contextmanager
def tolerating_damage() -> Iterator[None]:
    """Leave the block if a file is missing or unreadable. A lack of permissions or descriptors is no damage."""
    try:
        yield
    except OSError as error:
        if error.errno not in _SIGNS_OF_DAMAGE:
            raise


@dataclass(frozen=True)
class CheckedFile:
    """A file, with the checksums that its chunks had when it was known to be intact. Only the store uses its path."""

    path: Path
    blob: Blob
    crcs: tuple[int, ...]
    start: int = 0
    """Where its bytes begin at `path`. A detached file lies within its bundle."""

    @classmethod
    def holding(cls, path: Path, content: bytes | memoryview) -> Self:
        return cls._of(path, in_chunks(content))

    @classmethod
    def encoding(cls, path: Path, weights: Tensors) -> Self:
        return cls._of(path, tensors.encode_in_parts(weights))

    @classmethod
    def as_found(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls._of(path, iter(partial(file.read, CHUNK_BYTES), b""))

    def part(self, span: range) -> Self:
        """Return the file that lies at `span` within this one."""
        with self.open() as file:
            file.seek(span.start)
            chunks = (file.read(min(CHUNK_BYTES, span.stop - start)) for start in span[::CHUNK_BYTES])
            return replace(self._of(self.path, chunks), start=span.start)

    def open(self) -> BinaryIO:
        """Open the file for `read_chunk`. It can then be read to its end, even if a commit removes it."""
        return self.path.open("rb")

    def read_chunk(self, file: BinaryIO, index: int) -> bytes:
        """Return a chunk, or raise OSError if it has changed, as a file system with checksums of its own would."""
        file.seek(self.start + index * CHUNK_BYTES)
        chunk = file.read(min(CHUNK_BYTES, self.blob.size - index * CHUNK_BYTES))
        if zlib.crc32(chunk) != self.crcs[index]:
            raise OSError(errno.EIO, "it does not match its checksum", str(self.path))
        return chunk

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return b"".join(self.read_chunk(file, index) for index in range(len(self.crcs)))

    def is_intact(self) -> bool:
        with tolerating_damage(), self.open() as file:
            for index in range(len(self.crcs)):
                self.read_chunk(file, index)
            return bool(self.start) or not file.read(1)
        return False

    @classmethod
    def _of(cls, path: Path, parts: Iterable[bytes | memoryview]) -> Self:
        """Return the file that holds the `parts`, which may be of any sizes."""
        digest, size, crcs = hashlib.sha256(), 0, list[int]()
        for part in parts:
            digest.update(rest := memoryview(part))
            while rest:
                room = CHUNK_BYTES - size % CHUNK_BYTES
                piece, rest = rest[:room], rest[room:]
                crcs.append(zlib.crc32(piece, crcs.pop() if room < CHUNK_BYTES else 0))
                size += len(piece)
        return cls(path, Blob(sha256=digest.hexdigest(), size=size), tuple(crcs))


class BlobFolder:
    """A folder of safetensors files, each named by its SHA-256."""

    def __init__(self, run: Path, name: str = "weights", *, private: bool = False) -> None:
        self._run, self._folder, self._is_private = run, run / LIVE / name, private
        self.checked: dict[str, CheckedFile] = {}
        """The files that this process has written or verified, by hash."""

    def path(self, blob: Blob) -> Path:
        return self._folder / f"{blob.sha256}.safetensors"

    def write(self, weights: Tensors) -> Blob:
        file = CheckedFile.encoding(self._folder, weights)
        write_atomically(path := self.path(file.blob), tensors.encode_in_parts(weights), private=self._is_private)
        self.checked[file.blob.sha256] = replace(file, path=path)
        return file.blob

    def read(self, blob: Blob) -> Tensors:
        path, content = self.path(blob), b""
        with tolerating_damage():
            content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != blob.sha256:
            raise damaged(self._run, f"{path.relative_to(self._run).as_posix()} is missing or altered")
        return tensors.decode(content)

    def is_intact(self, blob: Blob) -> bool:
        with tolerating_damage():
            if (file := CheckedFile.as_found(self.path(blob))).blob == blob:
                self.checked[blob.sha256] = file
                return True
        return False

    def keep_only(self, blobs: Iterable[Blob]) -> None:
        """Remove every other file, including drafts and the files of commits that failed."""
        kept = {self.path(blob) for blob in blobs}
        self.checked = {sha256: file for sha256, file in self.checked.items() if file.path in kept}
        for path in self._folder.glob("*"):
            if path not in kept:
                with suppress(OSError):  # Windows refuses while a download has it open. It goes next time.
                    path.unlink()


def copy_of(blob: Blob, candidates: Iterable[Tensors]) -> Tensors | None:
    """Return the first of `candidates` that is exactly what `blob` names, or None."""
    return next((each for each in candidates if CheckedFile.encoding(Path(), each).blob == blob), None)


class Downloads:
    """The versions as devices fetch them, which are compressed if the job says so.

    No commit names a compressed file, since a restart can make it again. `prepare`, `restore` and `keep_only` are for
    the thread that commits, and the rest are for the event loop.
    """

    def __init__(self, run: Path, weights: BlobFolder, codec: Codec, *, private: bool) -> None:
        self._weights, self._codec = weights, codec
        self.files = BlobFolder(run, "downloads", private=private) if codec.encoding else weights
        self._encoded: dict[str, Blob] = {}

    def of(self, version: Blob) -> Blob:
        """Return the download of a version that has been prepared."""
        return self._encoded[version.sha256] if self._codec.encoding else version

    def find(self, sha256: str, versions: Iterable[Blob]) -> CheckedFile | None:
        """Return the download with that hash, or None if it belongs to none of `versions`."""
        blobs = (self._encoded.get(each.sha256) for each in versions) if self._codec.encoding else versions
        return self.files.checked.get(sha256) if any(blob and blob.sha256 == sha256 for blob in blobs) else None

    def prepare(self, versions: Iterable[Blob]) -> None:
        for version in versions if self._codec.encoding else ():
            if version.sha256 not in self._encoded:
                self._encoded[version.sha256] = self._encode(version)

    def restore(self, versions: Iterable[Blob]) -> list[Path]:
        """Encode again each of `versions` whose download is damaged, and return the paths of those downloads."""
        known = (version for version in versions if version.sha256 in self._encoded)
        return [self.files.path(self._encode(each)) for each in known if not self.files.is_intact(self.of(each))]

    def keep_only(self, versions: Iterable[Blob]) -> None:
        if self._codec.encoding:
            self._encoded = {version.sha256: self.of(version) for version in versions}
            self.files.keep_only(self._encoded.values())

    def _encode(self, version: Blob) -> Blob:
        return self.files.write(self._codec.encode(self._weights.read(version)))


class BundleFiles:
    """A run's bundle as devices fetch it: whole, or lean with its detached files, which are read out of the whole.

    There are two copies of the whole. Devices have pinned it, so only the very same bytes may replace one.
    """

    def __init__(self, folder: Path, bundle: Bundle, given: Path) -> None:
        """`bundle` is the one in `folder`. `given` is the job's own, which is often a third copy."""
        self.served = CheckedFile.as_found(folder / BUNDLE)
        self._copies = self.served, replace(self.served, path=folder / SPARE_BUNDLE)
        self._given = replace(self.served, path=given)
        self._lean = _write_lean(bundle, folder / LEAN_BUNDLE)
        self.on_disk = *self._copies, self._lean
        detached = [self.served.part(span) for span in bundle.detachable().values()]
        self.parts = BundleParts(bundle=self._lean.blob, detached=tuple(file.blob for file in detached))
        self.by_hash = {file.blob.sha256: file for file in (self.served, self._lean, *detached)}

    def restore(self) -> list[Path]:
        """Write again each file that is damaged, and return their paths."""
        restored = self._restore_copies()
        if not self._lean.is_intact():
            restored.append(_write_lean(Bundle(self.served.path), self._lean.path).path)
        return restored

    def _restore_copies(self) -> list[Path]:
        if not (broken := [copy.path for copy in self._copies if not copy.is_intact()]):
            return []
        if not (source := next((copy for copy in (*self._copies, self._given) if copy.is_intact()), None)):
            raise damaged(self.served.path.parent, f"{BUNDLE} is missing or altered, as is its spare copy")
        for path in broken:
            copy_file(source.path, path)
        return broken


def _write_lean(bundle: Bundle, path: Path) -> CheckedFile:
    """Write the lean form of `bundle`, unless it is at `path` already."""
    bundle.write_to(buffer := io.BytesIO(), lean=True)
    if not (lean := CheckedFile.holding(path, content := buffer.getvalue())).is_intact():
        write_atomically(path, content, private=True)
    return lean
