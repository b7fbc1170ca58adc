"""JSON Lines, with an object for each example: a table like any other or, where a field holds lists, named arrays.

Lines become arrays a few mebibytes at a time. A field that is not asked for may be missing, or hold anything. A
program's list of dicts is read by the same rules.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np

from device_runtime.data.arrays import Arrays
from device_runtime.data.delimited import folded
from device_runtime.data.records import CHUNK_BYTES, Field, Records
from device_runtime.data.table import TypedColumns
from device_runtime.errors import DataError
from device_runtime.ragged import Ragged, Rows, as_ragged, concatenate
from device_runtime.tensors import Array

MAX_LINE_MEBIBYTES = 16
MAX_FIELDS = 4096
MAX_AXES = 16

_MAX_LINE = MAX_LINE_MEBIBYTES * 2**20
_FIRST_LINES = 3
"""A comment may come first, and should be refused as JSON Lines and not as a table."""
_OBJECT = re.compile(r'\s*+\{\s*+".*\}[ \t]*\n')
_KINDS = {str: "text", list: "lists", dict: "objects", type(None): "null"} | dict.fromkeys(
    (bool, int, float), "numbers"
)


def is_json_lines(text: TextIO) -> bool:
    """Return whether one of a text's first lines is a whole object, other than LEAF's, and go back to its start."""
    lines = [text.readline(_MAX_LINE) for _ in range(_FIRST_LINES)]
    text.seek(0)
    return any(_OBJECT.fullmatch(line) and '"user_data"' not in line for line in lines)


def open_json_lines(text: TextIO, origin: str) -> Records:
    return _Fields(_blocks(text, origin), origin, "line").records()


def open_dicts(examples: Sequence[Any], origin: str) -> Records:
    """Open a program's list with a dict for each example. Messages count them from 0."""
    if not examples:
        raise DataError(f"{origin} is an empty list; add a dict for each example")
    block = {}
    for number, example in enumerate(examples):
        if not (isinstance(example, Mapping) and example and all(isinstance(name, str) for name in example)):
            raise DataError(
                f'{origin}, record {number}: is not a dict of values by name, such as {{"age": 39, "y": 0}}'
            )
        block[number] = {name: _as_json(value) for name, value in example.items()}
    return _Fields([block], origin, "record").records()


def _as_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, np.datetime64) else value


def _blocks(text: TextIO, origin: str) -> Iterator[dict[int, dict[str, Any]]]:
    """Yield some examples at a time, by the numbers of their lines."""
    block, size = {}, 0
    for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE + 1), ""), 1):
        if not line.isspace():
            block[number] = _example(line, f"{origin}, line {number}")
        if (size := size + len(line)) >= CHUNK_BYTES and block:
            yield block
            block, size = {}, 0
    if block:
        yield block


def _example(line: str, place: str) -> dict[str, Any]:
    if len(line) > _MAX_LINE:
        raise DataError(f"{place}: is over {MAX_LINE_MEBIBYTES} MiB, which is the limit; divide the example")
    try:
        example = json.loads(line)
    except (RecursionError, ValueError) as error:
        reason = "nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", "a huge number")
        raise DataError(f"{place}: is not JSON ({reason}); write one whole object on each line") from None
    if not isinstance(example, dict) or not 0 < len(example) <= MAX_FIELDS:
        raise DataError(
            f'{place}: is not an object of 1 to {MAX_FIELDS:,} fields; write one such as {{"x": [3, 1, 4], "y": 0}}'
        )
    return example


class UnevenValues(ValueError):
    """JSON values that make no array. The message follows their name."""


def from_json(values: list[Any]) -> Rows:
    """Return a JSON value for each example as an array, or as sequences if they are lists of different lengths.

    The lists are flattened first, since NumPy would make text of numbers among text.
    """
    shape, lengths = [len(values)], None
    while (kinds := set(map(type, values))) == {list} and len(shape) <= MAX_AXES:
        sizes = set(map(len, values))
        if len(sizes) == 1:
            shape.append(sizes.pop())
        elif len(shape) == 1 and lengths is None:
            lengths = np.fromiter(map(len, values), np.int64, len(values))
            shape = [int(lengths.sum())]
        else:
            raise UnevenValues(
                f"has inner lists of {min(sizes):,} to {max(sizes):,} values, and only the outermost list of an "
                "example may vary in length; pad or cut the inner ones"
            )
        values = [value for row in values for value in row]
    if kinds != {str} and not kinds <= {bool, int, float}:
        found = " and ".join(sorted({_KINDS.get(kind, kind.__name__) for kind in kinds}))
        raise UnevenValues(f"holds {found}; store only numbers or only text, at most {MAX_AXES} lists deep")
    dtype: Any = np.dtypes.StringDType() if str in kinds else float if float in kinds else int if int in kinds else bool
    try:
        array = np.array(values, dtype).reshape(shape)
    except OverflowError:
        raise UnevenValues("has a number that does not fit in 64 bits; correct it") from None
    except UnicodeError:
        raise UnevenValues("has text that is not Unicode; correct it") from None
    return array if lengths is None else Ragged.cut(array, lengths)


class _Fields(Mapping[str, Rows]):
    """The examples' fields, each with a row for every one. Asking for one that makes no array raises its fault."""

    def __init__(self, blocks: Iterable[dict[int, dict[str, Any]]], origin: str, unit: str) -> None:
        """`unit` is what messages call an example, before its number."""
        self.origin, self._unit, self._has_lists = origin, unit, False
        self._first: dict[str, Any] = {}
        self._faults: dict[str, str] = {}
        self._pieces, lines = dict[str, dict[int, Rows]](), list[int]()
        """The values of each field, by the row at which each block starts."""
        for examples in blocks:
            if not self._first:
                self._first = next(iter(examples.values()))
                self._has_lists = list in map(type, self._first.values())
            sound = self._first.keys() - self._faults.keys()
            for name in self._first | {name: None for example in examples.values() for name in example}:
                if (piece := self._piece(name, examples) if name in sound else None) is None:
                    if name not in self._pieces and len(self._pieces) >= MAX_FIELDS:
                        continue
                    piece = _loose(example.get(name) for example in examples.values())
                self._pieces.setdefault(name, {})[len(lines)] = piece
            lines += examples
        self.late_names = tuple(name for name in self._pieces if name not in self._first)
        if not lines:
            raise DataError(f"{origin} has no whole line; add the examples")
        self.lines = np.array(lines)
        for name in self._first.keys() - self._faults.keys():
            try:
                self._pieces[name] = {0: _joined(list(self._pieces[name].values()))}
            except ValueError:
                self._faults[name] = self._unlike(name)

    def records(self) -> Records:
        return _JsonArrays(self) if self._has_lists else _JsonTable(self)

    def __iter__(self) -> Iterator[str]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)

    def __getitem__(self, name: str) -> Rows:
        if name in self._faults:
            raise DataError(self._faults[name])
        return self._pieces[name][0]

    def field(self, values: Rows, name: str, first_row: int = 0, *, is_column: bool = False) -> Field:
        place = {"columns": (name,) if is_column else None, "first_row": first_row}
        return _LineField.of(values, self.origin, name, **place, lines=self.lines, unit=self._unit)

    def cells(self, name: str) -> Field:
        if name in self._first and name not in self._faults:
            return self.field(self[name], name, is_column=True).as_cells()
        values = np.full(len(self.lines), None)
        for start, piece in self._pieces[name].items():
            values[start : start + len(piece)] = _loose(piece)
        return self.field(values, name, is_column=True).as_cells()

    def _missing(self, number: int, name: str) -> str:
        return f"{self._place(number, name)}: is missing; fill it in, or remove the {self._unit}"

    def _unlike(self, name: str) -> str:
        return f"{self.origin}, field {name!r:.60}: differs in form between {self._unit}s; write them all alike"

    def _place(self, number: int, name: str) -> str:
        return f"{self.origin}, {self._unit} {number}, field {name!r:.60}"

    def _piece(self, name: str, examples: Mapping[int, Mapping[str, Any]]) -> Rows | None:
        """Return some lines' values of a field, or note the first line at fault and return None."""
        first, values = self._first[name], [example.get(name) for example in examples.values()]
        try:
            from_json([first, values[0]])
            return from_json(values)
        except UnevenValues:
            pass
        for number, value in zip(examples, values, strict=True):
            first = value if first == [] else first
            try:
                from_json([first, value])
            except UnevenValues as error:
                fault = self._missing(number, name) if value is None else f"{self._place(number, name)}: {error}"
                self._faults[name] = fault
                return None
        self._faults[name] = self._unlike(name)
        return None


def _loose(values: Iterable[Any]) -> Array:
    """Return values of any types, one to a row. Lists and objects can be no cells, so only their type is kept."""
    return np.fromiter((type(value)() if type(value) in (list, dict) else value for value in values), object)


def _joined(pieces: Sequence[Rows]) -> Rows:
    if len({piece.shape[1:] for piece in pieces}) == 1:
        return concatenate(pieces)
    return Ragged.of([row for piece in pieces for row in as_ragged(piece)])


@dataclass(frozen=True, kw_only=True)
class _LineField(Field):
    """A field whose faults are reported by their lines."""

    lines: Array
    unit: str

    def fault(self, problem: str) -> DataError:
        return DataError(f"{self.origin}, field {', '.join(map(repr, self.columns or [self.name])):.300}: {problem}")

    def place(self, row: int, offset: int = 0) -> str:
        name = self.columns[offset] if self.columns else self.name
        return f"{self.origin}, {self.unit} {self.lines[self.first_row + row]}, field {name!r}"


class _JsonArrays(Arrays):
    def __init__(self, fields: _Fields) -> None:
        super().__init__(fields, fields.origin)
        self._fields, self.late_names = fields, fields.late_names

    def cells(self, column: str) -> Field:
        if column not in self.late_names:
            self._require(column)
        return self._fields.cells(column)

    def _as_field(self, rows: Rows, name: str, first_row: int) -> Field:
        return self._fields.field(rows, name, first_row)


class _JsonTable(TypedColumns):
    def __init__(self, fields: _Fields) -> None:
        super().__init__(list(fields), fields.origin)
        self._fields, self.late_names = fields, fields.late_names

    def chunks(self, names: Sequence[str]) -> Iterator[dict[str, Rows]]:
        yield {name: self._column(self._find(name)).values for name in names}

    def cells(self, column: str) -> Field:
        late = [] if self._matches(column) else [name for name in self.late_names if folded(name) == folded(column)]
        return self._fields.cells(late[0] if late else self._header[self._find(column)])

    def _column(self, position: int) -> Field:
        name = self._header[position]
        return self._fields.field(self._fields[name], name, is_column=True).finite()
