"""A served run's store and files, kept so that a host which is killed at any moment loses nothing that it has answered.

An upload becomes durable in `ServedRun.commit`. That first writes and syncs the sum that holds it, and then saves the
sum's stamp and the upload's receipt in one transaction. Files that no commit names are ignored, and later removed.
"""

import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from device_runtime.bundle.archive import WEIGHTS, Bundle
from device_runtime.compression import Codec
from device_runtime.files import sync_folder
from device_runtime.protocol.messages import Blob
from device_runtime.tensors import Array, Tensors
from host.aggregation.layout import UpdateLayout
from host.aggregation.mean import PartialSum
from host.aggregation.robust import UpdateSpool
from host.aggregation.server_update import Total, sums_in
from host.privacy.participation import ParticipationCount
from host.records import RoundRecord
from host.rounds.evaluation import Answers
from host.store.blobs import BlobFolder, BundleFiles, CheckedFile, Downloads, copy_of
from host.store.folder import RunFolder
from host.store.interface import Changes, DeviceInfo, Outcome, Progress, ServiceStore, StoredDevices, SumStamp
from host.store.names import BUNDLE, DATABASE, LIVE, BeyondRepair, Damaged, damaged, explaining_faults
from host.store.patches import ChangeLog, Patch
from host.store.recovery import Losses, rewritten, saved_models
from host.store.sums import SpoolFile, SumFiles


class InMemory(NamedTuple):
    """The tensors that a running host holds. They mend a damaged file only if they match its committed checksum."""

    weights: Tensors
    state: Tensors
    total: Total


class Saved(NamedTuple):
    """All that a served run goes on from: its last commit, without what damage has taken."""

    progress: Progress
    versions: dict[int, Blob]
    """The versions that are intact. `weights` are those of the newest."""
    losses: Losses
    weights: Tensors
    state: Tensors
    total: Total
    devices: StoredDevices
    retired: set[str]
    turns: dict[str, ParticipationCount]
    history: list[RoundRecord]
    answers: Answers


class ServedRun:
    """A served run on disk. One thread loads, commits and restores. Any may query, and never waits for a commit."""

    def __init__(self, folder: RunFolder) -> None:
        self.path, self.folder = folder.path, folder
        self._store: ServiceStore = folder.begin()
        self.repairs = folder.repairs
        """The files that have been written again, in words. Whoever reports them empties the list."""
        self.bundle = Bundle(folder.path / BUNDLE)
        self.lr = folder.model.manifest.lr
        """The trainer's rate, which may have been changed since the run's bundle was made."""
        manifest = self.bundle.manifest
        self._is_private, self._layout = manifest.privacy is not None, UpdateLayout(manifest.uploads)
        # Only the owner may read a private job's versions, since one whose commit fails is made again with other noise.
        self.weights = BlobFolder(folder.path, private=self._is_private)
        self.downloads = Downloads(folder.path, self.weights, Codec.of_downloads(manifest), private=self._is_private)
        self.states = BlobFolder(folder.path, "state", private=True)
        self.spool = folder.path / LIVE / "spool"
        """A folder for uploads on their way in."""
        with explaining_faults(folder.path):
            shutil.rmtree(self.spool, ignore_errors=True)
            self.spool.mkdir(0o700, parents=True, exist_ok=True)
            self.bundles = BundleFiles(folder.path, self.bundle, folder.model.bundle.path)
            self._sums: SumFiles | SpoolFile
            if (federation := folder.job.federation).aggregator.needs_each_update:
                self._sums = SpoolFile(folder.path / LIVE, self._layout.size, federation.cohort)
            else:
                self._sums = SumFiles(folder.path / LIVE)
            if is_new := self._store.progress() is None:
                start = self.weights.write(self.bundle.starting_weights)
            for path in (folder.path / LIVE, folder.path):
                sync_folder(path)
        if is_new:
            progress = Progress(id=secrets.token_hex(8), token=new_token(), secret=secrets.token_hex(32))
            self._store.start(progress, start)
        self.versions = self._store.version_files()
        """The file of each version that the last commit kept."""
        self._may_have_strays = True
        """Whether files may be left that no commit names, as after a crash or a failed commit."""
        self._sum = SumStamp()
        self._changes: ChangeLog | None = None
        self._logged = -1
        """The newest version whose download is in `_changes`."""

    def load(self, memory: InMemory | None = None) -> Saved:
        """Mend what can be mended, and return the last commit. Any losses stay on disk until the next commit."""
        losses, self._may_have_strays = self.restore(memory), True
        progress = self._progress()
        if losses.state or losses.fallback is not None:
            progress = progress.replace(state=None)
        if losses.sum:
            progress = progress.holding(PartialSum()).replace(sum=SumStamp())
        intact = {version: blob for version, blob in self.versions.items() if version not in losses.versions}
        return Saved(
            progress=progress,
            versions=intact,
            losses=losses,
            weights=self.weights.read(intact[max(intact)]),
            state=self.states.read(progress.state) if progress.state else {},
            total=self._read_total(progress),
            devices=self._store.devices(),
            retired=self._store.retired(),
            turns=self._store.turns(),
            history=self._store.history(),
            answers=self._store.answers(),
        )

    def checks(self) -> list[Callable[[], bool]]:
        """Return a function for each file, which says whether it is intact. Commits can go on between the calls."""

        def is_intact(blobs: BlobFolder, file: CheckedFile) -> bool:
            return file.blob.sha256 not in blobs.checked or file.is_intact()  # A commit may have pruned it since.

        folders = dict.fromkeys((self.downloads.files, self.weights, self.states))
        return [
            self._store.is_in_place,
            self.spool.is_dir,
            lambda: self._sums.holds(self._sum),
            *(file.is_intact for file in self.bundles.on_disk),
            *(partial(is_intact, blobs, file) for blobs in folders for file in list(blobs.checked.values())[::-1]),
        ]

    def require_intact(self, total: Total) -> None:
        """Check a round's total before it is used, if it is a spool of updates that must be read back from the disk."""
        if isinstance(total, UpdateSpool) and not self._sums.holds(self._sum):
            raise damaged(self.path, "the round's updates do not match their checksum")

    def restore(self, memory: InMemory | None) -> Losses:
        """Write again each damaged file that has an intact copy, and return what has none, or raise `BeyondRepair`."""
        try:
            if not self._store.is_in_place():
                self._store.put_back()
                self._note_repaired(self.path / DATABASE)
            self.spool.mkdir(0o700, parents=True, exist_ok=True)
            self._note_repaired(*self.bundles.restore())
            self.versions, progress = self._store.version_files(), self._progress()
            intact = {
                version: blob
                for version, blob in self.versions.items()
                if self._restore_file(self.weights, blob, self._spare_weights(memory))
            }
            self._note_repaired(*self.downloads.restore(intact.values()))
            states, self._sum = [memory.state] if memory else [], progress.sum
            has_state = progress.state is None or self._restore_file(self.states, progress.state, iter(states))
            return Losses.of(self.path, self.versions, intact, state=not has_state, sum=not self._restore_sum(memory))
        except Damaged as error:
            raise BeyondRepair(str(error)) from error

    def commit(self, progress: Progress, changes: Changes, versions: Mapping[int, Blob]) -> SumStamp:
        """Save all or nothing, with `versions` as the ones to keep, and return the `sum` for the next `progress`.

        After an error, nobody knows whether the commit took effect. The caller must then `load`, and commit what that
        gives, before any new sum is written.
        """
        if changes.total is not None:
            progress = progress.replace(sum=self._write_total(changes.total, progress.sum))
        self.downloads.prepare(versions.values())
        if self._layout.tables:
            self._log_changes(versions)
        added = {version: versions[version] for version in versions.keys() - self.versions.keys()}
        self._store.commit(progress, changes, added, self.versions.keys() - versions.keys())
        before, self.versions, self._sum = self.versions, dict(versions), progress.sum
        if max(self.versions) > max(before):
            self.folder.retract_results()
        if self._may_have_strays or before != self.versions:
            self.weights.keep_only(versions.values())
            self.downloads.keep_only(versions.values())
            self.states.keep_only([progress.state] if progress.state else [])
            self._may_have_strays = False
        if not progress.sum.size and (self._is_private or isinstance(self._sums, SpoolFile)):
            self._sums.erase()  # The last round's sum has no noise, and a spool holds single updates.
        return progress.sum

    def offer(self, version: int) -> Blob:
        """Return the file that a device fetches for a version that is kept."""
        return self.downloads.of(self.versions[version])

    def patch(self, held: str, wanted: CheckedFile) -> Patch | None:
        """Return the patch to a version's download, for a device that holds the one with the hash `held`."""
        return self._changes.patch(held, wanted) if self._changes else None

    def history(self) -> list[RoundRecord]:
        return self._store.history()

    def record_of(self, version: int) -> RoundRecord:
        return self._store.record_of(version)

    def outcome_of(self, device: str, ticket: str) -> Outcome | None:
        return self._store.outcome_of(device, ticket)

    def list_devices(self, after: str, limit: int) -> list[DeviceInfo]:
        return self._store.list_devices(after, limit)

    def _log_changes(self, versions: Mapping[int, Blob]) -> None:
        """Note the download of each new version. The first is the bundle's own weights, which every device holds."""
        for version in sorted(each for each in versions if each > self._logged):
            if file := self.downloads.files.checked.get(self.downloads.of(versions[version]).sha256):
                start = self.bundles.by_hash.get(self.bundle.manifest.files[WEIGHTS], file)
                self._changes = self._changes or ChangeLog(start if start.blob.size == file.blob.size else file)
                self._changes.add(file)
        self._logged = max(versions) - 1  # If this commit fails, its newest version is made again.

    def _progress(self) -> Progress:
        if (progress := self._store.progress()) is None:
            raise damaged(self.path, f"{DATABASE} is empty")
        return progress

    def _spare_weights(self, memory: InMemory | None) -> Iterator[Tensors]:
        yield from chain([memory.weights] if memory else [], saved_models(self.path, self.bundle.manifest))
        if not max(self.versions):  # A run that is past version 0 must not fall back to it, and so start again unasked.
            yield Bundle(self.path / BUNDLE).starting_weights

    def _restore_file(self, blobs: BlobFolder, blob: Blob, spares: Iterator[Tensors]) -> bool:
        """Write a damaged file again from the first of `spares` that is a copy, and return whether it is intact."""
        if blobs.is_intact(blob):
            return True
        if (copy := copy_of(blob, spares)) is not None:
            self._note_repaired(blobs.path(blobs.write(copy)))
        return copy is not None

    def _restore_sum(self, memory: InMemory | None) -> bool:
        """Write a damaged sum again from memory, and return whether it is intact."""
        if self._sums.holds(self._sum):
            return True
        if not (memory and isinstance(self._sums, SumFiles)):
            return False
        if name := self._sums.restore(self._vectors(memory.total), self._sum):
            self._note_repaired(self.path / LIVE / name)
        return name is not None

    def _note_repaired(self, *paths: Path) -> None:
        self.repairs += (rewritten(path.relative_to(self.path).as_posix()) for path in paths)

    def _read_total(self, progress: Progress) -> Total:
        if isinstance(self._sums, SpoolFile):
            self._sums.cohort = progress.steered(self.folder.job).federation.cohort
        stored = self._sums.read(progress.sum)
        return stored if isinstance(stored, UpdateSpool) else progress.sum_from([*self._layout.sums_from(stored)])

    def _write_total(self, total: Total, last: SumStamp) -> SumStamp:
        if isinstance(self._sums, SpoolFile):
            assert isinstance(total, UpdateSpool)
            return self._sums.write(total, last)
        return self._sums.write(self._vectors(total), last)

    def _vectors(self, total: Total) -> list[Array]:
        return [vector for each in sums_in(total) for vector in self._layout.stored(each.totals)]


def new_token() -> str:
    return secrets.token_urlsafe(24)
