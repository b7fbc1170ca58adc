"""Making a pure function of each part of a step. Parts that compute alike become equal graphs, under other slots."""

from collections.abc import Hashable, Sequence

import numpy as np

from device_runtime.bundle.manifest import Slot
from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.batch import named_shape
from exporters.staging.schedule import Part, Step
from exporters.tracing.step import Trace


def stages_of(step: Step, parts: Sequence[Part]) -> list[Trace]:
    """Return a trace for each part.

    The first takes the whole batch and every draw, even unread, since a device fills them in the order in which it
    meets them. Each takes enough of the batch to tell its number of rows and its lengths.
    """
    passed = [value for part in parts for value in part.passes]
    slots = step.slots | {
        value: Slot(role="activation", name=str(number), shape=named_shape(value.shape), dtype=value.dtype)
        for number, value in enumerate(passed)
    }
    read = {value for part in parts for value in part.reads}
    first = [x for x, slot in step.slots.items() if slot.role in ("feature", "label", "random") or x not in read]
    sized = _sized_inputs(step)
    return [_stage(part, sized if index else first, slots) for index, part in enumerate(parts)]


def _sized_inputs(step: Step) -> list[Value]:
    """Return small inputs which, between them, have an axis of the batch's rows and of each free length."""
    batch = [value for value, slot in step.slots.items() if slot.role in ("feature", "label", "weight")]
    largest_first = sorted(batch, key=lambda value: -step.sizes[value])
    return list(dict.fromkeys({size: x for x in largest_first for size in x.shape if ir.is_batched(size)}.values()))


def _stage(part: Part, also: Sequence[Value], slots: dict[Value, Slot]) -> Trace:
    reads = list(dict.fromkeys([*also, *part.reads]))
    own = {value: ir.placeholder(f"input.{place}", value.shape, value.dtype) for place, value in enumerate(reads)}
    for node in part.nodes:
        own[node] = node.with_args(tuple(own[arg] for arg in node.args))
    outputs = [*((slots[value], value) for value in part.passes), *part.gives]
    graph = Graph(tuple(own[value] for value in reads), tuple(own[value] for _, value in outputs))
    return Trace(graph, tuple(slots[value] for value in reads), tuple(slot for slot, _ in outputs))


def fingerprint(graph: Graph) -> Hashable:
    """Return what two graphs have in common exactly if a back end writes the same program for both."""
    nodes = list(dict.fromkeys([*graph.inputs, *graph.nodes()]))
    places = {node: place for place, node in enumerate(nodes)}

    def plain(attr: object) -> Hashable:
        if isinstance(attr, Graph):
            return fingerprint(attr)
        return attr.tobytes() if isinstance(attr, np.ndarray) else attr

    described = (
        (node.op, node.shape, node.dtype, *(places[arg] for arg in node.args), *map(plain, node.attrs.values()))
        for node in nodes
    )
    return *described, *(places[output] for output in graph.outputs)
