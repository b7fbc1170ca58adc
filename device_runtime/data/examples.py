"""From a file to batches: opening it, selecting its examples, fitting them to a manifest, and serving them.

The host and the devices share these rules, so data that an emulation accepts is read alike on a device.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO, cast

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.columns import Encoding, TimeColumn
from device_runtime.data.arrays import Arrays, NpzFile
from device_runtime.data.delimited import folded
from device_runtime.data.encoding import encode, times_in
from device_runtime.data.json_lines import is_json_lines, open_dicts, open_json_lines
from device_runtime.data.records import Field, Records, converted, distinct, reshaped
from device_runtime.data.sequences import arranged, completed, fitted_rows
from device_runtime.data.table import Columns, Table, read_number
from device_runtime.errors import DataError, suggest
from device_runtime.files import open_file, open_text
from device_runtime.interfaces import Batch, Context, Dataset, DataSource, batch_of, collated, rows_in, take
from device_runtime.ragged import Rows
from device_runtime.specs import Feature, Label
from device_runtime.tensors import Array

MAX_TABLE_MEBIBYTES = 8192
ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
PARQUET_SIGNATURE = b"PAR1\x15"

_OTHER_FORMATS = {
    b"\x93NUMPY": "a single NumPy array",
    b"\x1f\x8b": "compressed with gzip",
    # A table may start with PAR1 too, and in Windows-1252 with a pickle's first byte, which is the euro sign.
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
    PARQUET_SIGNATURE: "a Parquet file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"SQLite format 3": "an SQLite database",
}


def open_records(path: Path, expected: Sequence[str], *, whole_lines: bool = False) -> Records:
    """Open an npz, a table or JSON Lines, whatever it is called.

    `expected` are names that it should have, by which a table's header is found. With `whole_lines`, text stops
    before a last line that has no line end.
    """
    with open_file(path, DataError) as file:
        start = file.read(16)
    if start.startswith(ZIP_SIGNATURES):
        return Arrays(NpzFile(path), str(path))
    for signature, kind in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise DataError(f"{path} is {kind}; save the data as CSV, or with numpy.savez(path, x=x, y=y)")
    with open_text(path, MAX_TABLE_MEBIBYTES, DataError) as text:
        lines = cast(TextIO, _WholeLines(text)) if whole_lines else text
        return open_json_lines(lines, str(path)) if is_json_lines(text) else Table(lines, str(path), expected)


def records_in_memory(data: Mapping[str, Any] | Sequence[Any], origin: str) -> Records:
    """Open a program's own data: a dict with an array for each name, or a list with a dict for each example."""
    return Arrays(data, origin) if isinstance(data, Mapping) else open_dicts(data, origin)


class _WholeLines:
    """A text file without a last line that has no line end. It has only the methods that a table is read with."""

    def __init__(self, text: TextIO) -> None:
        self._text, self.seek = text, text.seek

    def readline(self, limit: int) -> str:
        line = self._text.readline(limit)
        return line if line.endswith("\n") or len(line) == limit else ""


class StoredLabel(NamedTuple):
    """What a job says of a label, before a bundle has a `Label` for it."""

    columns: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None


Labels = Mapping[str, Label | StoredLabel]
Sources = Mapping[str, Encoding | tuple[str, ...] | None]
"""What makes each feature: an encoding, columns that are stacked as they are, or else an array of its name."""


def columns_in(sources: Sources) -> list[str]:
    """Return the columns that these features read."""
    return [
        column for each in sources.values() for column in (each.columns if isinstance(each, Encoding) else each or ())
    ]


def stored_names(labels: Labels) -> list[str]:
    """Return the arrays or columns that hold the labels."""
    return [stored for name, label in labels.items() for stored in label.columns or [name]]


class TimedBatch(Batch):
    """All of a device's examples, with a time for each, which a holdout by time goes by."""

    def __init__(self, examples: Batch, times: Array) -> None:
        super().__init__(examples.get_input(), examples.get_label())
        self.times = times


class StoredExamples(NamedTuple):
    """Features and labels as they are stored."""

    features: dict[str, Field]
    labels: dict[str, Field]
    times: Field | None = None
    """Each example's time, if the job has a column for it."""

    @property
    def fields(self) -> list[Field]:
        """Each feature, then each label, and then any times."""
        return [*self.features.values(), *self.labels.values(), *filter(None, [self.times])]

    @property
    def rows(self) -> int:
        return len(self.fields[0].array)

    def fit(self, manifest: Manifest) -> Batch:
        """Return every row as the programs take it, or raise an error that names the first value that does not fit."""
        examples = batch_of(*self.fit_arrays(manifest))
        return TimedBatch(examples, self.times.values) if self.times else examples

    def fit_arrays(self, manifest: Manifest) -> tuple[dict[str, Rows], dict[str, Rows]]:
        inputs = {name: fit_feature(self.features[name], each) for name, each in manifest.stored_features.items()}
        return completed(inputs, self.fit_labels(manifest), self.features | self.labels, manifest)

    def fit_labels(self, manifest: Manifest) -> dict[str, Rows]:
        return {name: fit_label(self.labels[name], each, each.classes) for name, each in manifest.labels.items()}


def columns_of(features: Mapping[str, Feature], records: Records, labels: Labels) -> Sources:
    """Return the columns that make each feature. A table's own order is never relied on, since devices' may differ."""
    features = {name: feature for name, feature in features.items() if not feature.made_from}
    columns = {name: feature.source for name, feature in features.items()}
    if not isinstance(records, Columns):
        return columns
    for name, feature in features.items():
        if feature.source:
            continue
        if feature.pad is not None:
            raise DataError(
                f"{records.origin} is a table, but the job's input {name!r} is a sequence; "
                "save JSON Lines, with a list under that name in each line"
            )
        if math.prod(feature.shape) > 1:
            raise DataError(
                f"{records.origin} is a table, and the job does not name the columns that make its input {name!r}; "
                f"save an npz with the arrays {', '.join([*features, *stored_names(labels)])}, "
                f"or list the columns under inputs.{name}.columns in the job file"
            )
        # A single value is in the column of its own name, or in the only one that there is.
        others = records.columns_besides(stored_names(labels))
        columns[name] = others if len(others) == len(features) == 1 else (name,)
    return columns


def select_examples(
    records: Records, sources: Sources, labels: Labels, time: TimeColumn | None = None
) -> StoredExamples:
    """Read the features, the labels and any `time`."""
    fields = {name: _read_label(records, name, label) for name, label in labels.items()}
    features = {
        name: encode(records, name, source) if isinstance(source, Encoding) else records.feature(name, source)
        for name, source in sources.items()
    }
    return StoredExamples(features, fields, times_in(records, time) if time else None)


def _read_label(records: Records, name: str, label: Label | StoredLabel) -> Field:
    """Read a label under its own name, or else from its columns, side by side."""
    if not label.columns or records.has_vector(name, label.columns):
        return records.label(name, label.classes)
    first, *_ = fields = [records.label(column, label.classes) for column in label.columns]
    for field in fields:
        if math.prod(field.shape) != 1:
            raise field.fault(
                f"each example has shape {list(field.shape)}, but several labels make one vector, of a value from "
                "each; to keep them apart, give the job an objective"
            )
        if field.is_text != first.is_text:
            text, numbers = (field, first) if field.is_text else (first, field)
            raise text.fault(
                f"holds text, and {numbers.name!r} numbers, but several labels make one vector; "
                "store them alike or, to keep them apart, give the job an objective"
            )
    values = np.stack([field.values.ravel() for field in fields], axis=1)
    return replace(first, values=values, name=name, columns=tuple(field.name for field in fields))


def shaped(field: Field, feature: Feature) -> Field:
    fix = "change the data, data.features or the shape under inputs"
    if feature.pad is not None:
        fix += ", which for a sequence is that of one step"
    return reshaped(arranged(field, feature), feature.shape, f"the input {field.name!r}", fix)


def fit_feature(field: Field, feature: Feature) -> Rows:
    """Return a feature's values in the shape and dtype of its input."""
    field = arranged(field, feature)
    values = converted(shaped(field, feature), feature.dtype)
    if feature.limit is not None:
        field.refuse(
            (values < 0) | (values >= feature.limit),
            f"is out of range: the embedding takes ids from 0 to {feature.limit - 1}; correct it, or enlarge that",
        )
    return fitted_rows(values, field, feature)


def numbered(labels: Field, classes: Sequence[str] | None) -> Field:
    """Return labels as indices into `classes`. Numbers are indices already, unless the classes are numbers too."""
    if not labels.is_text and not (classes and all(isinstance(_meaning(name), float) for name in classes)):
        return labels
    if not classes:
        raise labels.fault("holds text, but the job's labels are numbers; store numbers, or list the classes")
    texts, indices = distinct(labels.values if labels.is_text else labels.values.astype(np.dtypes.StringDType()))
    exact = {name: index for index, name in enumerate(classes)}
    loose: dict[str | float, int] = {}
    for name, index in exact.items():
        loose[_meaning(name)] = -1 if _meaning(name) in loose else index
    found = np.array([exact.get(text, loose.get(_meaning(text), -1)) for text in texts])
    if found.min() < 0:
        hint = suggest(texts[int(found.argmin())], classes)
        labels.refuse(found[indices] < 0, f"is not one of the classes; correct it, or add it to classes ({hint})")
    return labels.holding(found[indices])


def _meaning(text: str) -> str | float:
    """Return a key that is equal for `Walk` and `walk`, and for `1` and `1.0`."""
    number = read_number(text)
    return folded(text) if math.isnan(number) else number


def fit_label(stored: Field, label: Label, classes: Sequence[str] | None) -> Rows:
    """Return labels as the loss takes them: class indices, targets from 0 to 1, or plain values."""
    stored = arranged(stored, label)
    return fitted_rows(_label_values(stored, label, classes), stored, label)


def _label_values(stored: Field, label: Label, classes: Sequence[str] | None) -> Array:
    if stored.is_text and label.kind == "value" and label.dtype == "float32":
        raise stored.fault("holds text, but the loss compares numbers; use Loss.CrossEntropyLoss, or store numbers")
    labels = numbered(stored, classes)
    if label.kind == "index":
        _check_indices(stored, labels.values, label.class_count, label.ignore_index)
    elif label.kind != "value":
        axis = label.class_axis % (1 + len(label.shape))
        count = (1, *label.shape)[axis]
        if count > 1 and label.pad is None and math.prod(labels.shape) * count == math.prod(label.shape):
            _check_indices(stored, labels.values, count, None)
            return _one_hot(labels, label, axis)
        stored.refuse(
            (labels.values < 0) | (labels.values > 1),
            "is out of range, since the loss takes targets from 0 to 1; "
            "list two labels under classes, or give the model an output for each class",
        )
    return converted(reshaped(labels, label.shape, "the loss", "change the labels or the model's output"), label.dtype)


def _check_indices(stored: Field, indices: Array, count: int | None, ignored: int | None) -> None:
    if indices.dtype.kind == "f":
        stored.refuse(indices % 1 != 0, "is not a class number; correct it, or use Loss.MSELoss for amounts")
    wrong = (indices < 0) | (indices >= count) if count else indices < 0
    if ignored is not None:
        wrong &= indices != ignored
    scored = f"the model scores {count} classes, numbered 0 to {count - 1}" if count else "classes are numbered from 0"
    other_fix = "" if stored.is_text else ", or list the labels under classes to renumber them"
    stored.refuse(wrong, f"is out of range: {scored}; give the model an output for each class{other_fix}")


def _one_hot(labels: Field, label: Label, axis: int) -> Array:
    shape = (*label.shape[: axis - 1], 1, *label.shape[axis:])
    indices = converted(reshaped(labels, shape, "the loss", "reshape the labels"), "int64")
    targets = np.zeros((len(indices), *label.shape), label.dtype)
    np.put_along_axis(targets, indices, 1, axis)
    return targets


class UnpaddedDataset(Dataset):
    """A dataset that keeps sequences as they are, and pads each batch only as far as its own rows need."""

    def next_rows(self, count: int) -> Batch:
        """Return the next rows, unpadded. The last of an epoch may be fewer, and the next call starts again."""
        raise NotImplementedError

    def get_next_batch(self, batch_size: int) -> Batch:
        return collated(self.next_rows(batch_size))


def all_examples(dataset: Dataset) -> Batch:
    """Return all of a dataset that is not empty, without padding that would tie one example to the others."""
    if not isinstance(dataset, UnpaddedDataset):
        return next(dataset.batches(dataset.size()))
    dataset.reset()
    return dataset.next_rows(dataset.size())


class ArrayDataset(UnpaddedDataset):
    """Examples in memory, or none. Batches are copies, so a transform that works in place cannot change the data."""

    def __init__(self, examples: Batch | None) -> None:
        self._examples = Batch(np.empty(0), np.empty(0)) if examples is None else examples
        self._position = 0

    def size(self) -> int:
        return rows_in(self._examples)

    def next_rows(self, count: int) -> Batch:
        start = self._position if self._position < self.size() else 0
        self._position = min(start + count, self.size())
        return take(self._examples, np.arange(start, self._position))

    def reset(self) -> None:
        self._position = 0

    def batches(self, batch_size: int, shuffler: np.random.Generator | None = None) -> Iterator[Batch]:
        order = np.arange(self.size()) if shuffler is None else shuffler.permutation(self.size())
        for start in range(0, len(order), batch_size):
            yield collated(take(self._examples, order[start : start + batch_size]))


class ArraySource(DataSource):
    def __init__(self, train: Batch | None, test: Batch | None = None) -> None:
        self._examples = {"train": train, "test": test}

    @property
    def times(self) -> Array | None:
        """The time of each training example, if they have times."""
        return train.times if isinstance(train := self._examples["train"], TimedBatch) else None

    def get_dataset(self, dataset_type: str, ctx: Context) -> Dataset:
        if dataset_type not in self._examples:
            raise DataError(f"there is no {dataset_type!r} dataset; {suggest(dataset_type, self._examples)}")
        return ArrayDataset(self._examples[dataset_type])
