"""Choosing the quickest way to run a traced function in so much memory, by an estimate of what each way needs."""

from bisect import bisect_left
from functools import cached_property
from typing import NamedTuple

from exporters.ir import Value
from exporters.staging import costs
from exporters.staging.schedule import Schedule, Step
from exporters.staging.slicing import slice_classes
from exporters.staging.stages import stages_of
from exporters.tracing.step import Trace

SLICE_BYTES = 4_000_000
"""About what a slice of a softmax's scores, or of their matrix, may take. It is also the least size of a segment."""
MAX_WIDENED_BYTES = 32_000_000
"""A function that widens more of its weights is always cut, since an engine may widen them all before it uses one."""

_POOL = 2
"""An engine keeps a pool for a program of one stage, which grows to about this multiple of the memory in use."""
_MAX_SEGMENTS = 256


class Plan(NamedTuple):
    stages: list[Trace]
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
        self._has_loss = any(slot.role == "loss" for slot in trace.outputs)

    def is_cut(self, room: int | None) -> bool:
        """Whether the function runs in stages. It is left whole only if another's pool fits beside its own."""
        if not self._has_loss or self._trace.graph.measures():  # A length that one stage finds, another would not know.
            return False
        return self._widened > MAX_WIDENED_BYTES or (room is not None and 2 * self._whole_bytes > room)

    def within(self, room: int | None) -> Plan:
        """Return the plan that recomputes least among those that need no more than `room`, or else the leanest."""
        if not self.is_cut(room):
            return Plan([self._trace], 0, self._whole_bytes)
        step, schedule = self._step, self._schedule
        choices = range(0 if room is None else schedule.most_thrift)
        thrift = bisect_left(choices, True, key=lambda each: step.peak_bytes(schedule.parts(each)) <= (room or 0))
        parts = schedule.parts(thrift)
        return Plan(stages_of(step, parts), step.peak_bytes(parts))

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
        return min(reversed(schedules), key=lambda each: step.peak_bytes(each.parts(each.most_thrift)))
