"""A run's progress on standard error: a bar on a terminal, and a few plain lines anywhere else."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn

from device_runtime import console as terminal
from edge_sdk.tracking import Observer
from host import figures
from host.records import RoundRecord

PLAIN_LINES = 10


@contextmanager
def watching(*, shown: bool) -> Iterator[Observer]:
    """Yield the observer that suits standard error, or one that shows nothing."""
    console = terminal.console()
    if not shown:
        yield Observer()
    elif not (console.is_interactive or console.is_jupyter):
        yield _PlainLines(console)
    else:
        columns = (
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TimeRemainingColumn(compact=True),
            TextColumn("{task.fields[scores]}", markup=False),
        )
        with Progress(*columns, console=console, transient=True, refresh_per_second=5) as progress:
            yield _Bar(console, progress)


class _Display(Observer):
    """What the bar and the plain lines share: the number of rounds and the latest scores."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._rounds = 0
        self._scores = ""

    def started(self, version: int, rounds: int) -> None:
        self._rounds = rounds
        if version >= rounds:
            self._console.print(f"This run has its {figures.count(version, 'round')} already; --overwrite repeats it")
        elif version:
            self._console.print(f"Resuming after round {version:,}")

    def advanced(self, record: RoundRecord) -> None:
        if record.metrics is not None:
            self._scores = figures.scores(record.metrics)
        elif record.device_metrics and record.device_metrics.pooled:
            metrics = record.device_metrics.model_dump()
            scores = ", ".join(f"{name} {figures.uncertain(name, metrics)}" for name in sorted(metrics["pooled"]))
            self._scores = f"{scores} on devices"

    def _position(self, version: int) -> str:
        return f"Round {version:,}/{self._rounds:,}"


class _PlainLines(_Display):
    def stage(self, text: str) -> None:
        self._console.print(terminal.inert_line(text))

    def advanced(self, record: RoundRecord) -> None:
        super().advanced(record)
        if record.version % math.ceil(self._rounds / PLAIN_LINES) == 0 or record.version == self._rounds:
            failed = f"{record.failed:,} failed" if record.failed else ""
            facts = (figures.count(record.updates, "update"), failed, self._scores)
            self._console.print(f"{self._position(record.version)}: {', '.join(filter(None, facts))}")
            self._scores = ""


class _Bar(_Display):
    def __init__(self, console: Console, progress: Progress) -> None:
        super().__init__(console)
        self._progress = progress
        self._task = progress.add_task("Starting", total=None, scores="")

    def stage(self, text: str) -> None:
        self._progress.update(self._task, description=terminal.inert_line(text))

    def started(self, version: int, rounds: int) -> None:
        super().started(version, rounds)
        self._progress.reset(self._task, total=rounds, completed=version, description=self._position(version))

    def advanced(self, record: RoundRecord) -> None:
        super().advanced(record)
        position = self._position(record.version)
        self._progress.update(self._task, completed=record.version, description=position, scores=self._scores)
