"""Named arrays as records: those in an npz file, and those that a program hands over."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from device_runtime.data.records import Field, Records
from device_runtime.errors import DataError, suggest
from device_runtime.tensors import Array

MAX_ARRAY_GIBIBYTES = 8

_NOT_PLAIN = "give every row one shape, and convert it with .astype(np.float32), or .astype(str) for text"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    ValueError,
)


class Arrays(Records):
    """Touches only the arrays that are asked for, so the rest may hold anything."""

    def __init__(self, arrays: Mapping[str, Any], origin: str) -> None:
        self._arrays, self.origin = arrays, origin
        self._first: tuple[str, int] | None = None

    def class_names(self) -> tuple[str, ...] | None:
        if "classes" not in list(self._arrays):
            return None
        names = self._array("classes")
        is_list = names.ndim == 1 and names.dtype.kind in "TU" and len(set(names.tolist())) == len(names)
        return tuple(names.tolist()) if is_list else None

    def feature(self, name: str, columns: Sequence[str] | None) -> Field:
        field = self._field(name)
        if field.is_text:
            raise field.fault("holds text, but a feature must be numbers; encode it, for instance as token ids")
        return field

    def label(self, name: str, classes: Sequence[str] | None) -> Field:
        return self._field(name)

    def identifiers(self, name: str) -> Field:
        field = self._field(name)
        if math.prod(field.shape) != 1:
            raise field.fault(f"has shape {list(field.values.shape)}; give each row a single id")
        text = field.values.ravel().astype(np.dtypes.StringDType())
        return field.holding(text)

    def _field(self, name: str) -> Field:
        field = Field(self._array(name), self.origin, name)
        values = field.values
        if values.dtype.kind not in "biufTU":
            raise field.fault(f"has dtype {values.dtype}; store real numbers or text")
        if not values.ndim or not values.size:
            raise field.fault(f"has shape {list(values.shape)}, so no examples; store a row for each example")
        self._first = other, rows = self._first or (name, len(values))
        if len(values) != rows:
            raise field.fault(f"has {len(values):,} rows, but {other!r} has {rows:,}; give each one row per example")
        if values.dtype.kind == "f":
            field.refuse(~np.isfinite(values), "is not a finite number; fill it in, or remove the row")
        if field.is_text:
            field.refuse(values == "", "is empty; fill it in, or remove the row")
        return field

    def _array(self, name: str) -> Array:
        if name not in (names := list(self._arrays)):
            fix = suggest(name, names) if names else "it is empty"
            raise DataError(f"{self.origin} has no array {name!r}; {fix}")
        try:
            value = self._arrays[name]
            array = np.asarray(value.detach() if hasattr(value, "detach") else value)
            if array.dtype.kind == "O":
                array = np.array(array.tolist(), str if all(isinstance(item, str) for item in array.flat) else float)
            return np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array
        except (RuntimeError, TypeError, ValueError) as error:
            raise DataError(f"{self.origin}, array {name!r}: is not a plain array ({error}); {_NOT_PLAIN}") from error


class NpzFile(Mapping[str, Array]):
    """Reads each array on demand, having checked what its header claims. Nothing is ever unpickled."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._archive() as archive:
            self._names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not self._names:
            raise DataError(f"{path} is a zip with no arrays; unzip it, or save a workbook as CSV, or use numpy.savez")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Array:
        with self._archive() as archive, archive.open(f"{name}.npy") as member:
            self._check_header(member, name)
            member.seek(0)
            return npy.read_array(member, allow_pickle=False)

    def _check_header(self, member: IO[bytes], name: str) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
        where = f"{self._path}, array {name!r}"
        if dtype.hasobject:
            raise DataError(f"{where}: holds Python objects, which could run code when read; {_NOT_PLAIN}")
        if math.prod(shape) * max(dtype.itemsize, 1) > MAX_ARRAY_GIBIBYTES * 2**30:
            raise DataError(f"{where}: unpacks to over {MAX_ARRAY_GIBIBYTES} GiB, which is the limit; use fewer rows")

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except MemoryError:
            raise DataError(f"{self._path} does not fit in memory; use fewer rows") from None
        except _DAMAGE as error:
            raise DataError(f"{self._path} is cut short or damaged ({error}); save or copy it again") from error
