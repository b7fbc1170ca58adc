"""The requests that wait on the committer: uploads for their turn to be added, and then everyone for the disk.

An upload is added to the round's total once, and only if it will count. Nobody is answered until `release`, which the
committer calls after a commit.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from device_runtime.protocol.messages import Report
from host.aggregation.server_update import Accumulator, Total
from host.service.diagnosis import FailureLog
from host.service.errors import Refused
from host.service.intake import Intake
from host.service.results import OwnThread
from host.service.state import ServedState
from host.store.interface import Outcome

_COUNTS_REMEMBERED = 101

_Reply = asyncio.Future[Outcome | None]


class _Upload(NamedTuple):
    device: str
    ticket: str
    body: Path | bytes
    reply: _Reply


_Batch = list[tuple[_Upload, float]]
"""Some uploads, each with its discount for staleness."""
_Read = tuple[Report, int] | Refused
"""An upload's report and the size of its update, or why it was left out."""


class UploadQueue:
    def __init__(self, intake: Intake, thread: OwnThread) -> None:
        self._intake, self._thread = intake, thread
        self.pending: deque[_Upload] = deque()
        """The uploads that have not yet been read."""
        self.waiting: list[tuple[_Reply, Outcome | None]] = []
        """What each caller will be told, once the job's state as it is now has been saved."""
        self.saving: set[tuple[str, str]] = set()
        """Each device and ticket whose report is in the job's state, and not yet on the disk."""
        self._failures = FailureLog("task failed")
        self._example_counts: deque[int] = deque(maxlen=_COUNTS_REMEMBERED)

    def add(self, device: str, ticket: str, body: Path | bytes) -> _Reply:
        self.pending.append(upload := _Upload(device, ticket, body, asyncio.get_running_loop().create_future()))
        return upload.reply

    def next_commit(self) -> _Reply:
        """Return a future that is done once the job's state as it is now has been saved."""
        self.waiting.append((reply := asyncio.get_running_loop().create_future(), None))
        return reply

    async def fold(self, state: ServedState) -> None:
        """Add as many uploads as the round has room for. The clock is held, so that no task expires meanwhile."""
        with state.clock.held():
            if not (batch := self._next_batch(state)):
                return
            try:
                state.total, reads = await self._thread.run(self._fold, state.run.accumulator, state.total, batch)
            except BaseException:
                self.pending.extend(upload for upload, _ in batch)
                raise
            for (upload, _), read in zip(batch, reads, strict=True):
                if isinstance(read, Refused):
                    refuse(upload.reply, read)
                    continue
                report, size = read
                self.waiting.append((upload.reply, state.receive(upload.device, report, size)))
                self.saving.add((upload.device, upload.ticket))
                if report.outcome == "failed":
                    self._failures.note(state, upload.device, report)

    def release(self, count: int) -> None:
        """Answer the first `count` of those that are waiting. Any others came during the commit, and need the next."""
        for reply, outcome in self.waiting[:count]:
            if not reply.done():
                reply.set_result(outcome)
        del self.waiting[:count]
        self.saving.clear()

    def refuse_all(self, refusal: Callable[[], Refused]) -> None:
        for reply in (*(upload.reply for upload in self.pending), *(reply for reply, _ in self.waiting)):
            refuse(reply, refusal())
        for callers in (self.pending, self.waiting, self.saving):
            callers.clear()

    def _next_batch(self, state: ServedState) -> _Batch:
        """Take uploads that are sure to count if they are valid: they fit the round, and no two share a ticket."""
        batch: dict[str, tuple[_Upload, float]] = {}
        duplicates, room = [], state.room
        while self.pending and len(batch) < room:
            upload = self.pending.popleft()
            try:
                task = state.task_for(upload.device, upload.ticket)
            except Refused as refusal:
                refuse(upload.reply, refusal)
                continue
            if task is None or upload.reply.done():
                self.waiting.append((upload.reply, None))
            elif upload.ticket in batch:
                duplicates.append(upload)
            else:
                batch[upload.ticket] = upload, state.coordinator.staleness_weight(task)
        self.pending.extendleft(duplicates)
        return list(batch.values())

    def _fold(self, accumulator: Accumulator[Any], total: Total, batch: _Batch) -> tuple[Total, list[_Read]]:
        reads: list[_Read] = []
        for upload, scale in batch:
            try:
                report, update = self._intake.read(upload.body, upload.ticket)
            except Refused as refusal:
                reads.append(refusal.with_traceback(None))
                continue
            if update is not None:
                total = accumulator.add(total, update, self._examples_in(report), scale)
            reads.append((report, self._intake.codec.bytes_of(update or {})))
        return total, reads

    def _examples_in(self, report: Report) -> int | None:
        """Return an update's count of examples. One without any, as from NVFlare, gets the median of the latest."""
        if report.examples is None:
            return median_low(self._example_counts) if self._example_counts else None
        self._example_counts.append(report.examples)
        return report.examples


def refuse(reply: _Reply, refusal: Refused) -> None:
    if not reply.done():
        reply.set_exception(refusal)
