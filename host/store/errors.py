from pathlib import Path

from device_runtime.errors import EdgeError


class RunFolderError(EdgeError):
    """A run folder that cannot be used as it is."""


def damaged(folder: Path, reason: str) -> RunFolderError:
    return RunFolderError(
        f"the run in {folder} is damaged: {reason}; restore it from a copy, or start again with --overwrite"
    )
