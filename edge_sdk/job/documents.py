"""A YAML or JSON file as plain values, with the line on which each was written.

PyYAML and `json` do the parsing. This file adds what a job needs of them: lines for messages, a refusal of repeated
keys, limits on size, nesting and aliases, and plain values that mean what they look like.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from device_runtime.files import read_text
from edge_sdk.job.settings import JobError

MAX_MEBIBYTES = 1
MAX_DEPTH = 64
MAX_VALUES = 200_000
"""The most keys and values that a YAML file may have, once its aliases are expanded."""

Place = tuple[str | int, ...]
"""The keys and indices that lead to a value."""

_PLAIN_WORDS = (
    {"": None, "~": None, "null": None}
    | dict.fromkeys(("true", "yes", "on"), True)
    | dict.fromkeys(("false", "no", "off"), False)
)
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_FLOAT = re.compile(r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|\.inf|\.nan)", re.IGNORECASE)
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, or contains itself; flatten it"


@dataclass
class Document:
    """A parsed file or override. `origin` is what messages call it."""

    origin: str
    value: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    spellings: dict[Place, str] = field(default_factory=dict)
    """How each of YAML's numbers and switches was typed, so that a key that takes text can keep `007` or `no`."""

    def fault(self, line: int, problem: str) -> JobError:
        return JobError(f"{self.origin}, line {line}: {problem}")

    def note_key(self, place: Place, line: int) -> None:
        if place in self.lines:
            raise self.fault(line, f"{place[-1]!r} is already given on line {self.lines[place]}; keep one")
        self.lines[place] = line


def read_document(path: Path) -> Document:
    """Read a file that holds a map of keys. It is JSON if it is named so, and otherwise YAML."""
    text = read_text(path, MAX_MEBIBYTES, JobError)
    parse = parse_json if path.suffix.lower() == ".json" and text.strip() else parse_yaml
    document = parse(text, str(path))
    if document.value is None:
        raise JobError(f"{path} is empty; write its keys and values in YAML or JSON")
    if not isinstance(document.value, dict):
        raise JobError(f"{path} should hold keys and their values, as in `key: value`, not {document.value!r:.60}")
    return document


def parse_json(text: str, origin: str) -> Document:
    document = Document(origin)
    try:
        parsed = json.loads(text, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        fix = "check the commas, quotes and brackets there (JSON allows no comments and no comma after a last item)"
        raise document.fault(error.lineno, f"not valid JSON at column {error.colno} ({error.msg}); {fix}") from None
    except RecursionError:
        raise JobError(f"{origin} {_TOO_DEEP}") from None
    except ValueError:
        raise JobError(f"{origin} holds a number with thousands of digits; shorten it") from None
    document.value = _json_value(parsed, (), _key_lines(text), document)
    return document


def _json_value(parsed: Any, place: Place, key_lines: Iterator[int], document: Document) -> Any:
    """Return `parsed` with dicts for its maps, which come as tuples of pairs so that a repeated key is seen."""
    if not isinstance(parsed, list | tuple):
        return parsed
    if len(place) == MAX_DEPTH:
        raise document.fault(max(document.lines.values(), default=1), _TOO_DEEP)
    if isinstance(parsed, list):
        return [_json_value(item, (*place, index), key_lines, document) for index, item in enumerate(parsed)]
    value = {}
    for key, item in parsed:
        document.note_key((*place, key), next(key_lines))
        value[key] = _json_value(item, (*place, key), key_lines, document)
    return value


def _key_lines(text: str) -> Iterator[int]:
    """Yield the line of each key in valid JSON, which `json` does not tell. A key is a string before a colon."""
    line = 1
    for found in re.finditer(r'"(?:[^"\\]|\\.)*"(\s*:)?|\n', text):
        if found[1]:
            yield line
        line += found[0].count("\n")


def parse_yaml(text: str, origin: str) -> Document:
    document = Document(origin)
    try:
        _refuse_deep_yaml(text, document)
        root = yaml.compose(text, _Composer)
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, text, document) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise document.fault(line, f"holds the control character {text[error.position]!r}; remove it") from None
    document.value = None if root is None else _ValueBuilder(document).build(root, ())
    return document


def _refuse_deep_yaml(text: str, document: Document) -> None:
    """Refuse deep nesting from the parser's events, which come without recursion. The composer would overflow."""
    depth = 0
    for event in yaml.parse(text, _Composer):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH and event.start_mark:
            raise document.fault(event.start_mark.line + 1, _TOO_DEEP)


def _syntax_fault(error: yaml.MarkedYAMLError, text: str, document: Document) -> JobError:
    mark, start = error.problem_mark, error.context_mark
    assert mark is not None
    fixes = {"\t": "use spaces, not tabs", "@": 'put the reference in quotes, as in "@name"'}
    fix = fixes.get(text[mark.index : mark.index + 1], "check the indentation, colons, quotes and brackets")
    if "\N{NO-BREAK SPACE}" in text:
        fix += ", and replace no-break spaces with plain ones"
    context = f"{error.context} from line {start.line + 1}, " if start and start.line != mark.line else ""
    return document.fault(mark.line + 1, f"not valid YAML ({context}{error.problem}); {fix}")


class _Composer(yaml.BaseLoader):
    """A loader that leaves plain values to `_plain_value`, since YAML 1.1 reads `1e-3` as text and `010` as eight."""

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        return "plain" if kind is yaml.ScalarNode and implicit[0] else "untagged"


def _plain_value(text: str) -> Any:
    if text.lower() in _PLAIN_WORDS:
        return _PLAIN_WORDS[text.lower()]
    if _INTEGER.fullmatch(text) and len(text) < 100:
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text.replace(".", "") if text[-1].isalpha() else text)
    return text


def as_yaml(value: Any) -> str:
    """Write plain values as YAML that `parse_yaml` reads back as they are."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    """A dumper that also quotes the text that only `_plain_value` would take for something else, such as `1e-3`."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        is_ambiguous = tag.endswith(":str") and not isinstance(_plain_value(value), str)
        return super().represent_scalar(tag, value, '"' if is_ambiguous else style)


class _ValueBuilder:
    """Turns nodes into values. Each alias becomes a copy, so that an override changes one place only."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._count = 0

    def build(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        self._check(node, depth)
        if isinstance(node, yaml.MappingNode):
            entries = self._entries(node, place, depth)
            return {key: self.build(item, (*place, key), depth + 1) for key, item in entries.items()}
        if isinstance(node, yaml.SequenceNode):
            self._document.lines.update(((*place, index), _line(item)) for index, item in enumerate(node.value))
            return [self.build(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
        value = _plain_value(node.value) if node.tag == "plain" else node.value
        if isinstance(value, int | float):
            self._document.spellings[place] = node.value
        return value

    def _check(self, node: yaml.Node, depth: int) -> None:
        self._count += 1
        if self._count > MAX_VALUES:
            raise self._document.fault(_line(node), f"expands to over {MAX_VALUES:,} values; use fewer aliases")
        if depth > MAX_DEPTH:
            raise self._document.fault(_line(node), _TOO_DEEP)
        if node.tag not in ("plain", "untagged", "tag:yaml.org,2002:str"):
            raise self._document.fault(_line(node), f"the tag {node.tag!r} is not supported; write a plain value")

    def _entries(self, node: yaml.Node, place: Place, depth: int) -> dict[str, yaml.Node]:
        """Return a map's own entries, laid over those that `<<` merges into it."""
        self._check(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise self._document.fault(_line(node), "`<<` merges maps only; give it an alias of one")
        merged: dict[str, yaml.Node] = {}
        own = Document(self._document.origin)
        for key, item in node.value:
            self._check(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                raise own.fault(_line(key), "a key should be a word, not a list or a map; check the brackets")
            own.note_key((*place, key.value), _line(key))
            if key.value == "<<":
                for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    merged = self._entries(source, place, depth + 1) | merged
            else:
                merged[key.value] = item
        self._document.lines |= own.lines
        return merged


def _line(node: yaml.Node) -> int:
    return node.start_mark.line + 1
