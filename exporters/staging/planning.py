"""Choosing the quickest way to run a traced function in so much memory, by an estimate of what each way needs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from exporters.ir import Value
from exporters.staging import costs
from exporters.staging.rows import RowSlices
from exporters.staging.schedule import Part, Schedule, Step
from exporters.staging.slicing import slice_classes
from exporters.staging.stages import stages_of
from exporters.tracing.step import Trace

SLICE_BYTES = 4_000_000
"""About what a slice of a softmax's scores, or of their matrix, may take. It is also the least size of a segment."""
MAX_WIDENED_BYTES = 32_000_000
"""A function that widens more of its weights is always cut, since an engine may widen them all before it uses one."""

SLOT_BYTES = 1_500
"""What a device holds for each slot in its manifest."""

_POOL = 2
"""An engine keeps a pool for a program of one stage, which grows to about this multiple of the memory in use."""
_MAX_SEGMENTS = 256
_ROW_SLICES = (2, 4, 8, 16)


class Plan(NamedTuple):
    stages: list[tuple[Trace, int]]
    """Each stage, with the most rows that it takes."""
    passing_bytes: int
    """The estimated peak of the memory that a call takes and then gives back."""
    pooled_bytes: int = 0
    """The estimated memory that an engine keeps from call to call."""


class Planner:
    def __init__(self, trace: Trace, rows: int) -> None:
        self._trace, self._rows = trace, rows
        nodes = [node for node in trace.graph.nodes() if node.op != "input"]
        self._pool = _POOL * costs.working_bytes(nodes, trace.graph.outputs, rows)
        self._widened = sum(costs.bytes_of(node, rows) for node in nodes if node.op == "widen")
        self._workers: dict[int, Planner] = {}
        self._has_loss = any(slot.role == "loss" for slot in trace.outputs)

    def is_cut(self, room: int | None) -> bool:
        """Whether the function runs in stages. It is left whole only if another's pool fits beside its own."""
        if not self._has_loss or self._trace.graph.measures():  # A length that one stage finds, another would not know.
            return False
        return self._widened > MAX_WIDENED_BYTES or (room is not None and 2 * self._whole_bytes > room)

    def within(self, room: int | None) -> Plan:
        """Return the plan that recomputes least among those that need no more than `room`, or else the leanest.

        The batch is taken in slices only if recomputing is not enough, since products of few rows are slower.
        """
        if not self.is_cut(room):
            return Plan([(self._trace, self._rows)], 0, self._whole_bytes)
        plan = self._cut(room)
        for rows in dict.fromkeys(math.ceil(self._rows / count) for count in _ROW_SLICES if self._rows > 1):
            if room is None or plan.passing_bytes <= room or not self._row_slices.is_exact:
                break
            plan = min(plan, self._by_rows(rows, room), key=lambda each: each.passing_bytes)
        return plan

    def _cut(self, room: int | None) -> Plan:
        step, schedule = self._step, self._schedule
        choices = range(0 if room is None else schedule.most_thrift)
        thrift = bisect_left(choices, True, key=lambda each: _peak(step, schedule.parts(each)) <= (room or 0))
        parts = schedule.parts(thrift)
        return Plan([(stage, self._rows) for stage in stages_of(step, parts)], _peak(step, parts))

    def _by_rows(self, rows: int, room: int) -> Plan:
        """Plan the work on a slice of so many `rows`. The batch's draws and the totals stay in memory beside it."""
        slices, most = self._row_slices, self._rows
        work = slices.work()
        draws = (value for slot, value in zip(work.inputs, work.graph.inputs, strict=True) if slot.role == "random")
        held = sum(costs.bytes_of(value, most) for value in (*draws, *work.graph.outputs))
        if rows not in self._workers:
            self._workers[rows] = Planner(work, rows)
        inner = self._workers[rows]._cut(room - held)  # noqa: SLF001
        stages = slices.around([stage for stage, _ in inner.stages], rows, most)
        slots = sum(len(stage.inputs) + len(stage.outputs) for stage, _ in stages[len(inner.stages) :])
        end = stages[-1][0].graph
        ending = costs.working_bytes([node for node in end.nodes() if node.op != "input"], end.outputs, most)
        return Plan(stages, held + max(inner.passing_bytes, ending) + slots * SLOT_BYTES)

    @cached_property
    def _row_slices(self) -> RowSlices:
        return RowSlices(self._trace)

    @property
    def _whole_bytes(self) -> int:
        """The pool, and the pages of the weights that the function reads and never changes."""
        changed = {slot.key for slot in self._trace.outputs}
        inputs = zip(self._trace.inputs, self._trace.graph.inputs, strict=True)
        read: list[Value] = [x for slot, x in inputs if slot.role in ("weight", "random") and slot.key not in changed]
        return self._pool + sum(costs.bytes_of(value, self._rows) for value in read)

    @cached_property
    def _step(self) -> Step:
        trace, landmarks = slice_classes(self._trace, self._rows, SLICE_BYTES)
        return Step(trace, self._rows, landmarks)

    @cached_property
    def _schedule(self) -> Schedule:
        """The cut that can do with the least. Short segments keep more between them, and long ones more within."""
        step, total = self._step, sum(self._step.costs)
        limit, schedules = max(SLICE_BYTES, total // _MAX_SEGMENTS), []
        while not schedules or limit < total:
            schedules.append(Schedule(step, limit))
            limit *= 2
        return min(reversed(schedules), key=lambda each: _peak(step, each.parts(each.most_thrift)))


def _peak(step: Step, parts: Sequence[Part]) -> int:
    return step.peak_bytes(parts) + SLOT_BYTES * sum(
        len(part.reads) + len(part.passes) + len(part.gives) for part in parts
    )
