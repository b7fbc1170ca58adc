"""Compressing updates and weights for the network: a job's `compression` section, three encodings, and the codec.

An encoding turns one float32 vector into a few arrays. The manifest fixes every array's name, type and size, so nothing
that a payload says can decide how much memory it takes to read.
"""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from pydantic import Field, model_validator

from device_runtime.randomness import Randomness
from device_runtime.rows import Rows, indices_key, rows_of
from device_runtime.schema import Amount, Schema
from device_runtime.specs import Weight
from device_runtime.tensors import Array, Tensors, VectorLayout

if TYPE_CHECKING:
    from device_runtime.bundle.manifest import Manifest

Upload = Literal["float16", "int8", "top_k"]
DEFAULT_FRACTION = 0.05


class Compression(Schema):
    upload: Upload | None = None
    """How a device encodes its update: at half precision, in 8 bits, or only its largest values."""
    fraction: Annotated[Amount, Field(le=1)] | None = None
    """For `top_k`, the share of the values that is sent. By default 0.05."""
    download: Literal["float16"] | None = None
    """How the host encodes the weights that it sends. Its own stay float32."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_fraction(cls, keys: Any) -> Any:
        """Write the default fraction into the section, so that it is signed and no device needs to know it."""
        lacks_it = isinstance(keys, Mapping) and keys.get("upload") == "top_k" and keys.get("fraction") is None
        return {**keys, "fraction": DEFAULT_FRACTION} if lacks_it else keys

    @model_validator(mode="after")
    def _has_only_its_own_keys(self) -> Self:
        if self.fraction and self.upload != "top_k":
            raise ValueError("fraction belongs to upload top_k; remove it or change the upload")
        return self


def unless_empty(compression: Compression | None) -> Compression | None:
    """Return the section, or None if it compresses nothing."""
    return compression if compression and (compression.upload or compression.download) else None


# The names of the encoded arrays. They cannot clash with a buffer's, since no name in a `state_dict` begins with a dot.
VALUES, SCALES, LOWS, HIGHS = ".values", ".scales", ".lows", ".highs"

_LARGEST = 2.0**15 - 16  # The last float16 below 2¹⁵. Rounding up to that power could overflow even float32.
_LEAST_PEAK = 2.0**-112  # Below this a float16's scale would be subnormal, which some processors read as zero.
_STEPS = 127  # An int8 has this many steps on either side of zero.


class Malformed(ValueError):
    """A payload is not what the job's encoding makes. The text follows a subject such as "its update"."""


class Part(NamedTuple):
    """The type and shape of one array of a payload."""

    dtype: str
    shape: tuple[int, ...]


class Encoding(Protocol):
    @property
    def parts(self) -> Mapping[str, Part]: ...

    def encode(self, vector: Array, randomness: Randomness) -> Tensors:
        """Encode a vector of finite values."""

    def decode(self, parts: Tensors) -> Array:
        """Decode arrays that have the types and shapes of `self.parts`, or raise Malformed."""


def _peak(values: Array) -> float:
    return float(max(values.max(initial=0), -values.min(initial=0)))


class _Scaled:
    """An encoding in which each tensor's values are small numbers of one `dtype`, times a scale."""

    dtype: str

    def __init__(self, layout: VectorLayout) -> None:
        self._spans = layout.spans.values()
        self.parts = {VALUES: Part(self.dtype, (layout.size,)), SCALES: Part("float32", (len(self._spans),))}

    def decode(self, parts: Tensors) -> Array:
        if not ((parts[SCALES] > 0) & (parts[SCALES] < np.inf)).all():
            raise Malformed("has a scale that is not a positive number")
        with np.errstate(all="ignore"):  # Whoever reads the vector checks that it is finite.
            vector = parts[VALUES].astype(np.float32)
            for span, scale in zip(self._spans, parts[SCALES], strict=True):
                vector[span] *= scale
        return vector


class Float16(_Scaled):
    """Half precision, with a scale for each tensor.

    Bare float16 ends at 65,504 and begins to lose digits at 0.00006, and updates pass both. The scale is a power of
    two, so it moves that window to where the tensor's values are and adds no rounding of its own.
    """

    dtype = "float16"

    def encode(self, vector: Array, randomness: Randomness) -> Tensors:
        values, scales = np.empty(vector.size, np.float16), np.empty(len(self._spans), np.float32)
        for index, span in enumerate(self._spans):
            _, exponent = math.frexp(max(_peak(vector[span]), _LEAST_PEAK))
            scales[index] = 2.0 ** (exponent - 15)
            values[span] = np.clip(vector[span] / scales[index], -_LARGEST, _LARGEST)
        return {VALUES: values, SCALES: scales}


class Int8(_Scaled):
    """Stochastic rounding to 8 bits, with a scale for each tensor (QSGD under the maximum norm; Alistarh et al., 2017).

    A value is rounded up with a probability equal to its distance from the step below. So it is right on average, and a
    mean of many updates is finer than any one of them.
    """

    dtype = "int8"

    def encode(self, vector: Array, randomness: Randomness) -> Tensors:
        scales = np.array([max(_peak(vector[span]) / _STEPS, 2.0**-126) for span in self._spans], np.float32)
        steps = randomness.generator("rounding").random(vector.size, np.float32)
        for span, scale in zip(self._spans, scales, strict=True):
            steps[span] += vector[span] / scale
        np.clip(np.floor(steps, out=steps), -_STEPS, _STEPS, out=steps)
        return {VALUES: steps.astype(np.int8), SCALES: scales}


class TopKSparse:
    """The k values of greatest magnitude in the whole update, and their indices (Aji and Heafield, 2017).

    Plain indices would outweigh the values, so they are in the Elias-Fano code: the low byte of each as it is, and the
    rest in unary, as bit `(index >> 8) + rank` of a bitmap. That is about 9 bits an index, and always the same length.
    """

    def __init__(self, size: int, fraction: float) -> None:
        self._size, self._k = size, min(max(math.floor(fraction * size + 0.5), 1), size)
        self._bits = self._k + (size >> 8)
        self._values = Float16(VectorLayout({VALUES: (self._k,)}))
        self.parts = self._values.parts | {
            LOWS: Part("uint8", (self._k,)),
            HIGHS: Part("uint8", (math.ceil(self._bits / 8),)),
        }

    def encode(self, vector: Array, randomness: Randomness) -> Tensors:
        indices = self._largest(np.abs(vector))
        bitmap = np.zeros(self._bits, bool)
        bitmap[(indices >> 8) + np.arange(self._k)] = True
        places = {LOWS: (indices & 255).astype(np.uint8), HIGHS: np.packbits(bitmap, bitorder="little")}
        return self._values.encode(vector[indices], randomness) | places

    def decode(self, parts: Tensors) -> Array:
        indices, values = self.indices(parts), self._values.decode(parts)
        vector = np.zeros(self._size, np.float32)
        vector[indices] = values
        return vector

    def indices(self, parts: Tensors) -> Array:
        ones = np.flatnonzero(np.unpackbits(parts[HIGHS], bitorder="little"))
        if ones.size != self._k:
            raise Malformed(f"has {ones.size:,} indices for its {self._k:,} values")
        indices = (ones - np.arange(self._k)) << 8 | parts[LOWS]
        if (np.diff(indices, append=self._size) <= 0).any():
            raise Malformed(f"has indices that repeat, are out of order, or pass the model's {self._size:,} values")
        return indices

    def _largest(self, magnitudes: Array) -> Array:
        """Return the k largest magnitudes' indices, in order. A tie goes to the earlier, so all machines agree."""
        least = np.sort(magnitudes)[self._size - self._k :][:1]
        is_chosen = magnitudes > least
        is_chosen[np.flatnonzero(magnitudes == least)[: self._k - np.count_nonzero(is_chosen)]] = True
        return np.flatnonzero(is_chosen)


class Codec:
    """Turns a model's tensors into the payload that travels in one direction, and back.

    The shared weights are encoded as one vector. Buffers travel as they are: they are few, and a rounding error that is
    small beside one channel's variance can be all of another's. With no encoding, every tensor passes through unread.

    An update's tables are not rounded either. They travel `by_row`, or whole if that is no larger.
    """

    def __init__(
        self, weights: Iterable[Weight], kind: Upload | None, fraction: float | None = None, *, by_row: bool = False
    ) -> None:
        specs = list(weights)
        self._kind, self._tables = kind, {spec.name: spec.shape for spec in specs if by_row and spec.by_row}
        encoded = (spec for spec in specs if kind and spec.kind == "shared" and spec.name not in self._tables)
        self.layout = VectorLayout({spec.name: spec.shape for spec in encoded})
        self._plain = {spec.name: Part(spec.dtype, spec.shape) for spec in specs if spec.name not in self.layout.shapes}
        self.encoding = _encoding(kind, self.layout, fraction) if self.layout.size or not self._tables else None
        self.parts = {**self._plain, **(self.encoding.parts if self.encoding else {})}
        self.elements = sum(math.prod(spec.shape) for spec in specs)
        self.payload_bytes = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in self.parts.values())
        """The size of a payload whose tables are whole, which is the most that one can have."""

    @classmethod
    def of_uploads(cls, manifest: "Manifest") -> Self:
        weights, asked = manifest.uploads, manifest.compression
        return cls(weights, asked.upload if asked else None, asked.fraction if asked else None, by_row=True)

    @classmethod
    def of_downloads(cls, manifest: "Manifest") -> Self:
        weights, asked = (spec for spec in manifest.weights if spec.is_downloaded), manifest.compression
        return cls(weights, asked.download if asked else None)

    def bytes_of(self, update: Tensors) -> int:
        """Return the size of the payload of an update whose tables are by row."""
        wholes = ((4 * math.prod(shape), rows_of(update, name)) for name, shape in self._tables.items())
        return self.payload_bytes - sum(max(whole - rows.nbytes, 0) for whole, rows in wholes if rows)

    def encode(self, tensors: Tensors, randomness: Randomness | None = None) -> Tensors:
        if not self.encoding and not self._tables:
            return tensors
        payload = {name: tensors[name] for name in self._plain}
        for name, shape in self._tables.items():
            rows = rows_of(tensors, name) or Rows.of(tensors[name])
            payload |= rows.named(name) if rows.nbytes < 4 * math.prod(shape) else {name: rows.whole(shape)}
        if not self.encoding:
            return payload
        return self.encoding.encode(self.layout.join(tensors), randomness or Randomness()) | payload

    def decode(self, payload: Tensors) -> Tensors:
        """Return the payload's tensors, or raise Malformed. The caller must check the values, and any table's rows."""
        if not self.encoding:
            return payload
        self._check(payload)
        plain = {name: array for name, array in payload.items() if name not in self.encoding.parts}
        return self.layout.split(self.encoding.decode(payload)) | plain

    def _check(self, payload: Tensors) -> None:
        if missing := self.parts.keys() - payload.keys():
            raise Malformed(f"lacks {min(missing)!r}, which this job's {self._kind} encoding has")
        if strays := payload.keys() - self.parts.keys() - set(map(indices_key, self._tables)):
            raise Malformed(f"has {min(strays)!r:.80}, which is no part of this job's {self._kind} encoding")
        for name, (dtype, shape) in self.parts.items():
            if name not in self._tables and ((part := payload[name]).dtype != dtype or part.shape != shape):
                raise Malformed(f"has {name!r} as {part.dtype} {list(part.shape)}, not {dtype} {list(shape)}")


def _encoding(kind: Upload | None, layout: VectorLayout, fraction: float | None) -> Encoding | None:
    match kind:
        case "float16":
            return Float16(layout)
        case "int8":
            return Int8(layout)
        case "top_k":
            assert fraction
            return TopKSparse(layout.size, fraction)
    return None
