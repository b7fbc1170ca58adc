"""What has changed between the versions that devices download, so that a device need fetch only that.

Each block of the file is stamped with the last version that changed it. So a patch can begin at any version that this
process has offered, long after that version's own file has gone. A device that holds any other fetches the whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from device_runtime.protocol.patch import head_of
from device_runtime.tensors import Array
from host.store.blobs import CHUNK_BYTES, CheckedFile, tolerating_damage

_BLOCK_BYTES = 32
_LARGEST_SHARE = 0.75
"""A larger patch is not offered, since only the whole file's download can be resumed."""


@dataclass(frozen=True)
class Patch:
    """The spans of a version's file that a device lacks."""

    file: CheckedFile
    spans: Array

    @property
    def size(self) -> int:
        return 8 + self.spans.nbytes + int(np.diff(self.spans).sum())

    def chunks(self) -> Iterator[bytes]:
        yield head_of(self.spans)
        with self.file.open() as file:
            for index in range(len(self.file.crcs)):
                within = (self.spans - index * CHUNK_BYTES).clip(0, CHUNK_BYTES)
                if spans := within[within[:, 0] < within[:, 1]].tolist():
                    chunk = self.file.read_chunk(file, index)
                    yield b"".join(chunk[start:stop] for start, stop in spans)


class ChangeLog:
    """The changes in a series of files of one size. One thread may `add` while others ask for patches."""

    def __init__(self, first: CheckedFile) -> None:
        self._last, self._count = first, 0
        self._numbers = {first.blob.sha256: 0}
        """Each file's place in the series, by its hash."""
        self._stamps = np.zeros(-(-first.blob.size // _BLOCK_BYTES), np.uint32)

    def add(self, file: CheckedFile) -> None:
        """Note the next file, while the last one is still on the disk."""
        if file.blob == self._last.blob or file.blob.size != self._last.blob.size:
            return
        self._count += 1
        self._stamps[_changed_blocks(self._last, file)] = self._count
        self._last, self._numbers[file.blob.sha256] = file, self._count

    def patch(self, held: str, wanted: CheckedFile) -> Patch | None:
        """Return the patch for a device that holds the file with the hash `held`, if there is one worth sending."""
        if not self._numbers.keys() >= (ends := {held, wanted.blob.sha256}):
            return None
        is_changed = self._stamps > min(self._numbers[sha256] for sha256 in ends)
        edges = np.flatnonzero(np.diff(is_changed, prepend=False, append=False)) * _BLOCK_BYTES
        patch = Patch(wanted, np.minimum(edges, wanted.blob.size, dtype=np.int64).reshape(-1, 2))
        return patch if patch.size <= _LARGEST_SHARE * wanted.blob.size else None


def _changed_blocks(old: CheckedFile, new: CheckedFile) -> Array | slice:
    """Return the blocks in which two files differ, which is all of them if either is damaged."""
    with tolerating_damage(), old.open() as before, new.open() as after:
        changed = []
        for index in range(len(new.crcs)):
            was, now = _blocks(old.read_chunk(before, index)), _blocks(new.read_chunk(after, index))
            changed.append(was != now)
        return np.concatenate(changed)
    return slice(None)


def _blocks(chunk: bytes) -> Array:
    return np.frombuffer(chunk + bytes(-len(chunk) % _BLOCK_BYTES), f"V{_BLOCK_BYTES}")
