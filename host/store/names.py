"""The names of the files in a run's folder, and the errors that a folder can give."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from device_runtime import bundle
from device_runtime.errors import EdgeError

MODEL = bundle.MODEL
BEST = "best.safetensors"
REPORT = "report.html"
HISTORY = "history.jsonl"
TABLE = "history.csv"
COLUMNS = "columns.yaml"
"""The rules of the bundle's columns, written as a job would have them."""
BUNDLE = bundle.BUNDLE
ORIGIN = "download.json"
"""In a folder that was downloaded from a host, the file that names the job and the model's version."""
DATABASE = "edge-run.sqlite"
REGISTRY = "edge-host.sqlite"
"""The database of a standing host, in the host's own folder."""
LOCK = ".edge-run.lock"
SPARE_BUNDLE = ".edge-run.bundle"
"""A second copy of the bundle. Devices have pinned its hash, so no bundle that was compiled again could replace it."""

TRACKING_ID = ".edge-run.id"
"""The id by which experiment trackers know the run, once one has been told of it."""

LIVE = "edge-run.live"
"""A folder of what only a served run has: versions of the weights, the round's sum, and uploads on their way in."""

LEAN_BUNDLE = f"{LIVE}/lean.edge"
"""The bundle without its frozen and starting weights. No commit names it, since a restart can make it again."""


class RunFolderError(EdgeError):
    """A run folder that cannot be used as it is."""


class NewerFormat(RunFolderError):
    """The run was written by a later release."""


class Damaged(RunFolderError):
    """A file of the run is missing, or is not as it was written."""


class UnreadableDatabase(Damaged):
    """The database itself is damaged, so it cannot say which of the run's other files are intact."""


class BeyondRepair(Damaged):
    """A served run has nothing intact to go on from."""


def damaged(folder: Path, reason: str, kind: type[Damaged] = Damaged) -> Damaged:
    return kind(f"the run in {folder} is damaged: {reason}; restore it from a copy, or {how_to_start_again(folder)}")


def how_to_start_again(folder: Path) -> str:
    """Return the advice for a run that cannot go on. A standing host overwrites none of its jobs."""
    is_submitted = (folder.parent.parent / REGISTRY).exists()
    return "submit the job again" if is_submitted else "start again with --overwrite"


@contextmanager
def explaining_faults(folder: Path) -> Iterator[None]:
    """Turn an OSError in the block into a message that names `folder`."""
    try:
        yield
    except OSError as error:
        raise RunFolderError(
            f"cannot write to {folder}: {error.strerror or error}; free it or choose another"
        ) from error
