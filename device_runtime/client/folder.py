"""A device's state folder, which one process uses at a time.

    state.json   the `ClientState`, with its format's version and a checksum
    outbox/      the body of each job's latest answer, named by its SHA-256
    kept/        each job's local tensors, named by their SHA-256
    blobs/       the cache of downloads
    populations/ a `MemberFolder` for each population, which has locks of its own
    place.json   where the folder was last used, which tells a copy from a folder that was moved

Bodies and tensors are on disk before `state.json` names them, so replacing that one file commits everything. A damaged
`state.json` stops the device, because starting afresh would forget the privacy that it has spent.
"""

import hashlib
import json
import logging
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from device_runtime import tensors
from device_runtime.client.migrations import FORMAT_VERSION, migrate
from device_runtime.client.state import ClientState, Outgoing, Parts, StateStore
from device_runtime.errors import EdgeError
from device_runtime.files import is_disk_full, open_file, sha256_of, sync_folder, write_atomically
from device_runtime.mapping import read_verified
from device_runtime.privacy.policy import ANY_TERMS, PrivacyPolicy
from device_runtime.tensors import Tensors

STATE = "state.json"
LOCK = "device.lock"
OUTBOX = "outbox"
BLOBS = "blobs"
KEPT = "kept"
POPULATIONS = "populations"
PLACE = "place.json"
MAX_STATE_BYTES = 16 << 20
_DIGEST = "[0-9a-f]" * 64

_log = logging.getLogger(__name__)


class StateFolder(StateStore):
    """Keeps a `ClientState` in a folder, and holds that folder's lock until it is closed."""

    def __init__(self, path: Path, policy: PrivacyPolicy | None = None, *, sends: bool = True) -> None:
        """Open the folder, making it if need be. A `policy` replaces the stored one.

        A caller that only reads passes `sends=False`. The stored state and policy then stay as they are.
        """
        self._path = path
        self._lock = filelock.FileLock(path / LOCK, blocking=False, thread_local=False)
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            sync_folder(path.parent)
            self._lock.acquire()
        except filelock.Timeout:
            fix = "stop it first, or give each device a state folder of its own"
            raise EdgeError(f"another device is using {path}; {fix}") from None
        except OSError as error:
            fix = "make room on its disk" if is_disk_full(error) else "name a folder that is writable"
            raise EdgeError(f"cannot keep state in {path}: {error.strerror}; {fix}") from error
        try:
            self.memory, version = self._read()
            if sends:
                if version < FORMAT_VERSION:  # This comes first, since a migration may ask whether PLACE exists.
                    self.save(self.memory)
                _record_location(path)
                if policy:
                    self._adopt(None if policy == ANY_TERMS else policy)
        except BaseException:
            self.close()
            raise
        self._tidy()

    def save(self, memory: ClientState, body: Parts | None = None) -> None:
        if body is not None:
            write_atomically(self._body_path(sha256_of(body)), iter(body), private=True)
        content = memory.model_dump(mode="json")
        document = {"format_version": FORMAT_VERSION, "sha256": _checksum(content), "memory": content}
        if len(text := json.dumps(document, indent=1).encode()) > MAX_STATE_BYTES:  # It could not be read again.
            raise EdgeError(
                f"{self._path / STATE} would pass its limit of {MAX_STATE_BYTES >> 20} MiB; leave some jobs"
            )
        write_atomically(self._path / STATE, text, private=True)
        unused, self.memory = self._named_by(self.memory) - self._named_by(memory), memory
        if unused:
            self._tidy()

    def body(self, outgoing: Outgoing) -> bytes | memoryview | None:
        return _read_if_intact(self._body_path(outgoing.sha256))

    def close(self) -> None:
        self._lock.release()

    def _keep(self, kept: Tensors) -> str:
        digest = sha256_of(tensors.encode_in_parts(kept))
        if _read_if_intact(self._kept_path(digest)) is None:
            write_atomically(self._kept_path(digest), tensors.encode_in_parts(kept), private=True)
        return digest

    def _recall(self, digest: str) -> Tensors:
        """Return a job's local tensors, or none if they are damaged. Their loss costs accuracy, but no privacy."""
        if (content := _read_if_intact(path := self._kept_path(digest))) is None:
            _log.warning("%s is missing or damaged, so what this device kept for the job starts afresh", path)
            return {}
        return tensors.decode(content)

    def _adopt(self, policy: PrivacyPolicy | None) -> None:
        """Store a new policy, and withdraw the unsent answers that were made before it, since it may forbid them."""
        memory = self.memory
        if policy == memory.device.policy:
            return
        withdrawn = {
            name: job.replace(outgoing=job.outgoing.replace(status="rejected"))
            for name, job in memory.jobs.items()
            if policy and job.outgoing
        }
        self.save(memory.replace(device=memory.device.replace(policy=policy), jobs=memory.jobs | withdrawn))

    def _body_path(self, sha256: str) -> Path:
        return self._path / OUTBOX / f"{sha256}.report"

    def _kept_path(self, sha256: str) -> Path:
        return self._path / KEPT / f"{sha256}.safetensors"

    def _named_by(self, memory: ClientState) -> set[Path]:
        """Return the files of the bodies and the tensors that `memory` refers to."""
        jobs = memory.jobs.values()
        answers = (job.outgoing for job in jobs if job.outgoing and job.outgoing.status != "rejected")
        bodies = {self._body_path(answer.sha256) for answer in answers}
        return bodies | {self._kept_path(job.local_tensors) for job in jobs if job.local_tensors}

    def _read(self) -> tuple[ClientState, int]:
        """Return the stored state, migrated in memory, and the version of the format that it was stored in."""
        path = self._path / STATE
        if not path.exists():
            if (self._path / BLOBS).exists():  # Nothing is fetched before a credential has been stored.
                raise self._damaged("is missing")
            return ClientState.new(), FORMAT_VERSION
        try:
            with open_file(path, EdgeError) as file:
                document = json.loads(file.read(MAX_STATE_BYTES))
            if (version := document["format_version"]) > FORMAT_VERSION:
                raise EdgeError(
                    f"{path} has format {version}, and this release reads {FORMAT_VERSION}, so this device will not "
                    "train; upgrade it"
                )
            if version < 1 or document["sha256"] != _checksum(memory := document["memory"]):
                raise self._damaged("does not match its checksum")
            migrate(memory, version, self._path)
            return ClientState.model_validate(memory), version
        except (AttributeError, KeyError, RecursionError, SyntaxError, TypeError, ValueError) as error:
            raise self._damaged("is damaged") from error

    def _tidy(self) -> None:
        """Remove the files that nothing names, and the drafts that a killed process left."""
        drafts = f".{STATE}.*.part", f".{PLACE}.*.part", f"{OUTBOX}/.*.report.*.part", f"{KEPT}/.*.safetensors.*.part"
        ours = *drafts, f"{OUTBOX}/{_DIGEST}.report", f"{KEPT}/{_DIGEST}.safetensors"
        for path in {path for pattern in ours for path in self._path.glob(pattern)} - self._named_by(self.memory):
            with suppress(OSError):
                path.unlink()

    def _damaged(self, problem: str) -> EdgeError:
        return EdgeError(
            f"{self._path / STATE} {problem}, and with it the record of the privacy spent, so this device will not "
            "train; restore the file, or use a new state folder, which starts the budget afresh"
        )


def _read_if_intact(path: Path) -> bytes | memoryview | None:
    """Return the content of a file that is named by its SHA-256, or None if it is missing or damaged."""
    with suppress(OSError):
        return read_verified(path, path.stem)
    return None


def _checksum(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


class _Location(NamedTuple):
    """The content of `place.json`. The random `id` goes along with every copy of the folder."""

    id: str
    path: str
    inode: int


def _record_location(folder: Path) -> None:
    """Note that the state is now in `folder`, or raise if that is a copy of one which is still there."""
    last = _read_location(folder)
    here = _Location(
        id=last.id if last else secrets.token_hex(16), path=str(folder.resolve()), inode=folder.stat().st_ino
    )
    if here == last:
        return
    if last:
        original = Path(str(last.path))
        if (there := _read_location(original)) and there.id == last.id and not original.samefile(folder):
            raise EdgeError(
                f"{folder} is a copy of {original}, so the two would run as one device and spend one privacy budget "
                f"twice; give another device a new, empty folder or, to move this one, delete {original}"
            )
        if here.inode != last.inode:
            _log.warning(
                "%s was copied or moved from %s. If another copy is still in use, on any machine, the two spend "
                "one privacy budget twice; give each device a new, empty folder",
                folder,
                original,
            )
    write_atomically(folder / PLACE, json.dumps(here._asdict()).encode(), private=True)


def _read_location(folder: Path) -> _Location | None:
    with suppress(OSError, RecursionError, TypeError, ValueError):
        return _Location(**json.loads((folder / PLACE).read_bytes()))
    return None
