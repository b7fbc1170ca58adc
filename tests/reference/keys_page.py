"""The page of every job key, from the job's schema."""

import json
import re

from edge_sdk.job.conflicts import CONFLICTS

_PREFACE = """\
# Job keys

This page lists every key of [a job](../training.md#the-job-file). A key in bold is required, if the map that holds it
is there. Except for `betas` and the lists of `train`, one item may stand for a list of one.

## In an editor

With the job's JSON Schema, an editor can complete, explain and check these keys. `edge-sdk init` writes the schema
beside the job. For any other job, and again after an upgrade, run:

```sh
edge-sdk schema -o job.schema.json
```

Then start a YAML job with the comment `# yaml-language-server: $schema=job.schema.json`, or give a JSON job the key
`"$schema": "job.schema.json"`. The schema checks each key alone, and not
[their combinations](#combinations-that-are-refused).
"""
_GUIDES = {
    "model": "../models.md",
    "train": "../training.md#the-train-config",
    "data": "../data.md",
    "columns": "../tables.md",
    "federation": "../training.md#rounds",
    "federation.aggregator": "../algorithms.md#faulty-and-hostile-devices",
    "federation.server_optimizer": "../algorithms.md#uneven-data",
    "federation.guard": "../algorithms.md#stopping",
    "federation.early_stopping": "../algorithms.md#stopping",
    "evaluation": "../algorithms.md#evaluation-on-devices",
    "evaluation.metrics": "../algorithms.md#metrics",
    "privacy": "../privacy.md",
    "privacy.secure_aggregation": "../privacy.md#secure-aggregation",
    "compression": "../algorithms.md#slow-links",
    "fleet": "../emulating.md#a-realistic-fleet",
    "emulator": "../emulating.md",
    "tracking": "../tuning.md#trackers",
    "sweep": "../tuning.md",
}
_WORDS = {
    "string": "text",
    "integer": "whole number",
    "number": "number",
    "boolean": "`true`, `false`",
    "object": "map",
    "array": "list",
}
_SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def keys_page(schema, main_keys):
    """A section for each map, or one for all that are alike. `main_keys` has those that one key may stand for."""
    sections, places = [], {}

    def visit(node, place):
        keys = {key: inner for key, inner in _keys(node).items() if key != "$schema"}
        places[json.dumps(keys)] = place
        rows, nested = [], []
        sections.append((_heading(node, place, main_keys), rows))
        for key, inner in keys.items():
            name = f"**`{key}`**" if key in _required(node) else f"`{key}`"
            link = None
            if _keys(inner):
                inner_place = f"{place}.{key}".lstrip(".")
                link = places.setdefault(json.dumps(_keys(inner)), inner_place)
                nested += [(inner, inner_place)] if link == inner_place else []
            rows.append(f"| {name} | {_value(inner, link)} | {_default(inner)} | {inner['description']} |")
        for each in nested:
            visit(*each)

    visit(schema, "")
    head = "| Key | Value | Default | Meaning |\n|---|---|---|---|\n"
    tables = "".join(f"\n{heading}{head}" + "\n".join(rows) + "\n" for heading, rows in sections)
    return f"{_PREFACE}{tables}\n## Combinations that are refused\n\n" + "".join(map(_conflict, CONFLICTS))


def _conflict(conflict):
    """The message that refuses a combination, as an item of a list, with its keys spelt as code."""
    text = re.sub(r"\b[A-Za-z]\w*[._][\w.]*\w", r"`\g<0>`", str(conflict))
    return f"- {text[0].upper()}{text[1:]}.\n"


def _entry(node):
    """What a list, or a map by name, holds. Anything else stands for itself."""
    held = node.get("items", node.get("additionalProperties"))
    return held if isinstance(held, dict) and "type" in held else node


def _keys(node):
    return _entry(node).get("properties", {})


def _required(node):
    return _entry(node).get("required") or node.get("then", {}).get("required", ())


def _heading(node, place, main_keys):
    notes = []
    if _entry(node) is not node:
        notes.append("The keys of each entry.")
    if main := main_keys.get(place) or main_keys.get(f"{place}[]") or main_keys.get(f"{place}.*"):
        notes.append(f"A value alone stands for `{main}`.")
    if "boolean" in node["type"]:
        notes.append("`true` stands for the defaults.")
    if place in _GUIDES:
        notes.append(f"See [the guide]({_GUIDES[place]}).")
    title = f"{'###' if '.' in place else '##'} {place or 'The job'}"
    return "\n\n".join(filter(None, [title, " ".join(notes)])) + "\n\n"


def _value(node, link=None):
    kinds = [kind for kind in node["type"] if kind != "null"]
    if "enum" in node:
        return ", ".join(f"`{choice}`" for choice in node["enum"] if choice)
    if "array" in kinds and "items" in node:
        return f"list: {_value(node['items'], link)}"
    if kinds[:2] == ["string", "number"]:
        return "text"
    words = [_WORDS[kind] for kind in kinds]
    if link:
        words[0] = f"[map](#{link.replace('.', '')})"
    elif bounds := [f"{sign} {_number(node[bound])}" for bound, sign in _SIGNS.items() if bound in node]:
        return f"{words[0]} {', '.join(bounds)}"
    return " or ".join(words)


def _default(node):
    match node.get("default"):
        case None:
            return ""
        case dict(keys):
            return "`{" + ", ".join(f"{key}: {_number(value)}" for key, value in keys.items()) + "}`"
        case bool(switch):
            return f"`{json.dumps(switch)}`"
        case list(items):
            return f"`{json.dumps(items)}`"
        case str(text):
            return f"`{text}`"
        case number:
            return _number(number)


def _number(value):
    return f"{value:g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")
