"""The graph of the forward pass alone, as a bundle stores it, so that a run can be exported without its model's code.

`predict.json` lists the nodes, each after its arguments; `predict.safetensors` has their constants.
"""

import json
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt

from device_runtime import tensors
from device_runtime.bundle.archive import PREDICTION, PREDICTION_CONSTANTS, Bundle
from device_runtime.bundle.manifest import Slot
from device_runtime.errors import BundleError
from device_runtime.schema import Schema
from device_runtime.specs import DType, NarrowDType
from device_runtime.tensors import Tensors
from exporters.bundle_json import reading_json
from exporters.formats.interpreter import OPERATIONS
from exporters.ir import Graph, Value
from exporters.ir.batch import size_at, symbolic_shape
from exporters.ir.lengths import Length, evaluate, is_free, larger, lengths_in, terms_of
from exporters.ir.spatial import Window

if TYPE_CHECKING:
    from exporters.tracing.step import Trace

FORMAT_VERSION = 2
MAX_BYTES = 128 << 20
MAX_NODES = 1_000_000
MAX_RANK = 16
MAX_ELEMENTS = 1 << 30
"""The most elements in any one tensor, for a batch of one row at the shortest lengths."""
MAX_TERMS = 64

_Sizes = Annotated[tuple[NonNegativeInt, ...], Field(max_length=MAX_RANK)]
_Size = NonNegativeInt | str | list[JsonValue]
"""A number, in which a multiple of `ir.BATCH` is that multiple of the batch size; or a free length's name; or an
operation on two such sizes, as in `["add", "L", -1]`."""
_Shape = Annotated[tuple[_Size, ...], Field(max_length=MAX_RANK)]
_ON_SIZES = {"add": operator.add, "mul": operator.mul, "floordiv": operator.floordiv, "max": larger}


@dataclass(frozen=True)
class Prediction:
    """A model's forward pass as a graph, with the slot that says what each input is."""

    graph: Graph
    slots: dict[Value, Slot]
    names: tuple[str, ...]
    """The name of each output."""
    omits_prediction: bool = False
    """Whether the job's prediction is not among the outputs, because it depends on the label."""

    def inputs(self, role: str) -> dict[Value, Slot]:
        return {value: slot for value, slot in self.slots.items() if slot.role == role}


class _Attributes(Schema):
    add: bool = False
    axes: _Sizes = ()
    axis: NonNegativeInt = 0
    body: "_StoredBody | None" = None
    fill: Annotated[float, Field(allow_inf_nan=True)] = 0
    groups: PositiveInt = 1
    index: NonNegativeInt = 0
    order: _Sizes = ()
    reverse: bool = False
    sequences: PositiveInt = 1
    size: _Size = 1
    start: _Size = 0
    state: NonNegativeInt = 0
    step: _Size = 1
    widths: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()
    windows: tuple[tuple[_Size, PositiveInt, PositiveInt, NonNegativeInt, PositiveInt, _Size], ...] = ()


class _StoredNode(Schema):
    op: str
    args: tuple[NonNegativeInt, ...]
    """The inputs are numbered first, then the nodes."""
    shape: _Shape
    dtype: DType | NarrowDType
    attrs: _Attributes


class _StoredBody(Schema):
    """The body of a loop, whose inputs are its first nodes."""

    nodes: Annotated[tuple[_StoredNode, ...], Field(max_length=MAX_NODES)]
    outputs: tuple[NonNegativeInt, ...]


class _StoredPrediction(Schema):
    format_version: int
    lengths: tuple[tuple[str, PositiveInt, PositiveInt, bool], ...] = ()
    inputs: tuple[Slot, ...]
    nodes: Annotated[tuple[_StoredNode, ...], Field(max_length=MAX_NODES)]
    outputs: Annotated[tuple[tuple[str, NonNegativeInt], ...], Field(min_length=1)]
    """Each output's name and number."""
    omits_prediction: bool = False


def store(
    trace: "Trace", features: Collection[str], outputs: Sequence[tuple[str, Value]], *, omits_prediction: bool = False
) -> dict[str, bytes]:
    """Return the bundle's files for the part of the `trace` that makes these named outputs from these features."""
    needed = dict.fromkeys(Graph((), tuple(value for _, value in outputs)).nodes())
    slots = zip(trace.graph.inputs, trace.inputs, strict=True)
    kept = {
        value: slot for value, slot in slots if value in needed or (slot.role == "feature" and slot.name in features)
    }
    nodes = [node for node in needed if node not in kept]
    numbers, constants = {value: number for number, value in enumerate([*kept, *nodes])}, Tensors()
    lengths = lengths_in(*{size for value in numbers for size in value.shape})
    document = {
        "format_version": FORMAT_VERSION,
        **({"lengths": lengths} if lengths else {}),
        "inputs": [slot.model_dump(exclude_defaults=True) for slot in kept.values()],
        "nodes": [_stored(node, numbers, constants) for node in nodes],
        "outputs": [(name, numbers[value]) for name, value in outputs],
        **({"omits_prediction": True} if omits_prediction else {}),
    }
    text = json.dumps(document, separators=(",", ":"), default=lambda number: number.item())
    return {PREDICTION: text.encode(), PREDICTION_CONSTANTS: tensors.encode(constants)}


def _stored(node: Value, numbers: Mapping[Value, int], constants: Tensors, prefix: str = "") -> dict[str, Any]:
    """Describe a node. A constant goes into `constants`, under its number and those of the loops around it."""
    attrs = {key: _plain(attr) for key, attr in node.attrs.items() if key not in ("data", "name")}
    if node.op == "constant":
        constants[f"{prefix}{numbers[node]}"] = node.attrs["data"]
    if body := attrs.get("body"):
        inner = {value: number for number, value in enumerate(dict.fromkeys([*body.inputs, *body.nodes()]))}
        nodes = [_stored(value, inner, constants, f"{prefix}{numbers[node]}.") for value in inner]
        attrs["body"] = {"nodes": nodes, "outputs": [inner[value] for value in body.outputs]}
    args = [numbers[arg] for arg in node.args]
    return {"op": node.op, "args": args, "shape": _plain(node.shape), "dtype": node.dtype, "attrs": attrs}


def _plain(attr: Any) -> Any:
    if is_free(attr):
        operations = {op: partial(lambda *parts: list(parts), op) for op in _ON_SIZES}
        return evaluate(attr, {each.name: each.name for each in lengths_in(attr)}, **operations)
    if isinstance(attr, tuple | Window):
        return [*map(_plain, attr if isinstance(attr, tuple) else vars(attr).values())]
    return str(attr) if isinstance(attr, float) and not math.isfinite(attr) else attr  # JSON has no infinity.


def load(bundle: Bundle) -> Prediction:
    if not bundle.manifest.engines:
        raise BundleError(
            f"{bundle.path} is of a model that does not compile, so it has no program; export its weights with "
            "--format pytorch"
        )
    if PREDICTION not in bundle.manifest.files:
        raise BundleError(
            f"{bundle.path} has no {PREDICTION}, since its model has no `forward` that runs on the features alone, or "
            "an earlier release made it; export its weights with --format pytorch"
        )
    with reading_json(bundle, PREDICTION, MAX_BYTES) as fields:
        if isinstance(fields, dict) and fields.get("format_version") == 1:  # That format had one output, with no name.
            fields |= {"format_version": 2, "outputs": [("prediction", fields.pop("output", None))]}
        if isinstance(fields, dict) and (version := fields.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"it has format {version!r:.20}, and this release reads {FORMAT_VERSION}")
        return _build(_StoredPrediction.model_validate(fields), bundle.read_tensors(PREDICTION_CONSTANTS))


def _build(document: _StoredPrediction, constants: Tensors) -> Prediction:
    lengths = {each[0]: Length(*each) for each in document.lengths}
    if any(not each.min <= each.max <= MAX_ELEMENTS for each in lengths.values()):
        raise ValueError("a free length has an impossible range")
    slots = {
        Value(
            "input", (), symbolic_shape(slot, lengths.values()), slot.dtype, {"name": f"{slot.role}.{slot.name}"}
        ): slot
        for slot in document.inputs
    }
    outputs = _Reader(lengths, constants).read(document.nodes, list(slots), [number for _, number in document.outputs])
    names = tuple(name for name, _ in document.outputs)
    return Prediction(Graph(tuple(slots), outputs), slots, names, document.omits_prediction)


@dataclass(frozen=True)
class _Reader:
    lengths: Mapping[str, Length]
    constants: Tensors

    def read(
        self, nodes: Sequence[_StoredNode], values: list[Value], outputs: Sequence[int], prefix: str = ""
    ) -> tuple[Value, ...]:
        """Add each of the `nodes` to the `values`, and return those that are numbered in `outputs`."""
        for number, node in enumerate(nodes, len(values)):
            if node.op not in OPERATIONS - {"quantized"} or (node.op == "input" and not prefix):
                raise ValueError(f"node {number} has the unknown operation {node.op!r:.40}")
            if any(arg >= number for arg in node.args):
                raise ValueError(f"node {number} reads a later one")
            args, shape = tuple(values[arg] for arg in node.args), tuple(map(self._size, node.shape))
            values.append(Value(node.op, args, shape, node.dtype, self._attributes(node, f"{prefix}{number}")))
        if any(output >= len(values) for output in outputs):
            raise ValueError("its output is not among its nodes")
        shortest = {name: each.min for name, each in self.lengths.items()}
        if any(size_at(value.size, 1, shortest) > MAX_ELEMENTS for value in values):
            raise ValueError(f"it has a tensor past the limit of {MAX_ELEMENTS:,} elements")
        return tuple(values[output] for output in outputs)

    def _size(self, stored: Any) -> int:
        match stored:
            case int():
                return stored
            case str() if stored in self.lengths:
                return self.lengths[stored].size
            case [str(op), a, b] if op in _ON_SIZES and (op != "floordiv" or b):
                size = _ON_SIZES[op](self._size(a), self._size(b))
                if len(terms_of(size)) <= MAX_TERMS:
                    return size
        raise ValueError(f"it has the unknown size {stored!r:.60}")

    def _attributes(self, node: _StoredNode, key: str) -> dict[str, Any]:
        if node.op == "input":
            return {"name": key}
        if node.op == "constant":
            data = self.constants.get(key)
            if data is None or (data.shape, data.dtype) != (node.shape, node.dtype):
                raise ValueError(f"a constant is not in {PREDICTION_CONSTANTS} as it is declared")
            return {"data": np.array(data)}
        attrs = node.attrs.model_dump(exclude_unset=True)
        attrs |= {name: self._size(attrs[name]) for name in attrs.keys() & {"size", "start", "step"}}
        if "windows" in attrs:
            attrs["windows"] = tuple(Window(*map(self._size, each)) for each in attrs["windows"])
        if body := node.attrs.body:
            values: list[Value] = []
            outputs = self.read(body.nodes, values, body.outputs, f"{key}.")
            attrs["body"] = Graph(tuple(each for each in values if each.op == "input"), outputs)
        return attrs
