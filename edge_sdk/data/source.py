"""Opening a dataset. A job and the `data` commands both come through `Selection.open`.

A source holds either rows, which a column or a partition has yet to deal to clients, or clients of its own. Opening one
reads as little as its format allows, and a name is looked up only when it is first used.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from device_runtime.data.arrays import Arrays
from device_runtime.data.delimited import folded
from device_runtime.data.device_data import InMemory
from device_runtime.data.examples import records_in_memory
from device_runtime.data.records import Field, Records, reshaped
from device_runtime.data.table import Columns
from device_runtime.errors import DataError, suggest
from device_runtime.ragged import Ragged, Rows, all_values, has_arrays
from edge_sdk.data.batching import ClientDataset
from edge_sdk.data.examples import ClientId, Examples, InvalidData, as_text, count_rows, is_text, join, name_client
from edge_sdk.data.federated import FederatedData
from edge_sdk.data.formats import Format, detect, open_dataset, splits_of
from edge_sdk.data.formats.schema import Projectable, choose_split
from edge_sdk.data.partition import RowOwners, assign_by_column


@dataclass(frozen=True)
class Selection:
    """What to read of a dataset. The fields mean what the keys of a job's `data` section do."""

    client: str | None = None
    labels: Sequence[str] = ()
    features: Sequence[str] = ()
    split: str | None = None
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The shape of one example, for features that are stored flat."""
    raw_besides: Sequence[str] | None = None
    """If columns are to be encoded, those that are not. The rest may then hold anything, and keep their spelling."""

    def open(self, given: Path | InMemory | FederatedData, origin: str) -> "RowSource | ClientSource":
        """Open a file, a folder, or data that is already in memory. `origin` is what messages call it."""
        if isinstance(given, FederatedData):
            return ClientSource(given, self, origin)
        if not isinstance(given, Path):
            return RowSource(records_in_memory(given, origin), self)
        expected = [*self.labels, *filter(None, [self.client]), *self.features]
        only = [*self.features, *self.labels] if self.features and self.labels else None
        opened = open_dataset(
            given, expected=expected, only=only, split=self.split, shapes=self.shapes, raw_besides=self.raw_besides
        )
        return RowSource(opened, self) if isinstance(opened, Records) else ClientSource(opened, self, origin, given)

    def with_training_split(self, path: Path) -> Self:
        """Return this selection with a split that sounds like training data, if it names none and `path` has any."""
        if self.split is not None or not (known := splits_of(path)):
            return self
        return replace(self, split=min(known, key=lambda name: (name != "train", "train" not in name.lower())))

    def splits(self, path: Path) -> tuple[str | None, tuple[str, ...]]:
        """Return the split of `path` that is read, and all that it has."""
        known = splits_of(path)
        return choose_split(path, self.split, known) if known else None, known


class Source:
    """An open dataset, which gives the selected features as they are stored, a piece at a time."""

    _usual_labels: Sequence[str] = ("y", "label", "labels")

    def __init__(self, selection: Selection, origin: str) -> None:
        self.selection, self.origin = selection, origin

    @cached_property
    def labels(self) -> list[str]:
        """The labels' names as the source spells them. If none is selected, the first usual name serves, if any."""
        if self.selection.labels:
            return list(dict.fromkeys(map(self._spelling, self.selection.labels)))
        return [name for usual in self._usual_labels for name in self._available if folded(name) == usual][:1]

    @cached_property
    def names(self) -> list[str]:
        """The selected features, the labels among them, as the source spells them."""
        chosen = [*map(self._spelling, self.selection.features), *self.labels] if self.selection.features else None
        if not (names := list(dict.fromkeys(chosen or self._available))):
            raise DataError(f"{self.origin} has nothing but its clients' ids; add the examples")
        return names

    def check_names(self) -> None:
        """Look up every selected name now, so that a misspelt one is not found only after a long pass."""
        _ = self.names, self._shapes

    def chunks(self) -> Iterator[Examples]:
        """Yield every row, in order."""
        raise NotImplementedError

    def count_rows(self) -> int:
        raise NotImplementedError

    def read_label(self, name: str) -> Field:
        """Return every row's value of one of the `labels`, in order."""
        raise NotImplementedError

    def class_names(self) -> tuple[str, ...] | None:
        """Return the classes that the file itself lists, if it lists any."""
        return None

    @cached_property
    def _available(self) -> Sequence[str]:
        """Every feature or column that could be selected."""
        raise NotImplementedError

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {self._spelling(name): tuple(shape) for name, shape in self.selection.shapes.items()}

    def _spelling(self, name: str) -> str:
        alike = [known for known in self._available if folded(known) == folded(name)]
        if name not in alike and len(alike) != 1:
            raise DataError(f"{self.origin} has no feature or column {name!r}; {suggest(name, self._available)}")
        return name if name in alike else alike[0]

    def _reshaped(self, rows: Examples, origin: str) -> Examples:
        shaped = dict(rows)
        for name, shape in self._shapes.items():
            if name in rows and count_rows(rows):
                shaped[name] = reshaped(Field.of(rows[name], origin, name), shape, "--shape", "correct that").array
            elif name in rows:
                shaped[name] = rows[name].reshape(0, *shape)
        return shaped


class RowSource(Source):
    """Rows that a column or a partition has yet to deal to clients."""

    def __init__(self, records: Records, selection: Selection) -> None:
        super().__init__(selection, records.origin)
        self.records = records
        if isinstance(records, Columns):  # A column named y is as likely to be an axis as a label.
            self._usual_labels = ("label",)

    @cached_property
    def assignment(self) -> RowOwners | None:
        """Each row's client according to the selected client column, or None if there is no such column."""
        return assign_by_column(self.records, self.selection.client) if self.selection.client else None

    def chunks(self) -> Iterator[Examples]:
        return (self._reshaped(chunk, self.origin) for chunk in self._chunks(self.names))

    def count_rows(self) -> int:
        return sum(map(count_rows, self._chunks((self.labels or self.names)[:1])))

    def read_label(self, name: str) -> Field:
        return self.records.label(name, None)

    def class_names(self) -> tuple[str, ...] | None:
        return self.records.class_names()

    @cached_property
    def _available(self) -> Sequence[str]:
        ids = [self.assignment.column] if self.assignment else []
        if isinstance(self.records, Columns):
            return self.records.columns_besides(ids)
        return [name for name in self.records.names() if name not in ids]

    def _chunks(self, names: Sequence[str]) -> Iterator[Examples]:
        try:
            yield from self.records.chunks(names)
        except DataError as error:
            if not self.selection.features and ", column " in str(error):
                raise DataError(f"{error}, or choose the other columns with --features") from error
            raise


class ClientSource(Source):
    """A dataset with clients of its own, which are read one at a time."""

    def __init__(self, data: FederatedData, selection: Selection, origin: str, path: Path | None = None) -> None:
        super().__init__(selection, origin)
        self.data, self._path = data, path

    @property
    def database(self) -> Path | None:
        """The SQLite file whose contents alone decide what this source holds, if it was opened from one."""
        return self._path if self._path and detect(self._path) in (Format.FEDJAX, Format.TFF) else None

    @property
    def records(self) -> "ClientRecords":
        """Some examples of the first client that has any, which show what the features are."""
        return self.records_of(*self._sample())

    def records_of(self, client_id: ClientId, client: ClientDataset) -> "ClientRecords":
        return ClientRecords(client, f"{self.origin}, {name_client(client_id)}")

    def projected(self, names: Collection[str]) -> "ClientSource":
        """Return this source with only these features, if its format can leave the others unread."""
        if not isinstance(self.data, Projectable):
            return self
        return ClientSource(self.data.projected(names), self.selection, self.origin, self._path)

    def clients(self) -> Iterator[tuple[ClientId, Examples]]:
        """Yield each client's id and selected features, which are checked to be alike throughout."""
        names, checker = self.names, SchemaChecker(self.origin)
        for client_id, client in (self.projected(names) if self.selection.features else self).data.clients():
            rows = client.raw_examples
            if self.selection.features:
                rows = {name: rows[name] for name in names if name in rows} or rows
            rows = self._reshaped(rows, f"{self.origin}, {name_client(client_id)}")
            if count_rows(rows):
                checker.check(client_id, rows)
            yield client_id, rows

    def chunks(self) -> Iterator[Examples]:
        return (rows for _, rows in self.clients() if count_rows(rows))

    def count_rows(self) -> int:
        return sum(size for _, size in self.data.client_sizes())

    def read_label(self, name: str) -> Field:
        from edge_sdk.data.progress import counting  # Every worker imports this file, and needs no terminal.

        with counting("Reading labels", self.count_rows()) as advance:
            pieces = []
            for rows in self.chunks():
                pieces.append({name: deepcopy(rows[name])})  # A view could keep the whole client alive.
                advance(count_rows(rows))
        return ClientRecords(ClientDataset(join(pieces)), self.origin).label(name, None)

    def warn_of_empty_clients(self, empty: int) -> None:
        if empty:
            count = "1 client has no examples, and is" if empty == 1 else f"{empty:,} clients have no examples, and are"
            logging.getLogger(__name__).warning("%s: %s left out", self.origin, count)

    @cached_property
    def _available(self) -> Sequence[str]:
        return list(self._sample()[1].raw_examples)

    def _sample(self) -> tuple[ClientId, ClientDataset]:
        if isinstance(self.data, Projectable):
            client_id, examples = self.data.first_example()
            return client_id, ClientDataset(examples)
        for client_id, client in self.data.clients():
            if len(client):
                return client_id, client
        raise DataError(f"{self.origin} has no client with any examples; use other data, or another split")


class ClientRecords(Arrays):
    """One client's examples as records. Features with a single value for each example may serve as columns."""

    def __init__(self, client: ClientDataset, origin: str) -> None:
        try:
            self._features = client.all_examples()
        except InvalidData as error:
            raise InvalidData(f"{origin}: {error}") from error
        super().__init__(self._features, origin)

    def class_names(self) -> None:
        return None

    def features_besides(self, names: Sequence[str]) -> tuple[str, ...]:
        taken = set(map(self._spelling, names))
        return tuple(name for name in self._features if name not in taken)

    def are_columns(self, names: Sequence[str]) -> bool:
        return all(_holds_single_values(self._features.get(self._spelling(name))) for name in names)

    def cells(self, column: str) -> Field:
        return super().cells(self._spelling(column))

    def feature(self, name: str, columns: Sequence[str] | None) -> Field:
        if not columns or (name in self._features and not self.are_columns([name])):
            return super().feature(name, None)
        fields = [Arrays.feature(self, column, None) for column in columns]
        for each in fields:
            if each.shape:
                raise each.fault(f"each example has shape {list(each.shape)}, but a column holds single values")
        values = np.stack([each.values for each in fields], axis=1, dtype=np.float64)
        return Field(values, self.origin, name, tuple(columns))

    def _array(self, name: str) -> Rows:
        rows: Any = self._features.get(name := self._spelling(name))
        values = all_values(rows)
        if isinstance(values, np.ndarray) and values.dtype.kind in "OS" and isinstance(next(values.flat, 0), bytes):
            texts = np.array([as_text(item) for item in values.flat]).reshape(values.shape)
            return replace(rows, values=texts) if isinstance(rows, Ragged) else texts
        if isinstance(rows, np.ndarray) and has_arrays(rows) and isinstance(rows[0], np.ndarray):
            return self._sequences(name, rows)  # Another client's may differ in length, even if these do not.
        return super()._array(name)

    def _spelling(self, name: str) -> str:
        """Return the feature's own name. Letter case is ignored, as in the table that it may have come from."""
        if name in self._features:
            return name
        return next((own for own in self._features if folded(own) == folded(name)), name)


def _holds_single_values(rows: Any) -> bool:
    return len(getattr(rows, "shape", ())) == 1 and not has_arrays(rows)


class SchemaChecker:
    """Refuses a client whose features differ from the first client's in name, kind or shape, but for their lengths."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._first: tuple[ClientId, dict[str, _Form]] | None = None
        self._sequences: set[str] = set()

    def check(self, client_id: ClientId, features: Examples) -> None:
        forms = {name: _Form.of(values) for name, values in features.items()}
        self._sequences.update(name for name, values in features.items() if isinstance(values, Ragged))
        self._first = first_id, first = self._first or (client_id, forms)
        for name in (*first, *forms):
            one, other = forms.get(name), first.get(name)
            if one != other and not (one and other and name in self._sequences and one.has_steps_of(other)):
                raise DataError(
                    f"{self._origin}, {name_client(client_id)}, feature {name!r}: is {forms.get(name, 'absent')}, "
                    f"but for {name_client(first_id)} it is {first.get(name, 'absent')}; give it one form throughout, "
                    "or list the others in data.features or --features"
                )


class _Form(NamedTuple):
    kind: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, values: Rows) -> Self:
        kind = "text" if is_text(values) else values.dtype.name if values.dtype.kind in "mM" else "numbers"
        return cls(kind, values.shape[1:])

    def has_steps_of(self, other: Self) -> bool:
        return (self.kind, len(self.shape), self.shape[1:]) == (other.kind, len(other.shape), other.shape[1:])

    def __str__(self) -> str:
        return f"{self.kind} of shape {list(self.shape)}"
