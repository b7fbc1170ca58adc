"""The program that keeps one tracker up with the histories of some runs.

Each line of its input is a `MirroredRun` as JSON, and an empty line asks it to finish. Each line of its output is a
fault, as JSON. It sends a series only the steps after the tracker's last, and asks again for those after any fault. So
a resume, a crash or an outage neither repeats a step nor loses one.
"""

import json
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from edge_sdk.trackers.interface import MirroredRun, Point, Sink
from host.store.names import HISTORY

MAX_SERIES = 500
"""The most series of one run. Devices name their own statistics, and could otherwise add to them without end."""

_POLL_SECONDS, _RETRY_SECONDS = 1.0, 15.0
_COUNTS = ("updates", "outliers", "failed", "declined", "late", "staleness", "lr", "bytes_up", "bytes_down", "seconds")


def plain_name(name: str) -> str:
    """Return a name that every tracker takes, and that MLflow can use as a file's."""
    return re.sub(r"[^\w .-]|^\.+", "_", name)[:200]


def points_in(record: dict[str, Any]) -> Iterator[Point]:
    groups = {
        "test": record["metrics"] or {},
        "devices": record.get("device_metrics", {}).get("pooled", {}),
        "privacy": {"epsilon": record["epsilon"]},
        "round": {name: record.get(name, 0) for name in _COUNTS},
        "train": record["stats"],
    }
    for group, values in groups.items():
        named = {f"{group}/{plain_name(name) or '_'}": value for name, value in values.items() if value is not None}
        yield from (Point(name, record["version"], float(value)) for name, value in named.items())


class Mirror:
    """Follows one run's history. After a fault it must be replaced, since it cannot know what the tracker took."""

    def __init__(self, run: MirroredRun, sink: Sink) -> None:
        self._path, self._sink = Path(run.folder, HISTORY), sink
        self._steps: dict[str, int] = {}
        self._size = self._lines = 0

    def catch_up(self, stopped: str | None) -> None:
        if stopped or self._path.stat().st_size != self._size:
            content = self._path.read_bytes()
            lines = content.split(b"\n")[:-1]  # What follows the last newline is still being written.
            # As a run stops, it may add scores to a round that has been read.
            records = map(json.loads, lines[0 if stopped else self._lines :])
            self._sink.write([point for record in records for point in points_in(record) if self._is_new(point)])
            self._size, self._lines = len(content), len(lines)
        if stopped:
            self._sink.close(stopped)

    def _is_new(self, point: Point) -> bool:
        if point.name not in self._steps and len(self._steps) < MAX_SERIES:
            self._steps[point.name] = self._sink.last_step(point.name)
        if is_new := point.step > self._steps.get(point.name, point.step):
            self._steps[point.name] = point.step
        return is_new


def follow(
    inbox: queue.SimpleQueue[MirroredRun | None], open_sink: Callable[[MirroredRun], Sink], tell: Callable[[str], None]
) -> bool:
    """Mirror each run in `inbox` until it gives None, and return whether the tracker then has all of them."""
    runs: dict[str, MirroredRun] = {}
    mirrors: dict[str, Mirror] = {}
    is_last, retry_at = False, 0.0
    while not is_last:
        time.sleep(_POLL_SECONDS if inbox.empty() else 0)
        while not inbox.empty():
            if run := inbox.get():
                runs[run.id] = run
            is_last = run is None
        for run in list(runs.values()) if is_last or time.monotonic() > retry_at else ():
            try:
                mirror = mirrors.pop(run.id, None) or Mirror(run, open_sink(run))
                mirror.catch_up(run.stopped)
            except Exception as error:
                tell(f"{type(error).__name__}: {error}")
                retry_at = time.monotonic() + _RETRY_SECONDS
            else:
                if run.stopped:
                    del runs[run.id]
                else:
                    mirrors[run.id] = mirror
    return not runs


def _listen(inbox: queue.SimpleQueue[MirroredRun | None]) -> None:
    """Read the input, and exit with the parent. A mirror that lived on could repeat the steps of a resume's own."""
    for line in sys.stdin:
        inbox.put(MirroredRun(*json.loads(line)) if line.strip() else None)
    os._exit(1)


def main() -> None:
    faults = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def tell(fault: str) -> None:
        print(json.dumps(fault), file=faults, flush=True)

    inbox: queue.SimpleQueue[MirroredRun | None] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    try:
        os._exit(0 if follow(inbox, resolve_name(sys.argv[1]), tell) else 1)
    except Exception as error:
        tell(f"{type(error).__name__}: {error}")
    os._exit(1)


if __name__ == "__main__":
    main()
