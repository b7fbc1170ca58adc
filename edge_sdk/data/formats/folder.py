"""A folder with one file of rows for each device, named after it."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from device_runtime.data.delimited import folded
from device_runtime.data.records import Records
from device_runtime.data.table import Columns
from device_runtime.errors import DataError
from device_runtime.ragged import Rows, all_values
from edge_sdk.data.examples import ByClient, ClientId, Examples, InvalidData, count_rows, join, text_as_bytes
from edge_sdk.data.federated import FederatedData
from edge_sdk.data.formats.detection import Format, detect, open_rows
from edge_sdk.data.formats.schema import FeatureForm, FeatureSchema

_NOT_DATA = re.compile(r"\.|~\$|(readme|license|licence)\b|(thumbs\.db|desktop\.ini|_success)$|.*(~|\.md)$", re.I)
_ENDING = re.compile(r"\.(csv|tsv|tab|txt|dat|npz|jsonl|ndjson|parquet|pq)$|[-._]images?[-._]idx\d.*", re.I)
_SPLIT = re.compile(rb"train(ing)?|test(ing)?|t10k|val(id(ation)?)?", re.I)


class FolderFederatedData(FederatedData):
    """A folder's files as clients, in the order of their ids, with a feature for each column or array.

    Opening it checks every file. `expected` are names by which a table's header is found. With `only`, other columns
    and arrays are left unread. With `raw_besides`, a table's other columns are text, as a device would encode them: as
    numbers they could not hold `3+`, the spelling of `3.10`, or every digit of a long id.
    """

    def __init__(
        self,
        path: Path,
        expected: Sequence[str] = (),
        only: Sequence[str] | None = None,
        raw_besides: Sequence[str] | None = None,
    ) -> None:
        self._folder, self._files = path.absolute(), _device_files(path)
        first = open_rows(self._folder / next(iter(self._files.values())), expected)
        self._names = tuple(only or first.names())
        self._expected = expected or self._names
        plain = set(map(folded, self._names if raw_besides is None else raw_besides))
        self._raw = [name for name in self._names if folded(name) not in plain]
        self._schema = FeatureSchema()
        self._text_columns: set[str] = set()
        self._counts = ByClient[int]()
        for client_id in self._files:
            records = self._open(client_id)
            _check_alike(records, first, has_every_name=only is None)
            examples = self._read(records)
            if isinstance(records, Columns) and (conflicts := self._schema.conflicts(examples)):
                self._resolve_conflicts(conflicts)
                examples = self._read(records)
            are_lists = detect(self._folder / self._files[client_id]) in (Format.PARQUET, Format.JSON_LINES)
            self._schema.widen(examples, records.origin, are_lists=are_lists)
            self._counts[client_id] = count_rows(examples)

    def _sizes(self) -> Iterable[tuple[ClientId, int]]:
        return self._counts.items()

    def _size(self, client_id: ClientId) -> int:
        return self._counts[client_id]

    def _place(self, client_id: ClientId) -> str:
        return str(self._folder / self._files[client_id])

    def _examples(self, client_id: ClientId) -> Examples:
        return self._schema.fit(self._read(self._open(client_id)))

    def _open(self, client_id: ClientId) -> Records:
        return open_rows(self._folder / self._files[client_id], self._expected)

    def _read(self, records: Records) -> Examples:
        examples: dict[str, Rows] = {
            name: _as_text(records, name) for name in self._raw if isinstance(records, Columns)
        }
        if others := [name for name in self._names if name not in examples]:
            examples |= join(list(records.chunks(others)))
        for name in others if isinstance(records, Columns) else ():
            if examples[name].dtype.kind == "f" and np.isnan(all_values(examples[name])).any():
                records.feature(name, [name])  # Raises, naming the cell that is missing.
        examples |= {name: records.identifiers(name).values for name in self._text_columns}
        return text_as_bytes({name: examples[name] for name in self._names})

    def _resolve_conflicts(self, names: Sequence[str]) -> None:
        """Decide columns that are text in some files and numbers in others.

        As in a single table, a column holds numbers if most of it does, which a short file cannot tell by itself.
        """
        numbers: Counter[str] = Counter()
        first_with_text: dict[str, ClientId] = {}
        total = 0
        for client_id in self._files:
            for chunk in self._open(client_id).chunks(names):
                total += count_rows(chunk)
                for name, values in chunk.items():
                    if values.dtype.kind in "TU":
                        first_with_text.setdefault(name, client_id)
                    else:
                        numbers[name] += len(values)
        for name in names:
            if numbers[name] > total / 2:
                self._open(first_with_text[name]).feature(name, [name])  # Raises, naming the cell that is no number.
            self._text_columns.add(name)
            self._schema.forms[name] = FeatureForm(np.dtype(object), ())


def _as_text(records: Records, column: str) -> np.ndarray:
    """Return a column's cells as text. Numbers lose their commas, which only their own file can explain."""
    texts = records.cells(column).values.astype(np.dtypes.StringDType())
    if any("," in text for text in texts.tolist()):
        with suppress(DataError):
            return records.amounts(column).values.astype(texts.dtype)
    return texts


def _device_files(folder: Path) -> ByClient[str]:
    try:
        paths = sorted(path for path in folder.iterdir() if not _NOT_DATA.match(path.name) and not path.is_dir())
    except OSError as error:
        raise InvalidData(f"cannot read {folder}: {error.strerror}; check the path") from error
    files: dict[ClientId, str] = {}
    for path in paths:
        if "label" in path.name.lower() and detect(path) is Format.IDX:
            continue
        other = files.setdefault(os.fsencode(_ENDING.sub("", path.name)), path.name)
        if other != path.name:
            raise InvalidData(f"{folder}: {other} and {path.name} name the same device; rename or remove one")
    if not files:
        raise InvalidData(f"{folder} has no data files; name a folder that itself holds one file for each device")
    if all(map(_SPLIT.fullmatch, files)):
        raise InvalidData(f"{folder} holds splits, not devices: {', '.join(files.values())}; name one of these files")
    return ByClient(sorted(files.items()))


def _check_alike(records: Records, first: Records, *, has_every_name: bool) -> None:
    if records.class_names() != first.class_names():
        raise InvalidData(f"{records.origin} lists other `classes` than {first.origin}; number both alike")
    if has_every_name:
        spell = folded if isinstance(records, Columns) else str
        known = set(map(spell, first.names()))
        if extra := [name for name in records.names() if spell(name) not in known]:
            raise InvalidData(
                f"{records.origin} has {extra[0]!r}, which {first.origin} lacks; "
                "give every device's file the same columns or arrays"
            )
