"""One example as a store holds it: checked, and packed so that many of one layout unpack at once.

Only what could suit no job is refused here. Whether an example suits a given job is decided in `stored.py`.
"""

import json
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple, Self

import numpy as np

from device_runtime.errors import DataError
from device_runtime.tensors import Array

MAX_EXAMPLE_MEBIBYTES = 16
MAX_FIELDS = 4096
MAX_NAME_LENGTH = 200
MAX_AXES = 16

_MAX_BYTES = MAX_EXAMPLE_MEBIBYTES * 2**20
_TEXT = "text"
_TOO_LARGE = f"takes the example past {MAX_EXAMPLE_MEBIBYTES} MiB, which is the limit; store less"


class PackedExample(NamedTuple):
    added: float
    """When it was added, in seconds since 1970."""
    layout: bytes
    """A JSON list with each field's name, its NumPy type or `text`, and its shape, in the order of the names."""
    numbers: bytes
    """The numeric fields' values, one field after another, little-endian and row-major."""
    texts: bytes
    """A JSON object with the text fields' values, each as a flat list."""

    @classmethod
    def of(cls, example: Mapping[str, Any], added: float) -> Self:
        """Pack an example, or raise a DataError that names the field at fault."""
        _check_names(example)
        layout, numbers, texts, size = [], [], {}, 0
        for name in sorted(example):
            try:
                values = _plain(example[name])
                if values.dtype.kind == "T":
                    layout.append((name, _TEXT, values.shape))
                    texts[name] = values.ravel().tolist()
                    size += sum(len(text.encode()) + 1 for text in texts[name])
                else:
                    values = values.astype(values.dtype.newbyteorder("<"), copy=False)
                    layout.append((name, values.dtype.str, values.shape))
                    numbers.append(values.tobytes())
                    size += values.nbytes
                if size > _MAX_BYTES:
                    raise DataError(_TOO_LARGE)
            except DataError as error:
                raise DataError(f"the example's field {name!r} {error}") from None
        return cls(added, _json(layout), b"".join(numbers), _json(texts))

    @property
    def checksum(self) -> int:
        """The CRC-32 of it all. SQLite checks the structure of its pages, but not the values in them."""
        return zlib.crc32(b"".join((struct.pack("<d", self.added), self.layout, self.numbers, self.texts)))


def unpack(examples: Sequence[PackedExample]) -> dict[str, Array]:
    """Return examples of one layout as an array for each field, with a row for each example."""
    fields = json.loads(examples[0].layout)
    record = np.dtype([(name, kind, tuple(shape)) for name, kind, shape in fields if kind != _TEXT])
    arrays = {}
    if record.names:
        rows = np.frombuffer(b"".join(example.numbers for example in examples), record)
        arrays = {name: rows[name] for name in record.names}
    if shapes := {name: shape for name, kind, shape in fields if kind == _TEXT}:
        texts = json.loads(b"[%b]" % b",".join(example.texts for example in examples))
        for name, shape in shapes.items():
            arrays[name] = np.array([each[name] for each in texts], np.dtypes.StringDType()).reshape(-1, *shape)
    return arrays


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _check_names(example: Mapping[str, Any]) -> None:
    fix = 'give one example as a dict, such as {"x": [0.5, 1.5], "y": "walk"}'
    if not isinstance(example, Mapping):
        raise DataError(f"the example is of type {type(example).__name__}; {fix}")
    if not example:
        raise DataError(f"the example has no fields; {fix}")
    if len(example) > MAX_FIELDS:
        raise DataError(f"the example has {len(example):,} fields, past the limit of {MAX_FIELDS:,}; use an array")
    for name in example:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH):
            raise DataError(
                f"the example has a field named {name!r:.60}; name it with text of 1 to {MAX_NAME_LENGTH} characters"
            )


def _plain(value: Any) -> Array:
    """Return a field's value as an array of finite numbers or of text. An error's message follows the field's name."""
    if value is None or isinstance(value, date):  # These are kept as a table has them, in which a gap is an empty cell.
        value = "" if value is None else str(value)
    values = _nested(value, MAX_AXES)
    if not values.size:
        raise DataError("is empty; leave the field out")
    if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
        raise DataError(f"holds {values[~is_finite][0]}, which is not a finite number; fill it in, or leave it out")
    return values


def _nested(value: Any, axes_left: int) -> Array:
    """Stack lists one level at a time, since NumPy alone would turn a number that stands beside text into text."""
    if not isinstance(value, list | tuple):
        return _array(value, axes_left)
    if not axes_left:
        raise DataError(f"has more than {MAX_AXES} axes, which is the limit; flatten it")
    if len(value) > _MAX_BYTES:
        raise DataError(_TOO_LARGE)
    if set(map(type, value)) <= {bool, int, float}:
        return _array(value, axes_left)
    rows, size = [], 0
    for item in value:
        rows.append(row := _nested(item, axes_left - 1))
        if (size := size + max(row.size, 1)) > _MAX_BYTES:
            raise DataError(_TOO_LARGE)
        if row.shape != rows[0].shape:
            raise DataError(f"is ragged, with parts of shape {list(rows[0].shape)} and {list(row.shape)}; pad them")
        if (row.dtype.kind == "T") != (rows[0].dtype.kind == "T"):
            raise DataError("mixes text with numbers; give each a field of its own")
    return np.stack(rows)


def _array(value: Any, axes_left: int) -> Array:
    if np.ma.is_masked(value):
        raise DataError("has masked values; fill them in, or leave the field out")
    try:
        value = value.detach() if hasattr(value, "detach") else value
        values = np.asarray(value, np.dtypes.StringDType() if isinstance(value, str) else None)
        if values.dtype.kind == "U":
            values = values.astype(np.dtypes.StringDType())
    except (RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"is not a plain array or valid text ({error}); give numbers or text") from None
    if values.dtype.kind not in "biufT" or (values.dtype.kind == "f" and values.itemsize > 8):
        kind = type(values.flat[0]).__name__ if values.size else values.dtype.name
        raise DataError(
            f"holds a value of type {kind}; give numbers of up to 64 bits, text, or lists or arrays of them"
        )
    if values.ndim > axes_left:
        raise DataError(f"has more than {MAX_AXES} axes, which is the limit; flatten it")
    if math.prod(values.shape) > _MAX_BYTES:
        raise DataError(_TOO_LARGE)
    return values
