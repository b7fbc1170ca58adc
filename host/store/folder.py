"""What emulated and served runs do alike with their folders: lock one, resume or begin its run, and write results.

One process writes to a folder at a time. The store is the truth, and `bundle.edge` says which model it is about. The
results are derived from those two, so a crash may cost them but never the run.
"""

import filecmp
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Self

import filelock

from device_runtime.bundle.archive import Bundle
from device_runtime.engines.interface import Model
from device_runtime.files import write_atomically
from device_runtime.tensors import Tensors, size_in_bytes
from host.records import RoundRecord, SeededNoise
from host.store.columns import write_columns
from host.store.identity import JobIdentity, differences
from host.store.interface import Checkpoint
from host.store.names import (
    BEST,
    BUNDLE,
    DATABASE,
    HISTORY,
    LIVE,
    LOCK,
    MODEL,
    REPORT,
    SPARE_BUNDLE,
    TABLE,
    TRACKING_ID,
    RunFolderError,
    damaged,
    explaining_faults,
    how_to_start_again,
)
from host.store.reading import rounds_published
from host.store.recovery import commits_lost, copy_file, intact_bundle, rewritten
from host.store.sqlite import SqliteStore

_RESULTS = (MODEL, BEST, REPORT, HISTORY, TABLE)
_MOST_DIFFERENCES_SHOWN = 5


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Make the folder and hold its lock. Afterwards, remove the folder again if no run was put there."""
    with explaining_faults(path):
        made = list(takewhile(lambda folder: not folder.exists(), (path, *path.parents)))
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / LOCK, blocking=False, thread_local=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            fix = "stop it, wait for it to end, or choose another folder"
            raise RunFolderError(f"another run is using {path}; {fix}") from None
    try:
        yield
    finally:
        lock.release()
        if not (path / DATABASE).exists():
            with suppress(OSError):
                (path / LOCK).unlink(missing_ok=True)
                for folder in made:
                    folder.rmdir()


def check_destination(path: Path, *, overwrite: bool) -> None:
    """Refuse a place that holds someone's other files. It changes nothing, so it can run before any slow work."""
    with explaining_faults(path):
        if path.exists() and not path.is_dir():
            raise RunFolderError(f"{path} is a file, and a run needs a folder; choose another path")
        names = {entry.name for entry in path.glob("[!.]*")}
    if DATABASE in names or not names:
        return
    if names >= {BUNDLE, HISTORY}:
        if not overwrite:
            raise damaged(path, f"{DATABASE} is missing")
    elif taken := names & {BUNDLE, *_RESULTS}:
        raise RunFolderError(
            f"{path} is not a run, but has a {min(taken)} that one would replace; choose another folder"
        )
    elif not overwrite:
        raise RunFolderError(
            f"{path} is not a run, and holds other files, such as {min(names)}; "
            "choose another folder, or pass --overwrite to write beside them"
        )


class RunFolder:
    """A context manager that holds the folder's lock, and resumes its run or plans a new one.

    A new run touches nothing until it has something to save. So a job that cannot train one round leaves no folder,
    and does not cost the run that it was to overwrite.
    """

    def __init__(self, path: Path, job: JobIdentity, model: Model, *, overwrite: bool = False) -> None:
        self.path, self.job, self._overwrite = path, job, overwrite
        self.model = model
        """The model that was compiled for this start. On a resume, its bundle may not be the run's own."""
        self._store: SqliteStore | None = None
        self._has_results = True
        self.repairs: list[str] = []
        """The damage that opening the folder found and mended, in words."""

    def __enter__(self) -> Self:
        check_destination(self.path, overwrite=self._overwrite)
        with ExitStack() as self._cleanup:
            self._lock()
            if not self._overwrite and (self.path / DATABASE).exists():
                self._resume()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def begin(self) -> SqliteStore:
        """Return the run's store. For a new run, this is when the folder is first written to."""
        if self._store is None:
            with explaining_faults(self.path):
                # The results go first, so that an empty database beside results can only be damage.
                for name in (*_RESULTS, SPARE_BUNDLE, TRACKING_ID):
                    (self.path / name).unlink(missing_ok=True)
                # The database is private if it will hold the link's token, or the state of the noise.
                SqliteStore.erase(self.path, private=self.job.is_served or bool(self.model.manifest.privacy))
                shutil.rmtree(self.path / LIVE, ignore_errors=True)
                for name in (BUNDLE, SPARE_BUNDLE):
                    copy_file(self.model.bundle.path, self.path / name)
                write_columns(self.path, self.model.bundle.manifest)
            store = self._open_store()
            store.create(self.job, None if self.job.is_served else self._start)
            self._store = store
            self.write_history([])
        return self._store

    def history(self) -> list[RoundRecord]:
        return self._store.history() if self._store else []

    def append_history(self, records: Iterable[RoundRecord]) -> None:
        with explaining_faults(self.path), (self.path / HISTORY).open("ab") as file:
            file.writelines(map(_line, records))

    def write_history(self, records: Iterable[RoundRecord]) -> None:
        write_atomically(self.path / HISTORY, b"".join(map(_line, records)))

    def amend(self, record: RoundRecord) -> None:
        """Replace a version's record, in the store and in the history's file."""
        self.begin().amend(record)
        self.write_history(self.history())

    def write_model(self, weights: Tensors, name: str = MODEL, seeded_noise: SeededNoise = None) -> None:
        self.begin()
        self._has_results = True
        metadata: dict[str, str] | None = {"seeded_noise": seeded_noise} if seeded_noise else None
        write_atomically(self.path / name, self.model.bundle.model_file(weights, metadata))

    def retract_results(self) -> None:
        """Remove the results once a newer version is committed. After a `kill -9`, they would pass for the last."""
        if self._has_results:
            for name in (MODEL, BEST, REPORT, TABLE):
                with suppress(OSError):  # Windows refuses while a program has the file open.
                    (self.path / name).unlink()
            self._has_results = False

    def _lock(self) -> None:
        self._cleanup.enter_context(locked(self.path))
        with explaining_faults(self.path):
            for name in (BUNDLE, SPARE_BUNDLE, *_RESULTS):  # Drafts that a killed run left.
                for draft in self.path.glob(f".{name}.????????.part"):
                    draft.unlink()

    def _open_store(self) -> SqliteStore:
        weights_bytes = 0 if self.job.is_served else size_in_bytes(self._start.weights)  # A host keeps them in files.
        store = SqliteStore.open(self.path, served=self.job.is_served, commit_bytes=weights_bytes)
        return self._cleanup.enter_context(closing(store))

    @cached_property
    def _start(self) -> Checkpoint:
        return Checkpoint(0, self.model.bundle.starting_weights)

    def _resume(self) -> None:
        store = self._open_store()
        if store.is_empty():
            if any((self.path / name).exists() for name in _RESULTS):
                raise damaged(self.path, f"{DATABASE} is empty")
            store.close()  # The run was killed inside `begin`, with nothing saved.
            return
        with store.resuming() as was:
            bundle = self._require_same_job(was, store)
            history = store.history()
            # A run that had forgotten versions would use their numbers again, and not count the privacy they cost.
            # Only an emulated run without secret noise may do so, since it plays them again to the same bits.
            if (was.is_served or was.secret_noise) and (published := rounds_published(self.path)) > len(history):
                raise damaged(self.path, commits_lost(published, len(history)))
        lr = None if self.model.manifest.lr == bundle.manifest.lr else self.model.manifest.lr
        now = was.replace(federation=self.job.federation, lr=lr, sources=self.job.sources)
        if (now := now.scored_on(self.job.test_data, len(history) + 1)) != was:
            store.replace_job(now)
        self.job = self.job.replace(test_changes=now.test_changes)
        self._store = store
        self._keep_both_copies(bundle)
        self.write_history(history)  # A crash can fall between a commit and its line.

    def _require_same_job(self, was: JobIdentity, store: SqliteStore) -> Bundle:
        """Refuse to resume the run of another job, and return the run's own bundle."""
        if was.is_served != self.job.is_served:
            kind, command = ("a served", "serve") if was.is_served else ("an emulated", "emulate")
            raise RunFolderError(
                f"{self.path} holds {kind} run, which only `{command}` can resume; "
                "choose another folder, or start again with --overwrite"
            )
        bundle, progress = intact_bundle(self.path), store.progress()
        if found := differences(was, bundle, self.job, self.model, has_failed=bool(progress and progress.failure)):
            raise RunFolderError(
                f"{self.path} holds a run of a different job: {'; '.join(found[:_MOST_DIFFERENCES_SHOWN])}. "
                "Only federation.rounds, fleet.target_accuracy and emulator may change; "
                f"choose another folder, or {how_to_start_again(self.path)}"
            )
        return bundle

    def _keep_both_copies(self, bundle: Bundle) -> None:
        """Write the bundle's other copy again, if it differs from the intact `bundle`."""
        own, spare = self.path / BUNDLE, self.path / SPARE_BUNDLE
        with explaining_faults(self.path):
            if bundle.path == spare:
                copy_file(spare, own)
                self.repairs.append(rewritten(BUNDLE))
            elif not (spare.is_file() and filecmp.cmp(own, spare, shallow=False)):
                copy_file(own, spare)


def _line(record: RoundRecord) -> bytes:
    return f"{record.model_dump_json()}\n".encode()
