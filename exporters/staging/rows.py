"""Running a step on a few rows of its batch at a time, and adding up the gradients, where that is exact.

It is exact if the rows meet only in sums that no row reads afterwards. BatchNorm fails that test, as does a loss that
compares examples. A mean's denominator passes it, even one that counts tokens, since it is taken over the whole batch
beforehand. The step becomes four functions, of which the middle two run once for each slice:

    begin(batch) -> denominators, totals of zero
    choose(batch, first row) -> a slice of the batch
    work(slice, denominators, weights, totals) -> new totals, predictions
    end(totals, predictions, weights, state) -> all that the step gave
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from device_runtime.bundle.manifest import ANY, BATCH, CARRIED, Slot
from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.batch import counts_rows, named_shape
from exporters.ir.graph import topological_order
from exporters.ir.lengths import Length, lengths_in
from exporters.ir.value import ELEMENTWISE
from exporters.staging.costs import PRODUCTS, VIEWS
from exporters.tracing.step import Trace

_SUMS = frozenset({"add_rows", "conv_weight_grad", "matmul", "sum"})
_ALONG_AXES = frozenset(
    {"argmax", "concat", "cumsum", "gather", "log_softmax", "max", "min", "narrow", "scatter", "softmax", "sum", "take"}
)
_Named = Mapping[Value, Slot]


class RowSlices:
    """A step that may be run on slices of its rows. Use nothing else of it unless it `is_exact`."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._inputs = trace, dict(zip(trace.graph.inputs, trace.inputs, strict=True))
        self._batch = [value for value in self._inputs if _has_rows(value)]
        self._early: list[Value] = []
        """What the whole batch gives with no product, such as the number of labels that count."""
        self._sums: list[Value] = []
        costly, late = set[Value](), set[Value]()
        for node in trace.graph.nodes():
            if node.op in PRODUCTS or not costly.isdisjoint(node.args):
                costly.add(node)
            if not _has_rows(node) and (any(map(_has_rows, node.args)) or counts_rows(node.attrs.get("size", 1))):
                (self._sums if node in costly else self._early).append(node)
            if node in self._sums[-1:] or not late.isdisjoint(node.args):
                late.add(node)
        self._rowwise = [output for output in dict.fromkeys(trace.graph.outputs) if _has_rows(output)]
        self.is_exact = (
            bool(self._sums)
            and not any(_has_rows(node) for node in late)
            and not any(each.is_measured for value in self._inputs for each in lengths_in(*value.shape))
            and all(value.shape[0] == ir.BATCH for value in (*self._batch, *self._rowwise))
            and all(node.op in _SUMS and node.dtype == "float32" for node in self._sums)
            and _keeps_rows_apart(self.work().graph.nodes())
        )

    def work(self) -> Trace:
        """Return the function of one slice. As in a step, outputs of the role `loss` mark its forward pass."""
        early = {node: _placeholder(f"early.{place}", node) for place, node in enumerate(self._early)}
        before = {node: _placeholder(f"before.{place}", node) for place, node in enumerate(self._sums)}
        is_real = ir.placeholder("is_real", (), "int64")
        outputs = zip(self._trace.outputs, self._trace.graph.outputs, strict=True)
        forward = set(topological_order(value for slot, value in outputs if slot.role == "loss"))
        given = [
            (
                _slot("loss" if node in forward else "gradient", f"after.{at}", node),
                before[node] + _share(node, is_real),
            )
            for at, node in enumerate(self._sums)
        ]
        given += [(_slot("prediction", f"rowwise.{at}", node), node) for at, node in enumerate(self._rowwise)]
        graph = Graph((), tuple(value for _, value in given)).substitute(early)
        own = {x: _slot("activation", x.attrs["name"], x) for x in (*early.values(), *before.values(), is_real)}
        return _trace(self._inputs | own, zip((slot for slot, _ in given), graph.outputs, strict=True), self._batch)

    def around(self, work: Sequence[Trace], rows: int, most: int) -> list[tuple[Trace, int]]:
        """Return every stage of a batch of up to `most` rows, with the rows that each takes, given those of `work`."""
        starts = range(0, most, rows)
        zeros = [(_slot("activation", f"0.before.{at}", x), ir.full(x.shape, 0)) for at, x in enumerate(self._sums)]
        early = [(_slot("activation", f"early.{at}", node), node) for at, node in enumerate(self._early)]
        draws = [value for value, slot in self._inputs.items() if slot.role == "random"]  # They are filled in order.
        stages = [(_trace(self._inputs, [*early, *zeros], [*self._batch, *draws]), most)]
        for number, start in enumerate(starts):
            stages.append((self._choose(number, start, rows), most))
            stages += [(_for_slice(stage, number), rows) for stage in work]
        return [*stages, (self._end(len(starts), rows), most)]

    def _choose(self, number: int, start: int, rows: int) -> Trace:
        """A slice that begins past the batch's end takes the last row again, and counts for nothing."""
        first, size = ir.placeholder("first", (), "int64"), ir.number(ir.BATCH)
        count = ir.elementwise("minimum", ir.elementwise("maximum", size - first, 1), rows)
        steps = ir.measure(count, _length("rows", rows)) if rows > 1 else ir.arange(1)
        index = steps + ir.elementwise("minimum", first, size - 1)
        outputs = [(_in_slice(self._inputs[value], number), ir.take(value, index, 0)) for value in self._batch]
        is_real = ir.cast(first < size, "int64")
        outputs.append((_slot("activation", f"{number}.is_real", is_real), is_real))
        slot = Slot(role="state", name=f"rows.{start}", shape=(), dtype="int64", initial=start)
        return _trace(self._inputs | {first: slot}, outputs)

    def _end(self, slices: int, rows: int) -> Trace:
        inputs, new = dict(self._inputs), dict[Value, Value]()
        for place, node in enumerate(self._sums):
            new[node] = _placeholder(f"{slices}.before.{place}", node)
            inputs[new[node]] = _slot("activation", new[node].attrs["name"], node)
        for place, node in enumerate(self._rowwise):
            shapes = ((_length(f"rows {number}", rows).size, *node.shape[1:]) for number in range(slices))
            parts = [ir.placeholder(f"{n}.rowwise.{place}", shape, node.dtype) for n, shape in enumerate(shapes)]
            inputs |= {
                part: _slot("activation", part.attrs["name"], node).replace(shape=_any_rows(node)) for part in parts
            }
            new[node] = ir.take(ir.concat(parts, 0), ir.arange(ir.BATCH), 0)

        def visit(node: Value, args: tuple[Value, ...]) -> Value:
            return (
                args[0] + new[node] if node.op == "add_rows" and node in new else new.get(node) or node.with_args(args)
            )

        outputs = self._trace.graph.map(visit).outputs
        replaced = {slot.key for slot in self._trace.outputs}
        also = [x for x, slot in self._inputs.items() if slot.role in ("feature", "label") or slot.key in replaced]
        return _trace(inputs, zip(self._trace.outputs, outputs, strict=True), also)


def _has_rows(value: Value) -> bool:
    return any(map(counts_rows, value.shape))


def _share(node: Value, is_real: Value) -> Value:
    """Return what one slice adds to a sum."""
    own = replace(node, args=(ir.full(node.shape, 0), *node.args[1:])) if node.op == "add_rows" else node
    return ir.where(is_real, own, 0)


def _keeps_rows_apart(nodes: Iterable[Value]) -> bool:
    """Whether each node computes a row from that row alone, or else adds up the rows.

    An axis may merge the rows with other sizes, so each value notes the product of those that come before the rows. It
    is None for a value that is the same in every row.
    """
    outers: dict[Value, int | None] = {}
    for node in nodes:
        args = [arg for arg in node.args if arg in outers]
        known = {outers[arg] for arg in args} - {None}
        if len(known) > 1 or counts_rows(node.attrs.get("groups", 1)):
            return False
        if not _has_rows(node):
            continue
        if sum(map(counts_rows, node.shape)) > 1 or counts_rows(node.size // ir.BATCH) or not _is_rowwise(node):
            return False
        outers[node] = outer = 1 if node.op == "input" else next(iter(known), None)
        if node.op == "reshape" and outer:
            axis = _row_axis(node)
            flat, prefix = outer * math.prod(args[0].shape[: _row_axis(args[0])]), math.prod(node.shape[:axis])
            if flat % prefix or node.shape[axis] % (flat // prefix * ir.BATCH):
                return False
            outers[node] = flat // prefix
    return True


def _is_rowwise(node: Value) -> bool:
    """Whether an operation whose result has rows works along other axes only. One that is not known here does not."""
    if node.op in ELEMENTWISE | VIEWS | {"input", "relu_grad"}:
        return True
    if node.op == "matmul":
        return not counts_rows(node.args[0].shape[-1])
    if node.op == "pad":
        return node.attrs["widths"][_row_axis(node)] == (0, 0)
    if node.op in _ALONG_AXES:
        x, axes = node.args[0], node.attrs.get("axes") or [node.attrs["axis"]]
        return not any(counts_rows(x.shape[axis]) for axis in axes) and (node.op == "take" or _has_rows(x))
    weights = node.args[1:] if node.op.startswith("conv") else ()
    return "windows" in node.attrs and _row_axis(node) == 0 and not any(map(_has_rows, weights))


def _row_axis(value: Value) -> int:
    return [*map(counts_rows, value.shape)].index(True)


def _length(name: str, rows: int) -> Length:
    return Length(name, 1, rows, is_measured=True)


def _placeholder(name: str, like: Value) -> Value:
    return ir.placeholder(name, like.shape, like.dtype)


def _slot(role: str, name: str, value: Value) -> Slot:
    return Slot.model_validate({"role": role, "name": name, "shape": named_shape(value.shape), "dtype": value.dtype})


def _any_rows(value: Value) -> tuple[int | str, ...]:
    return ANY, *named_shape(value.shape[1:])


def _trace(inputs: _Named, outputs: Iterable[tuple[Slot, Value]], also: Sequence[Value] = ()) -> Trace:
    """Return a function of those of the `inputs` that its outputs read, and of those in `also`."""
    slots, values = zip(*outputs, strict=True)
    read = {*topological_order(values), *also}
    kept = {value: slot for value, slot in inputs.items() if value in read}
    return Trace(Graph(tuple(kept), values), tuple(kept.values()), slots)


def _for_slice(stage: Trace, number: int) -> Trace:
    inputs, outputs = (tuple(_in_slice(slot, number) for slot in slots) for slots in (stage.inputs, stage.outputs))
    return Trace(stage.graph, inputs, outputs)


def _in_slice(slot: Slot, number: int) -> Slot:
    """Return what stands for a slot of `work` in the slice of this number. Its new totals go to the next slice."""
    is_early = slot.role == "activation" and slot.name.startswith("early.")
    if is_early or slot.role in (*CARRIED, "hyperparameter") or (slot.role == "random" and BATCH not in slot.shape):
        return slot
    if slot.role in ("loss", "gradient"):
        name = f"{number + 1}.{slot.name.replace('after', 'before')}"
    elif slot.role in ("activation", "prediction"):
        name = f"{number}.{slot.name}"
    else:
        name = f"{number}.{slot.role}.{slot.name}"
    shape = tuple(ANY if size == BATCH else size for size in slot.shape)
    return Slot(role="activation", name=name, shape=shape, dtype=slot.dtype)
