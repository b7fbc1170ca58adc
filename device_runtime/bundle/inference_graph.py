"""A job's signed inference graph: the bytes of its ONNX model, with holes where the weights go.

The file is a title line, a line of JSON, the signature of those two lines, and then the *template*, which is the model
without the holes' bytes. Every length in the model is part of the template, so whoever supplies the weights chooses
values and nothing else, and a device needs no ONNX library to put them in.
"""

import hashlib
import json
import mmap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import Field, NonNegativeInt, ValidationError

from device_runtime import tensors
from device_runtime.bundle.manifest import Slot
from device_runtime.bundle.signers import Signers, fingerprint
from device_runtime.columns import Encoding
from device_runtime.errors import BundleError
from device_runtime.files import open_file
from device_runtime.schema import Digest, Schema, explain
from device_runtime.tensors import Tensors

FORMAT_VERSION = 1
TITLE = b"edge-sdk inference graph\n"
"""How the signed text begins. No manifest or succession begins so, and thus no signature passes for another kind."""
MAX_HEADER_BYTES = 16 << 20
MAX_MODEL_BYTES = 2**31 - 1
"""An ONNX file is one protocol buffer, which ends at 2 GiB."""

_SIGNATURE_BYTES = 64

FileContent = bytes | memoryview | Path
"""A file's bytes, or a path from which to map them."""


class Hole(Schema):
    """A place in the template before which one tensor's bytes go."""

    offset: NonNegativeInt
    file: Literal["weights", "frozen"]
    name: str


class GraphHeader(Schema):
    format_version: int = FORMAT_VERSION
    name: str
    bundle: Digest
    """The hash of the manifest of the bundle that the graph was made for."""
    frozen: Digest
    """The hash of that bundle's `frozen.safetensors`."""
    inputs: tuple[Slot, ...]
    output: Slot
    """The model's first output, which is its prediction if it has one."""
    further_outputs: tuple[Slot, ...] = Field((), exclude_if=lambda slots: not slots)
    classes: tuple[str, ...] | None
    encodings: dict[str, Encoding] = Field({}, exclude_if=lambda encodings: not encodings)
    """How raw records become the inputs. The model's metadata says the same, but not every runtime reads that."""
    weights: tuple[Slot, ...]
    """Every tensor of a version. One that no prediction reads has no hole."""
    holes: tuple[Hole, ...]
    size: Annotated[int, Field(ge=0, le=MAX_MODEL_BYTES)]
    """The bytes in the model, once its holes are filled."""
    signer: str = ""
    """The Ed25519 public key, in hex."""
    template: str = ""
    """The hash of the template."""


def sign_graph(header: GraphHeader, template: bytes, key: Ed25519PrivateKey) -> bytes:
    """Hash the `template` into the header, sign that, and return the whole file."""
    sealed = header.replace(signer=key.public_key().public_bytes_raw().hex(), template=_sha256(template))
    text = TITLE + sealed.model_dump_json().encode() + b"\n"
    return text + key.sign(text) + template


class InferenceGraph:
    """A verified inference graph, which makes a stand-alone ONNX model of any version of its job's weights."""

    def __init__(self, content: FileContent, signers: Signers) -> None:
        self._origin = str(content) if isinstance(content, Path) else "the inference graph"
        whole = _view_of(content)
        start = bytes(whole[:MAX_HEADER_BYTES])
        if not start.startswith(TITLE) or not (end := start.find(b"\n", len(TITLE)) + 1):
            raise self._damaged(f"it does not begin with a header of at most {MAX_HEADER_BYTES >> 20} MiB")
        self._header = header = self._verify_header(start[:end], bytes(whole[end : end + _SIGNATURE_BYTES]), signers)
        self._template = whole[end + _SIGNATURE_BYTES :]
        if _sha256(self._template) != header.template:
            raise self._damaged("its template does not match its hash")
        if any(a > b for a, b in pairwise([*(hole.offset for hole in header.holes), len(self._template)])):
            raise self._damaged("its holes are not in order within its template")

        self.signer = fingerprint(bytes.fromhex(header.signer))
        """The fingerprint of the key that signed the graph."""
        self.signed_digest = _sha256(start[:end])
        """The hash of the signed text, by which a succession of keys vouches for the graph."""
        self.bundle_digest = header.bundle
        """The `signed_digest` of the bundle that the graph was made for."""
        self.frozen_sha256 = header.frozen
        self.name, self.size = header.name, header.size
        self.inputs, self.output, self.classes = header.inputs, header.output, header.classes

    def write(self, file: BinaryIO, weights: FileContent, frozen: FileContent) -> None:
        """Write the model, given the safetensors files of a version and of the frozen tensors.

        Unless both belong to the graph, this raises BundleError before it has written anything.
        """
        parts = list(self._parts({"weights": self._checked_weights(weights), "frozen": self._checked_frozen(frozen)}))
        if sum(part.nbytes for part in parts) != self.size:
            raise self._damaged("its tensors do not fill its holes")
        for part in parts:
            file.write(part)

    def _parts(self, files: dict[str, Tensors]) -> Iterator[memoryview]:
        done = 0
        for hole in self._header.holes:
            if hole.name not in files[hole.file]:
                raise self._damaged(f"it has a hole for the unknown tensor {hole.name!r:.80}")
            yield self._template[done : hole.offset]
            yield files[hole.file][hole.name].reshape(-1).view(np.uint8).data
            done = hole.offset
        yield self._template[done:]

    def _checked_weights(self, content: FileContent) -> Tensors:
        found = self._decoded(_view_of(content), "weights")
        slots = self._header.weights
        expected = {slot.name: np.broadcast_to(np.zeros((), slot.dtype), slot.shape_for(0)) for slot in slots}
        if fault := tensors.misfit(found, expected):
            raise self._refused("weights", fault)
        for name, array in found.items():
            if array.dtype == np.float32 and not tensors.is_finite(array):
                raise self._refused("weights", f"{name!r} holds NaN or infinity")
            if array.dtype == np.bool_ and array.view(np.uint8).max(initial=0) > 1:
                raise self._refused("weights", f"{name!r} holds a boolean that is neither 0 nor 1")
        return found

    def _checked_frozen(self, content: FileContent) -> Tensors:
        if _sha256(view := _view_of(content)) != self.frozen_sha256:
            raise self._refused("frozen tensors", "it does not match the signed hash")
        return self._decoded(view, "frozen tensors")

    def _decoded(self, content: memoryview, what: str) -> Tensors:
        try:
            return tensors.decode(content)
        except ValueError as error:
            raise self._refused(what, "it is truncated, or is not safetensors") from error

    def _verify_header(self, text: bytes, signature: bytes, signers: Signers) -> GraphHeader:
        try:
            fields = json.loads(text[len(TITLE) :])
            key = bytes.fromhex(fields["signer"])
            Ed25519PublicKey.from_public_bytes(key).verify(signature, text)
        except (InvalidSignature, KeyError, RecursionError, TypeError, ValueError) as error:
            raise self._damaged("its signature does not match its header") from error
        if not signers.accept(key, text):
            problem = f"was not signed by the expected key, {signers.current}"
            raise BundleError(f"{self._origin} {problem}; get it from its publisher")
        if (version := fields.get("format_version")) != FORMAT_VERSION:
            problem = f"has format {version!r:.20}, and this release reads {FORMAT_VERSION}"
            raise BundleError(f"{self._origin} {problem}; upgrade it")
        try:
            return GraphHeader.model_validate(fields)
        except ValidationError as error:
            raise BundleError(f"{self._origin} needs a newer release: in its header, {explain(error)}") from error

    def _damaged(self, reason: str) -> BundleError:
        return BundleError(f"{self._origin} is truncated or altered: {reason}; fetch a fresh copy")

    def _refused(self, what: str, fault: str) -> BundleError:
        return BundleError(f"the file of {what} is not for the model {self.name!r:.80}: {fault}; fetch a fresh copy")


def _view_of(content: FileContent) -> memoryview:
    if not isinstance(content, Path):
        return memoryview(content)
    with open_file(content, BundleError) as file:  # An empty file cannot be mapped.
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b"")


def _sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()
