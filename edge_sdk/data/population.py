"""The examples of a job's devices, and their fitting to a bundle's programs.

Rows in memory are dealt (`DealtRows`) or drawn (`SampledRows`), and a source's own clients stay where they are stored
(`StoredClients`). Fitting any of them gives a `Population`, which converts a device's examples when its turn comes.
Whatever grows with the population is a NumPy array, which worker processes can share.

A stored run knows its data by a digest of `digest_key` and `digest_arrays`, so what those give may never change.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.data import ArrayDataset, ArraySource
from device_runtime.data.examples import (
    Labels,
    StoredExamples,
    TimedBatch,
    UnpaddedDataset,
    fit_feature,
    numbered,
    shaped,
)
from device_runtime.data.records import Field
from device_runtime.data.sequences import completed, fitted_rows
from device_runtime.interfaces import Batch, Dataset, DataSource, batch_of, concatenated, rows_in, take
from device_runtime.ragged import Ragged, Rows
from device_runtime.randomness import SeededRandomness
from device_runtime.specs import Feature
from device_runtime.tensors import Array
from edge_sdk.data.examples import as_text
from edge_sdk.data.partition import RowOwners
from edge_sdk.data.scan import ExampleReader, scan
from edge_sdk.data.sequences import Mapped, Packed


@dataclass(frozen=True, eq=False)
class Population:
    """The devices that train, by index. Each reads its examples when they are asked for, and keeps nothing."""

    ids: Sequence[str]
    sizes: Array
    read: Callable[[int], Batch]

    def __len__(self) -> int:
        return len(self.ids)

    def size_of(self, index: int) -> int:
        return int(self.sizes[index])

    def examples(self, index: int) -> Batch:
        """Return one device's examples as the programs take them."""
        return self.read(index)

    def source(self, index: int) -> DataSource:
        return ArraySource(self.examples(index))

    def only(self, places: Array) -> "Population":
        """Return the devices at these indices."""
        if len(places) == len(self):
            return self
        ids: Sequence[str] = Mapped(self.ids.__getitem__, places)
        return Population(ids, self.sizes[places], partial(_read_among, self.read, places))


def _read_among(read: Callable[[int], Batch], places: Array, index: int) -> Batch:
    return read(int(places[index]))


class FittedData(NamedTuple):
    population: Population
    test: Dataset | None
    """The examples on which the host scores each version."""


@dataclass(frozen=True)
class PooledRows:
    """Rows that belong to no device, such as a file of test data."""

    examples: StoredExamples

    def pooled(self, manifest: Manifest) -> Dataset:
        return ArrayDataset(self.examples.fit(manifest))

    def digest_arrays(self, labels: Labels) -> Iterator[Array]:
        yield from (field.values for field in self.examples.features.values())
        yield from (numbered(field, labels[name].classes).values for name, field in self.examples.labels.items())
        yield from (field.lengths for field in self.examples.fields if field.lengths is not None)
        yield from (field.values for field in [self.examples.times] if field)


@dataclass(frozen=True)
class DealtRows:
    """Rows in memory, each of which is on one device."""

    examples: StoredExamples
    ids: Sequence[str]
    """The ids of the devices that train."""
    rows: Array
    """The row numbers of the devices that train, device after device, each device's in the order of the file."""
    offsets: Array
    """Where each device's rows start in `rows`, and where the last one's end."""
    held_out: Array
    """The row numbers of the devices that are kept for testing."""

    @classmethod
    def of(cls, examples: StoredExamples, assignment: RowOwners, is_test: Array) -> Self:
        """Group the rows by device. `is_test` marks the devices that are kept for testing."""
        rows, is_held_out = np.argsort(assignment.owners, kind="stable"), is_test[assignment.owners]
        offsets = np.append(0, np.bincount(assignment.owners)[~is_test].cumsum())
        return cls(examples, assignment.ids[~is_test], rows[~is_held_out[rows]], offsets, np.flatnonzero(is_held_out))

    @property
    def sizes(self) -> Array:
        return np.diff(self.offsets)

    def fit(self, manifest: Manifest) -> FittedData:
        fitted = _FittedRows.of(self.examples, manifest)
        population = Population(self.ids, self.sizes, partial(_read_dealt, fitted, self.rows, self.offsets))
        return FittedData(population, ArrayDataset(fitted.batch(self.held_out)) if len(self.held_out) else None)

    def digest_key(self) -> object:
        return tuple(self.ids)

    def digest_arrays(self, labels: Labels) -> Iterator[Array]:
        yield from (self.rows, self.offsets, self.held_out, *PooledRows(self.examples).digest_arrays(labels))


@dataclass(frozen=True)
class SampledRows:
    """Rows in memory, of which each device draws `size`, the same at every turn. Devices may so outnumber rows."""

    examples: StoredExamples
    devices: int
    size: int
    seed: int

    @property
    def ids(self) -> Sequence[str]:
        return Mapped(str, range(self.devices))

    @property
    def sizes(self) -> Array:
        return np.full(self.devices, self.size, np.int32)

    def fit(self, manifest: Manifest) -> FittedData:
        read = partial(_read_sampled, _FittedRows.of(self.examples, manifest), self.seed, self.size)
        return FittedData(Population(self.ids, self.sizes, read), None)

    def digest_key(self) -> object:
        return "sampled", self.devices, self.size

    def digest_arrays(self, labels: Labels) -> Iterator[Array]:
        return PooledRows(self.examples).digest_arrays(labels)


class _FittedRows(NamedTuple):
    """Every row, checked against a manifest. A row is widened to its input's dtype only when it is read."""

    inputs: Mapping[str, Rows]
    dtypes: Mapping[str, str]
    labels: Mapping[str, Rows]
    size: int
    times: Array | None

    @classmethod
    def of(cls, examples: StoredExamples, manifest: Manifest) -> "_FittedRows":
        inputs = {name: _compact(examples.features[name], each) for name, each in manifest.stored_features.items()}
        inputs, labels = completed(inputs, examples.fit_labels(manifest), examples.features | examples.labels, manifest)
        dtypes = {name: feature.dtype for name, feature in manifest.features.items()}
        return cls(inputs, dtypes, labels, examples.rows, examples.times.values if examples.times else None)

    def batch(self, rows: Array) -> Batch:
        inputs = {name: _pick(self.inputs[name], rows).astype(dtype, copy=False) for name, dtype in self.dtypes.items()}
        examples = batch_of(inputs, {name: _pick(values, rows) for name, values in self.labels.items()})
        return examples if self.times is None else TimedBatch(examples, self.times[rows])


def _pick(values: Rows, rows: Array) -> Rows:
    return values[rows] if isinstance(values, Ragged) else values.take(rows, axis=0)


def _compact(field: Field, feature: Feature) -> Rows:
    """Fit a feature. Values that are sure to fit stay as narrow as stored, so pixels take a quarter of the memory."""
    if feature.limit is None and np.can_cast(field.values.dtype, feature.dtype):
        field = shaped(field, feature)
        return fitted_rows(np.ascontiguousarray(field.values), field, feature)
    rows = fit_feature(field, feature)
    return rows if isinstance(rows, Ragged) else np.ascontiguousarray(rows)


def _read_dealt(fitted: _FittedRows, rows: Array, offsets: Array, index: int) -> Batch:
    return fitted.batch(rows[offsets[index] : offsets[index + 1]])


def _read_sampled(fitted: _FittedRows, seed: int, size: int, index: int) -> Batch:
    random = SeededRandomness(seed, int(index)).generator("rows")
    return fitted.batch(np.sort(random.choice(fitted.size, size, replace=False, shuffle=False)))


@dataclass(frozen=True)
class StoredClients:
    """A source's own clients. One pass checks them all, and afterwards each is read when it is needed."""

    reader: ExampleReader
    client_ids: Packed | Array
    """The clients that have examples, in the source's order."""
    sizes: Array
    examples: StoredExamples
    """The witness rows, which fit a program only if all rows do, and from which the same is inferred as from all."""
    digest: bytes

    @classmethod
    def of(cls, reader: ExampleReader) -> Self:
        index, witnesses = scan(reader)
        return cls(reader, index.ids, index.sizes, witnesses, index.digest)

    def only(self, marked: Array) -> Self:
        return replace(self, client_ids=self.client_ids[marked], sizes=self.sizes[marked])

    @property
    def ids(self) -> Sequence[str]:
        return Mapped(as_text, self.client_ids)

    def fit(self, manifest: Manifest) -> FittedData:
        self.examples.fit(manifest)
        read = partial(_read_client, self.reader, self.client_ids, manifest)
        return FittedData(Population(self.ids, self.sizes, read), None)

    def pooled(self, manifest: Manifest) -> Dataset:
        return _PooledClients(self.fit(manifest).population)

    def digest_key(self) -> object:
        return len(self.client_ids)

    def digest_arrays(self, labels: Labels) -> Iterator[Array]:
        yield from (np.frombuffer(self.digest, np.uint8), self.sizes)


def _read_client(reader: ExampleReader, client_ids: Packed | Array, manifest: Manifest, index: int) -> Batch:
    client_id = client_ids[index]
    return reader.read(client_id, reader.source.data.get_client(client_id)).fit(manifest)


class _PooledClients(UnpaddedDataset):
    """Every device's rows in turn, with only the current device's in memory."""

    def __init__(self, population: Population) -> None:
        self._population = population
        self.reset()

    def size(self) -> int:
        return int(self._population.sizes.sum())

    def reset(self) -> None:
        self._next_device, self._unread = 0, Batch(np.empty(0), np.empty(0))

    def next_rows(self, count: int) -> Batch:
        if self._is_over():
            self.reset()
        pieces = []
        while count and not self._is_over():
            if not rows_in(self._unread):
                self._unread = self._population.examples(self._next_device)
                self._next_device += 1
            pieces.append(take(self._unread, slice(count)))
            self._unread = take(self._unread, slice(count, None))
            count -= rows_in(pieces[-1])
        return concatenated(pieces)

    def _is_over(self) -> bool:
        return self._next_device == len(self._population) and not rows_in(self._unread)
