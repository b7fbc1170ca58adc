"""The job's JSON Schema: what pydantic knows of the settings classes, and the shorter ways of writing them.

Each key has one schema, with a list of types, and there are no references. Editors explain a miss of `anyOf` poorly.
"""

import json

from pydantic.json_schema import GenerateJsonSchema

from device_runtime.engines import ENGINES
from device_runtime.metrics import metric
from edge_sdk.job.settings import JobKeys
from host import settings
from tests.reference.docstrings import attribute_docs
from tests.reference.train_schema import train_schema

MAIN_KEYS = {
    "model": "build",
    "model.weights": "path",
    "columns.*": "type",
    "analysis.columns.*": "type",
    "data.columns.*": "type",
    "federation.lr_schedule": "type",
    "federation.aggregator": "type",
    "federation.server_optimizer": "type",
    "federation.server_optimizer.schedule": "type",
    "evaluation.metrics[]": "type",
    "fleet.examples_per_second": "median",
    "fleet.download_mbps": "median",
    "fleet.upload_mbps": "median",
    "fleet.availability": "hours",
    "fleet.stragglers": "fraction",
    "tracking.tensorboard": "folder",
    "tracking.mlflow": "uri",
}
"""Maps that may be written as the value of one of their keys."""
SWITCHES = ("federation.guard", "federation.early_stopping", "privacy.secure_aggregation")
SWITCHES += ("tracking.tensorboard", "tracking.mlflow", "sweep.stop_early")
"""Maps that may be written as `true` or `false`."""

_PATH = {"type": ["string"], "minLength": 1}
_TEXT = {"type": ["string", "number", "boolean"]}  # `007` and `no` are kept as they were typed.
_GLOBS = ("model.frozen", "model.local", "model.shared", "model.weights.skip")
_NAMES = ("classes", "classes.*", "label", "inputs.*.columns", "data.features", "data.label", *_GLOBS)
_COLUMNS = {"type": ["object", "string"]}
_OF_TRAINING = ("objective", "train", "inputs", "classes", "evaluation", "compression", "sweep")
_AMENDMENTS = {
    **dict.fromkeys(("columns", "data.columns"), _COLUMNS),
    **dict.fromkeys(("columns.*.values[]", "data.columns.*.values[]", "evaluation.time_column"), _TEXT),
    "analysis.columns": {"type": ["object", "array", "string"], "items": _TEXT},
    "analysis.columns.*.values[]": _TEXT,
    # A job with no model is one for `analyze`, whose privacy needs no mode.
    "": {
        "required": [],
        "dependencies": {key: ["model"] for key in _OF_TRAINING},
        "if": {"required": ["model"]},
        "then": {"properties": {"privacy": {"required": ["mode"]}}},
    },
    "privacy": {"required": []},
    **dict.fromkeys(("model.weights.path", "data.path", "data.test_path", "plugins[]"), _PATH),
    **dict.fromkeys(("name", "model.weights.into", "model.weights.part", *(f"{key}[]" for key in _NAMES)), _TEXT),
    **dict.fromkeys(("data.partition.by", "data.client", "data.split", "data.test_split"), _TEXT),
    **dict.fromkeys(("inputs.*.length", "inputs.*.length_of", "inputs.*.mask_of"), _TEXT),
    "device.max_memory": {"type": ["string", "integer"]},
    "fleet.stragglers.fraction": {"maximum": 1},
    "fleet.target_accuracy": {"maximum": 1},
    "fleet.dropout": {"exclusiveMaximum": 1},
    "model.build": {"type": ["string", "object"]},
    "tracking": {"type": ["object", "string", "array"]},
    "tracking.tensorboard.folder": {"type": ["string"]},
    "sweep.over.*": {"type": ["object", "array", "null"]},
    "objective": {"type": ["string"]},
    "classes": {"type": ["array", "object"], "items": {}, "additionalProperties": {"type": "array", "items": {}}},
    "emulator.engine": {"enum": [*ENGINES, "torch"]},
    "federation.aggregator.type": {"examples": list(settings.AGGREGATORS)},
    "federation.server_optimizer.type": {"examples": list(settings.OPTIMIZER_DEFAULTS)},
    "evaluation.metrics[]": {"required": ["type"], "additionalProperties": True},
    "evaluation.metrics[].type": {"examples": list(metric.BUILT_IN)},
}
"""What validators allow or refuse, where the annotation does not show it."""
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


def job_schema():
    generated = JobKeys.model_json_schema(schema_generator=_Documenting)
    root = _as_written(generated, "", generated.pop("$defs"))
    keys = root["properties"]
    keys["train"] |= train_schema()
    _allow_a_description(keys["model"])
    _note_optimizers_defaults(keys["federation"]["properties"]["server_optimizer"]["properties"])
    keys["$schema"] = {"type": ["string"], "description": "In a JSON job, where an editor finds this schema."}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "An Edge SDK job", **root}


class _Documenting(GenerateJsonSchema):
    """Reads docstrings here, since `use_attribute_docstrings` would have every device parse its own source."""

    def model_schema(self, schema):
        described = super().model_schema(schema)
        for name, text in attribute_docs(schema["cls"]).items():
            if name in described["properties"]:
                described["properties"][name]["description"] = text
        described.pop("description", None)
        return described


def _as_written(node, place, definitions):
    node = _flattened(node, definitions) | _AMENDMENTS.get(place, {})
    if "properties" in node:
        keys = node["properties"].items()
        keys = {key: _as_written(inner, f"{place}.{key}".lstrip("."), definitions) for key, inner in keys}
        required = node.get("required", ())
        node["properties"] = {key: inner if key in required else _or_null(inner) for key, inner in keys.items()}
    elif isinstance(inner := node.get("additionalProperties"), dict):
        node["additionalProperties"] = _as_written(inner, f"{place}.*", definitions)
    if "prefixItems" in node:
        node["items"] = _as_written(node.pop("prefixItems")[0], f"{place}[]", definitions)
    elif "items" in node:
        node["items"] = _as_written(node["items"], f"{place}[]", definitions)
        node = _or_alone(node, node["items"])
    if place in MAIN_KEYS:
        node = _or_alone(node, node["properties"][MAIN_KEYS[place]])
    if place in SWITCHES:
        node["type"] = [*node["type"], "boolean"]
    return node


def _flattened(node, definitions):
    """Without references, alternatives, titles, or defaults and bounds that say nothing."""
    node = dict(node)
    options = [option for option in node.pop("anyOf", [{}]) if option != {"type": "null"}]
    node = options[0] | node if len(options) == 1 else node | {"type": [option["type"] for option in options]}
    node = definitions.get(node.pop("$ref", "").rpartition("/")[2], {}) | node
    node.pop("title", None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    if node.get("default") in (None, "", []) or ("properties" in node and "required" not in node):
        node.pop("default", None)
    # pydantic leaves a bound in its own words if it comes after a validator. That one is the tighter.
    for ours, theirs in _BOUNDS.items():
        if ours in node:
            node = {key: value for key, value in node.items() if key[-6:] != theirs[-6:]} | {theirs: node[ours]}
            del node[ours]
    if node.get("exclusiveMaximum", 0) >= 2**31:
        del node["exclusiveMaximum"]
    return node


def _or_null(node):
    node = node | {"type": [*node["type"], "null"]}
    return node | {"enum": [*node["enum"], None]} if "enum" in node else node


def _or_alone(whole, part):
    """`whole`, or `part` in its place. Every keyword but `enum` leaves the other's types alone, so they can merge."""
    kinds = [kind for kind in part["type"] if kind not in (*whole["type"], "null")]
    checks = {key: value for key, value in part.items() if key not in ("description", "default", "enum")}
    if "enum" in part:
        words = [word for word in part["enum"] if word]
        checks |= {"examples": words, "if": {"type": "string"}, "then": {"enum": words}}
    return checks | whole | {"type": [*whole["type"], *kinds]}


def _allow_a_description(model):
    """A map with a key such as `0-0` or `layer` is a description, and has keys of its own."""
    del model["additionalProperties"]
    model["if"] = {"propertyNames": {"not": {"pattern": "^([0-9]+-|(layer|nn_define)$)"}}}
    model["then"] = {"required": model.pop("required"), "propertyNames": {"enum": list(model["properties"])}}


def _note_optimizers_defaults(keys):
    del keys["lr"]["default"]  # Its docstring gives each type's.
    for key, node in keys.items():
        found = {kind: json.dumps(own[key]) for kind, own in settings.OPTIMIZER_DEFAULTS.items() if key in own}
        if found and key != "lr":
            values, each = set(found.values()), ", ".join(f"{value} for {kind}" for kind, value in found.items())
            node["description"] += f" By default {values.pop() if len(values) == 1 else each}."
