"""One run in TensorBoard, which is a folder with a file of events for each start."""

import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from edge_sdk.trackers.interface import MirroredRun, Point

_MARK = ".edge-"


class TensorBoardSink:
    def __init__(self, run: MirroredRun) -> None:
        shared = run.settings["folder"]
        folder = Path(shared, f"{run.label}-{run.id[:8]}") if shared else Path(run.folder, "tensorboard")
        self._steps: dict[str, int] = {}
        for path in sorted(folder.glob(f"events.out.tfevents.*{_MARK}*")):
            if path.name.endswith(run.id):
                self._read(path)
            else:
                path.unlink()  # It is of a run that this one has overwritten.
        self._writer = EventFileWriter(str(folder), filename_suffix=_MARK + run.id)
        if not self._steps:
            self._writer.add_event(Event(wall_time=time.time(), summary=hparams_pb(run.keys, trial_id=run.id)))

    def last_step(self, name: str) -> int:
        return self._steps.get(name, 0)

    def write(self, points: Sequence[Point]) -> None:
        for name, step, value in points:
            summary = Summary(value=[Summary.Value(tag=name, simple_value=value)])
            self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()

    def close(self, stopped: str) -> None:
        self._writer.close()

    def _read(self, path: Path) -> None:
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                self._steps[value.tag] = max(event.step, self.last_step(value.tag))
