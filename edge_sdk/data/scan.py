"""The one pass in which a job checks every client of a source, before it trains.

The pass keeps each client's id and size, a digest of the values, and a few witness rows, so its memory does not grow
with the examples. What it finds in a large SQLite file is cached until the file changes.
"""

import hashlib
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, combinations, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from device_runtime import tensors
from device_runtime.columns import TimeColumn
from device_runtime.data.examples import Labels, Sources, StoredExamples, columns_in, select_examples, stored_names
from device_runtime.data.records import Field
from device_runtime.errors import DataError, EdgeError
from device_runtime.files import write_atomically
from device_runtime.ragged import Ragged, Rows, as_ragged, concatenate
from device_runtime.tensors import Array, Tensors
from edge_sdk.data.batching import ClientDataset
from edge_sdk.data.examples import ClientId, NoOpBatchPreprocessor, as_text, join, name_client
from edge_sdk.data.formats.schema import Projectable
from edge_sdk.data.sequences import Mapped, Packed, compact
from edge_sdk.data.source import ClientSource, SchemaChecker
from host.home import cache_folder

CACHE_VERSION = 1
"""Raise this with any change to what the pass checks or finds."""

CACHED_FROM_BYTES = 8 << 20

_BLOCK_BYTES = 256 << 10
_BLOCK_CLIENTS = 1024

_Client = tuple[ClientId, ClientDataset]


class _Block(NamedTuple):
    """The checked examples of some neighbouring clients, client after client."""

    ids: Sequence[ClientId]
    sizes: Array
    examples: StoredExamples


class ExampleReader:
    """Takes a job's inputs and labels from each client, as `select_examples` does."""

    def __init__(self, source: ClientSource, columns: Sources, labels: Labels, time: TimeColumn | None = None) -> None:
        if isinstance(source.data, Projectable):  # Check the names now, while a slip can be matched against them all.
            select_examples(source.records, columns, labels, time)
        stacked = [*columns_in(columns), *([time.column] if time else [])]
        self.source = source.projected([*columns, *stacked, *labels, *stored_names(labels)])
        self.columns, self.labels, self.time = columns, labels, time

    def read(self, client_id: ClientId, client: ClientDataset) -> StoredExamples:
        records = self.source.records_of(client_id, client)
        features, labels, times = select_examples(records, self.columns, self.labels, self.time)
        if any(self.columns.values()):  # A label is then a column too, in which `Walk` may be a slip for `walk`.
            labels = {name: replace(field, columns=field.columns or (name,)) for name, field in labels.items()}
        return StoredExamples(features, labels, times)


class _Blocks:
    """Clients read and checked in blocks, so that a million small ones cost little more than their rows do."""

    def __init__(self, reader: ExampleReader, clients: Iterable[_Client]) -> None:
        self._reader, self._clients = reader, clients
        self._checker = SchemaChecker(reader.source.origin)
        self.empty = 0
        """How many clients have been left out for having no examples."""

    def __iter__(self) -> Iterator[_Block]:
        run: list[_Client] = []
        key, held = None, 0
        for client_id, client in self._clients:
            if not len(client):
                self.empty += 1
                continue
            last, key = key, _join_key(client)
            if run and (key is None or key != last or held > _BLOCK_BYTES or len(run) == _BLOCK_CLIENTS):
                yield self._block(run)
                run, held = [], 0
            run.append((client_id, client))
            held += 0 if key is None else sum(values.nbytes for values in client.raw_examples.values())
        if run:
            yield self._block(run)

    def _block(self, run: Sequence[_Client]) -> _Block:
        ids, clients = zip(*run, strict=True)
        if len(run) == 1:
            examples = self._checked(*run[0])
            return _Block(ids, np.array([examples.rows]), examples)  # Preprocessing may drop rows.
        try:
            examples = self._checked(ids[0], ClientDataset(join([client.raw_examples for client in clients])))
        except DataError:
            for each in run:  # Check them singly, so that the message names the right client and its own row.
                self._checked(*each)
            raise
        return _Block(ids, np.array([len(client) for client in clients]), examples)

    def _checked(self, client_id: ClientId, client: ClientDataset) -> StoredExamples:
        examples = self._reader.read(client_id, client)
        self._checker.check(client_id, {field.name: field.array for field in examples.fields})
        return examples


def _join_key(client: ClientDataset) -> Hashable | None:
    """Return a key that is equal for clients which can safely be joined, or None for one that must stay alone."""
    if client.preprocessor != NoOpBatchPreprocessor:
        return None
    form = []
    for name, values in client.raw_examples.items():
        if type(values) is not np.ndarray or not values.dtype.isnative:
            return None
        if values.dtype.kind == "O" and set(map(type, values.flat)) != {bytes}:
            return None
        form.append((name, values.dtype, values.shape[1:]))
    return tuple(form)


def pool_clients(reader: ExampleReader) -> StoredExamples:
    """Return every client's rows in one set of arrays, for a partition to deal afresh."""
    blocks = _Blocks(reader, reader.source.data.clients())
    every = list(blocks)
    reader.source.warn_of_empty_clients(blocks.empty)
    parts = [[field.array for field in block.examples.fields] for block in every]
    places = Mapped(lambda client_id: (client_id, 0), compact([each for block in every for each in block.ids]))
    sizes = np.concatenate([block.sizes for block in every])
    return _pooled(parts, places, sizes, every[0].examples, reader.source.origin)


@dataclass(frozen=True, kw_only=True)
class _PooledField(Field):
    """Pieces of many clients in one array, where a faulty value is still reported by its client and its row there."""

    places: Sequence[tuple[ClientId, int]]
    """Each piece's client, and its first row in that client."""
    starts: Array
    """Each piece's first row in this field."""

    def refuse(self, wrong: Array, problem: str) -> None:
        """Report the first fault without counting the rest, since these rows may be only a few of the source's."""
        super().refuse(wrong & (wrong.cumsum().reshape(wrong.shape) == 1) if wrong.any() else wrong, problem)

    def refuse_lengths(self, wrong: Any, problem: str) -> None:
        super().refuse_lengths(wrong & (np.cumsum(wrong) == 1), problem)

    def place(self, row: int, offset: int = 0) -> str:
        piece = int(np.searchsorted(self.starts, row, side="right")) - 1
        client_id, first_row = self.places[piece]
        name = self.columns[offset % len(self.columns)] if self.columns else self.name
        row += first_row - self.starts[piece]
        return f"{self.origin}, {name_client(client_id)}, array {name!r}, row {row} counting from 0"


def _pooled(
    parts: Sequence[Sequence[Rows]],
    places: Sequence[tuple[ClientId, int]],
    sizes: Array,
    like: StoredExamples,
    origin: str,
) -> StoredExamples:
    stacks = (concatenate(arrays) for arrays in zip(*parts, strict=True))
    fields: Iterator[Field] = (
        _PooledField.of(values, origin, field.name, columns=field.columns, places=places, starts=sizes.cumsum() - sizes)
        for values, field in zip(stacks, like.fields, strict=True)
    )
    features, labels = ({name: next(fields) for name in names} for names in (like.features, like.labels))
    return StoredExamples(features, labels, next(fields, None))


class _Witness(NamedTuple):
    client_index: int
    client_id: ClientId
    row: int
    arrays: Sequence[Rows]
    """The row of each feature, and then of each label."""


class _Witnesses:
    """A few rows that fit a program only if all rows do, and from which the same is inferred as from all.

    What is inferred from data, and each way that it can fail to fit a program, turns on a field's dtypes, its lowest
    and highest values, whether any is a fraction, which classes occur, its shortest and longest example, and whether
    it is ever of another length than another field. One row is kept as the proof of each.
    """

    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        self._rows: dict[Hashable, _Witness] = {}
        self._bounds: dict[Hashable, float] = {}
        self._like: StoredExamples | None = None
        self._seen = 0

    @property
    def clients(self) -> Array:
        """The indices of the clients that the rows came from. Reading only those would give the same rows."""
        return np.unique(np.array([witness.client_index for witness in self._rows.values()], np.int64))

    def add(self, block: _Block) -> None:
        ids, sizes, self._like = block
        fields, stops = self._like.fields, sizes.cumsum()
        arrays = [field.array for field in fields]
        proofs = [proof for index, field in enumerate(fields) for proof in self._numeric_proofs(index, field.values)]
        for index, (name, field) in enumerate(self._like.labels.items(), len(self._like.features)):
            if self._labels[name].classes or field.is_text:
                labels = field.values.ravel().tolist()
                firsts = dict(zip(reversed(labels), reversed(range(len(labels))), strict=True))
                proofs += [((index, "class", label), (index, at)) for label, at in firsts.items()]
        rows = [(key, _row_at(arrays[index], position)) for key, (index, position) in proofs]
        for key, row in (*rows, *self._length_proofs(arrays)):
            if key not in self._rows or key in self._bounds:
                client = int(np.searchsorted(stops, row, side="right"))
                own_row = int(row - stops[client] + sizes[client])
                kept = [each[np.array([row])] for each in arrays]
                self._rows[key] = _Witness(self._seen + client, ids[client], own_row, kept)
        self._seen += len(ids)

    def examples(self, origin: str) -> StoredExamples:
        assert self._like
        rows = sorted(self._rows.values(), key=lambda witness: (witness.client_index, witness.row))
        places = [(witness.client_id, witness.row) for witness in rows]
        return _pooled([witness.arrays for witness in rows], places, np.ones(len(rows), int), self._like, origin)

    def _numeric_proofs(self, index: int, values: Array) -> Iterator[tuple[Hashable, tuple[int, int]]]:
        """Yield each fact that field number `index` shows, with the field and the position that prove it."""
        if values.dtype.kind not in "biuf":
            return
        yield (index, values.dtype), (index, 0)
        for sign, position in (-1, int(values.argmin())), (1, int(values.argmax())):
            if (bound := sign * values.flat[position].item()) > self._bounds.get((index, sign), -np.inf):
                self._bounds[index, sign] = bound
                yield (index, sign), (index, position)
        if values.dtype.kind == "f" and (index, "fraction") not in self._rows:
            fractions = values != np.trunc(values)
            if fractions.any():
                yield (index, "fraction"), (index, int(fractions.argmax()))

    def _length_proofs(self, arrays: Sequence[Rows]) -> Iterator[tuple[Hashable, int]]:
        """Yield each fact that the lengths of the examples show, with the row that proves it."""
        lengths = {index: as_ragged(rows).lengths for index, rows in enumerate(arrays) if len(rows.shape) > 1}
        for index, own in lengths.items():
            for sign, row in (-1, int(own.argmin())), (1, int(own.argmax())):
                if (bound := sign * own[row]) > self._bounds.get((index, "length", sign), -np.inf):
                    self._bounds[index, "length", sign] = bound
                    yield (index, "length", sign), row
        for one, other in combinations(lengths, 2):
            if (differs := lengths[one] != lengths[other]).any():
                yield (one, "unlike", other), int(differs.argmax())


def _row_at(rows: Rows, position: int) -> int:
    """Return the row that has the value at a position among all the values."""
    if not isinstance(rows, Ragged):
        return position // rows[:1].size
    return int(np.searchsorted(rows.offsets, position // rows.values[:1].size, side="right")) - 1


class ClientIndex(NamedTuple):
    """A source's clients, with their sizes and a digest of their examples."""

    ids: Packed | Array
    """The clients that have examples, in the source's order."""
    sizes: Array
    digest: bytes
    empty: int
    """How many clients have no examples."""
    witnesses: Array
    """The indices, among `ids`, of the clients that hold the witness rows."""

    def as_tensors(self) -> Tensors:
        assert isinstance(self.ids, Packed)  # Only a database is cached, and its ids are bytes.
        return {
            "ids": self.ids.content,
            "id_stops": self.ids.stops,
            "sizes": self.sizes,
            "digest": np.frombuffer(self.digest, np.uint8),
            "empty": np.array([self.empty], np.int64),
            "witnesses": self.witnesses,
        }

    @classmethod
    def from_tensors(cls, stored: Tensors) -> Self:
        ids = Packed.cut(stored["ids"], stored["id_stops"])
        return cls(ids, stored["sizes"], stored["digest"].tobytes(), int(stored["empty"][0]), stored["witnesses"])


def scan(reader: ExampleReader) -> tuple[ClientIndex, StoredExamples]:
    """Check every client, and return their index with the witness rows."""
    source, witnesses = reader.source, _Witnesses(reader.labels)
    labels = [(name, label.columns, bool(label.classes)) for name, label in reader.labels.items()]
    key = repr((source.selection.split, reader.columns, labels, reader.time))
    index = _cached(source.database, key, lambda: _read_all(reader, witnesses))
    if not len(witnesses.clients):  # The index came from the cache, so the witnesses' clients are read again.
        for block in _Blocks(reader, source.data.get_clients(index.ids[index.witnesses])):
            witnesses.add(block)
    source.warn_of_empty_clients(index.empty)
    return index, witnesses.examples(source.origin)


def _read_all(reader: ExampleReader, witnesses: _Witnesses) -> ClientIndex:
    blocks, digest = _Blocks(reader, reader.source.data.clients()), hashlib.sha256()
    ids: list[ClientId] = []
    sizes = []
    for block in blocks:
        ids += block.ids
        sizes.append(block.sizes)
        witnesses.add(block)
        names = [repr(as_text(client_id)).encode() for client_id in block.ids]
        parts = (part for field in block.examples.fields for part in _digest_parts(field, block.sizes))
        digest.update(b"".join(chain.from_iterable(zip(names, *parts, strict=True))))
    return ClientIndex(compact(ids), np.concatenate(sizes), digest.digest(), blocks.empty, witnesses.clients)


def _digest_parts(field: Field, sizes: Array) -> tuple[list[Any], ...]:
    """Return the bytes that each client's part of `field` adds to the digest. Stored runs rely on them not changing."""
    values, bounds = field.values, np.append(0, sizes.cumsum())
    if field.lengths is not None:  # A client with sequences is a block by itself.
        steps = replace(field, lengths=None)
        return [field.lengths.tobytes()], *_digest_parts(steps, np.array([len(values)]))
    if field.is_text:
        texts = values.tolist()
        return ([repr(texts[start:stop]).encode() for start, stop in pairwise(bounds.tolist())],)
    forms = {size: repr((values.dtype.str, (size, *field.shape))).encode() for size in set(sizes.tolist())}
    content, bounds = values.tobytes(), bounds * values[:1].nbytes
    return [forms[size] for size in sizes.tolist()], [content[start:stop] for start, stop in pairwise(bounds.tolist())]


def _cached(file: Path | None, key: str, read: Callable[[], ClientIndex]) -> ClientIndex:
    # A database with a write-ahead log may change while the file itself stays as it is.
    if file is None or (status := file.stat()).st_size < CACHED_FROM_BYTES or Path(f"{file}-wal").exists():
        return read()
    stamp = f"{CACHE_VERSION} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    entry = Path("surveys", hashlib.sha256(bytes(file.resolve()) + key.encode()).hexdigest()[:24])
    with suppress(OSError, ValueError, EdgeError):
        content = (cache_folder() / entry).read_bytes()
        stored = tensors.decode(content)
        if tensors.metadata(content) == {"file": stamp, "crc": _crc(stored)}:
            return ClientIndex.from_tensors(stored)
    index = read()
    with suppress(OSError, EdgeError):  # The cache only saves time, so failing to write it is no error.
        stored = index.as_tensors()
        write_atomically(cache_folder() / entry, tensors.encode(stored, {"file": stamp, "crc": _crc(stored)}))
    return index


def _crc(stored: Tensors) -> str:
    return " ".join(str(zlib.crc32(stored[name].data)) for name in sorted(stored))
