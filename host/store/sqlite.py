"""The store as one SQLite file in the run's folder. `interface.py` says what each method promises.

The file is in write-ahead-log mode, so a commit costs one sync, and readers never wait for it. No connection, cursor or
`sqlite3` exception leaves this module.
"""

import json
import logging
import os
import shutil
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np

from device_runtime import tensors
from device_runtime.files import sync_fully, write_atomically
from device_runtime.pipeline.state import DeviceState
from device_runtime.protocol.link import Session
from device_runtime.protocol.messages import Blob
from device_runtime.tensors import Tensors
from host.privacy.participation import ParticipationCount
from host.records import RoundRecord
from host.rounds.evaluation import Answers, EvaluationState, Scoring
from host.store.identity import JobIdentity
from host.store.interface import (
    Changes,
    Checkpoint,
    DeviceInfo,
    EmulationStore,
    Outcome,
    Progress,
    ServiceStore,
    StoredDevices,
)
from host.store.migrations import FORMAT_VERSION, create_tables, migrate, migrate_copy
from host.store.names import DATABASE, LIVE, LOCK, Damaged, NewerFormat, RunFolderError, UnreadableDatabase, damaged
from host.store.recovery import Losses

logger = logging.getLogger(__name__)

_LOG, _LOG_INDEX, _JOURNAL = f"{DATABASE}-wal", f"{DATABASE}-shm", f"{DATABASE}-journal"

_SIGNS_OF_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
_LARGE_BYTES, _LARGE_PAGE_BYTES = 1 << 20, 1 << 16
_COPY_TRIES = 20

# Each of these takes all of a commit's rows as one JSON object, because every statement must win Python's lock back
# from a busy event loop.
_ENROL = "INSERT INTO members (id, enrolled_at) SELECT key, value FROM json_each(?)"
_SAVE_SESSIONS = "REPLACE INTO sessions SELECT key, value FROM json_each(?)"
_SAVE_RECEIPTS = """INSERT INTO receipts
    SELECT key, (SELECT coalesce(max(number), 0) + 1 FROM receipts WHERE device = key),
        json_extract(value, '$[0]'), json_extract(value, '$[1]')
    FROM json_each(?)"""

_LIST_DEVICES = """SELECT id, enrolled_at, updates,
        CASE WHEN revoked THEN 'revoked' WHEN id IN departures THEN 'left'
            WHEN id IN retired THEN 'retired' ELSE 'active' END
    FROM members WHERE id > ? ORDER BY id LIMIT ?"""


class SqliteStore(EmulationStore, ServiceStore):
    """A run's database, for either kind of run.

    A writer calls `open`, and then `create` if the database `is_empty`, or else `resuming`. A reader calls `snapshot`.
    """

    def __init__(self, folder: Path, address: str) -> None:
        self._folder, self._path = folder, folder / DATABASE
        self._connections = ExitStack()
        self._connection = self._connect(address)
        self._idle_readers: list[sqlite3.Connection] | None = None
        """A served run's connections for queries from other threads. Any other store has only its one connection."""

    @staticmethod
    def erase(folder: Path, *, private: bool) -> None:
        """Leave an empty database in `folder`. An old one is emptied in place, so that the folder never lacks one."""
        for name in (_LOG, _LOG_INDEX, _JOURNAL):
            (folder / name).unlink(missing_ok=True)
        (folder / DATABASE).write_bytes(b"")
        if private:
            (folder / DATABASE).chmod(0o600)

    @classmethod
    def open(cls, folder: Path, *, served: bool, commit_bytes: int = 0) -> Self:
        """Open the database in `folder` for writing, and check its format and its pages.

        An empty one gets large pages if each commit will write many `commit_bytes`, since every page is a system call.
        """
        store = cls(folder, _address(folder / DATABASE, "mode=rw"))
        try:
            if commit_bytes >= _LARGE_BYTES:
                with store._using() as sql:
                    sql.execute(f"PRAGMA page_size = {_LARGE_PAGE_BYTES}")
            store._configure(served=served)
        except BaseException:
            store.close()
            raise
        return store

    def is_empty(self) -> bool:
        return not self._format()

    def create(self, job: JobIdentity, start: Checkpoint | None) -> None:
        """Make all the tables of a new run. An emulated run gives its `start`, which is saved with them."""
        with self._transaction() as sql:
            create_tables(sql, self._folder)
            sql.execute("INSERT INTO job VALUES (?)", (job.model_dump_json(),))
            if start:
                _save_checkpoint(sql, start, frozenset())
        self._prepare_for(job)

    @contextmanager
    def resuming(self) -> Iterator[JobIdentity]:
        """Migrate the database, and give the block its job to check. If the block raises, the caller must `close`.

        The migration is committed only after the block, so a run that is refused stays as its own release wrote it.
        """
        with self._using() as sql:
            if (version := self._format()) < FORMAT_VERSION:
                sql.execute("BEGIN")
                migrate(sql, max(version, 1), self._folder)
        yield (job := self.job())
        with self._using() as sql:
            sql.commit()
        self._prepare_for(job)

    @classmethod
    @contextmanager
    def snapshot(cls, folder: Path) -> Iterator[Self]:
        """Read the last commit of a run that may be going, or have been killed. Its folder may be read-only."""
        with ExitStack() as stack:
            path = folder / DATABASE
            # An emulator holds an exclusive lock on its database, and a reader would have to write a missing index.
            if (folder / _LOG).exists() and not ((folder / LIVE).is_dir() and (folder / _LOG_INDEX).exists()):
                path = _copy_database(folder, Path(stack.enter_context(TemporaryDirectory(prefix="edge-sdk-"))))
            # Unless a file at rest is declared immutable, even a reader leaves a log beside it.
            address = _address(path, f"mode=ro&immutable={not path.with_name(_LOG).exists():d}")
            store = stack.enter_context(closing(cls(folder, address)))
            with store._transaction():  # Every query in it sees the same commit.
                if 0 < store._format() < FORMAT_VERSION:
                    store._connection = copy = store._connect("")  # This is SQLite's name for a temporary database.
                    copy.execute("ATTACH ? AS stored", (address,))
                    copy.execute("BEGIN")
                    migrate_copy(copy, folder)
                yield store

    def close(self) -> None:
        """Close every connection. The writer goes last, since only it can fold the log into the database."""
        self._connections.close()

    # What every run saves.

    def job(self) -> JobIdentity:
        with self._using() as sql:
            [(identity,)] = sql.execute("SELECT identity FROM job")
            return JobIdentity.model_validate_json(identity)

    def replace_job(self, job: JobIdentity) -> None:
        with self._transaction() as sql:
            sql.execute("UPDATE job SET identity = ?", (job.model_dump_json(),))

    def history(self) -> list[RoundRecord]:
        with self._querying() as sql, closing(sql.execute("SELECT record FROM history ORDER BY version")) as rows:
            return [RoundRecord.model_validate_json(record) for (record,) in rows]

    def record_of(self, version: int) -> RoundRecord:
        with self._querying() as sql:
            [(record,)] = sql.execute("SELECT record FROM history WHERE version = ?", (version,))
            return RoundRecord.model_validate_json(record)

    def amend(self, record: RoundRecord) -> None:
        with self._transaction():
            self._save_rounds([record], (), {})

    def retired(self) -> set[str]:
        return self._ids("SELECT id FROM retired")

    def turns(self) -> dict[str, ParticipationCount]:
        with self._using() as sql:
            rows = sql.execute("SELECT id, taken, last FROM participations")
            return {device: ParticipationCount(taken, last) for device, taken, last in rows}

    def _save_rounds(
        self, records: Iterable[RoundRecord], retired: Iterable[str], turns: Mapping[str, ParticipationCount]
    ) -> None:
        """Write the part of a commit that both kinds of run have. It ends each commit."""
        sql = self._connection
        for record in records:
            sql.execute("REPLACE INTO history VALUES (?, ?)", (record.version, record.model_dump_json()))
        for device in retired:
            sql.execute("INSERT INTO retired VALUES (?)", (device,))
        if turns:
            rows = ((device, *count) for device, count in turns.items())
            sql.executemany("REPLACE INTO participations VALUES (?, ?, ?)", rows)

    # What an emulated run saves.

    def commit_round(
        self,
        checkpoint: Checkpoint,
        record: RoundRecord | None,
        states: Mapping[str, DeviceState],
        retired: Iterable[str],
        turns: Mapping[str, ParticipationCount],
        lost: Set[int],
    ) -> None:
        with self._transaction() as sql:
            _save_checkpoint(sql, checkpoint, lost)
            _save_device_states(sql, states)
            self._save_rounds([record] if record else [], retired, turns)

    def checkpoint(self, losses: Losses) -> Checkpoint:
        with self._using() as sql:
            [(version, epsilon, exhausted, timeline)] = sql.execute("SELECT * FROM checkpoint")
        older = {each: self._weights_of(each) for each in self.kept_versions() if each not in losses.versions}
        weights = older.pop(version) if losses.fallback is None else older[losses.fallback]
        state = {} if losses.state or losses.fallback is not None else self._server_state()
        return Checkpoint(version, weights, epsilon, bool(exhausted), older, timeline, state)

    def kept_versions(self) -> list[int]:
        with self._using() as sql:
            return [version for (version,) in sql.execute("SELECT version FROM checksums")]

    def intact_weights(self, version: int, spares: Iterable[Tensors] = ()) -> Tensors | None:
        with suppress(Damaged):
            return self._weights_of(version)
        crc = self._checksum_of(version)
        return next((spare for spare in spares if zlib.crc32(tensors.encode(spare)) == crc), None)

    def rewrite_weights(self, version: int, weights: Tensors) -> None:
        with self._transaction() as sql:
            _save_weights(sql, version, weights)

    def has_intact_state(self) -> bool:
        with suppress(Damaged):
            self._server_state()
            return True
        return False

    def state_of(self, device: str) -> DeviceState | None:
        with self._using() as sql:
            if not (row := sql.execute("SELECT state FROM device_states WHERE id = ?", (device,)).fetchone()):
                return None
            state = DeviceState.model_validate_json(row[0])
            parts = sql.execute("SELECT content, crc FROM local_tensors WHERE id = ? ORDER BY part", (device,))
            with suppress(ValueError):
                kept = _joined(parts.fetchall(), "a device's state")
                return state.replace(kept=kept) if kept else state
        logger.warning(
            f"The tensors that device {device!r} kept are damaged, so it starts them afresh; its ledger stands"
        )
        return state

    def _checksum_of(self, version: int) -> int:
        with self._using() as sql:
            [(crc,)] = sql.execute("SELECT crc FROM checksums WHERE version = ?", (version,))
            return int(crc)

    def _weights_of(self, version: int) -> Tensors:
        with self._using() as sql:
            parts = sql.execute("SELECT content FROM weights WHERE version = ? ORDER BY part", (version,))
            content = b"".join(part for (part,) in parts)
            if zlib.crc32(content) != self._checksum_of(version):
                raise ValueError("its weights do not match their checksum")
            return tensors.decode(content)

    def _server_state(self) -> Tensors:
        with self._using() as sql:
            parts = sql.execute("SELECT content, crc FROM server_state ORDER BY part")
            return _joined(parts.fetchall(), "the host's state")

    # What a served run saves.

    def start(self, progress: Progress, weights: Blob) -> None:
        with self._transaction() as sql:
            sql.execute("INSERT INTO progress VALUES (0, ?)", (progress.model_dump_json(),))
            sql.execute("INSERT INTO versions VALUES (0, ?, ?)", (weights.sha256, weights.size))

    def commit(self, progress: Progress, changes: Changes, added: Mapping[int, Blob], dropped: Iterable[int]) -> None:
        with self._transaction() as sql:
            # The count makes every commit a real write, since SQLite skips one that changes no byte.
            sql.execute("UPDATE progress SET commits = commits + 1, content = ?", (progress.model_dump_json(),))
            _save_devices(sql, changes)
            for version, blob in added.items():
                sql.execute("INSERT INTO versions VALUES (?, ?, ?)", (version, blob.sha256, blob.size))
            for version in dropped:
                sql.execute("DELETE FROM versions WHERE version = ?", (version,))
            if progress.evaluations:
                _save_answers(sql, progress.evaluations, changes.answers)
            self._save_rounds(changes.records, changes.retired, changes.turns)

    def progress(self) -> Progress | None:
        with self._using() as sql:
            rows = sql.execute("SELECT content FROM progress").fetchall()
            if not (rows or self.version_files()):  # Versions without progress are damage, and no new run.
                return None
            [(content,)] = rows
            return Progress.model_validate_json(content)

    def version_files(self) -> dict[int, Blob]:
        with self._using() as sql:
            rows = sql.execute("SELECT version, sha256, size FROM versions ORDER BY version")
            return {version: Blob(sha256=sha256, size=size) for version, sha256, size in rows}

    def devices(self) -> StoredDevices:
        with self._using() as sql:
            return StoredDevices(
                updates=dict(sql.execute("SELECT id, updates FROM members")),
                revoked=self._ids("SELECT id FROM members WHERE revoked"),
                left=self._ids("SELECT id FROM departures"),
                sessions={device: Session(*json.loads(each)) for device, each in sql.execute("SELECT * FROM sessions")},
            )

    def answers(self) -> Answers:
        answers: dict[int, dict[str, Scoring]] = {}
        with self._using() as sql:
            for version, device, status, examples, totals in sql.execute("SELECT * FROM answers"):
                vector = None if totals is None else np.frombuffer(totals, "<f8")
                answers.setdefault(version, {})[device] = Scoring(status, examples, vector)
        return answers

    def outcome_of(self, device: str, ticket: str) -> Outcome | None:
        with self._querying() as sql:
            query = "SELECT status FROM receipts WHERE device = ? AND ticket = ?"
            rows = sql.execute(query, (device, ticket)).fetchall()
        return rows[0][0] if rows else None

    def list_devices(self, after: str, limit: int) -> list[DeviceInfo]:
        with self._querying() as sql:
            rows = sql.execute(_LIST_DEVICES, (after, limit)).fetchall()
        return [DeviceInfo(id=id, enrolled_at=at, updates=updates, state=state) for id, at, updates, state in rows]

    def is_in_place(self) -> bool:
        return all((self._folder / name).exists() for name in (DATABASE, _LOG, _LOG_INDEX)) and self._is_own_folder()

    def put_back(self) -> None:
        """Write the database again from the open connection, which outlives the loss of its files."""
        if not self._is_own_folder():
            raise damaged(self._folder, "it was moved, removed or replaced while it was being served")
        with self._using() as sql:
            write_atomically(self._path, sql.serialize(), private=True)
            sql.close()
        for name in (_LOG, _LOG_INDEX):
            (self._folder / name).unlink(missing_ok=True)
        self._connection = self._connect(_address(self._path, "mode=rw"))
        self._configure(served=True)
        self._prepare_for(self.job())

    def _is_own_folder(self) -> bool:
        if self._path.exists():
            return os.path.samestat(self._path.stat(), self._opened_file)
        return (self._folder / LOCK).exists()

    # Connections.

    def _connect(self, address: str) -> sqlite3.Connection:
        with _explaining_faults(self._path):
            connection = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
        return self._connections.enter_context(closing(connection))

    def _configure(self, *, served: bool) -> None:
        with self._using() as sql:
            sync_fully(sql)
            if not served:  # With an exclusive lock the log needs no shared memory, which network file systems lack.
                sql.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._format()
            sql.execute("PRAGMA journal_mode = WAL")
            # Under NORMAL a power cut may cost the last commits, but never part of one.
            sql.execute(f"PRAGMA synchronous = {'FULL' if served else 'NORMAL'}")
            if sql.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise ValueError("its pages are inconsistent")

    def _prepare_for(self, job: JobIdentity) -> None:
        """Finish setting up a writer, once its job is known."""
        # A round lost to a power cut would be played again with other noise, and the two would reveal too much.
        if job.secret_noise:
            with self._using() as sql:
                sql.execute("PRAGMA synchronous = FULL")
        if job.is_served:  # Any earlier readers stay open, since another thread may be in the middle of a query.
            self._idle_readers = [self._connect(_address(self._path, "mode=ro"))]
            self._opened_file = self._path.stat()

    def _format(self) -> int:
        """Return the number of the database's format, which is 0 while it is empty. Refuse a newer one than ours."""
        with self._using() as sql:
            [(version,)] = sql.execute("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise NewerFormat(
                f"the run in {self._folder} has format {version}, and this release reads {FORMAT_VERSION}; "
                "upgrade Edge SDK, or choose another folder"
            )
        return int(version)

    def _ids(self, query: str) -> set[str]:
        with self._using() as sql:
            return {device for (device,) in sql.execute(query)}

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        with _explaining_faults(self._path):
            yield self._connection

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._using() as sql, sql:
            sql.execute("BEGIN")
            yield sql

    @contextmanager
    def _querying(self) -> Iterator[sqlite3.Connection]:
        """Lend a connection that no other thread is using. A shared one would answer as of its oldest open query."""
        idle = [self._connection] if self._idle_readers is None else self._idle_readers
        try:
            reader = idle.pop()
        except IndexError:
            reader = self._connect(_address(self._path, "mode=ro"))
        try:
            with _explaining_faults(self._path):
                yield reader
        finally:
            idle.append(reader)


def _save_checkpoint(sql: sqlite3.Connection, checkpoint: Checkpoint, lost: Set[int]) -> None:
    version = checkpoint.version
    kept = {*checkpoint.older, version - 1} - lost
    unused = [row for row in sql.execute("SELECT version FROM checksums") if row[0] not in kept]
    sql.executemany("DELETE FROM weights WHERE version = ?", unused)
    sql.executemany("DELETE FROM checksums WHERE version = ?", unused)
    _save_weights(sql, version, checkpoint.weights)
    sql.execute("DELETE FROM server_state")
    if checkpoint.state:
        sql.executemany("INSERT INTO server_state VALUES (?, ?, ?)", _checked_parts(checkpoint.state))
    sql.execute("DELETE FROM checkpoint")
    row = (version, checkpoint.epsilon, checkpoint.exhausted, checkpoint.timeline)
    sql.execute("INSERT INTO checkpoint VALUES (?, ?, ?, ?)", row)


def _save_weights(sql: sqlite3.Connection, version: int, weights: Tensors) -> None:
    sql.execute("DELETE FROM weights WHERE version = ?", (version,))
    crc = 0
    for index, part in _parts(weights):
        sql.execute("INSERT INTO weights VALUES (?, ?, ?)", (version, index, part))
        crc = zlib.crc32(part, crc)
    sql.execute("REPLACE INTO checksums VALUES (?, ?)", (version, crc))


def _save_device_states(sql: sqlite3.Connection, states: Mapping[str, DeviceState]) -> None:
    rows = ((device, state.model_dump_json()) for device, state in states.items())
    sql.executemany("REPLACE INTO device_states VALUES (?, ?)", rows)
    if sql.execute("SELECT 1 FROM local_tensors LIMIT 1").fetchall():  # Most jobs have none.
        sql.executemany("DELETE FROM local_tensors WHERE id = ?", ((device,) for device in states))
    parts = ((device, *part) for device, state in states.items() if state.kept for part in _checked_parts(state.kept))
    sql.executemany("INSERT INTO local_tensors VALUES (?, ?, ?, ?)", parts)


def _save_devices(sql: sqlite3.Connection, changes: Changes) -> None:
    batches = (_ENROL, changes.enrolled), (_SAVE_RECEIPTS, changes.receipts), (_SAVE_SESSIONS, changes.sessions)
    for statement, rows in batches:
        if rows:
            sql.execute(statement, (json.dumps(rows),))
    for device in changes.revoked:
        sql.execute("UPDATE members SET revoked = TRUE WHERE id = ?", (device,))
    for device, has_left in changes.left.items():
        statement = "REPLACE INTO departures VALUES (?)" if has_left else "DELETE FROM departures WHERE id = ?"
        sql.execute(statement, (device,))


def _save_answers(sql: sqlite3.Connection, state: EvaluationState, new: Answers) -> None:
    rows = (
        (version, device, status, examples, None if totals is None else totals.astype("<f8").tobytes())
        for version, answers in new.items()
        for device, (status, examples, totals) in answers.items()
    )
    sql.executemany("REPLACE INTO answers VALUES (?, ?, ?, ?, ?)", rows)
    sql.execute("DELETE FROM answers WHERE version < ?", (min(state.opened, default=state.newest + 1),))


def _parts(arrays: Tensors) -> Iterator[tuple[int, bytes | memoryview]]:
    """Cut up the tensors' file. SQLite copies each value twice, which is quick only while that fits the cache."""
    is_small = tensors.size_in_bytes(arrays) < _LARGE_BYTES
    return enumerate([tensors.encode(arrays)] if is_small else tensors.encode_in_parts(arrays))


def _checked_parts(arrays: Tensors) -> Iterator[tuple[int, bytes | memoryview, int]]:
    return ((index, part, zlib.crc32(part)) for index, part in _parts(arrays))


def _joined(parts: list[tuple[bytes, int]], what: str) -> Tensors:
    """Return the tensors that `_checked_parts` cut up, or raise ValueError if a part is damaged."""
    if any(zlib.crc32(part) != crc for part, crc in parts):
        raise ValueError(f"{what} does not match its checksum")
    return tensors.decode(b"".join(part for part, _ in parts)) if parts else {}


def _address(path: Path, options: str) -> str:
    return f"{path.absolute().as_uri()}?{options}"


def _copy_database(folder: Path, scratch: Path) -> Path:
    """Copy a database that may be in use, with its log, and return the path to read.

    The log has every page that was changed since its header was written. So while that header stays as it is, the log
    mends whatever changes in the main file as it is being copied.
    """

    def log_header() -> bytes:
        with (folder / _LOG).open("rb") as log:
            return log.read(32)

    try:
        for _ in range(_COPY_TRIES):
            header = log_header()
            for name in (DATABASE, _LOG):
                shutil.copyfile(folder / name, scratch / name)
            if log_header() == header:
                return scratch / DATABASE
    except FileNotFoundError:  # The run has just ended, and has folded its log into the database.
        return folder / DATABASE
    except OSError as error:
        raise RunFolderError(
            f"cannot copy {folder / DATABASE} to {scratch.parent}, to read it: {error.strerror}; "
            "check its permissions, or set TMPDIR to a folder with room"
        ) from error
    raise RunFolderError(f"the run in {folder} changed each time that it was read; try again, or stop it first")


@contextmanager
def _explaining_faults(path: Path) -> Iterator[None]:
    """Turn SQLite's errors into the store's own. A ValueError comes of a value that cannot be parsed, so is damage."""
    try:
        yield
    except (sqlite3.DatabaseError, ValueError) as error:
        if getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith(_SIGNS_OF_DAMAGE):
            detail = str(error).partition("\n")[0]
            raise damaged(path.parent, f"{path.name} is unreadable ({detail})", UnreadableDatabase) from error
        raise RunFolderError(
            f"cannot use {path}: {error}; check the disk's space and permissions, then run again to resume"
        ) from error
