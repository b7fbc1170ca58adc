"""Parquet: a table like any other or, where a column holds lists, named arrays like an npz's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from device_runtime.data.arrays import ArrayFile, ArrayHeader, Arrays
from device_runtime.data.records import CHUNK_BYTES, Field, Records
from device_runtime.data.table import TypedColumns
from device_runtime.errors import DataError
from device_runtime.ragged import Ragged, Rows
from device_runtime.tensors import Array

_TEXT = np.dtypes.StringDType()
_PANDAS_INDEX = "__index_level_"
_BUFFER_BYTES = 2**16
_ROWS_AT_ONCE = 2**16


def open_parquet(path: Path) -> Records:
    file = _ParquetFile(path)
    return _ParquetArrays(file, str(path)) if file.has_lists else _ParquetTable(file, str(path))


class _ParquetFile(ArrayFile):
    """A Parquet file whose columns are read as arrays, with an axis for each level of lists.

    The outermost lists may differ in length, and are then sequences.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._guarded():
            self._file = pq.ParquetFile(
                pa.OSFile(str(path)), pre_buffer=False, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
            )
            self._schema, self._row_count = self._file.schema_arrow, self._file.metadata.num_rows
            super().__init__([name for name in self._schema.names if not name.startswith(_PANDAS_INDEX)])
            self.has_lists = any(_is_list(_stored(kind)) for kind in self._schema.types)
        # Runs of one value pack to almost nothing, so a small file can hold any number of them. The footer counts
        # those in lists too, but where it is damaged, asking pyarrow for a column's metadata aborts the process.
        ArrayHeader((self._row_count, len(self)), np.dtype(np.float32)).within_limit(str(path))
        if self._row_count < 1:
            raise DataError(f"{path} has no rows; add the examples")

    def header(self, name: str) -> ArrayHeader:
        where = f"{self._path}, column {name!r}"
        if self._schema.get_field_index(name) < 0:
            raise DataError(f"{where}: two columns have this name; rename one")
        with self._guarded():
            first = self._values(next(self._batches(name, 1)), name, 0, None)
        is_free = not types.is_fixed_size_list(_stored(self._schema.field(name).type))  # Others may be shorter.
        ArrayHeader((self._row_count, *first.shape[1 + is_free :]), first.dtype).within_limit(where)
        return ArrayHeader((self._row_count, *first.shape[1:]), first.dtype)

    def pieces(self, name: str, rows: int) -> Iterator[Rows]:
        shape, start = self.header(name).shape[1:], 0
        with self._guarded():
            for column in self._batches(name, rows):
                yield self._values(column, name, start, shape)
                start += len(column)
            if start != self._row_count:
                raise ValueError(f"column {name!r} has {start:,} of {self._row_count:,} rows")

    def cells(self, name: str) -> Field:
        with self._guarded():
            values = [value for column in self._batches(name, _ROWS_AT_ONCE) for value in column.to_pylist()]
        return Field(np.fromiter(values, object, len(values)), str(self._path), name, (name,)).as_cells()

    def _batches(self, name: str, rows: int) -> Iterator[pa.Array]:
        """Yield a column, `rows` at a time. Arrow's own batches may end early, at another row in each column."""
        held: list[pa.Array] = []
        count = size = 0
        for batch in self._file.iter_batches(min(rows, _ROWS_AT_ONCE), columns=[name], use_threads=False):
            column = batch.column(name)
            column.validate(full=True)
            held.append(column.cast(_stored(column.type)))
            count, size = count + len(column), size + held[-1].nbytes
            ArrayHeader((size,), np.dtype(np.uint8)).within_limit(f"{self._path}, column {name!r}")
            while count >= rows:
                joined = pa.concat_arrays(held)
                held, count = [joined[rows:]], count - rows
                yield joined[:rows]
        if count:
            yield pa.concat_arrays(held)

    def _values(self, column: pa.Array, name: str, start: int, shape: tuple[int, ...] | None) -> Rows:
        """Return the rows that begin at row `start` as an array. `shape` is that of the file's first row, if known."""
        sizes: list[int] = []
        offsets: Array | None = None

        def refuse(wrong: pa.Array, problem: str) -> None:
            if wrong.true_count:
                index = wrong.index(True).as_py() // math.prod(sizes)
                row = start + (index if offsets is None else np.searchsorted(offsets, index, side="right") - 1)
                raise DataError(f"{self._path}, row {row} counting from 0, column {name!r}: {problem}")

        while True:
            column = column.cast(_stored(column.type))
            refuse(column.is_null(), "a value is missing; fill it in, or remove the row")
            if not _is_list(column.type):
                values = self._plain(column, name).reshape(-1, *sizes)
                return values if offsets is None else Ragged(values, offsets)
            lengths = pc.list_value_length(column)
            size = lengths[0].as_py() if shape is None else shape[len(sizes) + (offsets is not None)]
            refuse(pc.equal(lengths, 0), "a list is empty; fill it in, or remove the row")
            if not sizes and offsets is None and pc.not_equal(lengths, size).true_count:
                offsets = np.append(0, lengths.to_numpy().cumsum(dtype=np.int64))
            else:
                problem = f"an inner list is not of length {size}, as the first is; only the outermost may vary"
                refuse(pc.not_equal(lengths, size), f"{problem}, so pad the others alike")
                sizes.append(size)
            column = column.flatten()

    def _plain(self, column: pa.Array, name: str) -> Array:
        kind = column.type
        if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
            return column.to_numpy(zero_copy_only=False, writable=True)
        try:
            texts = column.cast(pa.large_string()).to_pylist()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise DataError(
                f"{self._path}, column {name!r}: holds {kind!s:.100}; store numbers, text, or lists of them"
            ) from None
        # By way of its digits, a decimal becomes the float that it would in a table.
        return np.array(texts, np.float64 if types.is_decimal(kind) else _TEXT)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise DataError(f"{self._path} does not fit in memory; use fewer rows") from None
        except (pa.ArrowException, KeyError, OSError, StopIteration, ValueError) as error:
            reason = str(error).strip()
            raise DataError(f"{self._path} is cut short or damaged ({reason!r:.200}); save or copy it again") from error


class _ParquetArrays(Arrays):
    def __init__(self, file: _ParquetFile, origin: str) -> None:
        super().__init__(file, origin)
        self._file = file

    def cells(self, column: str) -> Field:
        self._require(column)
        return self._file.cells(column)


class _ParquetTable(TypedColumns):
    def __init__(self, file: _ParquetFile, origin: str) -> None:
        super().__init__(list(file), origin)
        self._file = file

    def chunks(self, names: Sequence[str]) -> Iterator[dict[str, Rows]]:
        columns = {name: self._header[self._find(name)] for name in names}
        rows = max(CHUNK_BYTES // (8 * len(names) or 1), 1)
        for index, pieces in enumerate(zip(*(self._file.pieces(own, rows) for own in columns.values()), strict=True)):
            yield {
                name: Field.of(piece, self.origin, own, columns=(own,), first_row=index * rows).finite().values
                for (name, own), piece in zip(columns.items(), pieces, strict=True)
            }

    def cells(self, column: str) -> Field:
        return self._file.cells(self._header[self._find(column)])

    def _column(self, position: int) -> Field:
        name = self._header[position]
        return Field.of(self._file[name], self.origin, name, columns=(name,)).finite()


def _stored(kind: pa.DataType) -> pa.DataType:
    """Return the type behind a category or an extension, such as a tensor."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return kind.value_type if types.is_dictionary(kind) else kind


def _is_list(kind: pa.DataType) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
