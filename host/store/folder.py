"""A run's folder: who may write there, what it holds, and an order of writes that survives a crash at any point.

The database is the truth, and `bundle.edge` says what it is about. The results are derived from the two.
"""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Self

import filelock

from device_runtime import tensors
from device_runtime.bundle.archive import Bundle
from device_runtime.engines.model import CompiledModel
from device_runtime.errors import BundleError
from device_runtime.files import replacing, write_atomically
from device_runtime.pipeline.state import DeviceState
from device_runtime.tensors import Tensors
from host.coordinator.records import RoundRecord
from host.store.database import Checkpoint, Database
from host.store.errors import RunFolderError, damaged
from host.store.identity import JobIdentity, differences

MODEL = "model.safetensors"
REPORT = "report.html"
HISTORY = "history.jsonl"
BUNDLE = "bundle.edge"
DATABASE = "edge-run.sqlite"
LOCK = ".edge-run.lock"

_RESULTS = (MODEL, REPORT, HISTORY)
_MOST_DIFFERENCES_SHOWN = 5


def check_destination(path: Path, *, overwrite: bool) -> None:
    """Refuse a place that holds someone's other files. It changes nothing, so it can run before any slow work."""
    with _explaining_faults(path):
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

    def __init__(self, path: Path, job: JobIdentity, model: CompiledModel, *, overwrite: bool = False) -> None:
        self.path = path
        self._job, self._model, self._overwrite = job, model, overwrite
        self._start = Checkpoint(0, model.bundle.starting_weights)
        self._database: Database | None = None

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

    def checkpoint(self) -> Checkpoint:
        return self._database.checkpoint() if self._database else self._start

    def history(self) -> list[RoundRecord]:
        return self._database.history() if self._database else []

    def state_of(self, device: str) -> DeviceState | None:
        return self._database.state_of(device) if self._database else None

    def retired(self) -> set[str]:
        return self._database.retired() if self._database else set()

    def commit(
        self,
        checkpoint: Checkpoint,
        record: RoundRecord | None,
        states: Mapping[str, DeviceState],
        retired: Iterable[str],
    ) -> None:
        """Save a round, all or nothing. One that made no version has no record, but its charges stand."""
        self._begun().commit(checkpoint, record, states, retired)
        if record:
            with _explaining_faults(self.path), (self.path / HISTORY).open("ab") as file:
                file.write(_line(record))

    def amend(self, record: RoundRecord) -> None:
        self._begun().amend(record)
        self._write_history()

    def write_model(self, weights: Tensors) -> None:
        self._begun()
        write_atomically(self.path / MODEL, tensors.encode(self._model.bundle.state_dict(weights)))

    def _lock(self) -> None:
        with _explaining_faults(self.path):
            made = list(takewhile(lambda folder: not folder.exists(), (self.path, *self.path.parents)))
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / LOCK, blocking=False)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise RunFolderError(
                    f"another run is using {self.path}; wait for it to end, or choose another folder"
                ) from None
            self._cleanup.callback(self._leave_no_trace, made)
            self._cleanup.callback(lock.release)
            for name in (BUNDLE, *_RESULTS):  # Drafts that a killed run left.
                for draft in self.path.glob(f".{name}.????????.part"):
                    draft.unlink()

    def _leave_no_trace(self, made: list[Path]) -> None:
        if not (self.path / DATABASE).exists():
            with suppress(OSError):
                (self.path / LOCK).unlink(missing_ok=True)
                for folder in made:
                    folder.rmdir()

    def _connect(self) -> Database:
        database = Database(self.path / DATABASE)
        self._cleanup.callback(database.close)
        return database

    def _resume(self) -> None:
        database = self._connect()
        if (was := database.open()) is None:
            if any((self.path / name).exists() for name in _RESULTS):
                raise damaged(self.path, f"{DATABASE} is empty")
            database.close()  # Killed inside `_begun`, with nothing saved.
            return
        try:
            bundle = Bundle(self.path / BUNDLE)
        except BundleError as error:
            raise damaged(self.path, f"{BUNDLE} is missing, altered, or from a later release") from error
        if found := differences(was, bundle, self._job, self._model):
            raise RunFolderError(
                f"{self.path} holds a run of a different job: {'; '.join(found[:_MOST_DIFFERENCES_SHOWN])}. "
                "Only federation.rounds and emulator may change; choose another folder, or start again with --overwrite"
            )
        self._database = database
        self._write_history()  # A crash can fall between a commit and its line.

    def _begun(self) -> Database:
        if self._database is None:
            with _explaining_faults(self.path):
                # The results go first and the database is emptied in place, so that the folder is known for ours
                # throughout, and an empty database beside results can only be damage.
                for name in (*_RESULTS, f"{DATABASE}-wal", f"{DATABASE}-journal"):
                    (self.path / name).unlink(missing_ok=True)
                (self.path / DATABASE).write_bytes(b"")
                with self._model.bundle.path.open("rb") as source, replacing(self.path / BUNDLE) as copy:
                    shutil.copyfileobj(source, copy)
            database = self._connect()
            database.open()
            database.create(self._job, self._start)
            self._database = database
            self._write_history()
        return self._database

    def _write_history(self) -> None:
        write_atomically(self.path / HISTORY, b"".join(map(_line, self.history())))


def _line(record: RoundRecord) -> bytes:
    return f"{record.model_dump_json()}\n".encode()


@contextmanager
def _explaining_faults(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunFolderError(
            f"cannot write to {folder}: {error.strerror or error}; free it or choose another"
        ) from error
