"""From a job file, Python's keywords and `--set` overrides to one checked `Job`.

Keywords are laid over the file, and overrides over both. Every path is made absolute, so that a job means the same from
any folder and in any process. A mistake is blamed on the line, keyword or override that made it.
"""

import copy
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Self, Union, get_args, get_origin

from pydantic import ValidationError

from device_runtime.bundle.eligibility import PLAIN_NUMBER
from device_runtime.errors import suggest
from device_runtime.privacy.secagg.messages import MAX_COHORT
from device_runtime.schema import Schema, explain
from edge_sdk.credentials import without_credentials
from edge_sdk.job.column_rules import AUTO
from edge_sdk.job.documents import MAX_DEPTH, Document, Place, parse_yaml, read_document
from edge_sdk.job.settings import Job, JobError, JobKeys, is_described

_SECTIONS = {"model", "args", "data", "federation", "fleet", "aggregator", "server_optimizer", "emulator"}
_SECTIONS |= {"analysis", "evaluation", "guard", "early_stopping", "sweep"}
"""Keywords merge into these sections key by key, and replace anything else whole."""

NO_MODEL = "analysis:none"
"""What stands for the model of a job that is only analysed."""

_TYPED = {"aggregator", "server_optimizer"}
"""These sections may be written as their type alone, which a change to another of their keys must not lose."""

_DEFAULT_TRAIN = {
    "components": [{"type": "Trainer.DLTrainer", "name": "trainer", "args": {}}],
    "executors": {"*": "@trainer"},
}

_DEFAULT_TRAIN_FOR_COLUMNS = _DEFAULT_TRAIN | {
    "components": [
        {"type": "Trainer.DLTrainer", "name": "trainer", "args": {"optimizer": "@adam"}},
        {"type": "Optimizer.Adam", "name": "adam", "args": {"lr": 0.01}},
    ]
}
"""A one-hot input is mostly zeros, so plain SGD moves the weights of all but the commonest values very slowly."""

_TEXT_PLACES = {
    *((key,) for key in ("name", "classes", "label")),
    *(("data", key) for key in ("label", "client", "features", "split", "test_split")),
    ("data", "partition", "by"),
    ("analysis", "columns"),
    ("evaluation", "time_column"),
    *(("model", key) for key in ("frozen", "local", "shared")),
    *(("model", "weights", key) for key in ("into", "skip")),
}
"""The keys that take text, where a YAML value such as `007` is kept as it was typed."""

_FAMILIES = {"loss_fn": "Loss", "optimizer": "Optimizer"}
"""The family of component that a description stands for, by the key that marks the description."""


def load_job(
    source: str | Path | None,
    keywords: Mapping[str, Any] = {},
    overrides: Sequence[str] = (),
    *,
    for_analysis: bool = False,
) -> Job:
    """Load the job in the file `source`, if any, with `keywords` and then `overrides`, each `key=value`, laid over it.

    Paths in the file and in overrides start from the file's folder, and those in keywords from the working folder.
    A job that is loaded `for_analysis` needs no model, and its privacy needs no mode.
    """
    draft = draft_of(source, keywords, overrides)
    if for_analysis:
        draft.complete_analysis()
    return draft.finish()


def draft_of(source: str | Path | None, keywords: Mapping[str, Any] = {}, overrides: Sequence[str] = ()) -> "Draft":
    """Return the keys that `load_job` would check, for a caller that will change them further."""
    if not isinstance(source, str | Path | None):
        raise JobError(f"a job is a file's path, not a {type(source).__name__}; pass its keys as keywords")
    draft = Draft(None if source is None else Path(source))
    draft.merge({key: value for key, value in keywords.items() if value is not None})
    for override in overrides:
        draft.override(override)
    return draft


class Draft:
    """A job's keys while they can still change, and where each came from."""

    def __init__(self, path: Path | None) -> None:
        self._file = Document("the job", {}) if path is None else read_document(path)
        self._folder = Path.cwd() if path is None else path.absolute().parent
        self._default_name = "job" if path is None else path.stem
        self._train_origin = f"{self._file.origin}: train"
        self._train_lines = _lines_under(self._file, ("train",))
        self._keys = _anchored(with_text_as_typed(self._file, ()), self._folder)
        self._keys.pop("$schema", None)  # It is for the user's editor.
        self._changes: list[tuple[Place, str]] = []

    def merge(self, keywords: Mapping[str, Any]) -> None:
        if isinstance(keywords.get("model"), Mapping):
            self._expand_model()
        self._keys = _merged(self._keys, _anchored(keywords, Path.cwd()))
        for key, value in keywords.items():
            places = [(key, inner) for inner in value] if isinstance(value, Mapping) else [(key,)]
            self._changes += [(place, f"the keyword {key}") for place in places]

    def override(self, text: str) -> None:
        self._assign(*_parse_override(text))

    def with_values(self, values: Mapping[str, Any], origin: str) -> Self:
        """Return a copy with `values`, whose keys are spelt as in overrides. Their mistakes are blamed on `origin`."""
        draft = copy.copy(self)
        draft._keys, draft._changes = dict(self._keys), list(self._changes)
        for key, value in values.items():
            if not all(place := _place_named(key)) or len(place) > MAX_DEPTH:
                raise JobError(f"{origin}: {key!r:.60} is not a key; write one as in federation.rounds")
            draft._assign(place, Document(f"{origin}: {key}={json.dumps(value, ensure_ascii=False):.60}", value))
        return draft

    def written(self) -> dict[str, Any]:
        """Return the keys as a job file in any folder would have them, with the train config in place."""
        self._expand_model()
        self._expand_train()
        return {"name": self._default_name} | _without_nulls(self._keys)

    def _assign(self, place: Place, document: Document) -> None:
        if len(place) > 1 and place[0] == "model":
            self._expand_model()
        if len(place) > 1 and place[0] == "train":
            self._expand_train()
        value = with_text_as_typed(document, place)
        self._keys = _anchored(assigned(self._keys, place, value, document.origin), self._folder)
        self._changes.append((place, document.origin))

    def complete_analysis(self) -> None:
        """Fill in what only training needs. In a job with no model, `devices_per_round` is the analysis's own."""
        keys = self._keys
        if isinstance(privacy := keys.get("privacy"), Mapping) and privacy.get("mode") is None:
            epsilon = 1 if privacy.get("epsilon") is None else privacy["epsilon"]
            keys["privacy"] = {**privacy, "mode": "central", "epsilon": epsilon}
        sections = [keys.get(name) or {} for name in ("federation", "analysis")]
        if keys.get("model") is None and all(isinstance(each, Mapping) for each in sections):
            federation, analysis = sections
            devices = analysis.get("devices") or federation.get("devices_per_round")
            keys["model"], keys["analysis"] = {"build": NO_MODEL}, {**analysis, "devices": devices}
            keys["federation"] = {**federation, "devices_per_round": devices or MAX_COHORT}

    def finish(self) -> Job:
        try:
            keys = JobKeys.model_validate(self.written())
        except ValidationError as error:
            raise JobError(without_credentials(f"{self._source_of(_place_of(error))}: {explain(error)}")) from None
        origins = {"origin": self._file.origin, "train_origin": self._train_origin}
        train = _as_json(_with_plain_components(keys.train), self._train_origin)
        lines = {} if any(place[0] == "train" for place, _ in self._changes) else self._train_lines
        return Job.model_validate(dict(keys) | origins | {"train": train, "train_lines": lines})

    def _expand_model(self) -> None:
        if not isinstance(self._keys.get("model"), Mapping | None):
            self._keys["model"] = {"build": self._keys["model"]}

    def _expand_train(self) -> None:
        train = self._keys.get("train")
        if train is None:
            data = self._keys.get("data")
            has_columns = self._keys.get("columns") or (isinstance(data, Mapping) and data.get("columns"))
            self._keys["train"] = _DEFAULT_TRAIN_FOR_COLUMNS if has_columns else _DEFAULT_TRAIN
        elif isinstance(train, Path):
            document = read_document(train)
            self._keys["train"], self._train_origin = document.value, document.origin
            self._train_lines = _lines_under(document, ())

    def _source_of(self, place: Place) -> str:
        """Return the override, keyword or line that is to blame for the value at `place`."""
        steps = tuple(map(str, place))
        for changed, origin in reversed(self._changes):
            if steps and steps[: len(changed)] == changed[: len(steps)]:
                return origin
        while place and place not in self._file.lines:
            place = place[:-1]
        return f"{self._file.origin}, line {self._file.lines[place]}" if place else self._file.origin


def _lines_under(document: Document, root: Place) -> dict[Place, str]:
    """Return the file and line of each place below `root`, by the keys that lead there from it."""
    below = ((place, line) for place, line in document.lines.items() if place[: len(root)] == root)
    return {place[len(root) :]: f"{document.origin}, line {line}" for place, line in below}


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `changes` laid over `base`. Sections are copied, so that later edits never reach the caller's dicts."""
    result = dict(base)
    for key, value in changes.items():
        if key in _SECTIONS and isinstance(value, Mapping):
            section = _spelt_out(base, key)
            value = _merged(section if isinstance(section, Mapping) else {}, value)
        result[key] = value
    return result


def _parse_override(text: str) -> tuple[Place, Document]:
    """Return the place that `a.b[0].c=value` names, and its value read as YAML."""
    key, equals, value = text.partition("=")
    place, origin, value = _place_named(key), without_credentials(f"--set {text}"), value.strip()
    if not equals or not all(place) or len(place) > MAX_DEPTH:
        raise JobError(f"{origin}: should be KEY=VALUE, as in --set federation.rounds=5")
    if place[:2] == ("sweep", "over") and place[2:]:  # The rest is one key of that map, dots and all.
        place = ("sweep", "over", key.strip().removeprefix("sweep.over."))
    # Only brackets and quotes are syntax, so `@trainer` and `run #2: wider` need no second layer of quoting.
    if value.startswith(("[", "{", "'", '"')) or re.fullmatch(r"[-+]?[\w.~][-+\w.]*", value):
        return place, parse_yaml(value, origin)
    return place, Document(origin, value or None)


def _place_named(key: str) -> tuple[str, ...]:
    return tuple(re.sub(r"\[([^][]*)\]", r".\1", key.strip()).split("."))


def assigned(tree: Any, place: Place, value: Any, origin: str) -> Any:
    """Return a copy of `tree` with `value` at `place`. A list's item goes by its index, or by its `name`."""
    if not place:
        return value
    key, rest = str(place[0]), place[1:]
    if isinstance(tree, list | tuple):
        index = _index(tree, key, origin)
        return [*tree[:index], assigned(tree[index], rest, value, origin), *tree[index + 1 :]]
    if tree is None or isinstance(tree, Mapping):
        tree = tree or {}
        return {**tree, key: assigned(_spelt_out(tree, key), rest, value, origin)}
    shown = without_credentials(repr(tree))
    raise JobError(f"{origin}: {shown:.60} is a single value, with no key {key!r} inside it; set it as a whole")


def _spelt_out(tree: Mapping[str, Any], key: str) -> Any:
    """Return the value of `key`, as a map if it was written as a type alone."""
    value = tree.get(key)
    return {"type": value} if key in _TYPED and isinstance(value, str) else value


def _index(items: list[Any] | tuple[Any, ...], key: str, origin: str) -> int:
    choices = {str(index): index for index in range(len(items))}
    names = {str(item["name"]): at for at, item in enumerate(items) if isinstance(item, Mapping) and "name" in item}
    if key not in choices | names:
        fix = suggest(key, names or choices) if items else "set the list as a whole"
        raise JobError(f"{origin}: the list has no item {key!r}; {fix}")
    return (choices | names)[key]


def _anchored(keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return a copy of `keys` whose paths start from `folder`. What is malformed is left for the schema to refuse."""
    keys = dict(keys)
    if "train" in keys:
        keys["train"] = _anchored_file(keys["train"], folder)
    if isinstance(data := keys.get("data"), Mapping):
        paths = {key: _anchored_file(data[key], folder) for key in ("path", "test_path") if key in data}
        keys["data"] = _with_anchored_columns({**data, **paths}, folder)
    keys = _with_anchored_columns(keys, folder)
    if isinstance(model := keys.get("model"), Mapping) and is_described(model):
        keys["model"] = {"build": model}
    elif isinstance(model, Mapping):
        anchors = {"build": _anchored_callable, "weights": _anchored_map}
        keys["model"] = {**model, **{key: anchors[key](model[key], folder) for key in anchors if key in model}}
    elif "model" in keys:
        keys["model"] = _anchored_callable(model, folder)
    if "objective" in keys:
        keys["objective"] = _anchored_callable(keys["objective"], folder)
    if isinstance(tracking := keys.get("tracking"), Mapping) and "tensorboard" in tracking:
        keys["tracking"] = {**tracking, "tensorboard": _anchored_map(tracking["tensorboard"], folder, "folder")}
    if (plugins := keys.get("plugins")) is not None:
        plugins = plugins if isinstance(plugins, list | tuple) else [plugins]
        keys["plugins"] = [_anchored_code(plugin, folder) for plugin in plugins]
    return keys


def _anchored_file(value: Any, folder: Path) -> Any:
    if not isinstance(value, str | os.PathLike) or not value:
        return value
    # Backslashes come from a job that was written on Windows. Path.expanduser would raise for a file named `~x`.
    return folder / os.path.expanduser(os.fspath(value).replace("\\", "/"))  # noqa: PTH111


def _with_anchored_columns(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    return keys if keys.get("columns", AUTO) == AUTO else keys | {"columns": _anchored_file(keys["columns"], folder)}


def _anchored_map(value: Any, folder: Path, key: str = "path") -> Any:
    """Anchor the path under a map's `key`. A bare path becomes such a map, so that an override can add keys to it."""
    value = {key: value} if isinstance(value, str | os.PathLike) else value
    has_path = isinstance(value, Mapping) and key in value
    return {**value, key: _anchored_file(value[key], folder)} if has_path else value


def _anchored_code(value: Any, folder: Path) -> Any:
    """Anchor a `.py` file, or a module's name, which means the file beside the job if there is one."""
    if not isinstance(value, str | os.PathLike):
        return value
    name = os.fspath(value)
    if name.endswith(".py"):
        return str(_anchored_file(name, folder))
    beside = folder / f"{name.replace('.', '/')}.py"
    return str(beside) if os.path.isfile(beside) else name  # noqa: PTH113


def _anchored_callable(value: Any, folder: Path) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    if is_described(os.fspath(value).strip()):
        return str(_anchored_file(os.fspath(value).strip(), folder))
    where, _, name = os.fspath(value).rpartition(":")
    return f"{_anchored_code(where.strip(), folder)}:{name.strip()}" if where else os.fspath(value)


def with_text_as_typed(document: Document, root: Place) -> Any:
    """Return the value of a document that belongs at `root`, with text kept as typed where the job wants text."""
    value = document.value
    for place, spelling in document.spellings.items():
        whole = (*root, *place)
        if _takes_text(whole) or _takes_text(whole[:-1]):
            value = _put(value, place, spelling)
        elif whole[:2] == ("eligibility", "attributes") and (problem := _ambiguity(spelling, whole[-1])):
            line = f", line {document.lines[place]}" if place in document.lines else ""
            raise JobError(f"{document.origin}{line}: {'.'.join(map(str, whole[:3]))}: {problem}")
    return value


def _ambiguity(spelling: str, key: str | int) -> str | None:
    """Return why a condition's unquoted value could mean two things, if it could. `no` is a switch and a language."""
    if spelling in ("true", "false") or PLAIN_NUMBER.fullmatch(spelling):
        return None
    if key in ("min", "max"):
        return f"{spelling} is not a plain number, such as 0.5 or 1000; for a version, compare a whole build number"
    other = "a switch, write true or false" if spelling.isalpha() else "a number, write it plainly, as in 0.5 or 1000"
    return f'{spelling} could mean two things; for text, write "{spelling}", and for {other}'


def _takes_text(place: Place) -> bool:
    is_columns = len(place) == 3 and place[::2] == ("inputs", "columns")
    is_values = place[-3:][::2] == ("columns", "values") and place[:-3] in ((), ("data",), ("analysis",))
    return place in _TEXT_PLACES or is_columns or is_values or (len(place) == 2 and place[0] == "classes")


def _put(tree: Any, place: Place, text: str) -> Any:
    if not place:
        return text
    tree[place[0]] = _put(tree[place[0]], place[1:], text)
    return tree


def _without_nulls(value: Any, kind: Any = JobKeys) -> Any:
    """Leave out each key that has no value, which is how an override removes one. Users' own maps keep theirs."""
    if not isinstance(value, Mapping):
        return value
    if get_origin(kind) is dict:
        return {key: _without_nulls(item, get_args(kind)[1]) for key, item in value.items()}
    if get_origin(kind) in (Annotated, Union, UnionType):
        return _without_nulls(value, get_args(kind)[0])
    if not (isinstance(kind, type) and issubclass(kind, Schema)):
        return value
    fields = kind.model_fields
    return {
        key: _without_nulls(item, fields[key].annotation) if key in fields else item
        for key, item in value.items()
        if item is not None or key not in fields
    }


def _place_of(error: ValidationError) -> Place:
    """Return the place of the first fault. pydantic reports an unknown key at the map that holds it."""
    fault = error.errors()[0]
    keys = fault["input"] if fault["type"] == "unknown_key" else ()
    return (*fault["loc"], *(key for key in keys if fault["msg"].startswith(f"unknown key {key!r};")))


def _as_json(config: dict[str, Any], origin: str) -> dict[str, Any]:
    """Return a copy of the train config as devices will get it."""
    try:
        return json.loads(json.dumps(config, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise JobError(
            f"{origin}: goes to devices as JSON, so it can hold only text, numbers, lists and maps ({error}); "
            "name your own classes by type, and list them under plugins"
        ) from None


def _with_plain_components(train: dict[str, Any]) -> dict[str, Any]:
    """Return a train config in which each described loss or optimizer is a component, as devices expect."""
    if not isinstance(components := train.get("components"), list | tuple):
        return train
    added: list[Any] = []
    rewritten = [_with_references(component, added) for component in components]
    return train | {"components": [*rewritten, *added]} if added else train


def _with_references(component: Any, added: list[Any]) -> Any:
    """Return the component with a reference in place of each description, whose component is put in `added`."""
    if not isinstance(component, Mapping) or component.get("type") != "Trainer.DLTrainer":
        return component
    if not isinstance(component.get("args"), Mapping):
        return component
    args = dict(component["args"])
    for key in "loss", *_FAMILIES:
        value: Any = args.get(key)
        if plain := _described_component(value.to_dict() if hasattr(value, "to_dict") else value):
            added.append(plain | {"name": f"{component.get('name')}_{key}"})
            args[key] = f"@{added[-1]['name']}"
    return {**component, "args": args}


def _described_component(description: Any) -> dict[str, Any] | None:
    """Return the component that a description of a loss or an optimizer stands for, or None for anything else."""
    if not isinstance(description, Mapping):
        return None
    marker = next((key for key in _FAMILIES if key in description), None)
    if marker is None:
        return None
    # A version that this release does not know stays, to be refused as an unknown argument.
    read = {marker, "config_type", "param"} | ({"version"} if description.get("version") == 1 else set())
    args = {key: value for key, value in description.items() if key not in read and value is not None}
    if isinstance(param := description.get("param"), Mapping):
        args |= param
    else:
        args = {key: value.get("tensor", value) if isinstance(value, Mapping) else value for key, value in args.items()}
    return {"type": f"{_FAMILIES[marker]}.{description[marker]}", "args": args}
