"""Making a job's signed inference graph: the ONNX model that `export` writes, with holes where the weights go.

The weights stay inputs while the back end writes the model, so nothing of their values can be folded into it. Each then
becomes an initializer whose bytes are left out, and ONNX Runtime does the folding when it loads the finished model.
"""

import io
from collections.abc import Collection, Sequence

import numpy as np
import onnx
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime import tensors
from device_runtime.bundle.archive import FROZEN, Bundle
from device_runtime.bundle.inference_graph import GraphHeader, Hole, InferenceGraph, sign_graph
from device_runtime.bundle.manifest import Slot
from device_runtime.bundle.signers import Signers, fingerprint
from device_runtime.engines.onnx import OnnxSession
from device_runtime.specs import Part, Weight
from device_runtime.tensors import Tensors
from exporters.backends.onnx import emit, graphs_in
from exporters.errors import CompileError
from exporters.formats import programs
from exporters.formats.folding import WeightedGraph
from exporters.formats.programs import CheckedPrediction
from exporters.formats.transforms import Transforms
from exporters.ir import Graph, Value

_LENGTH_DELIMITED = 2  # The wire type of bytes and messages in a protocol buffer.


def as_inference_graph(bundle: Bundle, transforms: Transforms, key: Ed25519PrivateKey) -> bytes:
    """Return the signed file, once the models that a device would make of it have predicted as PyTorch does."""
    manifest, reference = bundle.manifest, CheckedPrediction(bundle, transforms)
    prediction = reference.prediction
    parts = {part.name: part for spec in manifest.weights for part in spec.parts}
    given = prediction.inputs("feature") | prediction.inputs("random")
    read = {value: slot.name for value, slot in prediction.inputs("weight").items()}
    supplied = {value: parts[name] for value, name in read.items() if name not in bundle.local}
    local = {value: bundle.local[name] for value, name in read.items() if name in bundle.local}
    graph = WeightedGraph(Graph((*given, *supplied), prediction.graph.outputs), local).bound().rewrite({"sub": _as_sum})
    if programs.stored_bytes(graph) + sum(part.nbytes for part in supplied.values()) > programs.MAX_WEIGHT_BYTES:
        raise CompileError("the weights are past the 2 GB that one ONNX model holds; deliver an export with --int8")

    bound, sizes = programs.batch_sizes(graph, manifest, "onnx", None)
    inputs, outputs = programs.signature_of(given.values(), prediction)
    program = programs.name_onnx(emit(graph, bound), inputs, outputs, manifest, {})
    template, holes = _with_holes(program, list(supplied.values()), bundle.frozen.keys())
    header = GraphHeader(
        name=manifest.name,
        bundle=bundle.signed_digest,
        frozen=manifest.files[FROZEN],
        inputs=tuple(inputs),
        output=outputs[0],
        further_outputs=tuple(outputs[1:]),
        classes=manifest.classes,
        encodings=manifest.encodings,
        weights=tuple(_slot_of(spec) for spec in manifest.weights if spec.is_downloaded),
        holes=holes,
        size=len(template) + sum(parts[hole.name].nbytes for hole in holes),
    )
    content = sign_graph(header, template, key)

    signed = InferenceGraph(content, Signers(fingerprint(key.public_key().public_bytes_raw())))
    for version in (bundle.starting_weights, _moved(bundle.starting_weights)):
        model, weights = io.BytesIO(), reference.weights(bundle.completed(version))
        signed.write(model, tensors.encode(version), bundle.read(FROZEN))
        session = OnnxSession(model.getvalue())
        for rows, batch in reference.batches(sizes):
            answers = session.run([batch[value] for value in given])
            if fault := programs.fault_against(prediction.graph, weights | batch, rows, answers):
                raise CompileError(
                    f"the inference graph does not predict as PyTorch does: {fault}; deliver an export of the run"
                )
    return content


def _as_sum(difference: Value) -> Value | None:
    """Add the negative of a BatchNorm's mean. ONNX Runtime folds a sum into the convolution before it, but no `Sub`."""
    x, mean = difference.args
    return x + -mean if x.is_batched and not mean.is_batched else None


def _with_holes(program: bytes, supplied: Sequence[Part], frozen: Collection[str]) -> tuple[bytes, tuple[Hole, ...]]:
    """Turn the model's last inputs, which are the `supplied` weights, into initializers that lack their bytes.

    A message's fields may come in any order. So the graph goes last in the model, these initializers last in the
    graph, and the bytes last in each of them.
    """
    model = onnx.load_model_from_string(program)
    graph, first = model.graph, len(model.graph.input) - len(supplied)
    read = {name for each in graphs_in(graph) for node in each.node for name in node.input}
    openings: dict[Part, bytes] = {}
    for end, spec in zip(graph.input[first:], supplied, strict=True):
        if end.name in read:
            tensor = onnx.TensorProto(name=end.name, dims=spec.shape, data_type=end.type.tensor_type.elem_type)
            fields = tensor.SerializeToString() + _opening(onnx.TensorProto, "raw_data", spec.nbytes)
            openings[spec] = _opening(onnx.GraphProto, "initializer", len(fields) + spec.nbytes) + fields
    del graph.input[first:]
    body = graph.SerializeToString()
    model.ClearField("graph")
    length = len(body) + sum(len(opening) + spec.nbytes for spec, opening in openings.items())
    template, holes = bytearray(model.SerializeToString() + _opening(onnx.ModelProto, "graph", length) + body), []
    for spec, opening in openings.items():
        template += opening
        holes.append(Hole(offset=len(template), file="frozen" if spec.name in frozen else "weights", name=spec.name))
    return bytes(template), tuple(holes)


def _opening(message: type[onnx.ModelProto | onnx.GraphProto | onnx.TensorProto], field: str, length: int) -> bytes:
    """Return what comes before the `length` bytes of a message's field: its tag, and that length."""
    return _varint(message.DESCRIPTOR.fields_by_name[field].number << 3 | _LENGTH_DELIMITED) + _varint(length)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _slot_of(spec: Weight) -> Slot:
    return Slot(role="weight", name=spec.name, shape=spec.shape, dtype=spec.dtype)


def _moved(weights: Tensors) -> Tensors:
    """Return other weights that the model can still take: each float a little nearer to zero, and no longer at it."""
    random, moved = np.random.default_rng(0), dict(weights)
    for name, array in weights.items():
        if array.dtype == np.float32:
            draws = random.random(array.shape, np.float32)
            moved[name] = np.where(array == 0, draws / 100, array * (1 - draws / 4))
    return moved
