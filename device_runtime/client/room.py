"""Whether a device has the memory and the disk for a job, which it finds out before any large download."""

import math
from typing import Literal, NamedTuple

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.bundle.resources import RUNTIME_BYTES
from device_runtime.client.cache import BlobCache
from device_runtime.errors import ResourceError
from device_runtime.machine import usable_memory
from device_runtime.protocol.messages import BundleParts

_PYTHON_BYTES = 90_000_000
"""What this device takes before it opens a bundle, which is less than a bundle allows for."""


class Allowance(NamedTuple):
    """The bytes that an app lets a job take. Where it gives none, the system is asked."""

    memory: int | None = None
    disk: int | None = None


def require_room(manifest: Manifest, parts: BundleParts, cache: BlobCache, allowance: Allowance) -> None:
    """Raise ResourceError unless the job fits. Downloads that no job is using are evicted if that makes it fit."""
    weights = (spec for spec in manifest.weights if spec.is_downloaded)
    twice = 2 * sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in weights)  # Before and after.
    memory = manifest.memory - RUNTIME_BYTES + _PYTHON_BYTES if manifest.memory else twice
    _require("memory", memory, allowance.memory, usable_memory())

    needed = twice + sum(blob.size for blob in (parts.bundle, *parts.detached))
    free, own, spare = cache.space(parts.hashes)
    _require("disk", needed, allowance.disk, free + own + spare)
    if needed > free + own:
        cache.clear(parts.hashes)


def _require(resource: Literal["memory", "disk"], needed: int, allowed: int | None, found: int | None) -> None:
    if (available := allowed or found) is None or needed <= available:
        return
    has, fix = ("is allowed", f"raise its max_{resource}") if allowed else ("has", "free some")
    raise ResourceError(
        f"the job needs {-(-needed // 10**6):,} MB of {resource}, and this device {has} {available // 10**6:,} MB; "
        f"{fix}, or ask the host's operator for a smaller job",
        resource,
        needed,
        available,
    )
