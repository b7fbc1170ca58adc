"""Writing a lowered graph as an ONNX model, node for node."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from device_runtime.bundle.manifest import ANY
from device_runtime.specs import NarrowDType
from exporters import ir
from exporters.ir import Graph, Value, loops
from exporters.ir.batch import computed, is_batched, named_shape
from exporters.ir.graph import axis_of, topological_order
from exporters.ir.spatial import kernels
from exporters.ir.value import ELEMENTWISE

OPSET, IR_VERSION = 18, 8  # ONNX Runtime 1.14 and later.
_TYPES = {
    name: helper.np_dtype_to_tensor_dtype(np.dtype(name))
    for name in ("float32", "float64", "int64", "bool", *get_args(NarrowDType))
}
_PLAIN = {op: op.capitalize() for op in ELEMENTWISE - {"cast"}}
_PLAIN |= {"less_equal": "LessOrEqual", "matmul": "MatMul", "maximum": "Max", "minimum": "Min"}
_ALONG_AXIS = {"concat": "Concat", "gather": "GatherElements", "take": "Gather", "argmax": "ArgMax"}
_ALONG_AXIS |= {"softmax": "Softmax", "log_softmax": "LogSoftmax"}
_ON_SIZES = {"add": "Add", "mul": "Mul", "floordiv": "Div", "max": "Max"}


def write_model(graph: Graph) -> bytes:
    writer = _Writer(graph)
    inputs = [_signature(writer.name(value), value) for value in graph.inputs]
    writer.write_all()
    outputs = [
        _signature(writer.node("Identity", writer.name(value), output=f"output.{index}"), value)
        for index, value in enumerate(graph.outputs)
    ]
    body = helper.make_graph(writer.nodes, "step", inputs, outputs, writer.constants)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION, producer_name="edge-sdk")
    return model.SerializeToString()


def _signature(name: str, value: Value) -> ValueInfoProto:
    shape = [None if size == ANY else size for size in named_shape(value.shape)]
    return helper.make_tensor_value_info(name, _TYPES[value.dtype], shape)


def _absorbed_by(node: Value) -> Value | None:
    """Return the argument that fuses into one operator with `node`, as a product does with a sum."""
    for product, addend in (node.args, node.args[::-1]) if node.op == "add" else ():
        if product.op == "matmul" and product.rank == 2 and product.shape == node.shape:
            return product
        if product.op in ("conv", "conv_input_grad") and addend.size == addend.shape[1] == product.shape[1]:
            return product
    return None


class _Writer:
    """Collects ONNX nodes and constants. Asking for a value's `name` writes it, the first time."""

    def __init__(self, graph: Graph, outer: "_Writer | None" = None) -> None:
        """The writer of a loop's body leaves constants and sizes to the `outer` one, which writes them once."""
        self._graph, self._outer, self._sized = graph, outer, (*graph.inputs, *graph.measures())
        self._numbers = itertools.count()
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._names: dict[Any, str] = {}
        users = graph.users()
        self.fused = {arg for node in users if (arg := _absorbed_by(node)) and len(users[arg]) == 1}

    def write_all(self) -> None:
        # These go in order, so that `name` never recurses far. The rest are written on demand.
        for node in topological_order([*self._graph.measures(), *self._graph.outputs]):
            if node not in self.fused and node.op not in ("constant", "permute", "reshape"):
                self.name(node)

    def name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self._write(value)
        return self._names[value]

    def node(self, kind: str, *inputs: str, output: str | None = None, **attrs: Any) -> str:
        output = output or self.new_name()
        self.nodes.append(helper.make_node(kind, inputs, [output], **attrs))
        return output

    def new_name(self) -> str:
        return self._outer.new_name() if self._outer else f"t{next(self._numbers)}"

    def constant(self, data: Any, dtype: str = "int64") -> str:
        if self._outer:
            return self._outer.constant(data, dtype)
        array = np.asarray(data, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self._names:
            self._names[key] = f"c{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(array, self._names[key]))
        return self._names[key]

    def sizes(self, shape: Sequence[int]) -> str:
        """Write a vector of sizes, which is computed on each run if any of them depends on the batch."""
        if self._outer:
            return self._outer.sizes(shape)
        if not any(map(is_batched, shape)):
            return self.constant(shape)
        if (key := ("sizes", *shape)) not in self._names:
            parts = (self.sizes([size]) for size in shape)
            self._names[key] = self._size(*shape) if len(shape) == 1 else self.node("Concat", *parts, axis=0)
        return self._names[key]

    def _size(self, size: int) -> str:
        if place := axis_of(size, self._sized):
            return self.node("Shape", self.name(place[0]), start=place[1], end=place[1] + 1)
        operations = {op: partial(self.node, kind) for op, kind in _ON_SIZES.items()}
        return computed(size, lambda part: self.sizes([part]), **operations)

    def _scalar(self, size: int) -> str:
        return self.node("Squeeze", self.sizes([size])) if is_batched(size) else self.constant(size)

    def _reshape(self, name: str, shape: Sequence[int]) -> str:
        if sum(map(is_batched, shape)) > 1:
            return self.node("Reshape", name, self.sizes(shape))
        return self.node("Reshape", name, self.constant([-1 if is_batched(size) else size for size in shape]))

    def _windowed(self, value: Value, *args: str) -> str:
        windows = value.attrs["windows"]
        settings: dict[str, Any] = {
            "strides": [window.stride for window in windows],
            "dilations": [window.dilation for window in windows],
            "pads": [*(window.padding for window in windows), *(window.end_padding for window in windows)],
        }
        if value.op == "max_pool":
            return self.node("MaxPool", *args, kernel_shape=kernels(windows), **settings)
        kind = "Conv" if value.op == "conv" else "ConvTranspose"
        return self.node(kind, *args, group=value.attrs["groups"], **settings)

    def _write_pair(self, first: Value, second: Value) -> str:
        (addend,) = (arg for arg in second.args if arg is not first)
        if first.op == "matmul":
            return self._gemm(first, self.name(addend))
        return self._windowed(first, *map(self.name, first.args), self.name(ir.reshape(addend, [-1])))

    def _gemm(self, product: Value, *addend: str) -> str:
        a, b = product.args
        factors = (self.name(factor.args[0] if factor.op == "permute" else factor) for factor in (a, b))
        return self.node("Gemm", *factors, *addend, transA=int(a.op == "permute"), transB=int(b.op == "permute"))

    def _widen(self, value: Value, codes: str, scales: str, factors: str | None = None) -> str:
        """Write each group as a row of one `DequantizeLinear`, which is several times as quick as `Cast` and `Mul`."""
        count, zeros = value.args[-1].size, []
        if factors:
            low = self.node("BitwiseAnd", codes, self.constant(15, "uint8"))
            high = self.node("BitShift", codes, self.constant(4, "uint8"), direction="RIGHT")
            codes = self.node("Concat", low, high, axis=-1)
            scales = self.node("Mul", self.node("Cast", factors, to=TensorProto.FLOAT), scales)
            zeros = [self.node("Expand", self.constant(8, "uint8"), self.sizes([count]))]
        groups = self._reshape(codes, (count, value.shape[-1] // value.args[-1].shape[-1]))
        widened = self.node("DequantizeLinear", groups, self._reshape(scales, (count,)), *zeros, axis=0)
        return self._reshape(widened, value.shape)

    def _scan(self, loop: Value, *args: str) -> str:
        """Write a loop. Return a name which, with the index of a result after it, is that result's."""
        graph, name = loop.attrs["body"], self.new_name()
        writer, (state, slices, _) = _Writer(graph, self), loops.parts_of(loop, graph.inputs)
        own = [self.new_name() for _ in (*state, *slices)]
        writer._names |= zip(graph.inputs, (*own, *args[len(own) :]), strict=True)
        writer.write_all()
        unclaimed, outputs = {node.output[0] for node in writer.nodes}, []
        for value in graph.outputs:  # A node writes straight into a stack, but can fill only one.
            end = writer.name(value)
            outputs.append(_signature(end if end in unclaimed else writer.node("Identity", end), value))
            unclaimed.discard(end)
        body = helper.make_graph(writer.nodes, name, [*map(_signature, own, graph.inputs)], outputs)
        direction, stacks = [int(loop.attrs["reverse"])], len(outputs) - len(state)
        settings: dict[str, Any] = {"num_scan_inputs": len(slices), "scan_input_directions": direction * len(slices)}
        settings |= {"scan_output_directions": direction * stacks} if stacks else {}
        results = [f"{name}.{index}" for index in range(len(outputs))]
        self.nodes.append(helper.make_node("Scan", args[: len(own)], results, body=body, **settings))
        return name

    def _write(self, value: Value) -> str:
        if first := next((arg for arg in value.args if arg in self.fused), None):
            return self._write_pair(first, value)
        if value.op == "matmul" and value.rank == 2:
            return self._gemm(value)
        op, attrs, args = value.op, value.attrs, [self.name(arg) for arg in value.args]
        if op == "div" and value.dtype != "int64" and ir.constant_scalar(value.args[0]) == 1:
            # ONNX Runtime fuses `1 / x * y` into `y / x`, and then cannot load the model if `y` is also an output.
            return self.node("Reciprocal", args[1])
        if op in _PLAIN:
            return self.node(_PLAIN[op], *args)
        if op in _ALONG_AXIS:
            return self.node(_ALONG_AXIS[op], *args, axis=attrs["axis"])
        match op:
            case "input":
                return attrs["name"]
            case "constant":
                return self.constant(attrs["data"], value.dtype)
            case "quantized":
                levels = self.node("Cast", self.constant(attrs["levels"], "int8"), to=TensorProto.FLOAT)
                return self.node("Mul", levels, self.constant(attrs["scale"], "float32"))
            case "loop":
                return self._scan(value, *args)
            case "result":
                return f"{args[0]}.{attrs['index']}"
            case "count":
                return self._scalar(attrs["size"])
            case "arange":
                return self.node("Range", self.constant(0), self._scalar(value.size), self.constant(1))
            case "measure":
                return self.node("Range", self.constant(0), *args, self.constant(1))
            case "widen" if len(args) > 1:
                return self._widen(value, *args)
            case "cast" | "widen":
                return self.node("Cast", *args, to=_TYPES[value.dtype])
            case "reshape":
                return self._reshape(args[0], value.shape)
            case "permute":
                return self.node("Transpose", *args, perm=attrs["order"])
            case "expand":
                return self.node("Expand", *args, self.sizes(value.shape))
            case "narrow":
                axis, start, step = attrs["axis"], attrs["start"], attrs["step"]
                limits = (start, start + (value.shape[axis] - 1) * step + 1, axis, step)
                return self.node("Slice", *args, *(self.sizes([limit]) for limit in limits))
            case "pad":
                widths = self.constant(np.transpose(attrs["widths"]).ravel())
                return self.node("Pad", *args, widths, self.constant(attrs["fill"], value.dtype))
            case "sum" | "max" | "min":
                return self.node(f"Reduce{op.capitalize()}", *args, self.constant(attrs["axes"]))
            case "cumsum":
                return self.node("CumSum", *args, self.constant(attrs["axis"]))
            case "sort_order":
                inputs, name = [*args, self.sizes([value.shape[attrs["axis"]]])], self.new_name()
                self.nodes.append(helper.make_node("TopK", inputs, [f"{name}.0", name], axis=attrs["axis"], largest=0))
                return name
            case "conv" | "conv_input_grad" | "max_pool":
                return self._windowed(value, *args)
            case "clamp":
                return self.node("Clip", *args, *(self.constant(limit, "float32") for limit in attrs["limits"]))
            case "ramp":
                return self.node("HardSigmoid", *args, **attrs)
            case "space_to_depth":
                return self.node("SpaceToDepth", *args, blocksize=2)
            case "unpool":
                return self.node("MaxUnpool", *args, kernel_shape=[2, 2], strides=[2, 2])
            case "scatter":
                reduction = "add" if attrs["add"] else "none"
                return self.node("ScatterElements", *args, axis=attrs["axis"], reduction=reduction)
            case "add_rows":
                index = self.name(ir.unsqueeze(value.args[1], 1))
                return self.node("ScatterND", args[0], index, args[2], reduction="add")
        raise AssertionError(f"{op} was not lowered")
