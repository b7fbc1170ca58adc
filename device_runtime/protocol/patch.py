"""A patch, which turns the weights that a device holds into those of another version, byte for byte.

It is a count, that many pairs of a start and a stop, and then the new bytes of each of those spans. Every number is a
little-endian uint64. All devices that hold one version get the same patch, so asking for it reveals no device's rows.
"""

from collections.abc import Iterator

import numpy as np

from device_runtime.tensors import Array


def head_of(spans: Array) -> bytes:
    """Return what precedes the bytes of these `[count, 2]` spans."""
    return np.append(len(spans), spans).astype("<u8").tobytes()


def patched(old: bytes | memoryview, patch: bytes) -> Iterator[memoryview]:
    """Yield the new file in parts, or raise ValueError. Only its hash can tell whether `old` was the right one."""
    count = int.from_bytes(patch[:8], "little")
    if 8 + 16 * count > len(patch):
        raise ValueError("the patch is cut short")
    old, new, done = memoryview(old), memoryview(patch)[8 + 16 * count :], 0
    for start, stop in np.frombuffer(patch, "<u8", 2 * count, 8).reshape(-1, 2).tolist():
        if not done <= start <= stop <= min(len(old), start + len(new)):
            raise ValueError("a span of the patch is out of order, or outside the file")
        yield from (old[done:start], new[: stop - start])
        new, done = new[stop - start :], stop
    yield old[done:]
