"""Starting a mirror for each tracker that a job names, and telling it when a run begins and ends.

A run only ever puts a message in a queue. The one wait comes after its results are written, and has a limit.
"""

import json
import logging
import os
import queue
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from device_runtime.errors import EdgeError
from device_runtime.files import write_atomically
from edge_sdk.credentials import without_credentials
from edge_sdk.extras import require_extra
from edge_sdk.job import Job
from edge_sdk.job.identity import keys_in_words
from edge_sdk.job.settings import naming
from edge_sdk.trackers.interface import MirroredRun
from edge_sdk.trackers.mirror import plain_name
from host.store.names import TRACKING_ID

logger = logging.getLogger(__name__)

PATIENCE = 20.0
"""The most seconds that a command waits for its trackers to catch up, once its results are written."""

_SINKS = {
    "tensorboard": "edge_sdk.trackers.tensorboard:TensorBoardSink",
    "mlflow": "edge_sdk.trackers.mlflow:MLflowSink",
}
_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
# The mirror tries again by itself, once it has asked what arrived.
_NO_RETRIES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


class Trackers:
    """The mirrors of some jobs' runs, as a context manager. Making it refuses a tracker that is not installed."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._settings: dict[str, list[dict[str, Any]]] = {}
        for job in jobs:
            for name, settings in _trackers_of(job).items():
                with naming(job.origin, f"tracking.{name}"):
                    require_extra(name)
                self._settings.setdefault(name, []).append(settings)
        self._feeds: list[Feed] = []

    def __enter__(self) -> Self:
        self._processes = {name: _MirrorProcess(name, _secrets_in(each)) for name, each in self._settings.items()}
        return self

    def __exit__(self, *_: object) -> None:
        for feed in self._feeds:
            feed.abandon()
        try:
            with suppress(KeyboardInterrupt):  # It gives up the wait, and not the run's result.
                deadline = time.monotonic() + PATIENCE
                for process in self._processes.values():
                    process.send(None)
                for process in self._processes.values() if any(feed.has_begun for feed in self._feeds) else ():
                    process.wait(deadline)
        finally:
            for process in self._processes.values():
                process.close()

    def feed(self, job: Job, folder: Path, label: str | None = None) -> "Feed":
        """Return the feed of the run of `job` in `folder`, which trackers know by its `label` or its folder's name."""
        targets = {self._processes[name]: settings for name, settings in _trackers_of(job).items()}
        self._feeds.append(Feed(job, folder.resolve(), label, targets))
        return self._feeds[-1]


class Feed:
    """One run's way to its trackers. It must not begin until the folder is known to hold this job's run."""

    def __init__(self, job: Job, folder: Path, label: str | None, targets: "dict[_MirrorProcess, Any]") -> None:
        self._job, self._folder, self._label, self._targets = job, folder, label or folder.name, targets
        self._run: MirroredRun | None = None

    @property
    def has_begun(self) -> bool:
        return self._run is not None

    def begin(self) -> None:
        if not self.has_begun:
            self._tell(None)

    def end(self, stopped: str, rounds: int) -> None:
        """Say how the run has `stopped`. This also brings the trackers any of its `rounds` that they have missed."""
        if rounds:
            self._tell(stopped)

    def abandon(self) -> None:
        """Mark the run as failed, if it has begun and has not ended."""
        if self._run and not self._run.stopped:
            self._tell("failed")

    def _tell(self, stopped: str | None) -> None:
        if self._targets:
            self._run = (self._run or self._describe())._replace(stopped=stopped)
        for process, settings in self._targets.items():
            assert self._run
            process.send(self._run._replace(settings=settings))

    def _describe(self) -> MirroredRun:
        keys = {plain_name(key): without_credentials(text) for key, text in keys_in_words(self._job).items()}
        label, name = plain_name(self._label), without_credentials(self._job.name)
        return MirroredRun(str(self._folder), _id_of(self._folder), label, name, keys, {})


class _MirrorProcess:
    """One tracker's mirror. Its standard error is dropped, since libraries log the addresses that they are given."""

    def __init__(self, name: str, hidden: Sequence[str]) -> None:
        self._name, self._hidden = name, hidden
        self._outbox: queue.SimpleQueue[MirroredRun | None] = queue.SimpleQueue()
        search_path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "edge_sdk.trackers.mirror", _SINKS[name]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=_NO_RETRIES | dict(os.environ) | _NO_TELEMETRY | search_path,
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C, so that it can send the last rounds.
        )
        self._threads = [threading.Thread(target=each, daemon=True) for each in (self._write, self._read)]
        for thread in self._threads:
            thread.start()

    def send(self, run: MirroredRun | None) -> None:
        """Queue the latest state of a run, or None as the last message."""
        self._outbox.put(run)

    def wait(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        if self._process.returncode != 0:
            logger.warning(
                f"tracking.{self._name} may lack some rounds. They are saved, and the same command, without "
                "--overwrite, sends what is missing"
            )

    def close(self) -> None:
        self._process.kill()
        self.send(None)
        for thread in self._threads:
            thread.join(1)
        with suppress(OSError), self._process:  # Closes the pipes, and waits.
            pass

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):
            while run := self._outbox.get():
                print(json.dumps(run), file=self._process.stdin, flush=True)
            print(file=self._process.stdin, flush=True)

    def _read(self) -> None:
        assert self._process.stdout
        for index, line in enumerate(self._process.stdout):
            if index == 0:
                fault = without_credentials(" ".join(json.loads(line).split()))
                for secret in self._hidden:
                    fault = fault.replace(secret, "...")
                logger.warning(f"tracking.{self._name} failed, and the run goes on: {fault:.500}")


def _trackers_of(job: Job) -> dict[str, dict[str, Any]]:
    return {name: settings for name, settings in job.tracking.model_dump(mode="json").items() if settings}


def _secrets_in(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Return the parts of the tracker's addresses that an error might quote apart from the address, longest first."""
    found = [os.environ.get(f"MLFLOW_TRACKING_{name}") for name in ("PASSWORD", "TOKEN")]
    for uri in filter(None, [os.environ.get("MLFLOW_TRACKING_URI"), *(each.get("uri") for each in settings)]):
        with suppress(ValueError):
            parts = urlsplit(uri)
            found += [parts.password or parts.username, parts.query, *dict(parse_qsl(parts.query)).values()]
    return sorted({form for secret in filter(None, found) for form in (secret, unquote(secret))}, key=len, reverse=True)


def _id_of(folder: Path) -> str:
    """Return the id by which trackers know the run, and make it on first use."""
    with suppress(OSError, ValueError):
        if kept := bytes.fromhex((folder / TRACKING_ID).read_text(encoding="ascii")):
            return kept.hex()
    made = secrets.token_hex(16)
    with suppress(EdgeError):  # At worst, a resume then begins another run in the tracker.
        write_atomically(folder / TRACKING_ID, made.encode())
    return made
