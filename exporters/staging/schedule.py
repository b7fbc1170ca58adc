"""Deciding which stage computes each node of a step, and which activations are kept or recomputed.

The forward pass is cut into segments, each of which is a stage. Every other node belongs to the backward stage of the
earliest segment whose values it needs, and those stages run in the opposite order. A backward stage recomputes whatever
its segment did not keep (Chen et al., 2016). Random draws are inputs of the step, so it sees the same ones.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from device_runtime.bundle.manifest import CARRIED, Slot
from exporters.ir import Value
from exporters.staging import costs, cutting
from exporters.tracing.step import Trace

_OUTCOME = ("loss", "prediction")
_SMALL = 16
"""A value that is this many times smaller than what it was made from, as a mean is, is always worth keeping."""


@dataclass
class Part:
    """One stage's share of a step."""

    nodes: list[Value]
    """What it computes, each node after its arguments."""
    reads: list[Value]
    """The step's inputs, and the values of earlier stages, that it needs."""
    gives: list[tuple[Slot, Value]]
    """Those of the step's outputs that it gives."""
    passes: list[Value] = field(default_factory=list)
    """The values that it makes for later stages."""


class Step:
    """A trace, with all that its schedules have in common."""

    def __init__(self, trace: Trace, rows: int, landmarks: Sequence[Value] = ()) -> None:
        """The forward pass computes the `landmarks` first, in their order."""
        self.trace, self.rows, self.nodes = trace, rows, trace.graph.nodes()
        self.slots = dict(zip(trace.graph.inputs, trace.inputs, strict=True))
        self.outputs = list(zip(trace.outputs, trace.graph.outputs, strict=True))
        self.sizes = {node: costs.bytes_of(node, rows) for node in (*self.slots, *self.nodes)}
        data = [value for value, slot in self.slots.items() if slot.role in ("feature", "label", "activation")]
        self.redone = costs.redone(self.nodes, data)
        ends = [*landmarks, *(value for slot, value in self.outputs if slot.role in _OUTCOME)]
        self.forward = [node for node in cutting.forward_order(self.nodes, ends) if self.has_home(node)]
        self.sources: dict[Value, list[Value]] = {}
        self.costs: list[int] = []
        for node in self.forward:
            made, self.sources[node] = _closure(node.args, self.redone.__contains__)
            weights = [each for each in self.sources[node] if each in self.slots and not each.is_batched]
            self.costs.append(sum(self.sizes[each] for each in (node, *made, *weights) if each.op != "permute"))
        self.crossing = cutting.crossing_bytes(self.forward, self.sources, self.sizes)

    def has_home(self, node: Value) -> bool:
        """Whether the node is made in one stage, for others to read."""
        return node.op != "input" and node not in self.redone

    def peak_bytes(self, parts: Sequence[Part]) -> int:
        """Estimate the most memory that these stages need at once, beside the tensors that a task holds throughout."""
        last_reads = {value: time for time, part in enumerate(parts) for value in part.reads}
        changes = [0] * (len(parts) + 1)
        for time, part in enumerate(parts):
            outcome = [value for slot, value in part.gives if slot.role not in CARRIED]
            changes[time + 1] += sum(self.sizes[value] for value in (*part.passes, *outcome))
            for value in part.passes:
                changes[last_reads[value] + 1] -= self.sizes[value]
        drawn = sum(self.sizes[value] for value, slot in self.slots.items() if slot.role == "random")
        return drawn + max(held + self._own_bytes(part) for held, part in zip(accumulate(changes), parts, strict=False))

    def _own_bytes(self, part: Part) -> int:
        """Estimate what a stage computes with, and the pages of weights that it brings in from their file."""
        work = costs.working_bytes(part.nodes, [*part.passes, *(value for _, value in part.gives)], self.rows)
        weights = {value for value in part.reads if value in self.slots and self.slots[value].role == "weight"}
        read: dict[Value, int] = {}
        for node in part.nodes:
            for weight in weights.intersection(node.args):
                read[weight] = read.get(weight, 0) + self.sizes[node if node.op == "take" else weight]
        return work + sum(min(size, self.sizes[weight]) for weight, size in read.items())


class Schedule:
    """A step whose forward pass is cut into segments that each make or read about `limit` bytes at most."""

    def __init__(self, step: Step, limit: int) -> None:
        self._step = step
        runs = cutting.segments(step.costs, step.crossing, limit)
        self._segments = [step.forward[run.start : run.stop] for run in runs]
        self._homes = {node: index for index, segment in enumerate(self._segments) for node in segment}
        last_reads = {source: self._homes[node] for node in step.forward for source in step.sources[node]}
        self._crossing = {node for node, home in self._homes.items() if last_reads.get(node, home) > home}
        self._levels, top = self._homes | last_reads, len(runs) - 1
        for node in step.nodes:
            if node not in self._levels:
                self._levels[node] = min((self._levels[arg] for arg in node.args), default=top)
        self._backward: list[list[Value]] = [[] for _ in runs]
        for node in step.nodes:
            if step.has_home(node) and node not in self._homes:
                self._backward[self._levels[node]].append(node)

    @property
    def most_thrift(self) -> int:
        return 2 * len(self._segments) if any(self._backward) else 0

    def parts(self, thrift: int) -> list[Part]:
        """Return the stages, which keep less and recompute more as `thrift` goes from 0 to `most_thrift`.

        First one segment after another keeps only the results of its products, and then only what the next ones read.
        """
        step, count = self._step, len(self._segments)
        work = [*self._segments, *reversed(self._backward)]
        gives: list[list[tuple[Slot, Value]]] = [[] for _ in work]
        for slot, value in step.outputs:
            gives[self._stage_of(slot, value)].append((slot, value))
        parts = []
        for index, (own, given) in enumerate(zip(work, gives, strict=True)):
            inside, recomputes = set(own), index >= count

            def is_made(node: Value, inside: set[Value] = inside, recomputes: bool = recomputes) -> bool:
                return node in inside or node in step.redone or (recomputes and self._is_dropped(node, thrift))

            if own or given:
                parts.append(Part(*_closure([*own, *(value for _, value in given)], is_made), given))
        self._delay_writes(parts)
        return self._connected(parts)

    def _stage_of(self, slot: Slot, value: Value) -> int:
        """Return the stage in which an output is ready. One that needs no other stage's work waits for the last."""
        count = len(self._segments)
        sources = [each for each in _closure([value], self._step.redone.__contains__)[1] if each.op != "input"]
        if slot.role in _OUTCOME:
            return max((self._homes[each] for each in sources), default=count - 1)
        return 2 * count - 1 - (self._levels[value] if sources else 0)

    def _is_dropped(self, node: Value, thrift: int) -> bool:
        if node not in self._homes or node in self._crossing:
            return False
        sizes, home = self._step.sizes, self._homes[node]
        if node.op == "loop":
            return True
        if sizes[node] * _SMALL <= max(
            (sizes[each] for each in self._step.sources[node] if each.is_batched), default=0
        ):
            return False
        return home + len(self._segments) * (node.op in costs.PRODUCTS) < thrift

    def _delay_writes(self, parts: Sequence[Part]) -> None:
        """Hold back each new weight or state until the last stage that reads the old one, since it replaces that."""
        slots = self._step.slots
        last_readers = {slots[x].key: index for index, part in enumerate(parts) for x in part.reads if x in slots}
        for index, part in enumerate(parts):
            for slot, value in list(part.gives):
                if slot.role in CARRIED and (last := last_readers.get(slot.key, index)) > index:
                    part.gives.remove((slot, value))
                    parts[last].gives.append((slot, value))
                    if value not in parts[last].reads and value not in parts[last].nodes:
                        parts[last].reads.append(value)

    def _connected(self, parts: Sequence[Part]) -> list[Part]:
        """Have the first stage to make each value pass it on, and leave out any stage whose work is all done again."""
        makers = {node: part for part in reversed(parts) for node in part.nodes}
        wanted: dict[Value, None] = {}
        for part in reversed(parts):
            part.passes = [node for node in part.nodes if node in wanted and makers[node] is part]
            ends = [*part.passes, *(value for _, value in part.gives)]
            part.nodes, part.reads = _closure(ends, set(part.nodes).__contains__)
            wanted |= dict.fromkeys(part.reads)
        return [part for part in parts if part.passes or part.gives]


def _closure(ends: Iterable[Value], is_made: Callable[[Value], bool]) -> tuple[list[Value], list[Value]]:
    """Return the nodes to make for the `ends`, each after its arguments, and the other values that those read."""
    made: dict[Value, None] = {}
    read: dict[Value, None] = {}
    stack = [(end, False) for end in reversed(list(ends))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            made[node] = None
        elif node not in made and node not in read:
            if is_made(node):
                stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
            else:
                read[node] = None
    return list(made), list(read)
