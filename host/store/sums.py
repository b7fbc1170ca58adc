"""A round's sum on disk: two files, written in turn, so that the one which the database names is never touched."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from device_runtime.bundle.manifest import Weight
from device_runtime.schema import Schema
from device_runtime.tensors import Array, Tensors
from host.store.errors import damaged

_BUFFER_BYTES = 1 << 20
_sync = getattr(os, "fdatasync", os.fsync)  # A file that is overwritten in place has no metadata worth waiting for.


class SumStamp(Schema):
    """What the database holds of a sum."""

    generation: int = 0
    checksum: int | None = None
    """None if the sum is empty, and no file stands for it."""


class SumFiles:
    """Each holds the uploaded tensors in the manifest's order, as bare little-endian float64."""

    def __init__(self, folder: Path, weights: Iterable[Weight]) -> None:
        self._paths = folder / "sum.0", folder / "sum.1"
        self._shapes = {spec.name: spec.shape for spec in weights if spec.is_uploaded}
        for path in self._paths:
            path.touch()

    def write(self, totals: Tensors, last: SumStamp) -> SumStamp:
        """Put `totals` on disk beside the sum that `last` stands for."""
        if not totals:
            return SumStamp(generation=last.generation)
        arrays = [np.ascontiguousarray(totals[name], "<f8") for name in self._shapes]
        generation = last.generation + 1
        # A buffered file goes on after a short write, or raises. A bare one would only return a count.
        with self._paths[generation % 2].open("r+b", buffering=_BUFFER_BYTES) as file:
            file.writelines(array.data for array in arrays)
            file.flush()
            _sync(file.fileno())
        return SumStamp(generation=generation, checksum=_checksum(arrays))

    def read(self, stamp: SumStamp) -> Tensors:
        if stamp.checksum is None:
            return {}
        path = self._paths[stamp.generation % 2]
        totals = {name: np.empty(shape, "<f8") for name, shape in self._shapes.items()}
        with path.open("rb") as file:
            is_whole = all(file.readinto(total.reshape(-1).data) == total.nbytes for total in totals.values())
        if not is_whole or _checksum(totals.values()) != stamp.checksum:
            raise damaged(path.parents[1], f"{path.parent.name}/{path.name} does not match its checksum")
        return totals


def _checksum(arrays: Iterable[Array]) -> int:
    """The sum of the 64-bit words. It is there for torn and stale files, and a CRC would take longer than the write."""
    return sum(int(array.reshape(-1).view("<u8").sum()) for array in arrays) % 2**64
