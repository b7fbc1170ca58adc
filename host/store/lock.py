"""One process at a time in a run's folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

import filelock

from host.store.errors import RunFolderError, explaining_faults
from host.store.names import DATABASE, LOCK


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Makes the folder, and takes it away again if nothing was put there."""
    with explaining_faults(path):
        made = list(takewhile(lambda folder: not folder.exists(), (path, *path.parents)))
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / LOCK, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise RunFolderError(f"another run is using {path}; wait for it to end, or choose another folder") from None
    try:
        yield
    finally:
        lock.release()
        if not (path / DATABASE).exists():
            with suppress(OSError):
                (path / LOCK).unlink(missing_ok=True)
                for folder in made:
                    folder.rmdir()
