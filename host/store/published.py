"""The files of a population's promoted models. They are copies, so they outlast the versions that their jobs keep."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from device_runtime.files import sync_folder, write_atomically
from device_runtime.mapping import in_chunks
from device_runtime.protocol.messages import Blob
from host.store.blobs import CheckedFile, tolerating_damage


class PublishedFiles:
    """A folder of files that are named by their SHA-256. Each is synced before the registry names it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.checked: dict[str, CheckedFile] = {}
        """The files that this process has written or verified, by hash."""

    def write(self, content: bytes | memoryview) -> Blob:
        file = CheckedFile.holding(self._folder, content)
        write_atomically(path := self._folder / file.blob.sha256, in_chunks(content), private=True)
        for folder in self._folder.parents[:2]:  # The folder itself may be new.
            sync_folder(folder)
        self.checked[file.blob.sha256] = replace(file, path=path)
        return file.blob

    def verify(self, blob: Blob) -> CheckedFile | None:
        """Read a file whole, and return it unless it is missing or damaged."""
        self.checked.pop(blob.sha256, None)
        with tolerating_damage():
            if (file := CheckedFile.as_found(self._folder / blob.sha256)).blob == blob:
                self.checked[blob.sha256] = file
        return self.checked.get(blob.sha256)

    def keep_only(self, blobs: Iterable[Blob]) -> None:
        """Remove every other file, including those of a promotion that was cut short."""
        kept = {blob.sha256 for blob in blobs}
        self.checked = {sha256: file for sha256, file in self.checked.items() if sha256 in kept}
        for path in self._folder.glob("*"):
            if path.name not in kept:
                with suppress(OSError):  # Windows refuses while a download has it open. It goes next time.
                    path.unlink()
