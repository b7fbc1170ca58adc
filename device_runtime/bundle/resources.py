"""What a job may use of a device: its memory and its threads."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from device_runtime.schema import Count, Schema

MAX_THREADS = 64
RUNTIME_BYTES = 150_000_000
"""The part of a bundle's `memory` that a device takes before it opens one. Kotlin's, on the JVM, takes the most."""

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SIZE = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*([a-z]*)\s*")


def parse_size(given: Any) -> int:
    """Return the bytes in a size such as `400MB`, `1.5 GB` or `512MiB`, or raise ValueError.

    A bare number counts bytes. One under a million is refused, since its unit was surely forgotten.
    """
    found = _SIZE.fullmatch(str(given).lower())
    if not found or (found[2] or "b") not in _UNITS:
        raise ValueError(f"should be a size such as 400MB, 1.5GB or 512MiB, not {given!r:.60}")
    size = round(float(found[1]) * _UNITS[found[2] or "b"])
    if not found[2] and size < 10**6:
        raise ValueError(f"is {found[1]} bytes; give its unit, as in 400MB")
    if not 10**6 <= size <= 10**15:
        raise ValueError(f"should be from 1MB to 1,000TB, not {given!r:.60}")
    return size


Size = Annotated[int, BeforeValidator(parse_size)]
Threads = Annotated[Count, Field(le=MAX_THREADS)]


class DeviceSettings(Schema):
    """What a job may use of each device."""

    max_memory: Size | None = Field(None, exclude_if=lambda size: size is None)
    """The most memory that a device's process may take, as in `400MB`, `1.5GB` or `512MiB`. A MB is 10⁶ bytes. The
    packager meets this budget, or refuses the job. By default there is no budget."""
    threads: Threads = Field(1, exclude_if=lambda threads: threads == 1)
    """How many threads a device trains with, if it has that many cores and its app does not choose for itself.
    Emulated devices always use one."""
