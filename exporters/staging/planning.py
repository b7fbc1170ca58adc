"""Choosing the quickest way to run a traced function in so much memory, by an estimate of what each way needs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from exporters.ir import Graph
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

_SESSION_BYTES, _NODE_BYTES, _SLOT_BYTES = 200_000, 5_000, 2_000
"""What a device holds for each program that it loads, for each node in that, and for each slot of its manifest."""
_POOL = 2
"""An engine keeps a pool for a program of one stage, which grows to about this multiple of the memory in use."""
_SLACK = 1.2
"""The pool that stages share has gaps, and so is larger than the memory in use by about this factor."""
_MAX_SEGMENTS = 256
_ROW_SLICES = (2, 4, 8, 16)


class Need(NamedTuple):
    """An estimate of memory, in bytes."""

    passing: int
    """The peak of what a call takes and then gives back."""
    lasting: int
    """What stays from call to call: the loaded programs, and any pool of their own."""


class Plan(NamedTuple):
    stages: list[tuple[Trace, int]]
    """Each stage, with the most rows that it takes."""
    need: Need
    in_use: int = 0
    """The bytes that a whole batch has in use at once, with nothing added for an engine. It is 0 if that is unknown."""


class Planner:
    def __init__(self, trace: Trace, rows: int) -> None:
        self._trace, self._rows = trace, rows
        self._workers: dict[int, Planner] = {}
        nodes, changed = trace.graph.nodes(), {slot.key for slot in trace.outputs}
        inputs = zip(trace.inputs, trace.graph.inputs, strict=True)
        read = (value for slot, value in inputs if slot.role in ("weight", "random") and slot.key not in changed)
        self._working, self._read = _working_bytes(trace.graph, rows), sum(costs.bytes_of(x, rows) for x in read)
        self._whole = _POOL * self._working + self._read
        self._loaded = _SESSION_BYTES + _NODE_BYTES * len(nodes) + _SLOT_BYTES * len((*trace.inputs, *trace.outputs))
        self._widened = sum(costs.bytes_of(node, rows) for node in nodes if node.op == "widen")

    def is_too_large(self, room: int | None) -> bool:
        """Whether the function should run in stages. It is left whole only if another's pool fits beside its own."""
        is_large = self._widened > MAX_WIDENED_BYTES or (room is not None and 2 * self._whole > room)
        return is_large and self._can_cut

    @cached_property
    def _can_cut(self) -> bool:
        """It needs a forward pass. A length that one stage found in the data, another would not know."""
        return any(slot.role == "loss" for slot in self._trace.outputs) and not self._trace.graph.measures()

    def whole(self) -> Plan:
        """Of a table that is trained by row, only the data can tell how much is in use."""
        in_use = 0 if any(slot.table for slot in self._trace.inputs) else self._working + self._read
        return Plan([(self._trace, self._rows)], Need(0, self._whole + self._loaded), in_use)

    def in_stages(self, room: int | None) -> Plan:
        """Return the plan that recomputes least among those that need no more than `room`, or else the leanest.

        The batch is taken in slices only if recomputing is not enough, since products of few rows are slower.
        """
        if not self._can_cut:
            return self.whole()
        plan = self._cut(room)
        for rows in dict.fromkeys(math.ceil(self._rows / count) for count in _ROW_SLICES if self._rows > 1):
            if room is None or sum(plan.need) <= room or not self._row_slices.is_exact:
                break
            plan = min(plan, self._by_rows(rows, room), key=lambda each: sum(each.need))
        return plan

    def _cut(self, room: int | None) -> Plan:
        schedule = self._schedule
        choices = range(0 if room is None else schedule.most_thrift)
        thrift = bisect_left(choices, True, key=lambda each: sum(self._need(schedule.parts(each))) <= (room or 0))
        need = self._need(parts := schedule.parts(thrift))
        return Plan([(stage, self._rows) for stage in stages_of(self._step, parts)], need, int(need.passing / _SLACK))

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
        end, slots = stages[-1][0].graph, sum(len((*x.inputs, *x.outputs)) for x, _ in stages[len(inner.stages) :])
        lasting = inner.need.lasting + _NODE_BYTES * len(end.nodes()) + _SLOT_BYTES * slots
        return Plan(stages, Need(held + max(inner.need.passing, _working_bytes(end, most)), lasting))

    def _need(self, parts: Sequence[Part]) -> Need:
        """Parts that have the same operations are taken to share a program."""
        kinds = {tuple(node.op for node in part.nodes) for part in parts}
        slots = sum(len(part.reads) + len(part.passes) + len(part.gives) for part in parts)
        loaded = sum(_SESSION_BYTES + _NODE_BYTES * len(kind) for kind in kinds)
        return Need(int(_SLACK * self._step.peak_bytes(parts)), loaded + _SLOT_BYTES * slots)

    @cached_property
    def _row_slices(self) -> RowSlices:
        return RowSlices(self._trace)

    @cached_property
    def _step(self) -> Step:
        trace, landmarks = slice_classes(self._trace, self._rows, SLICE_BYTES)
        return Step(trace, self._rows, landmarks)

    @cached_property
    def _schedule(self) -> Schedule:
        """The cut that can do with the least. Short segments keep more between them, and long ones more within."""
        total = sum(self._step.costs)
        limit, schedules = max(SLICE_BYTES, total // _MAX_SEGMENTS), list[Schedule]()
        while not schedules or limit < total:
            schedules.append(Schedule(self._step, limit))
            limit *= 2
        return min(reversed(schedules), key=lambda each: sum(self._need(each.parts(each.most_thrift))))


def _working_bytes(graph: Graph, rows: int) -> int:
    return costs.working_bytes([node for node in graph.nodes() if node.op != "input"], graph.outputs, rows)
