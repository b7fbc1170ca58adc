"""The stock ONNX Runtime."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import onnxruntime

from device_runtime.errors import BundleError
from device_runtime.tensors import Array

# The package turns telemetry off altogether. If an app imported ONNX Runtime before it, this is all that can be done.
onnxruntime.disable_telemetry_events()

RUNTIME = f"ONNX Runtime {onnxruntime.__version__}"

_FILE_KEY = re.compile(rb"[\x00\x08]location")
"""The key by which an ONNX tensor names a file for the runtime to read, after the last byte of its length."""

PURE_OPERATORS = frozenset(
    """Abs Add And ArgMax BitShift BitwiseAnd Cast Ceil Clip Concat Conv ConvTranspose Cos CumSum DequantizeLinear Div
    Equal Erf Exp Expand Floor Gather
    GatherElements Gemm HardSigmoid Identity Less LessOrEqual Log LogSoftmax MatMul Max MaxPool MaxUnpool Min Mul Neg
    Not Or Pad Pow Range Reciprocal ReduceMax ReduceMin ReduceSum Relu Reshape Round Scan ScatterElements ScatterND
    Shape Sigmoid Sign Sin Slice Softmax SpaceToDepth Sqrt Squeeze Sub Tanh TopK Transpose
    Where""".split()  # noqa: SIM905
)
"""Every operator that the packager writes. None keeps state. The body of a `Scan` is held to the same list."""

_GRAPH, _FUNCTIONS, _NODE, _OPERATOR, _DOMAIN = 7, 25, 1, 4, 7  # These are field numbers in onnx.proto.
_ATTRIBUTE, _BODY, _BODIES = 5, 6, 11
_MAX_NESTING = 4


class OnnxSession:
    def __init__(self, program: bytes, threads: int = 1, *, is_frugal: bool = False) -> None:
        if _FILE_KEY.search(program):
            raise BundleError("a program of the job would read a file of this device's; package the job again")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # It would drain a battery.
        options.log_severity_level = 4  # Faults reach the caller as exceptions.
        options.add_session_config_entry("session.load_model_format", "ONNX")  # It would otherwise guess the format.
        if is_frugal:
            _share_an_arena()
            options.add_session_config_entry("session.use_env_allocators", "1")
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        self._session = onnxruntime.InferenceSession(program, options, providers=["CPUExecutionProvider"])
        self._inputs = [spec.name for spec in self._session.get_inputs()]
        self._outputs = [spec.name for spec in self._session.get_outputs()]

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self._session.run(self._outputs, dict(zip(self._inputs, inputs, strict=True)))


load = OnnxSession


@cache
def _share_an_arena() -> None:
    """Make the one pool in which frugal sessions work. With none, `malloc` fragments, and they take twice as much."""
    kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    with suppress(RuntimeError):  # An app has registered one of its own, which serves as well.
        onnxruntime.create_and_register_allocator(
            onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory), onnxruntime.OrtArenaCfg({"max_mem": 0})
        )


def load_forgetful(program: bytes, threads: int = 1, *, is_frugal: bool = False) -> OnnxSession:
    _check_pure(program)
    return OnnxSession(program, threads, is_frugal=is_frugal)


def _check_pure(program: bytes) -> None:
    """Refuse a program that is not a pure function. Its own bytes are read, since the manifest is only the host's word.

    A random operator keeps its generator between runs, and under an `If` one example could advance it for the next.
    """
    if unknown := set(_operators(program)) - PURE_OPERATORS:
        raise BundleError(
            f"the gradient program uses {min(unknown)!r:.60}, through which one example might reach another's "
            "gradient; DP-SGD runs only the operators that this release's packager writes"
        )


def _operators(model: bytes) -> Iterator[str]:
    """Yield all that a model calls. A runtime merges a field that is repeated, or takes the last, so all are read."""
    yield from ("a function" for _ in _fields(model, _FUNCTIONS))
    graphs = _fields(model, _GRAPH)
    for _ in range(_MAX_NESTING):
        nodes = [node for graph in graphs for node in _fields(graph, _NODE)]
        for node in nodes:
            yield from (f"the domain {name.decode('latin-1')}" for name in _fields(node, _DOMAIN) if name)
            yield from (name.decode("latin-1") for name in _fields(node, _OPERATOR))
        attributes = [attribute for node in nodes for attribute in _fields(node, _ATTRIBUTE)]
        graphs = [graph for each in attributes for graph in (*_fields(each, _BODY), *_fields(each, _BODIES))]
    yield from ("loops nested too deeply" for _ in graphs)


def _fields(message: bytes, number: int) -> list[bytes]:
    """Return the strings or messages under a field's number. This needs no schema, which is in the `onnx` package."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    try:
        fields: Any = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        raise BundleError("the gradient program is not an ONNX model; package the job again") from None
    return [field.data for field in fields if field.field_number == number and isinstance(field.data, bytes)]
