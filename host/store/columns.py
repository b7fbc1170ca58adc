"""A run's `columns.yaml`: its bundle's rules, written as a job would have them, for a user to read and to edit."""

from contextlib import suppress
from pathlib import Path

import yaml

from device_runtime.bundle.manifest import Manifest
from device_runtime.columns import as_written
from device_runtime.files import write_atomically
from host.store.names import COLUMNS

_TITLE = b"# How this run encodes its columns. To change that, edit a copy, and name the copy in `data.columns`.\n"


def write_columns(folder: Path, manifest: Manifest) -> None:
    """Write the file, or remove an earlier run's if this one has no rules. A user's own file of that name is kept."""
    path = folder / COLUMNS
    with suppress(FileNotFoundError):
        if not path.read_bytes().startswith(_TITLE):
            return
    if not manifest.encodings or manifest.is_analysis:
        path.unlink(missing_ok=True)
        return
    classes = {name: list(label.classes) for name, label in manifest.labels.items() if label.classes}
    keys = {"columns": as_written(manifest.encodings)} | ({"classes": classes} if classes else {})
    text = yaml.safe_dump(keys, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
    write_atomically(path, _TITLE + text.encode())
