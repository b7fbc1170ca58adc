"""A real device's own examples, from a file, a store, arrays or dicts, fitted to a bundle's manifest.

Every row of a file is used, and columns that the job does not name are ignored. Another program may add to a file or
replace it while the device runs, and a row that is half written is never trained on.
"""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeGuard, cast

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.data.arrays import Arrays
from device_runtime.data.examples import (
    ZIP_SIGNATURES,
    ArrayDataset,
    ArraySource,
    StoredExamples,
    UnpaddedDataset,
    columns_in,
    columns_of,
    fit_feature,
    open_records,
    records_in_memory,
    select_examples,
    stored_names,
)
from device_runtime.data.records import CHUNK_BYTES, Records
from device_runtime.data.sequences import completed
from device_runtime.data.store_signature import is_example_store
from device_runtime.engines import self_test
from device_runtime.errors import DataError
from device_runtime.files import open_file
from device_runtime.interfaces import Batch, Context, Dataset, DataSource, batch_of, by_name
from device_runtime.ragged import Ragged, Rows, as_ragged
from device_runtime.specs import Label

InMemory = Mapping[str, Any] | Sequence[Mapping[str, Any]]
DeviceData = str | PathLike[str] | InMemory | DataSource

SETTLE_SECONDS = 1.0
"""A file that has not changed for this long is taken to be completely written."""

_log = logging.getLogger(__name__)


def data_fitter(data: DeviceData) -> Callable[[Manifest], DataSource]:
    """Return a function that fits `data` to a manifest, once a bundle has arrived."""
    if isinstance(data, str | PathLike):
        path = Path(data)  # It is opened at once, since a wrong path should not have to wait for the host.
        return follow(path).fit if is_example_store(path) else partial(fit_data, path)
    if isinstance(data, Mapping) or are_records(data):
        return partial(fit_data, data)
    if not hasattr(data, "get_dataset"):
        raise DataError(
            f"data is a {type(data).__name__}; give a path, a DataSource, a list of dicts, "
            'or arrays as {"x": x, "y": y}'
        )
    return lambda _: cast(DataSource, data)


def are_records(data: object) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    """Return whether `data` is a list with a dict for each example."""
    return isinstance(data, list | tuple) and bool(data) and isinstance(data[0], Mapping)


def fit_data(data: Path | InMemory, manifest: Manifest, *, whole_lines: bool = False) -> ArraySource:
    if not isinstance(data, Path):
        return fit_records(records_in_memory(data, "data"), manifest)
    named = columns_in({name: feature.source for name, feature in manifest.features.items()})
    return fit_records(open_records(data, [*stored_names(manifest.labels), *named], whole_lines=whole_lines), manifest)


def fit_records(records: Records, manifest: Manifest) -> ArraySource:
    sources = columns_of(manifest.features, records, manifest.labels)
    examples = select_examples(records, sources, manifest.labels, manifest.holdout_time)
    listed = records.class_names() or ()
    for name, field in examples.labels.items():
        classes = manifest.labels[name].classes or ()
        if set(listed) <= set(classes) and listed != classes[: len(listed)] and not field.is_text:
            raise field.fault(f"is numbered by other `classes` than the job's; number them {', '.join(classes):.300}")
    return ArraySource(examples.fit(manifest))


def fit_inputs(x: Any, manifest: Manifest) -> Batch:
    """Return a batch of inputs to predict for. The program also computes a loss, so they get the lowest labels."""
    features = manifest.stored_features
    if are_records(x) or any(feature.encoding for feature in features.values()):
        records = raw_records(x, columns_in({name: feature.source for name, feature in features.items()}))
        fields = select_examples(records, columns_of(features, records, manifest.labels), {}).features
    elif not isinstance(x, Mapping) and len(features) > 1:
        raise DataError(f"the model has the inputs {', '.join(features)}; give a dict with an array for each")
    else:
        arrays = Arrays(x if isinstance(x, Mapping) else dict.fromkeys(features, x), "the input")
        fields = {name: arrays.feature(name, None) for name in features}
    inputs = {name: fit_feature(fields[name], feature) for name, feature in features.items()}
    labels = {name: _lowest_label(label, inputs, manifest) for name, label in manifest.labels.items()}
    return batch_of(*completed(inputs, labels, fields, manifest))


def raw_records(given: Any, columns: Sequence[str]) -> Records:
    """Open what is to be predicted for: one record, a list of them, a dict of whole `columns`, or a file."""
    if isinstance(given, str | PathLike):
        return open_records(Path(given), columns)
    if isinstance(given, Mapping):
        is_one = not all(getattr(value, "ndim", isinstance(value, list | tuple)) for value in given.values())
        return records_in_memory([given] if is_one else given, "the input")
    if not are_records(given):
        raise DataError(f"the model takes raw records; give a list of dicts with the keys {', '.join(columns):.300}")
    return records_in_memory(given, "the input")


def _lowest_label(label: Label, inputs: Mapping[str, Rows], manifest: Manifest) -> Rows:
    """Return a label for each row. A sequence is as long as the inputs that share its length, or else one step."""
    count = len(next(iter(inputs.values())))
    if label.pad is None:
        return self_test.label(np.zeros((count, *label.shape)), label)
    alike = (rows for name, rows in inputs.items() if label.length and manifest.features[name].length == label.length)
    lengths = as_ragged(next(alike, np.empty((count, 1)))).lengths
    return Ragged.cut(self_test.label(np.zeros((lengths.sum(), *label.shape[1:])), label), lengths, label.pad)


def with_own_lengths(source: DataSource, manifest: Manifest) -> DataSource:
    """Return an app's source as one whose sequences the device pads itself, if the job has any."""
    return _ReadSingly(source, manifest) if manifest.has_sequences and not isinstance(source, ArraySource) else source


class _ReadSingly(DataSource):
    """An app's source, read one example at a time, since a larger batch would hide their lengths in its padding."""

    def __init__(self, source: DataSource, manifest: Manifest) -> None:
        numbered = {name: label.replace(classes=None) for name, label in manifest.labels.items()}
        self._source, self._manifest = source, manifest.replace(labels=numbered)

    def get_dataset(self, dataset_type: str, ctx: Context) -> Dataset:
        dataset, manifest = self._source.get_dataset(dataset_type, ctx), self._manifest
        if isinstance(dataset, UnpaddedDataset) or not dataset.size():
            return dataset
        rows: dict[str, list[Any]] = {name: [] for name in (*manifest.stored_features, *manifest.labels)}
        for batch in dataset.batches(1):
            for part, names in (batch.get_input(), manifest.stored_features), (batch.get_label(), manifest.labels):
                for name in by_name(part, names).keys() & names:
                    rows[name].append(np.array(by_name(part, names)[name][0]))
        arrays = Arrays({name: each for name, each in rows.items() if each}, "the DataSource")
        features = {name: arrays.feature(name, None) for name in manifest.stored_features}
        labels = {name: arrays.label(name, None) for name in manifest.labels}
        return ArrayDataset(StoredExamples(features, labels).fit(manifest))


class Followed(Protocol):
    """Examples on a disk, which another program may change between tasks."""

    def fit(self, manifest: Manifest) -> DataSource:
        """Return the examples as they now stand. It is the same object for as long as they have not changed."""

    def generation(self) -> str | None:
        """Return a name that stays the same until the owner clears the examples, or None if nothing can tell."""


def follow(path: Path, sleep: Callable[[float], None] = time.sleep) -> Followed:
    """Follow an example store, or else an npz or a table."""
    if not is_example_store(path):
        return FollowedFile(path, sleep)
    from device_runtime.data.stored import FollowedStore  # A device with no store should not pay for SQLite.

    return FollowedStore(path)


class FileStillChanging(DataError):
    """The file was changing when it was read, so reading it again may succeed."""


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: float
    changed: float

    @property
    def seconds_to_settle(self) -> float:
        return max(SETTLE_SECONDS - abs(time.time() - self.modified), 0.0)


class FollowedFile:
    """A file of examples that another program may add to, or replace, between tasks."""

    def __init__(self, path: Path, sleep: Callable[[float], None] = time.sleep) -> None:
        self._path, self._sleep = path, sleep
        self._fitted: tuple[_Stamp, Manifest, DataSource] | None = None
        self._ends_its_lines = False
        """Whether the file has been seen to end in a line end. If so, a last line without one is half written."""

    def fit(self, manifest: Manifest) -> DataSource:
        """Return the file's examples as they now stand. It is read again only if it has changed."""
        if self._fitted and self._fitted[0] == self._stamp() and self._fitted[1] is manifest:
            return self._fitted[2]
        self._fitted = None
        with open_file(self._path, DataError) as file:
            stamp = _stamp_of(os.fstat(file.fileno()))
            is_settled, digest = not stamp.seconds_to_settle, _digest(file, stamp.size)
            lacks_line_end = _lacks_line_end(file, stamp.size)
        self._ends_its_lines |= bool(stamp.size) and not lacks_line_end
        whole_lines = self._ends_its_lines or self._changes_soon(stamp)
        try:
            source = fit_data(self._path, manifest, whole_lines=whole_lines)
        except DataError as error:
            if self._changes_soon(stamp):
                raise FileStillChanging(str(error)) from error
            raise
        with open_file(self._path, DataError) as file:  # Lines may be added during a read, but none rewritten.
            if _digest(file, stamp.size) != digest or (not whole_lines and file.read(1)):
                raise FileStillChanging(f"{self._path} changes whenever it is read; write a new file, and rename it")
        if is_settled:  # A second change within one tick of the clock could leave the same stamp.
            self._fitted = stamp, manifest, source
            if lacks_line_end and whole_lines:
                _log.warning("%s: leaving out the last line until it has a line end", self._path)
        return source

    def generation(self) -> None:
        return None

    def _changes_soon(self, stamp: _Stamp) -> bool:
        self._sleep(stamp.seconds_to_settle)
        return self._stamp() != stamp

    def _stamp(self) -> _Stamp | None:
        try:
            return _stamp_of(self._path.stat())
        except OSError:
            return None


def _stamp_of(stat: os.stat_result) -> _Stamp:
    return _Stamp(stat.st_ino, stat.st_size, stat.st_mtime, stat.st_ctime)


def _digest(file: BinaryIO, size: int) -> bytes:
    digest = hashlib.sha256()
    for start in range(0, size, CHUNK_BYTES):
        digest.update(file.read(min(CHUNK_BYTES, size - start)))
    return digest.digest()


def _lacks_line_end(file: BinaryIO, size: int) -> bool:
    """Return whether the file is text whose last line has no line end."""
    file.seek(0)
    if file.read(4) in ZIP_SIGNATURES:
        return False
    file.seek(max(size - 4, 0))
    return not file.read(min(size, 4)).rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 follows them with a zero.
