"""What a run remembers of its job, in terms that do not depend on where the job's files lie."""

import hashlib
import importlib.util
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FunctionType

from device_runtime.data.device_data import are_records
from device_runtime.schema import Schema
from edge_sdk.job.settings import Job, Plugin
from edge_sdk.job.user_code import load_plugins
from host.settings import Federation
from host.store.identity import JobIdentity

_SOURCES = ("model", "objective", "data")
_SPELT_OUT = ("model.args", "train.", "federation.", "evaluation.")
"""The maps that hold settings, and never arrays."""
_LONGEST_VALUE = 200
_SECRET = re.compile(r"(token|secret|password|key)$", re.IGNORECASE)


def identity_of(job: Job, federation: Federation, data_digest: str | None) -> JobIdentity:
    is_named = job.name not in ("job", Path(job.origin).stem)
    sources = {key: text for name in _SOURCES for key, text in _in_words(getattr(job, name), name)}
    if job.data:
        sources["data.label"] = ", ".join(job.label_names)[:_LONGEST_VALUE] or "none"
    return JobIdentity(
        name=job.name,
        is_named=is_named,
        seed=job.seed,
        federation=federation,
        data=data_digest,
        plugins=plugin_digests(job.plugins),
        evaluation=job.evaluation,
        sources=sources,
        fleet=job.fleet.identity if job.fleet and data_digest else None,  # A served run's devices are real.
    )


def keys_in_words(job: Job) -> dict[str, str]:
    """Return the keys that decide what a job learns, each with its text. A component goes by its name."""
    sections = ("seed", "federation", "privacy", "compression", "evaluation", "fleet", *_SOURCES)
    values = {name: getattr(job, name) for name in sections}
    values |= {f"train.components.{each['name']}": each | {"name": None} for each in job.train["components"]}
    return {key: text for name, value in values.items() for key, text in _in_words(value, name)}


def plugin_digests(plugins: Sequence[Plugin]) -> dict[str, str]:
    """Return a digest of the source of each type that these plugins provide."""
    return {
        name: hashlib.sha256(b"\0".join((_file_of(plugin), *_sources_of(component)))).hexdigest()
        for plugin in plugins
        for name, component in load_plugins([plugin]).items()
    }


def _in_words(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Yield each key beneath `key` that is set, with its text. Reports get shared, so no folder or secret shows."""
    if isinstance(value, Schema) or (key.startswith(_SPELT_OUT) and isinstance(value, dict)):
        for name, inner in dict(value).items():
            yield from _in_words(inner, f"{key}.{name}")
    elif isinstance(value, str) and _SECRET.search(key):
        yield key, "not shown"
    elif isinstance(value, Path) or (key in ("model.build", "objective") and isinstance(value, str)):
        yield key, Path(value).name
    elif isinstance(value, Mapping) or are_records(value):
        yield key, "given in place"
    elif value is not None and not (isinstance(value, str | tuple) and not value):
        try:
            yield key, f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False):.{_LONGEST_VALUE}}"
        except (TypeError, ValueError):
            yield key, getattr(value, "__name__", f"a {type(value).__name__}")


def _file_of(plugin: Plugin) -> bytes:
    """Return a plugin's source. Live classes give none, since their script also sets the rounds, which may change."""
    if not isinstance(plugin, str):
        return b""
    path = plugin if plugin.endswith(".py") else getattr(importlib.util.find_spec(plugin), "origin", None)
    return Path(path).read_bytes().replace(b"\r\n", b"\n") if path and Path(path).is_file() else b""


def _sources_of(component: type) -> Iterator[bytes]:
    """Yield the source of a class and its bases. Ours are left out, so that a run can be resumed after an upgrade."""
    for base in component.__mro__:
        if base.__module__.partition(".")[0] not in ("builtins", "device_runtime", "host"):
            yield from _source(base)


def _source(definition: type | FunctionType) -> Iterator[bytes]:
    try:
        yield inspect.getsource(definition).encode()
    except (OSError, TypeError):
        if isinstance(definition, type):  # A notebook keeps the source of functions, but not of classes.
            for method in filter(inspect.isfunction, vars(definition).values()):
                yield from _source(method)
        else:
            yield from _bytecode(definition.__code__)


def _bytecode(code: CodeType) -> Iterator[bytes]:
    yield code.co_code + repr(code.co_names).encode()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bytecode(constant)
        else:  # The order of a set varies between processes.
            yield repr(sorted(constant, key=repr) if isinstance(constant, frozenset) else constant).encode()
