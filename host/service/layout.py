"""Which folder each job gets, and that all of them are free."""

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from device_runtime.errors import EdgeError
from host.service.access import ADDRESS, ADMIN_TOKEN, CERTIFICATE
from host.store.folder import check_destination
from host.store.lock import locked
from host.store.names import DATABASE

_MOST_BYTES = 100
_UNSAFE = re.compile(r"[^\w .,+()-]+|^[. -]+|[. ]+$")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def folders_for(out: Path, names: Sequence[str]) -> list[Path]:
    """One job has `out` itself, and each of several has `out/<name>`."""
    if len(names) == 1:
        return [out]
    taken: set[str] = set()
    for name in names:
        # As macOS and Windows compare them.
        if (folded := unicodedata.normalize("NFC", _folder_name(name)).casefold()) in taken:
            raise EdgeError(f"two jobs are named {name!r:.60}, and would share a folder; give each its own `name`")
        taken.add(folded)
    return [out / _folder_name(name) for name in names]


@contextmanager
def claiming(out: Path, folders: Sequence[Path], *, overwrite: bool) -> Iterator[None]:
    """Refuse now what a job would refuse as it opened, by when another might have been overwritten."""
    has_several = len(folders) > 1
    if has_several and out.is_dir() and (out / DATABASE).exists():
        raise EdgeError(f"{out} holds the run of a single job, and several need a folder each; choose another folder")
    with locked(out) if has_several else nullcontext():
        for folder in folders:
            check_destination(folder, overwrite=overwrite)
            with locked(folder):
                pass
        yield


def _folder_name(name: str) -> str:
    """The name itself where every system allows it. Otherwise a digest keeps apart names that are cleaned alike."""
    clean = _UNSAFE.sub("_", name).encode()[:_MOST_BYTES].decode(errors="ignore")
    is_reserved = _WINDOWS_DEVICE.fullmatch(name) or name.casefold() in (ADDRESS, ADMIN_TOKEN, CERTIFICATE)
    if clean == name and not is_reserved:
        return name
    return f"{clean.replace('.', '_')}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
