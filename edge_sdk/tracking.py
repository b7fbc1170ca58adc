"""How a caller follows a run: an `Observer` of the emulator, which prints nothing, and the `on_round` callback."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from device_runtime.errors import EdgeError
from host.records import RoundRecord

logger = logging.getLogger(__name__)


class Observer:
    """Hears how an emulated run is going. Every method is called on the thread that started the run."""

    def stage(self, text: str) -> None:
        """A step other than training has begun, such as "Compiling the model"."""

    def started(self, version: int, rounds: int) -> None:
        """Training goes from `version`, which is above 0 on a resume, up to `rounds`."""

    def advanced(self, record: RoundRecord) -> None:
        """A new version has been saved."""

    def interrupted(self) -> None:
        """The user has asked the run to stop. It may finish all the same. This is called in a signal's handler."""


class Tracker:
    """Passes one job's records to `on_round`. Use it on the thread that started the job, as many trackers require."""

    def __init__(
        self, on_round: Callable[[dict[str, Any]], object] | None, on_saved: Callable[[], None], **labels: str
    ) -> None:
        """`labels` are added to every record. `on_saved` is called first, to wake the trackers that the job names."""
        if on_round is not None and (not callable(on_round) or inspect.iscoroutinefunction(on_round)):
            raise EdgeError(f"on_round should be a plain function that takes one record, not {on_round!r:.60}")
        self._on_round, self._on_saved, self._labels = on_round, on_saved, labels
        self._last: RoundRecord | None = None
        self._has_warned = False

    def tell(self, record: RoundRecord) -> None:
        self._last = record
        self._on_saved()
        if self._on_round is None:
            return
        try:
            self._on_round(record.model_dump(mode="json") | self._labels)
        except Exception as error:  # A run is worth more than its tracker, whose server may soon be back.
            if not self._has_warned:
                fault = f"{type(error).__name__}: {error}"
                logger.warning(f"on_round failed in round {record.version:,}, and the run goes on: {fault:.300}")
            self._has_warned = True

    def conclude(self, version: int, metrics: dict[str, float] | None) -> None:
        """Pass the last record again if it had no scores, and the run scored that version as it stopped."""
        if (last := self._last) and last.version == version and last.metrics is None and metrics is not None:
            self.tell(last.replace(metrics=metrics))


class Tracked(Observer):
    """Passes everything on to `display`, and each round to a tracker too."""

    def __init__(self, display: Observer, tracker: Tracker) -> None:
        self._display, self._tracker = display, tracker

    def stage(self, text: str) -> None:
        self._display.stage(text)

    def started(self, version: int, rounds: int) -> None:
        self._display.started(version, rounds)

    def advanced(self, record: RoundRecord) -> None:
        self._display.advanced(record)
        self._tracker.tell(record)
