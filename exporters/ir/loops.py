"""Loops that an engine runs itself, so that a program's size does not grow with a sequence's length.

A `loop` holds its body as a graph of its own. Its arguments are the state that it starts from, the sequences that it
steps along, and the values that the body reads from outside; the body's inputs stand for these, in the same order. The
body's outputs are the next state, and then what it gives at each step. A `result` reads the last state or a stack.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from exporters.ir import value
from exporters.ir.graph import Graph, topological_order
from exporters.ir.value import Value

T = TypeVar("T")
Step = Callable[[Sequence[T], Sequence[T]], tuple[Sequence[T], Sequence[T]]]
"""A step takes the state and one slice of each sequence, and returns the next state and its own outputs."""


class Parts(NamedTuple, Generic[T]):
    """A loop's arguments, or its body's inputs, by what they are."""

    state: Sequence[T]
    sequences: Sequence[T]
    outside: Sequence[T]


def parts_of(node: Value, values: Sequence[T]) -> Parts[T]:
    state, sequences = node.attrs["state"], node.attrs["sequences"]
    return Parts(values[:state], values[state : state + sequences], values[state + sequences :])


def loop(
    step: Step[Value], state: Sequence[Value], sequences: Sequence[Value], *, reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """Run `step` along the first axis of the `sequences`. Return the last state, and each of its outputs as a stack."""
    shapes = [*(each.shape for each in state), *(each.shape[1:] for each in sequences)]
    given = [*state, *sequences]
    inputs = [value.placeholder(str(index), shapes[index], each.dtype) for index, each in enumerate(given)]
    new, outputs = step(inputs[: len(state)], inputs[len(state) :])
    ends = (*(value.expand(after, before.shape) for after, before in zip(new, state, strict=True)), *outputs)

    inside = {each: each for each in inputs}

    def within(node: Value) -> Value:
        """Return what stands for a node in the body. One that is the same at every step is computed once, outside."""
        if node not in inside and node.op == "constant":
            return replace(node)
        if node not in inside:
            inside[node] = value.placeholder(str(len(inputs)), node.shape, node.dtype)
            inputs.append(inside[node])
            given.append(node)
        return inside[node]

    varying = set(inputs)
    for node in topological_order(ends):
        if not varying.isdisjoint(node.args):
            varying.add(node)
            inside[node] = node.with_args(tuple(map(within, node.args)))
    ends = Graph((), tuple(map(within, ends))).deduplicate().outputs
    stacked = [*dict.fromkeys(ends[len(state) :])]  # What a step gives twice is stacked once.
    body = Graph(tuple(inputs), (*ends[: len(state)], *stacked))
    attrs = {"body": body, "state": len(state), "sequences": len(sequences), "reverse": reverse}
    whole = Value("loop", tuple(given), (), "bool", attrs)
    shapes = [*shapes[: len(state)], *((sequences[0].shape[0], *each.shape) for each in stacked)]
    results = [Value("result", (whole,), shapes[at], end.dtype, {"index": at}) for at, end in enumerate(body.outputs)]
    return results[: len(state)], [results[len(state) + stacked.index(end)] for end in ends[len(state) :]]


def with_bodies(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """Apply `change` to each loop's body, less any stack that nothing reads, as when there is no backward pass."""
    if all(node.op != "loop" for node in graph.nodes()):
        return graph
    users, kept = graph.users(), dict[Value, list[int]]()

    def visit(node: Value, args: tuple[Value, ...]) -> Value:
        if node.op == "result":
            return replace(node, args=args, attrs={"index": kept[node.args[0]].index(node.attrs["index"])})
        if node.op != "loop":
            return node.with_args(args)
        kept[node] = sorted({*range(node.attrs["state"]), *(user.attrs["index"] for user in users[node] if user)})
        whole = node.attrs["body"]
        body = Graph(whole.inputs, tuple(whole.outputs[index] for index in kept[node]))
        return replace(node, args=args, attrs=node.attrs | {"body": change(body)})

    return graph.map(visit)
