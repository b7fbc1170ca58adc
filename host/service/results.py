"""What follows from a served job's saved versions: their scores, the history file, and in the end the results.

This work has a thread of its own, so that a slow evaluation holds up no device.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from device_runtime.errors import EdgeError
from device_runtime.protocol.messages import Blob
from device_runtime.tensors import Tensors
from host.records import DeviceMetrics, RoundRecord, RunSummary
from host.reporting import ReportedRun
from host.reporting.run import State
from host.results import write_last_model, write_results
from host.rounds.evaluation import EvaluationRound
from host.rounds.run import summarise
from host.service.logs import log
from host.service.status import JobSettings
from host.settings import Federation
from host.store.interface import Progress
from host.store.served import ServedRun

T = TypeVar("T")
MAX_AWAITING_SCORES = 16
"""How many versions keep their weights until they are scored. If more are waiting, the oldest go without scores."""


class OwnThread(ThreadPoolExecutor):
    """One thread that keeps slow work off the event loop, and in order."""

    def __init__(self, name: str) -> None:
        super().__init__(1, name)

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self, function, *arguments)


class Results:
    """Follows a job's commits: it keeps the totals for its status, scores its versions, and writes its results."""

    def __init__(self, store: ServedRun, settings: JobSettings) -> None:
        self._folder, self._store, self._settings = store.folder, store, settings
        self.version = 0
        self.round_seconds = 0.0
        """How long the last round took."""
        self.totals: Counter[str] = Counter()
        self.metrics: dict[str, float] | None = None
        self.device_metrics: DeviceMetrics | None = None
        self._restored_at = 0
        """The latest version that went back to older weights. Scores from before it do not describe the model."""
        self._evaluating: set[int] = set()
        self._evaluation_closed = asyncio.Event()
        self.epsilon: float | None = None
        """The ε at the last commit. It may be above the last version's, since a device pays when it trains."""
        self.scored: list[RoundRecord] = []
        """The records that have gained their scores, until the committer has saved them."""
        self.at_hand: dict[str, Tensors] = {}
        """The newest weights by their file's hash. They are in memory already, so need not be read again."""
        self._due: deque[int] = deque(maxlen=MAX_AWAITING_SCORES)
        self._queue: asyncio.Queue[RoundRecord] = asyncio.Queue()
        self._thread = OwnThread("edge-results")
        self._resumed_at = max(store.versions)  # Opening the folder has brought the history file up to this version.
        self._told = self._resumed_at
        self.federation = settings.identity.federation
        """The settings in force, which say whether a version is the last."""

    def resume(self, federation: Federation) -> None:
        """Take in the rounds that were saved before the job was opened."""
        self.federation = federation
        for record in self._store.history():
            self.add(record)

    def close(self) -> None:
        self._thread.shutdown()

    def add(self, record: RoundRecord) -> None:
        """Count a round that has been committed, and queue it for `follow` if it is new or lacks its scores."""
        self.totals.update(updates=record.updates, bytes_up=record.bytes_up, bytes_down=record.bytes_down)
        if record.restored_from is not None:
            self._restored_at, self.metrics, self.device_metrics = record.version, None, None
        self.version, self.metrics = record.version, record.metrics or self.metrics
        self.device_metrics, self.round_seconds = record.device_metrics or self.device_metrics, record.seconds
        is_wanted = self._settings.score is not None and self.federation.evaluates(record.version)
        if is_due := is_wanted and record.metrics is None and record.version in self._store.versions:
            self._due.append(record.version)
        if record.collapse and record.version > self._resumed_at:
            name, reason = self._settings.identity.name, record.collapse.reason
            log("collapse refused", logging.WARNING, name=name, version=record.version, reason=reason)
        if is_due or record.version > self._resumed_at:
            self._queue.put_nowait(record)

    def versions_in_use(self) -> set[int]:
        return set(self._due)

    async def with_device_scores(self, ended: list[EvaluationRound]) -> list[RoundRecord]:
        """Return the records of the versions that devices have finished scoring, with those scores.

        The answers are pooled on another thread than the test data's, so that scoring on that delays no commit.
        """
        records = []
        for evaluation in ended:
            assert self._settings.scorecard
            metrics = await asyncio.to_thread(evaluation.result, self._settings.scorecard)
            records.append(self._store.record_of(evaluation.version).replace(device_metrics=metrics))
        return records

    def note_evaluations(self, still_open: set[int]) -> None:
        """Take note of the versions whose evaluations are still open after a commit."""
        ended, self._evaluating = sorted(self._evaluating - still_open), still_open
        self._evaluation_closed.set()
        for metrics in filter(None, (self._store.record_of(version).device_metrics for version in ended)):
            self.device_metrics, name = metrics, self._settings.identity.name
            log("devices scored", name=name, version=metrics.version, devices=metrics.devices, metrics=metrics.pooled)

    async def follow(self, on_scored: Callable[[], None]) -> None:
        """Score each version that is due, and pass each new record on to the history file, until cancelled."""
        while True:
            record = await self._once_evaluated(await self._queue.get())
            if record.version in self._due:
                record = await self._with_scores(record)
                with suppress(ValueError):
                    self._due.remove(record.version)
                on_scored()
            if record.version > self._resumed_at:
                self._tell(record)
                with suppress(EdgeError):  # The file is written afresh at the end, and at the next start.
                    await self._thread.run(self._folder.append_history, [record])
            self._queue.task_done()

    async def caught_up(self) -> None:
        await self._queue.join()

    async def conclude(self, state: State, progress: Progress) -> RunSummary:
        """Write the results from what was saved, so that they agree with a resume however the job ended."""
        versions, unsaved = dict(self._store.versions), {each.version: each for each in self.scored}
        history = [unsaved.get(record.version, record) for record in self._store.history()]

        def weights_of(version: int) -> Tensors:
            return self._weights_in(versions[version])

        metrics, scored = await self._thread.run(
            lambda: write_last_model(self._folder, weights_of(max(versions)), history, self._score)
        )
        if scored:
            history[-1] = self._note_scores(scored)
        for record in history[self._told :]:
            self._tell(record)
        run = self._as_run(history, self.summarise(history, metrics, state, progress), state, progress)
        await self._thread.run(self._folder.write_history, history)
        await self._thread.run(write_results, self._folder, run, weights_of)
        return run.summary

    def summarise(
        self, history: list[RoundRecord], metrics: dict[str, float] | None, state: State, progress: Progress
    ) -> RunSummary:
        rules, guarantee, kept = self._settings.rules, self._settings.guarantee, self._store.versions
        stopped = state if state == "finished" or state == "privacy_budget" or state == "failed" else "interrupted"
        summary = summarise(rules, guarantee, history, kept, metrics=metrics, epsilon=self.epsilon, stopped=stopped)
        failure = progress.failure and progress.failure.message
        return summary.replace(failure=failure, cancelled=state == "cancelled" or None)

    def as_saved(self, progress: Progress, summary: RunSummary | None) -> ReportedRun:
        """Return the run for a report. This reads the whole history, so call it off the loop."""
        history = self._store.history()
        summary = summary or self.summarise(history, history[-1].metrics if history else None, "running", progress)
        return self._as_run(history, summary, "running", progress)

    def score(self, weights: Tensors) -> dict[str, float] | None:
        """Score weights that a rule must judge before they are published. This blocks, so call it off the loop."""
        return self._thread.submit(self._score, weights).result()

    def save_scores(self) -> None:
        """Save the scores that no commit has, once the committer has stopped."""
        while self.scored:
            self._folder.amend(self.scored.pop())

    def _as_run(self, history: list[RoundRecord], summary: RunSummary, state: State, progress: Progress) -> ReportedRun:
        manifest, settings = self._store.bundle.manifest, self._settings
        job = progress.steered(settings.identity)
        run = ReportedRun(manifest, settings.pipeline, history, summary, job, state, progress.open_round)
        return replace(run, has_test_data=settings.score is not None)

    def _tell(self, record: RoundRecord) -> None:
        self._told = record.version
        if self._settings.on_round:
            self._settings.on_round(record)

    async def _once_evaluated(self, record: RoundRecord) -> RoundRecord:
        """Wait for the devices' scores, so that a record's two kinds of score cannot overwrite each other."""
        while record.version in self._evaluating:
            self._evaluation_closed.clear()
            await self._evaluation_closed.wait()
        return self._store.record_of(record.version) if self._settings.identity.evaluation.devices else record

    async def _with_scores(self, record: RoundRecord) -> RoundRecord:
        blob = self._store.versions.get(record.version)  # Damage may have taken it.
        if blob and (metrics := await self._thread.run(self._score, blob)) is not None:
            return self._note_scores(record.replace(metrics=metrics))
        return record

    def _note_scores(self, record: RoundRecord) -> RoundRecord:
        if record.version >= self._restored_at:
            self.metrics = record.metrics
        self.scored.append(record)
        return record

    def _weights_in(self, blob: Blob) -> Tensors:
        return self.at_hand.get(blob.sha256) or self._store.weights.read(blob)

    def _score(self, version: Blob | Tensors) -> dict[str, float] | None:
        if self._settings.score is None:
            return None
        try:
            return self._settings.score(self._weights_in(version) if isinstance(version, Blob) else version)
        except (EdgeError, OSError) as error:  # A score that is missing must not stop the training.
            log("evaluation failed", logging.ERROR, name=self._settings.identity.name, reason=str(error))
            return None
