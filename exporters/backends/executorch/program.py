"""A lowered graph as ExecuTorch's method `forward`: its values, an instruction for each node, and its memory plan.

The plan places each tensor in the one block of memory that the runtime allocates when it loads a program.
"""

import bisect
import json
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from exporters.backends.executorch import container, kernels
from exporters.backends.executorch.container import Delegate, Table, union
from exporters.ir import Graph, Value, loops
from exporters.ir.batch import computed, is_batched, shape_at, size_at
from exporters.ir.graph import axis_of, topological_order

_TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "int64": "LONG", "bool": "BOOL"}
_TYPES |= {"float16": "HALF", "int16": "SHORT", "int8": "CHAR", "uint8": "BYTE"}
_GIVEN = ("input", "constant")  # These lie outside the memory plan, so that weights are read where they are.
_PRIM = "executorch_prim::{}.Scalar"
_SCALAR = {"add": "add", "mul": "mul", "floordiv": "floordiv", "max": "sym_max"}
_OVERREAD = 16  # XNNPACK may read this many bytes past the end of a tensor.


def write(graph: Graph, max_batch: int, metadata: Mapping[str, str]) -> bytes:
    method = _Method(graph.inputs, max_batch)
    return method.finish(method.add_graph(graph), metadata)


def _owner(value: Value) -> Value:
    """Return the tensor whose memory holds `value`."""
    return _owner(value.args[0]) if value.op == "reshape" else value


class _Method:
    """Builds the tables of `forward`, from nodes that are added in the order in which they are to run."""

    def __init__(self, inputs: Sequence[Value], max_batch: int) -> None:
        self._inputs, self._max_batch = inputs, max_batch
        self._values: list[Table] = []
        self._instructions: list[Table] = []
        self._constants: list[bytes] = []
        self._operators: dict[str, int] = {}
        self._delegates: dict[Hashable, tuple[int, Delegate]] = {}
        self._literals: dict[Hashable, int] = {}
        self._sizes: dict[int, int] = {}
        self._steps: list[Instruction] = []
        self._tensors: dict[Value, int] = {}
        for value in inputs:
            self._tensor(value)

    def add_graph(self, graph: Graph) -> list[Value]:
        """Add all that a graph's outputs need, and return them. None of them lies in the memory of an input."""
        outputs = [
            Value("copy", (value,), value.shape, value.dtype) if _owner(value).op in _GIVEN else value
            for value in graph.outputs
        ]
        # The last layer's update comes first, so that its gradients need not be kept.
        nodes = topological_order([*graph.measures(), *reversed(outputs)])
        for node in nodes:
            if node.op == "loop":
                self._loop(node, [each for each in nodes if each.op == "result" and each.args == (node,)])
            else:
                self._add(node)
        return outputs

    def _add(self, node: Value) -> None:
        if node.op == "constant":
            self._constants.append(node.attrs["data"].tobytes())
            self._tensor(node, data_buffer_idx=len(self._constants))
        elif node.op == "reshape":
            self._view(node)
        elif node.op == "sort_order":
            self._sort(node)
        elif node.op == "measure":
            self._sizes[node.size] = self._integer("aten::_local_scalar_dense.", self._tensors[node.args[0]])
            self._compute(node)
        elif node.op not in ("input", "packed", "result"):
            self._compute(node)

    def finish(self, outputs: Sequence[Value], metadata: Mapping[str, str]) -> bytes:
        offsets, size = plan_memory(self._steps, [*map(_owner, outputs)])
        for value, index in self._tensors.items():
            if _owner(value) in offsets:
                high, low = divmod(offsets[_owner(value)], 2**32)
                place = {"memory_id": 1, "memory_offset_low": low, "memory_offset_high": high}
                self._values[index]["val"]["allocation_info"] = place
        ends = {"inputs": [self._tensors[x] for x in self._inputs], "outputs": [self._tensors[x] for x in outputs]}
        names = (name.split(".") for name in self._operators)
        plan = {
            "name": "forward",
            "container_meta_type": {"encoded_inp_str": "", "encoded_out_str": ""},
            "values": self._values,
            "chains": [ends | {"instructions": self._instructions}],
            "operators": [{"name": name, "overload": overload} for name, overload in names],
            "non_const_buffer_sizes": [0, size + _OVERREAD],
        }
        delegates = [delegate for _, delegate in self._delegates.values()]
        return container.pack(plan | ends, self._constants, delegates, metadata)

    def _view(self, node: Value) -> None:
        view = self._tensor(node)
        if node.is_batched or _owner(node).op in _GIVEN:  # Any other view needs only its place in the plan.
            shape = self._argument([*map(kernels.Size, node.shape)])
            self._call("executorch_prim::et_view.default", self._tensors[node.args[0]], shape, view)

    def _compute(self, node: Value) -> None:
        result, reusable = self._tensor(node), []
        if found := kernels.xnnpack_delegate(node, self._max_batch):
            delegate, passed = found
            key = (json.dumps(delegate.graph), *delegate.constants)
            index, _ = self._delegates.setdefault(key, (len(self._delegates), delegate))
            args = [*(self._tensors[arg] for arg in passed), result]
            self._instructions.append(union("instr_args", "DelegateCall", delegate_index=index, args=args))
            if node.op in kernels.XNNPACK_IN_PLACE:
                reusable = [_owner(arg) for arg in passed if arg.size == node.size]
        else:
            name, *arguments = kernels.portable_call(node)
            # The result is listed twice: as the argument `out`, and as the value that is returned.
            self._call(f"aten::{name}", *map(self._argument, arguments), result, result)
        self._plan(node, node.args, reusable)

    def _sort(self, node: Value) -> None:
        """Sort with `topk`. It also writes the sorted elements, which nothing reads."""
        (x,), axis = node.args, node.attrs["axis"]
        elements = Value("sorted", (), x.shape, x.dtype)
        self._tensor(elements)
        self._tensor(node)
        arguments = (x, kernels.Size(x.shape[axis]), axis, False, True, elements, node, [elements, node])
        self._call("aten::topk.values", *map(self._argument, arguments))
        self._plan(elements, ())
        self._plan(node, (x, elements))

    def _plan(self, result: Value, reads: Sequence[Value], reusable: Sequence[Value] = ()) -> None:
        size = container.aligned(max(size_at(result.size, self._max_batch), 1) * np.dtype(result.dtype).itemsize)
        self._steps.append(Instruction(result, size, [*map(_owner, reads)], reusable))

    def _fill(self, result: Value, operator: str, *args: int) -> None:
        """Add a tensor that a loop keeps, and the instruction that gives it its shape and its first contents."""
        index = self._tensor(result)
        self._call(f"aten::{operator}", *args, index, index)
        self._plan(result, ())

    def _resize(self, value: Value) -> None:
        shape, index = self._argument([*map(kernels.Size, value.shape)]), self._tensors[value]
        self._call("aten::empty.out", shape, self._argument(None), index, index)

    def _loop(self, node: Value, results: Sequence[Value]) -> None:
        """Add a loop's body once, and a jump back to its start until a counter reaches the sequences' length."""
        body, null = node.attrs["body"], self._argument(None)
        given, inner = loops.parts_of(node, node.args), loops.parts_of(node, body.inputs)
        self._tensors |= {mine: self._tensors[each] for mine, each in zip(inner.outside, given.outside, strict=True)}
        for mine, start in zip(inner.state, given.state, strict=True):
            self._fill(mine, "clone.out", self._tensors[start], null)
        stacks = [each for each in results if each.attrs["index"] >= len(inner.state)]
        for stack in stacks:
            self._tensor(stack, shape_dynamism="DYNAMIC_BOUND")
            self._plan(stack, ())
            self._resize(stack)
        zero, one, count = map(self._size, (0, 1, given.sequences[0].shape[0]))
        last, counter = self._integer(_PRIM.format("sub"), count, one), self._integer(_PRIM.format("add"), zero, zero)

        top = len(self._instructions)
        place = self._integer(_PRIM.format("sub"), last, counter) if node.attrs["reverse"] else counter
        for mine, sequence in zip(inner.sequences, given.sequences, strict=True):
            self._fill(mine, "select_copy.int_out", self._tensors[sequence], zero, place)
        outputs = self.add_graph(body)
        for stack in stacks:
            output = self._tensors[outputs[stack.attrs["index"]]]
            self._call("executorch_prim::et_copy_index.tensor", self._tensors[stack], output, place)
        for mine, new in zip(inner.state, outputs, strict=False):
            self._call("aten::clone.out", self._tensors[new], null, self._tensors[mine], self._tensors[mine])
        self._call(_PRIM.format("add"), counter, one, counter)
        self._call(_PRIM.format("ge"), counter, count, done := self._value("Bool", bool_val=False))
        self._instructions.append(
            union("instr_args", "JumpFalseCall", cond_value_index=done, destination_instruction=top)
        )

        for result in results:
            if result in stacks:
                self._resize(result)  # Each write cuts a stack short after the step that it writes.
            else:
                self._fill(result, "clone.out", self._tensors[inner.state[result.attrs["index"]]], null)
        # The plan follows the instructions in their order, so it is told that the end reads all that each pass does.
        self._steps.append(Instruction(node, 0, [*map(_owner, (*node.args, *body.inputs, *stacks, *outputs))], ()))

    def _call(self, operator: str, *args: int) -> None:
        index = self._operators.setdefault(operator, len(self._operators))
        self._instructions.append(union("instr_args", "KernelCall", op_index=index, args=args))

    def _value(self, kind: str, **fields: Any) -> int:
        self._values.append(union("val", kind, **fields))
        return len(self._values) - 1

    def _tensor(self, value: Value, **fields: Any) -> int:
        self._tensors[value] = self._value(
            "Tensor",
            scalar_type=_TYPES[value.dtype],
            sizes=shape_at(value.shape, self._max_batch),
            dim_order=[*range(value.rank)],
            **{"shape_dynamism": "DYNAMIC_BOUND" if value.is_batched else "STATIC"} | fields,
        )
        return self._tensors[value]

    def _argument(self, given: Any) -> int:
        match given:
            case Value():
                return self._tensors[given]
            case kernels.Size(size):
                return self._size(size)
            case kernels.Indices(rows):
                return self._value("OptionalTensorList", items=[self._tensors[rows]])
            case list():
                kind = "TensorList" if given and isinstance(given[0], Value) else "IntList"
                return self._literal(kind, items=tuple(map(self._argument, given)))
            case bool():
                return self._literal("Bool", bool_val=given)
            case int():
                return self._literal("Int", int_val=given)
            case float():
                return self._literal("Double", double_val=str(given))  # JSON has no number for infinity.
            case str():
                return self._literal("String", string_val=given)
        assert given is None, given
        return self._literal("Null")

    def _literal(self, kind: str, **fields: Hashable) -> int:
        if (key := (kind, *fields.values())) not in self._literals:
            self._literals[key] = self._value(kind, **fields)
        return self._literals[key]

    def _size(self, size: int) -> int:
        """Add a size to the table of values. It is computed on each run if it depends on the batch."""
        if not is_batched(size):
            return self._argument(size)
        if size not in self._sizes:
            if place := axis_of(size, self._inputs):
                self._sizes[size] = self._integer(
                    "aten::sym_size.int", self._tensors[place[0]], self._argument(place[1])
                )
            else:
                operations = {op: partial(self._integer, _PRIM.format(name)) for op, name in _SCALAR.items()}
                self._sizes[size] = computed(size, self._size, **operations)
        return self._sizes[size]

    def _integer(self, operator: str, *args: int) -> int:
        result = self._value("Int", int_val=0)
        self._call(operator, *args, result)
        return result


class Instruction(NamedTuple):
    """What the memory plan needs to know of one instruction. `size` is that of its result, in bytes."""

    result: Value
    size: int
    reads: Sequence[Value]
    may_overwrite: Sequence[Value]


def plan_memory(steps: Sequence[Instruction], outputs: Sequence[Value]) -> tuple[Mapping[Value, int], int]:
    """Return each result's offset, and the block's size. Memory is reused at once, while it is still in the cache."""
    last_read = {value: time for time, step in enumerate(steps) for value in step.reads}
    last_read |= dict.fromkeys(outputs, len(steps))
    block, offsets = _Arena(), dict[Value, int]()
    held: dict[Value, int] = {}
    for time, step in enumerate(steps):
        dying = [value for value in dict.fromkeys(step.reads) if value in held and last_read[value] == time]
        if reusable := next((value for value in step.may_overwrite if value in dying), None):
            dying.remove(reusable)
            offsets[step.result], held[step.result] = offsets[reusable], held.pop(reusable)
        else:
            offsets[step.result], held[step.result] = block.take(step.size), step.size
        for value in dying:
            block.release(offsets[value], offsets[value] + held.pop(value))
    return offsets, block.size


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []

    def take(self, size: int) -> int:
        """Allocate from the tightest gap that fits, or else from the end."""
        fitting = [(end - start, index) for index, (start, end) in enumerate(self._gaps) if end - start >= size]
        if fitting:
            start, end = self._gaps.pop(min(fitting)[1])
            self.release(start + size, end)
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def release(self, start: int, end: int) -> None:
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            start = self._gaps.pop(index - 1)[0]
        if start < end:
            bisect.insort(self._gaps, (start, end))
