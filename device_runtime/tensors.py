"""Named arrays: storing them, laying them out as one vector, and choosing among them by name.

Their only form on disk and on the wire is safetensors. Decoding and splitting give views, and joining makes one copy.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from device_runtime.errors import EdgeError, suggest
from device_runtime.mapping import in_chunks

Array = NDArray[Any]
Tensors = dict[str, Array]
_Tensor = TypeVar("_Tensor")

LOSS_PREFIX = "@loss."
"""How the names of a loss's own tensors begin. They are trained and stored with the model's, and are not exported."""

_DTYPES = {"F32": "<f4", "F64": "<f8", "F16": "<f2", "BOOL": "?"}
_DTYPES |= {"I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1"}
_LIBRARY_ORDER = "u8 i8 f8 f4 u4 i4 f2 u2 i2 i1 u1 b1".split()  # noqa: SIM905
_STORED = {
    code: (place, "BOOL" if code == "b1" else f"{code[0].upper()}{8 * int(code[1])}")
    for place, code in enumerate(_LIBRARY_ORDER)
}
"""For each of NumPy's codes, where tensors of that type come in a file, and the type's name there."""


class Deferred(NamedTuple):
    """A tensor that is made only when its turn comes to be written."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    make: Callable[[], Array]


def without_loss(state: Mapping[str, _Tensor]) -> dict[str, _Tensor]:
    """Return the model's own `state_dict`, without the tensors of its loss."""
    return {name: tensor for name, tensor in state.items() if not name.startswith(LOSS_PREFIX)}


def encode(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    """Return the very bytes that the safetensors library would write, with one copy where it makes three."""
    return b"".join(_parts(tensors, metadata))


def encode_in_parts(
    tensors: Mapping[str, Array | Deferred], metadata: dict[str, str] | None = None
) -> Iterator[memoryview]:
    """Yield what `encode` returns a chunk at a time, which copies nothing, and leaves no mapped tensor in memory."""
    for part in _parts(tensors, metadata):
        yield from in_chunks(part)


def encoded_size(tensors: Tensors) -> int:
    return len(next(_parts(tensors, None))) + size_in_bytes(tensors)


def _parts(tensors: Mapping[str, Array | Deferred], metadata: dict[str, str] | None) -> Iterator[bytes | memoryview]:
    """Yield the header, and then each tensor. The widest types come first, so that each tensor is aligned."""
    arrays = {name: each if isinstance(each, Deferred) else np.asarray(each) for name, each in tensors.items()}
    types = {name: _STORED[array.dtype.str[1:]] for name, array in arrays.items()}
    order = sorted(arrays, key=lambda name: (types[name][0], name))
    header: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for name in order:
        begin, end = end, end + math.prod(arrays[name].shape) * arrays[name].dtype.itemsize
        header[name] = {"dtype": types[name][1], "shape": arrays[name].shape, "data_offsets": (begin, end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for each in map(arrays.__getitem__, order):
        array = each.make() if isinstance(each, Deferred) else each
        yield array.astype(array.dtype.newbyteorder("<"), copy=False).ravel().view(np.uint8).data


def decode(content: bytes | memoryview) -> Tensors:
    """Return read-only views into `content`, which may be a memory map. The library's own reader would copy it.

    Raises ValueError if `content` is not safetensors.
    """
    content = memoryview(content).toreadonly()
    start = 8 + int.from_bytes(content[:8], "little")
    try:
        header = json.loads(bytes(content[8:start]))
        header.pop("__metadata__", None)
        return {name: _view(content[start:], **entry) for name, entry in header.items()}
    except (AttributeError, KeyError, OverflowError, TypeError, RecursionError) as error:
        raise ValueError(f"not a safetensors header ({error!r})") from error


def metadata(content: bytes | memoryview) -> dict[str, str]:
    """Return the metadata that `encode` was given. Call it only on content that `decode` has accepted."""
    found = json.loads(bytes(content[8 : 8 + int.from_bytes(content[:8], "little")])).get("__metadata__")
    return {key: text for key, text in found.items() if isinstance(text, str)} if isinstance(found, dict) else {}


def _view(body: memoryview, dtype: str, shape: list[int], data_offsets: list[int]) -> Array:
    begin, end = data_offsets
    if not 0 <= begin <= end <= len(body) or min(shape, default=0) < 0:
        raise ValueError("a tensor lies outside the file")
    return np.frombuffer(body[begin:end], _DTYPES[dtype], math.prod(shape)).reshape(shape)


def misfit(found: Tensors, expected: Tensors) -> str | None:
    """Say how a file's tensors differ from those `expected` in their names, types or shapes, if they do."""
    if strays := found.keys() ^ expected.keys():
        return f"it {'lacks' if min(strays) in expected else 'has an unknown tensor,'} {min(strays)!r:.80}"
    for name, array in expected.items():
        if (found[name].dtype, found[name].shape) != (array.dtype, array.shape):
            return f"{name!r} is {found[name].dtype} {list(found[name].shape)}, not {array.dtype} {list(array.shape)}"
    return None


def flatten(arrays: Iterable[Array], dtype: DTypeLike | None = None) -> Array:
    """Return a new vector of floats that holds the arrays end to end. No arrays make an empty vector."""
    return np.concatenate([np.empty(0, np.float32), *arrays], axis=None, dtype=dtype)


class VectorLayout:
    """The place of each named tensor in one vector. The tensors lie end to end, in the order of `shapes`."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = dict(shapes)
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, shape in shapes.items():
            start, self.size = self.size, self.size + math.prod(shape)
            self.spans[name] = slice(start, self.size)

    def join(self, tensors: Tensors, dtype: DTypeLike | None = None) -> Array:
        """Return a new vector of this layout's tensors. Any others in `tensors` are left out."""
        return flatten((tensors[name] for name in self.shapes), dtype)

    def split(self, vector: Array) -> Tensors:
        """Return each tensor as a view into `vector`."""
        return {name: vector[span].reshape(self.shapes[name]) for name, span in self.spans.items()}


def unflatten(vector: Array, like: Tensors) -> Tensors:
    """Return views into `vector` with the names and shapes of `like`. This undoes `flatten(like.values())`."""
    return VectorLayout({name: np.shape(tensor) for name, tensor in like.items()}).split(vector)


def is_finite(array: Array) -> bool:
    """Return whether an array of floats is free of NaN and infinity.

    Both carry into the sum of squares, which takes half as long as testing each value.
    """
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())  # Large values overflow it too.


def read_only(array: Array) -> Array:
    """Return a view that cannot be written to, so that a user's code cannot change what others go on to use."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def size_in_bytes(tensors: Tensors) -> int:
    return sum(array.nbytes for array in tensors.values())


def without_wrappers(name: str) -> str:
    """Return a `state_dict` name without what DataParallel and torch.compile add to it."""
    *layers, last = name.split(".")
    return ".".join([*(layer for layer in layers if layer not in ("module", "_orig_mod")), last])


def matched(glob: str, names: Collection[str]) -> set[str]:
    """Return the `state_dict` names that `glob` matches, or else those that it would match but for wrappers.

    A layer's name matches every tensor in the layer.
    """

    def fits(name: str) -> bool:
        return fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")

    return set(filter(fits, names)) or {name for name in names if fits(without_wrappers(name))}


def matching(
    globs: Iterable[str], names: Collection[str], key: str, error: type[EdgeError], noun: str = "tensor"
) -> set[str]:
    """Return the names that any of `globs` matches, or raise `error` for a glob that matches none."""
    chosen: set[str] = set()
    for glob in globs:
        if not (found := matched(glob, names)):
            layers = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
            raise error(f"{key}: {glob!r} matches no {noun}; {suggest(glob.strip('.*'), layers)}")
        chosen |= found
    return chosen
