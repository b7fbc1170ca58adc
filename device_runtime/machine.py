"""What the system says of its cores and its memory."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory(root: Path = Path("/")) -> int | None:
    """Return the most resident bytes that this process could have, or None if the system does not say.

    On Linux that is what it has and what is available, within the limits of its control groups. Elsewhere it is all the
    machine's memory.
    """
    return min(_bounds(root), default=None)


def _bounds(root: Path) -> Iterator[int]:
    with suppress(AttributeError, OSError, ValueError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        yield _field(root / "proc/meminfo", "MemAvailable") + _field(root / "proc/self/status", "RssAnon")
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text(errors="replace")
        for controller, group in re.findall(r"^\d+:(|memory):/(.*)$", groups, re.MULTILINE):
            name = "memory.limit_in_bytes" if controller else "memory.max"  # Version 2 names no controller.
            for level in (path := PurePosixPath(group), *path.parents):
                with suppress(OSError, ValueError):  # A container sees only some levels, and `max` is no limit.
                    yield int((root / "sys/fs/cgroup" / controller / level / name).read_text())


def _field(path: Path, name: str) -> int:
    if found := re.search(rf"^{name}:\s*(\d+) kB", path.read_text(errors="replace"), re.MULTILINE):
        return int(found[1]) << 10
    raise ValueError(f"{path} has no {name}")
