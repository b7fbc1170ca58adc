"""A device's downloads, in one folder that all of its jobs share.

The cache keeps what is pinned, the bundle that was last loaded, and what its latest user is working with. So the frozen
weights of one job are still there when the next job's manifest turns out to list them too, even after a restart.
"""

import hashlib
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Generator
from contextlib import closing, suppress
from pathlib import Path

from device_runtime.client.host import WrongBlob
from device_runtime.client.transport import HostUnavailable
from device_runtime.errors import BundleError, EdgeError
from device_runtime.files import write_atomically
from device_runtime.protocol.messages import Blob
from device_runtime.protocol.patch import patched

Download = Callable[[Blob, int], Generator[bytes, None, None]]
"""A function that yields a blob's bytes from an offset on."""

MAX_WRONG_DOWNLOADS = 3
_BLOB_FILE = re.compile(r"([0-9a-f]{64})(\.\w+)?")
_LAST_LOADED = "last-loaded.txt"


class BlobCache:
    """Bundles and weights on disk, each under its SHA-256. While the host is up, losing one costs only a download."""

    def __init__(
        self,
        folder: Path,
        pinned: Callable[[], Collection[str]] = tuple,
        *,
        evicts: bool = True,
        sibling: Path | None = None,
    ) -> None:
        """`pinned` gives the hashes that cached models and other jobs still need. A reader passes `evicts=False`.

        What the cache in the folder `sibling` holds is linked to, and not downloaded again.
        """
        self._folder, self._pinned, self._evicts, self._sibling = folder, pinned, evicts, sibling
        self._wrong: Counter[str] = Counter()
        self.bytes_down = 0

    def has(self, blob: Blob) -> bool:
        """Whether the blob has been downloaded. Only `fetch` verifies that it is still intact."""
        return (self._folder / blob.sha256).is_file()

    def fetch(self, blob: Blob, download: Download, *, what: str, limit: int) -> Path:
        """Return the path of the verified blob. A download that was broken off, even before a restart, is resumed."""
        if blob.size > limit:
            raise BundleError(
                f"the host offers {blob.size:,} bytes as {what}, past the limit of {limit:,}; tell its operator"
            )
        path, part = self._folder / blob.sha256, self._folder / f"{blob.sha256}.part"
        try:
            if holds(path, blob):
                return path
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._sibling and holds(self._sibling / blob.sha256, blob):
                with suppress(OSError):  # Some file systems have no links.
                    path.unlink(missing_ok=True)
                    path.hardlink_to(self._sibling / blob.sha256)
                    return path
            with suppress(WrongBlob), part.open("ab") as file:
                if file.tell() < blob.size:
                    with closing(download(blob, file.tell())) as chunks:
                        for chunk in chunks:
                            self.bytes_down += file.write(chunk)
                            file.flush()
            if holds(part, blob):
                return part.replace(path)
            part.unlink()
        except OSError as error:
            raise EdgeError(f"cannot write in {self._folder}: {error.strerror or error}; make room there") from error
        self._wrong[blob.sha256] += 1
        if self._wrong[blob.sha256] < MAX_WRONG_DOWNLOADS:
            raise HostUnavailable(f"{what} arrived damaged")
        raise BundleError(f"what the host serves as {what} does not match its hash, {blob.sha256}; tell its operator")

    def patch(self, blob: Blob, old: bytes | memoryview, patch: bytes) -> None:
        """Make the blob from an `old` one. If that fails or gives other bytes, `fetch` will download the whole."""
        self.bytes_down += len(patch)
        part = self._folder / f"{blob.sha256}.patched"
        with suppress(OSError, ValueError):
            with part.open("wb") as file:
                file.writelines(patched(old, patch))
            if holds(part, blob):
                part.replace(self._folder / blob.sha256)
        part.unlink(missing_ok=True)

    def read(self, sha256: str) -> bytes | None:
        """Return the bytes under a hash, unverified, if there are any."""
        with suppress(OSError):
            return (self._folder / sha256).read_bytes() if _BLOB_FILE.fullmatch(sha256) else None
        return None

    def note(self, blob: Blob, subject: str = "note") -> Path:
        """Return the path of a small file about `blob`, which is deleted with it."""
        return self._folder / f"{blob.sha256}.{subject}"

    def mark_loaded(self, hashes: set[str]) -> None:
        """Keep the files of a bundle that has been loaded, in place of those of the last one."""
        if self._evicts and hashes != self._last_loaded():
            write_atomically(self._folder / _LAST_LOADED, "\n".join(sorted(hashes)).encode())
            self.keep_only(())

    def space(self, hashes: Collection[str]) -> tuple[int, int, int]:
        """Return the bytes that are free on the disk, that the blobs of `hashes` take, and that `clear` would free."""
        sizes = [(sha256, path.stat().st_size) for sha256, path in self._files()]
        wanted = {*hashes, *self._pinned()}
        own = sum(size for sha256, size in sizes if sha256 in hashes)
        return shutil.disk_usage(self._folder).free, own, sum(size for sha256, size in sizes if sha256 not in wanted)

    def clear(self, hashes: Collection[str] = ()) -> None:
        """Evict all but `hashes` and what is pinned."""
        with suppress(OSError):
            (self._folder / _LAST_LOADED).unlink()
        self.keep_only(hashes)

    def keep_only(self, hashes: Collection[str]) -> None:
        """Evict all but `hashes`, what is pinned, and the bundle that was last loaded."""
        wanted = {*hashes, *self._pinned(), *self._last_loaded()}
        for sha256, path in self._files() if self._evicts else ():
            if sha256 not in wanted:
                with suppress(OSError):  # Windows keeps a file that is still mapped.
                    path.unlink()

    def _files(self) -> list[tuple[str, Path]]:
        """Return each blob, part of one and note, with the blob's hash."""
        return [(match[1], path) for path in self._folder.glob("*") if (match := _BLOB_FILE.fullmatch(path.name))]

    def _last_loaded(self) -> set[str]:
        with suppress(OSError, UnicodeError):
            return set((self._folder / _LAST_LOADED).read_text("ascii").split())
        return set()


def holds(path: Path, blob: Blob) -> bool:
    """Whether the file at `path` is the blob, intact."""
    if not path.is_file() or path.stat().st_size != blob.size:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == blob.sha256
