"""The schema that editors get, against the loader that commands use."""

import functools
import json
import re
import typing

import pytest
from jsonschema import Draft7Validator
from pydantic import BaseModel

from edge_sdk.job import JobError, load_job
from edge_sdk.job.documents import parse_yaml, read_document
from edge_sdk.job.loading import assigned
from edge_sdk.job.settings import JobKeys
from edge_sdk.job_schema import JOB_SCHEMA
from tests.support.commands import call
from tests.support.manual import MANUAL, ROOT, blocks

SCHEMA = json.loads(JOB_SCHEMA.read_text())
EDITOR = Draft7Validator(SCHEMA)

_DATA = {"path": "data.csv", "label": "y", "test_path": "test.csv"}
SETTINGS = {
    "model.weights": {"model": {"build": "m.py:build", "weights": {"path": "w.pt"}}},
    "inputs": {"inputs": {"x": {"shape": [1]}}},
    "data": {"data": {"path": "data.csv"}},
    "data.partition": {"data": _DATA | {"partition": {"type": "shards", "clients": 4}}},
    "data.partition.alpha": {"data": _DATA | {"partition": {"type": "dirichlet", "clients": 4}}},
    "federation.max_staleness": {"federation": {"mode": "async"}},
    "federation.guard": {"data": _DATA},
    "federation.early_stopping": {"data": _DATA},
    "federation.aggregator.fraction": {"federation": {"aggregator": "trimmed_mean"}},
    "federation.server_optimizer.betas": {"federation": {"server_optimizer": "adam"}},
    "privacy": {"privacy": {"mode": "central"}},
    "privacy.secure_aggregation": {"privacy": {"mode": "central"}},
    "compression.fraction": {"compression": {"upload": "top_k"}},
}
"""What a job needs around a key, and those within it, for the loader to consider its value."""
PROBES = [None, True, False, 0, 0.25, 1, 3, 2.5, -1, "cpu", "m.py:build", [], [2], ["cpu"], [0.9, 0.9], {}]


def faults(job):
    return [f"{error.json_path}: {error.message}" for error in EDITOR.iter_errors(job)]


def settings_keys(annotation, place=()):
    """The place of every key, found from the classes and not from the schema. Lists of maps are not entered."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (*place, name)
            yield from settings_keys(field.annotation, (*place, name))
    elif typing.get_origin(annotation) is not tuple:
        for inner in typing.get_args(annotation):
            yield from settings_keys(inner, (*place, "x") if typing.get_origin(annotation) is dict else place)


def node_at(place):
    node = SCHEMA
    for key in place:
        node = node["properties"][key] if "properties" in node else node["additionalProperties"]
    return node


def job_with(place, value):
    setting = max((key for key in SETTINGS if f"{'.'.join(place)}.".startswith(f"{key}.")), key=len, default=None)
    return assigned({"model": {"build": "m.py:build"}} | SETTINGS.get(setting, {}), place, value, "the test")


def loads(job):
    try:
        load_job(None, job)
    except JobError:
        return False
    return True


def is_of_no_use(place, value):
    """What the loader lets by, and an editor does well to frown at."""
    if value == {}:  # From Python these take a dict, and a train config is checked later.
        return place[-1] in ("path", "test_path", "plugins", "train")
    return value in (0, 1) and (node_at(place)["type"][0] == "boolean" or place == ("model", "output"))


KEYS = list(settings_keys(JobKeys))


def test_it_is_a_valid_schema_in_which_every_key_is_explained():
    Draft7Validator.check_schema(SCHEMA)
    assert len(KEYS) > 100
    assert [place for place in KEYS if not node_at(place).get("description")] == []


@pytest.mark.parametrize("section", JobKeys.model_fields)
def test_it_accepts_whatever_the_loader_does(section):
    """So a shorthand that is added to a settings class, and not to the schema, fails here."""
    accepted = 0
    for place in (place for place in KEYS if place[0] == section):
        node = node_at(place)
        words = [*node.get("enum", ()), *node.get("examples", ())]
        for value in [*PROBES, *words]:
            if loads(job := job_with(place, value)) and not is_of_no_use(place, value):
                assert faults(job) == [], job
                accepted += 1
    assert accepted


def test_null_is_as_good_as_leaving_any_key_out():
    for place in KEYS:
        nulled, without = job_with(place, None), job_with(place, None)
        del functools.reduce(dict.get, place[:-1], without)[place[-1]]
        assert loads(nulled) == loads(without), place
        assert not loads(nulled) or load_job(None, nulled) == load_job(None, without), place


JOB_FILES = [path for folder in ("samples", "edge_sdk", "tests/golden/job") for path in (ROOT / folder).rglob("*.yaml")]


@pytest.mark.parametrize("path", JOB_FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_accepts_every_sample_with_its_train_config(path):
    job = read_document(path).value
    if path.parent.name == "digits":  # The demo supplies its data from Python.
        job["data"]["path"] = "digits.npz"
    assert faults(job) == []
    if isinstance(job.get("train"), str):
        assert faults(job | {"train": read_document(path.parent / job["train"]).value}) == []


def test_only_a_job_that_trains_needs_a_model():
    job = {"data": {"path": "rows.csv"}, "privacy": {"epsilon": 1}}
    assert faults(job) == []
    assert "'model' is a dependency" in "\n".join(faults(job | {"train": "train.json"}))


def test_it_accepts_every_job_in_the_manual():
    shown = [block for page in MANUAL for block in blocks(page) if block.language == "yaml" and not block.excuse]
    assert len(shown) > 10
    for block in shown:
        assert faults({"model": "m.py:build"} | parse_yaml(block.text, str(block)).value) == [], block


@pytest.mark.parametrize(
    "keys",
    [
        "evaluation: {metrics: [f1, {type: top_k, k: 3}, {type: auc, name: area, args: {}}]}",
        "evaluation: {metrics: {type: top_k, k: 3}}",
        "model: {0-0: {layer: Linear, in_features: 2, out_features: 1}}",
        "classes: [007, no, 1.10]",
        "fleet: {stragglers: {fraction: 0.1, slowdown: 3}, upload_mbps: {median: 5, spread: 2}}",
        "federation: {lr_schedule: {type: cosine, T_max: 9}, server_optimizer: {type: yogi, schedule: constant}}",
    ],
)
def test_it_accepts_what_a_single_value_cannot_show(keys):
    job = {"model": "m.py:build"} | parse_yaml(keys, "the test").value
    assert loads(job)
    assert faults(job) == []


@pytest.mark.parametrize(
    ("keys", "fault"),
    [
        ("federaton: {}", "federaton"),
        ("federation: {round: 5}", "round"),
        ("federation: {rounds: 0}", "federation.rounds"),
        ("federation: {mode: asynch}", "federation.mode"),
        ("federation: {lr_schedule: linear}", "federation.lr_schedule"),
        ("federation: {server_optimizer: {type: adam, betas: [0.9]}}", "betas"),
        ("model: {biuld: m.py:build}", "biuld"),
        ("model: {args: {}}", "'build' is a required"),
        ("data: {label: y}", "'path' is a required"),
        ("data: {path: a.csv, test_fraction: 20}", "data.test_fraction"),
        ("inputs: {x: {shape: [2], dtype: float64}}", "inputs.x.dtype"),
        ("privacy: {mode: central, delta: 0.9}", "privacy.delta"),
        ("privacy: {epsilon: 1}", "'mode' is a required"),
        ("fleet: {dropout: 25}", "fleet.dropout"),
        ("fleet: {availability: 25}", "fleet.availability"),
        ("emulator: {engine: tflite}", "emulator.engine"),
    ],
)
def test_it_refuses_as_the_loader_does(keys, fault):
    job = {"model": "m.py:build"} | parse_yaml(keys, "the test").value
    assert not loads(job)
    assert fault in "\n".join(faults(job))


def test_it_checks_an_inline_train_config():
    train = {"components": [{"type": "Trainer.DLTrainer"}], "handlers": ["stats"], "handler": []}
    assert len(faults({"model": "m.py:build", "train": train})) == 3


def test_init_writes_the_schema_that_its_job_names(capfd, tmp_path):
    call(capfd, "init", tmp_path)
    [name] = re.findall(r"^# yaml-language-server: \$schema=(.+)", (tmp_path / "job.yaml").read_text())
    assert json.loads((tmp_path / name).read_text()) == call(capfd, "schema").json == SCHEMA


def test_the_command_replaces_an_older_schema_but_never_a_job(capfd, tmp_path):
    for name in "job.schema.json", "job.json":
        (tmp_path / name).write_text("{}")
    assert "left alone" in call(capfd, "schema", "-o", tmp_path / "job.json").mistake
    assert (tmp_path / "job.json").read_text() == "{}"
    written = call(capfd, "schema", "-o", tmp_path / "job.schema.json", "--json").json["path"]
    assert read_document(ROOT / written).value == SCHEMA


def test_a_json_job_may_name_the_schema(tmp_path):
    job = {"$schema": "job.schema.json", "model": "m.py:build", "seed": 7}
    (tmp_path / "job.json").write_text(json.dumps(job))
    assert load_job(tmp_path / "job.json").seed == 7
    assert faults(job) == []
