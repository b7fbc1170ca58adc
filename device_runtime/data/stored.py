"""A job's examples among those of an `ExampleStore`.

A store outlives an app's versions, and serves many jobs. So an example that lacks a field of the job, or whose shape or
value does not fit it, is no mistake: it is left out, and stays in the store for another job. Where the job encodes raw
columns, one that an example lacks is a gap, unless the example has none of them.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.data.examples import ArraySource, TimedBatch, columns_in, select_examples
from device_runtime.data.packing import PackedExample, unpack
from device_runtime.data.records import Field, UnfitRows
from device_runtime.data.store_file import Revision, StoreFile
from device_runtime.data.table import Columns
from device_runtime.errors import DataError
from device_runtime.interfaces import concatenated, take
from device_runtime.tensors import Array

_log = logging.getLogger(__name__)


class _Fields(Columns):
    """Examples of one layout. An input comes from the columns that the job names, or else from a field of its name."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__(list(arrays), "an example")
        self._arrays = list(arrays.values())

    def feature(self, name: str, columns: Sequence[str] | None) -> Field:
        if columns and not self.has_vector(name, columns):
            return super().feature(name, columns)
        return self._numeric(self._find(name))

    def label(self, name: str, classes: Sequence[str] | None) -> Field:
        return self._field(self._find(name))

    def cells(self, column: str) -> Field:
        if self._matches(column):
            return self._field(self._find(column)).as_cells()
        return Field(np.full(len(self._arrays[0]), np.nan), self.origin, column)

    def require_any(self, columns: Sequence[str]) -> None:
        if columns and not any(map(self._matches, columns)):
            self._find(columns[0])

    def has_vector(self, name: str, columns: Sequence[str]) -> bool:
        is_whole = any(self._arrays[position].ndim > 1 for position in self._matches(name))
        return is_whole and not all(map(self._matches, columns))

    def _numbers(self, position: int, fix: str) -> Field:
        field = self._numeric(position)
        if field.values.size != len(field.values):
            raise field.fault(f"has shape {list(field.shape)}, but the job reads a single number there")
        return field.holding(field.values.ravel())

    def _numeric(self, position: int) -> Field:
        if (field := self._field(position)).is_text:
            raise field.fault("holds text, but a feature must be numbers")
        return field

    def _field(self, position: int) -> Field:
        return Field(self._arrays[position], self.origin, self._header[position])


class _Part(NamedTuple):
    ids: Array
    examples: TimedBatch


class FollowedStore:
    """A store's examples for one job at a time. Each is read and fitted once, however often the store changes."""

    def __init__(self, path: Path) -> None:
        self._store = StoreFile(path)
        self._manifest: Manifest | None = None
        self._start_again()

    def generation(self) -> str:
        """Return a name that stays the same until the store is cleared."""
        generation = self._store.revision().generation
        if self._revision and generation != self._revision.generation:
            self._start_again()  # Cleared examples should not stay in memory either.
        return generation

    def fit(self, manifest: Manifest) -> ArraySource:
        """Return the job's examples as they now stand, oldest first. There may be none."""
        if manifest is not self._manifest:
            self._manifest = manifest
            self._start_again()
        if self._revision != self._store.revision():
            self._catch_up(manifest)
        return self._source

    def _start_again(self) -> None:
        self._revision: Revision | None = None
        self._fitted: list[_Part] = []
        self._source = ArraySource(None)
        self._has_warned = False

    def _catch_up(self, manifest: Manifest) -> None:
        """Fit the new examples a page at a time, and then keep those that the store held at the last page."""
        generation, _, after = self._revision or ("", 0, 0)
        fitted = list(self._fitted)
        while True:
            page = self._store.page(after)
            if after and page.revision.generation != generation:
                fitted, after = [], 0
                continue
            layouts: dict[bytes, dict[int, PackedExample]] = defaultdict(dict)
            for number, example in page.examples.items():
                layouts[example.layout][number] = example
            fitted += filter(None, (self._fit_alike(alike, manifest) for alike in layouts.values()))
            generation, after = page.revision.generation, max(page.examples, default=after)
            if page.ids is not None:
                break
        self._fitted = _merged(fitted, page.ids)
        self._revision, self._source = page.revision, ArraySource(self._fitted[0].examples if self._fitted else None)

    def _fit_alike(self, examples: Mapping[int, PackedExample], manifest: Manifest) -> _Part | None:
        """Fit examples of one layout by the rules for any data, leaving out those that the rules refuse."""
        ids, arrays = np.array(list(examples)), unpack(list(examples.values()))
        added = np.array([example.added for example in examples.values()])
        sources = {name: feature.source for name, feature in manifest.stored_features.items()}
        while len(ids):
            try:
                (fields := _Fields(arrays)).require_any(columns_in(manifest.encodings))
                stored = select_examples(fields, sources, manifest.labels, manifest.holdout_time)
                copy = take(stored.fit(manifest), np.arange(len(ids)))  # It holds on to no other field.
                return _Part(ids, TimedBatch(copy, stored.times.values if stored.times else added))
            except DataError as error:
                if not self._has_warned:
                    self._has_warned = True
                    _log.warning("%s: leaving out examples that do not fit the job: %s", self._store.path, error)
                if not isinstance(error, UnfitRows):
                    break
                ids, added = ids[~error.rows], added[~error.rows]
                arrays = {name: values[~error.rows] for name, values in arrays.items()}
        return None


def _merged(parts: Sequence[_Part], kept: Array) -> list[_Part]:
    """Return the examples whose ids are in `kept` as one part, in the order of their ids, or else no part."""
    ids = np.concatenate([np.empty(0, np.int64), *(ids for ids, _ in parts)])
    order = np.argsort(ids)
    if not len(rows := order[np.isin(ids[order], kept)]):
        return []
    times = np.concatenate([examples.times for _, examples in parts])[rows]
    return [_Part(ids[rows], TimedBatch(take(concatenated([examples for _, examples in parts]), rows), times))]
