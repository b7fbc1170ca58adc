"""Bounds on what devices can ask of the host. None is a slot, so slow phones cannot keep others out."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from host.service.errors import Refused


@dataclass(frozen=True)
class Limits:
    head_bytes: int = 16 << 10
    json_bytes: int = 256 << 10
    stall_seconds: float = 60.0
    least_bytes_per_second: float = 256.0
    """Far below any real network. It only keeps a trickle from holding a connection for ever."""
    transfers_per_device: int = 4
    """More than one, since a phone that changes networks leaves a dead connection behind."""
    memory_per_upload: int = 1 << 20
    memory_for_uploads: int = 64 << 20
    """Past either, a body goes to disk."""
    enrolments_per_second: float = 500.0
    enrolment_burst: int = 5000


class Allowance:
    """A token bucket."""

    def __init__(self, per_second: float, burst: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_second, self._burst, self._clock = per_second, burst, clock
        self._left, self._counted_at = float(burst), clock()

    def take(self) -> bool:
        now = self._clock()
        self._left = min(self._burst, self._left + (now - self._counted_at) * self._per_second)
        self._counted_at = now
        if self._left < 1:
            return False
        self._left -= 1
        return True


class Transfers:
    """The uploads and downloads that each device has open."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._open = Counter[tuple[str, str]]()

    def __len__(self) -> int:
        return self._open.total()

    @contextmanager
    def one_more(self, job: str, device: str) -> Iterator[None]:
        key = job, device
        if self._open[key] >= self._most:
            raise Refused("too_many", f"this device has {self._most} transfers open already; let one end", 1.0)
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]
