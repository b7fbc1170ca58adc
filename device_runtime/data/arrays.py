"""Named arrays as records: those in a file, such as an npz, and those that a program hands over.

Nothing is ever unpickled, and the size that a header claims is checked before memory is set aside for it.
"""

import logging
import math
import tokenize
import zipfile
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from device_runtime.data.records import CHUNK_BYTES, Field, Records
from device_runtime.errors import DataError, suggest
from device_runtime.ragged import LENGTHS_SUFFIX, Ragged, Rows, has_arrays
from device_runtime.tensors import Array

MAX_ARRAY_GIBIBYTES = 8

_NOT_PLAIN = "give every row one shape, and convert it with .astype(np.float32), or .astype(str) for text"
_OR_SEQUENCES = "Save sequences of different lengths end to end, with each one's length in"

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


class ArrayHeader(NamedTuple):
    """An array's shape and dtype, which a file states before its values."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def within_limit(self, where: str) -> "ArrayHeader":
        if math.prod(self.shape) * max(self.dtype.itemsize, 1) > MAX_ARRAY_GIBIBYTES * 2**30:
            raise DataError(f"{where}: unpacks to over {MAX_ARRAY_GIBIBYTES} GiB, which is the limit; use fewer rows")
        return self


class ArrayFile(Mapping[str, Rows]):
    """A file of named arrays. Each is read on demand, whole or some rows at a time."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Rows:
        [whole] = self.pieces(name, self.header(name).shape[0])
        return whole

    def header(self, name: str) -> ArrayHeader:
        raise NotImplementedError

    def pieces(self, name: str, rows: int) -> Iterator[Rows]:
        """Yield the array `rows` at a time. The last piece may be shorter."""
        raise NotImplementedError


def _slices(array: Rows, rows: int) -> Iterator[Rows]:
    return (array[start : start + rows] for start in range(0, len(array), rows))


def read_pieces(stream: IO[bytes], header: ArrayHeader, rows: int) -> Iterator[Array]:
    """Yield row-major values, in this machine's byte order. Memory grows with what is read, not with the header."""
    (count, *row_shape), dtype = header
    for start in range(0, count, rows):
        size, content = min(rows, count - start) * header.row_bytes, bytearray()
        while len(content) < size:
            if not (more := stream.read(min(size - len(content), CHUNK_BYTES))):
                raise EOFError(f"it ends after {start + len(content) // header.row_bytes:,} of {count:,} rows")
            content += more
        yield np.frombuffer(content, dtype).reshape(-1, *row_shape).astype(dtype.newbyteorder("="), copy=False)


class NpzFile(ArrayFile):
    """NumPy's zip of arrays."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._archive() as archive:
            super().__init__([name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")])
        if not self._names:
            raise DataError(f"{path} is a zip with no arrays; unzip it, or save a workbook as CSV, or use numpy.savez")

    def __getitem__(self, name: str) -> Array:
        with self._member(name) as (member, _, _):
            member.seek(0)
            return npy.read_array(member, allow_pickle=False)

    def header(self, name: str) -> ArrayHeader:
        with self._member(name) as (_, header, _):
            return header

    def pieces(self, name: str, rows: int) -> Iterator[Rows]:
        with self._member(name) as (member, header, is_column_major):
            yield from _slices(self[name], rows) if is_column_major else read_pieces(member, header, rows)

    @contextmanager
    def _member(self, name: str) -> Iterator[tuple[IO[bytes], ArrayHeader, bool]]:
        """Yield the array's file just past its header, that header, and whether the array is column-major."""
        where = f"{self._path}, array {name!r}"
        with self._archive() as archive, archive.open(f"{name}.npy") as member:
            read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            shape, is_column_major, dtype = read_header(member)
            if dtype.hasobject:
                raise DataError(
                    f"{where}: holds Python objects, which could run code when read; {_NOT_PLAIN}. "
                    f"{_OR_SEQUENCES} {name + LENGTHS_SUFFIX!r}"
                )
            if min(shape, default=0) < 0:
                raise ValueError(f"{name!r} has shape {list(shape)}")
            yield member, ArrayHeader(shape, dtype).within_limit(where), is_column_major

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except MemoryError:
            raise DataError(f"{self._path} does not fit in memory; use fewer rows") from None
        except _DAMAGE as error:
            raise DataError(f"{self._path} is cut short or damaged ({error}); save or copy it again") from error


class Arrays(Records):
    """Named arrays as records. Only those that are asked for are touched, so the rest may hold anything."""

    def __init__(self, arrays: Mapping[str, Any], origin: str) -> None:
        self._arrays, self.origin = arrays, origin
        self._first: tuple[str, int] | None = None

    def names(self) -> tuple[str, ...]:
        names = [name for name in self._arrays if name != "classes" or not self.class_names()]
        lengths = {name + LENGTHS_SUFFIX for name in names}
        names = [name for name in names if name not in lengths]
        headers = {}
        for name in names:
            with suppress(DataError):
                headers[name] = self._header(name)
        shapes = {name: header.shape for name, header in headers.items() if header.shape}
        rows = (shapes.get("x") or max(shapes.values(), key=math.prod, default=(0,)))[0]
        # An x or a y that does not fit is a mistake, which reading it will report. Any other may be metadata.
        fitting = {"x", "y", *(name for name, shape in shapes.items() if shape[0] == rows)}
        if others := [name for name in names if name not in fitting]:
            logging.getLogger(__name__).warning(
                "%s: leaving out %.200s, without a row of numbers or text for each example", self.origin, others
            )
        return tuple(name for name in names if name in fitting)

    def chunks(self, names: Sequence[str]) -> Iterator[dict[str, Rows]]:
        headers = {name: self._header(name) for name in names}
        for name, header in headers.items():
            self._check_header(name, header)
        rows = max(CHUNK_BYTES // (sum(header.row_bytes for header in headers.values()) or 1), 1)
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(self._pieces(name, rows))) for name in headers]
            for index, pieces in enumerate(zip(*streams, strict=True)):
                yield {
                    name: self._checked(self._plain(name, piece), name, index * rows).array
                    for name, piece in zip(headers, pieces, strict=True)
                }

    def class_names(self) -> tuple[str, ...] | None:
        if "classes" not in list(self._arrays):
            return None
        names = self._array("classes")
        if isinstance(names, Ragged) or names.ndim != 1 or names.dtype.kind not in "TU":
            return None
        return tuple(names.tolist()) if len(set(names.tolist())) == len(names) else None

    def feature(self, name: str, columns: Sequence[str] | None) -> Field:
        field = self._field(name)
        if field.is_text:
            raise field.fault("holds text, but a feature must be numbers; encode it, by data.columns or as token ids")
        return field

    def label(self, name: str, classes: Sequence[str] | None) -> Field:
        return self._field(name).filled()

    def cells(self, column: str) -> Field:
        self._require(column)
        given = self._arrays[column]
        if isinstance(given, list | tuple):  # NumPy would make text of numbers among text, and NaN of None.
            given = np.fromiter(given, object, len(given))
        values = given if isinstance(given, Ragged) else np.asarray(given)
        self._check_header(column, ArrayHeader(values.shape, np.dtype(float)))
        return self._as_field(values, column, 0).as_cells()

    def has_vector(self, name: str, columns: Sequence[str]) -> bool:
        return not {*columns} <= {*self._arrays} and name in {*self._arrays} and len(self._header(name).shape) > 1

    def identifiers(self, name: str) -> Field:
        field = self.label(name, None)
        if math.prod(field.shape) != 1:
            raise field.fault(f"has shape {list(field.array.shape)}; give each row a single id")
        return replace(field, values=field.values.ravel().astype(np.dtypes.StringDType()), lengths=None)

    def _field(self, name: str) -> Field:
        values = self._array(name)
        self._check_header(name, ArrayHeader(values.shape, values.dtype))
        return self._checked(values, name)

    def _checked(self, rows: Rows, name: str, first_row: int = 0) -> Field:
        field = self._as_field(rows, name, first_row)
        field.refuse_lengths(field.lengths == 0, "and a sequence may not be empty; fill it in, or remove the row")
        return field.finite()

    def _as_field(self, rows: Rows, name: str, first_row: int) -> Field:
        return Field.of(rows, self.origin, name, first_row=first_row)

    def _check_header(self, name: str, header: ArrayHeader) -> None:
        where, (shape, dtype) = f"{self.origin}, array {name!r}", header
        if dtype.kind not in "biufSTU":
            raise DataError(f"{where}: has dtype {dtype}; store real numbers or text")
        if not shape or not math.prod(shape):
            raise DataError(f"{where}: has shape {list(shape)}, so no examples; store a row for each example")
        self._first = other, rows = self._first or (name, shape[0])
        if shape[0] != rows:
            raise DataError(
                f"{where}: has {shape[0]:,} rows, but {other!r} has {rows:,}; give each one row per example"
            )

    def _header(self, name: str) -> ArrayHeader:
        self._require(name)
        if isinstance(self._arrays, ArrayFile) and not self._has_lengths(name):
            return self._arrays.header(name)
        values = self._array(name)
        return ArrayHeader(values.shape, values.dtype)

    def _pieces(self, name: str, rows: int) -> Generator[Rows, None, None]:
        if isinstance(self._arrays, ArrayFile) and not self._has_lengths(name):
            yield from self._arrays.pieces(name, rows)
        else:
            yield from _slices(self._array(name), rows)

    def _array(self, name: str) -> Rows:
        self._require(name)
        values = self._plain(name, self._arrays[name])
        return self._cut(name, values) if self._has_lengths(name) else values

    def _has_lengths(self, name: str) -> bool:
        return name + LENGTHS_SUFFIX in list(self._arrays)

    def _cut(self, name: str, steps: Rows) -> Ragged:
        """Return the sequences whose `steps` lie end to end, beside an array of their lengths."""
        lengths = self._array(own := name + LENGTHS_SUFFIX)
        where, fix = f"{self.origin}, array {own!r}", f"store the steps of every example end to end in {name!r}"
        if isinstance(lengths, Ragged) or lengths.ndim != 1 or lengths.dtype.kind not in "iu":
            raise DataError(f"{where}: is {lengths.dtype} {list(lengths.shape)}; store a whole number for each example")
        if isinstance(steps, Ragged) or not steps.ndim:
            raise DataError(f"{where}: has no array of steps to divide; {fix}")
        Field(lengths, self.origin, own).refuse(lengths < 0, "is no length; correct it")
        if (total := lengths.sum(dtype=np.float64)) != len(steps):
            raise DataError(f"{where}: adds up to {total:,.0f}, but {name!r} has {len(steps):,} rows; {fix}")
        return Ragged.cut(steps, lengths.astype(np.int64))

    def _require(self, name: str) -> None:
        if name not in (names := list(self._arrays)):
            fix = suggest(name, names) if names else "it is empty"
            raise DataError(f"{self.origin} has no array {name!r}; {fix}")

    def _sequences(self, name: str, rows: Any) -> Ragged:
        try:
            return Ragged.of([_plain_array(row) for row in rows])
        except (RuntimeError, TypeError, ValueError) as error:
            raise DataError(
                f"{self.origin}, array {name!r}: its rows are not sequences ({error}); give every step one form"
            ) from error

    def _plain(self, name: str, value: Any) -> Rows:
        if has_arrays(value) and len(set(map(len, value))) > 1:
            return self._sequences(name, value)
        try:
            if isinstance(value, Ragged):
                return replace(value, values=_plain_array(value.values))
            return _plain_array(value)
        except (RuntimeError, TypeError, ValueError) as error:
            raise DataError(f"{self.origin}, array {name!r}: is not a plain array ({error}); {_NOT_PLAIN}") from error


def _plain_array(value: Any) -> Array:
    array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    if array.dtype.kind == "O":
        array = np.array(array.tolist(), str if all(isinstance(item, str) for item in array.flat) else float)
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":  # NumPy does not count it as a float.
        return array.astype(np.float32)
    return np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array
