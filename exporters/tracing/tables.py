"""Finding the embedding tables of a traced step, and making the step train only the rows that a task looks up.

A table is a trained tensor that the model reads by lookups alone. Its gradient is zero in every other row. If the
optimizer leaves such a row as it is, a device need hold, train and send only the rest (`device_runtime/rows.py`).
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from device_runtime.bundle.manifest import ANY, Slot
from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.batch import named_shape
from exporters.ir.graph import topological_order
from exporters.ir.lengths import Length, lengths_in
from exporters.ir.value import ELEMENTWISE
from exporters.models.optimizer import OptimizerSpec
from exporters.tracing.step import Trace

LEAST_ROWS = 512
"""A smaller table is treated like any other weight, since its indices would cost about what they save."""


class Table(NamedTuple):
    name: str
    shape: tuple[int, ...]
    rests: bool
    """Whether the optimizer leaves a row that has no gradient as it is. Weight decay does not."""
    state_rests: bool
    """Whether its state stays as it began too, and it has no effect on other rows, so that a step need not see it."""


def tables_in(training: Trace, trained: Collection[str], optimizer: OptimizerSpec) -> list[Table]:
    """Return those of the `trained` weights that the loss and the predictions read only by looking up rows."""
    outputs = zip(training.outputs, training.graph.outputs, strict=True)
    readers = Graph((), tuple(value for slot, value in outputs if slot.role in ("loss", "prediction"))).users()
    return [
        Table(slot.name, value.shape, *_what_rests(optimizer, slot.name, value.rank))
        for slot, value in zip(training.inputs, training.graph.inputs, strict=True)
        if slot.role == "weight" and slot.name in trained and value.rank and value.shape[0] >= LEAST_ROWS
        if _is_read_in_part(value, readers.get(value, ()))
    ]


def _is_read_in_part(table: Value, readers: Collection[Value | None]) -> bool:
    """Whether the examples choose its rows. A whole batch may share some more, as it does sampled negatives."""
    lookups = [each for each in readers if each and _looks_up(each, table)]
    shared = [each.size for each in lookups if not each.is_batched]
    return len(shared) < len(lookups) == len(readers) and 2 * sum(shared) <= table.size


def _looks_up(node: Value, table: Value) -> bool:
    return node.op == "take" and node.args[0] is table and node.attrs["axis"] == 0


def _what_rests(optimizer: OptimizerSpec, name: str, rank: int) -> tuple[bool, bool]:
    """Try the optimizer on a table of two rows, of which only the first has a gradient, and on that row alone."""

    def trained(rows: int) -> tuple[torch.Tensor, torch.optim.Optimizer]:
        table = torch.ones(rows, *(2,) * (rank - 1))
        table.grad = torch.zeros_like(table).index_fill(0, torch.tensor(0), 1)
        stock = optimizer.build({name: table}, lr=0.5)
        for _ in range(2):
            stock.step()
        return table, stock

    (table, stock), (alone, _) = trained(2), trained(1)
    start = stock.defaults.get("initial_accumulator_value", 0)
    states = [each for each in stock.state[table].values() if torch.is_tensor(each) and each.ndim]
    rests = bool((table[1] == 1).all())
    is_apart = torch.allclose(table[0], alone[0], atol=1e-6)
    return rests, rests and is_apart and all(each.shape == table.shape and (each[1] == start).all() for each in states)


def on_touched_rows(stages: Mapping[str, Trace], tables: Iterable[Table]) -> dict[str, Trace]:
    """Return a step's stages for the small tables of `device_runtime/engines/tables.py`, behind one that gives indices.

    A table stays whole if the step does anything with it that needs the other rows.
    """
    step, lookups = list(stages.values()), list[tuple[Slot, Value]]()
    first = step[0]
    changing = {slot.key for stage in step for slot in stage.outputs}
    for table in tables:
        parts = [_RowWise(stage, table) for stage in step]
        if table.state_rests and all(part.needs_no_other_rows(changing) for part in parts):
            step = [part.on_small_table() for part in parts]
            lookups += parts[0].lookups.values()
    if not lookups:
        return dict(stages)
    finding = Graph(step[0].graph.inputs, tuple(index for _, index in lookups))
    names = {node.attrs["name"] for node in finding.nodes() if node.op == "input"}
    pairs = zip(first.inputs, first.graph.inputs, strict=True)
    slots, inputs = zip(*((s, x) for s, x in pairs if s.role == "feature" or x.attrs["name"] in names), strict=True)
    lookup = Trace(Graph(inputs, finding.outputs), slots, tuple(slot for slot, _ in lookups))
    return {"lookup": lookup} | dict(zip(stages, step, strict=True))


class _RowWise:
    """The part of one stage that works on a table row by row: its gradient, and the optimizer's step on it."""

    def __init__(self, stage: Trace, table: Table) -> None:
        self._stage, self._table, self._users = stage, table, stage.graph.users()
        self._inputs = dict(zip(stage.graph.inputs, stage.inputs, strict=True))
        self._held = {value for value, slot in self._inputs.items() if self._holds_rows(slot)}
        outputs = zip(stage.outputs, stage.graph.outputs, strict=True)
        self._nodes = self._connected([*self._held, *(value for slot, value in outputs if self._holds_rows(slot))])
        self._takes = [node for node in self._users if any(_looks_up(node, each) for each in self._held)]
        indices = dict.fromkeys(_unshaped(node.args[1]) for node in self._takes)
        self.lookups = {index: (self._slot_of(index, number), index) for number, index in enumerate(indices)}

    def needs_no_other_rows(self, changing: Collection[tuple[str, str]]) -> bool:
        """Whether the indices can be found beforehand, with no slot that is `changing`, and only their rows matter."""
        sources = topological_order(self.lookups)
        if any(self._inputs[node].key in changing for node in sources if node.op == "input"):
            return False
        if any(each.is_measured for node in sources for each in lengths_in(*node.shape)):
            return False
        return all(self._is_made_by_row(node) and self._is_read_by_row(node) for node in self._nodes)

    def on_small_table(self) -> Trace:
        table, stage = self._table, self._stage
        shape = (Length(f"rows of {table.name}", 1, table.shape[0], is_measured=True).size, *table.shape[1:])
        places = {
            index: ir.placeholder(f"activation.{slot.name}", index.shape, "int64")
            for index, (slot, _) in self.lookups.items()
        }
        small = {value: ir.placeholder(value.attrs["name"], shape, value.dtype) for value in self._held}

        def visit(node: Value, args: tuple[Value, ...]) -> Value:
            if node in small:
                return small[node]
            if node in self._takes or (node in self._nodes and node.op == "add_rows"):
                index = node.args[1]
                first = ir.full(shape, 0) if _is_zero(args[0]) else args[0]
                args = (first, ir.reshape(places[_unshaped(index)], index.shape), *args[2:])
            return Value(node.op, args, shape, node.dtype, node.attrs) if node in self._nodes else node.with_args(args)

        def slot_for(slot: Slot) -> Slot:
            return slot.replace(shape=(ANY, *shape[1:]), table=table.name) if self._holds_rows(slot) else slot

        values = (*(small.get(value, value) for value in stage.graph.inputs), *places.values())
        inputs = (*map(slot_for, stage.inputs), *(slot for slot, _ in self.lookups.values()))
        return Trace(Graph(values, stage.graph.map(visit).outputs), inputs, tuple(map(slot_for, stage.outputs)))

    def _holds_rows(self, slot: Slot) -> bool:
        name = self._table.name
        is_own = slot.key == ("weight", name) or (slot.role == "state" and slot.name.rpartition(".")[0] == name)
        return is_own and slot.shape == self._table.shape

    def _connected(self, seeds: Iterable[Value]) -> set[Value]:
        """Return all that has the table's shape, and is joined to the `seeds` by operations that keep that shape."""
        found, waiting = set[Value](), list(seeds)
        while waiting:
            if (node := waiting.pop()) not in found and node.shape == self._table.shape and not _is_zero(node):
                found.add(node)
                waiting += node.args if node.op in ELEMENTWISE else node.args[:1]
                waiting += (user for user in self._users.get(node, ()) if user and user.op in ELEMENTWISE)
        return found

    def _is_made_by_row(self, node: Value) -> bool:
        if node.op == "add_rows":
            return _unshaped(node.args[1]) in self.lookups
        if node.op in ELEMENTWISE:
            return all(arg in self._nodes or arg.shape[0] == 1 for arg in node.args)
        return node in self._held

    def _is_read_by_row(self, node: Value) -> bool:
        """Whether each reader is row-wise, a lookup, or the sum of squares that clips the gradient's norm."""
        return all(
            user is None or user in self._nodes or user in self._takes or (user.op == "sum" and user.size == 1)
            for user in self._users.get(node, ())
        )

    def _slot_of(self, index: Value, number: int) -> Slot:
        name, sizes = self._table.name, named_shape(index.shape)
        shape = tuple(ANY if isinstance(size, int) and ir.is_batched(size) else size for size in sizes)
        return Slot(role="activation", name=f"{name}.lookup{number}", shape=shape, dtype="int64", table=name)


def _is_zero(value: Value) -> bool:
    return ir.constant_scalar(value) == 0


def _unshaped(index: Value) -> Value:
    return index.args[0] if index.op == "reshape" else index
