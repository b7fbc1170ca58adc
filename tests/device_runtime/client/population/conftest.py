"""One standing host for each file of these tests. Every test has a population of its own on it."""

import itertools
from functools import cache
from io import BytesIO

import pytest

import edge_sdk
from device_runtime.bundle.archive import Bundle, write_bundle
from edge_sdk.exporting import inference_graph_of
from edge_sdk.job import load_job
from edge_sdk.serving import prepare
from host.service.standing import submission
from tests.support.fleets import train_config, write_job
from tests.support.shared_weights import CountingRelay
from tests.support.standing import KEY, standing

WIDE = {"build": "model.py:build", "args": {"width": 2048}, "frozen": ["0.*"]}
JOBS = {
    "plain": {},
    "slower": {"train": train_config(shuffle=False, lr=0.02), "inputs": {"x": {"columns": list("dcfe")}}},
    "wide": {"model": WIDE, "train": train_config(lr=0.001)},
    "wide_quicker": {"model": WIDE, "train": train_config(lr=0.002)},
    "large": {"model": WIDE | {"args": {"width": 65536}}},
    "local": {"train": train_config(dp={"noise_multiplier": 2.0, "releases": 100})},
    "central": {"privacy": {"mode": "central", "noise_multiplier": 4.0, "max_participations": 2}},
    "secure": {
        "privacy": {"mode": "none", "secure_aggregation": {"min_survivors": 3}},
        "federation": {"devices_per_round": 3},
    },
    "dp_sgd": {"privacy": {"mode": "dp_sgd", "epsilon": 8, "sample_rate": 0.5, "steps": 2, "max_participations": 2}},
    "ftrl": {"privacy": {"mode": "ftrl", "epsilon": 4, "max_participations": 1, "min_separation": 1}},
    "personal": {"model": {"build": "model.py:build", "local": ["3.bias"]}},
    "paid": {"eligibility": {"attributes": {"plan": "paid"}}},
    "scored": {"evaluation": {"holdout": 0.3, "devices": 1}},
}
_names = itertools.count()


@pytest.fixture(scope="session")
def packaged(tmp_path_factory):
    """Gives the file, the bundle and the inference graph of one of `JOBS`, signed by `key`."""
    folder = tmp_path_factory.mktemp("jobs")

    @cache
    def package(name, key=KEY):
        keys = {"plugins": [], "train": train_config(shuffle=False), "inputs": {"x": {"columns": list("abcd")}}}
        job = write_job(folder / name, **keys | {"name": name} | JOBS[name])
        made = Bundle(edge_sdk.package(job, job.with_name(f"{next(_names)}.edge"), engines="onnx"))
        path, files = (
            job.with_name(f"{next(_names)}.edge"),
            {file: bytes(made.read(file)) for file in made.manifest.files},
        )
        write_bundle(path, made.manifest, files, key)
        return job, path, inference_graph_of(Bundle(path), key, ())

    return package


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with standing(tmp_path_factory.mktemp("standing")) as operator:
        yield operator


class Population:
    def __init__(self, host, packaged, **terms):
        self.host, self._packaged, self.name = host, packaged, f"app{next(_names)}"
        self.parts = host.found(self.name, **terms)
        self.link = self.parts.text()

    def submit(self, name, rounds=1, devices=1, key=KEY):
        job, path, graph = self._packaged(name, key)
        overrides = [f"federation.rounds={rounds}", f"federation.devices_per_round={devices}"]
        bundle, _, settings = prepare(load_job(job, {}, overrides), path)
        keys = submission.Submission(identity=settings.identity.replace(test_data=None))
        submission.pack(body := BytesIO(), keys, bundle, graph, None)
        return self.ask("POST", "/jobs", body.getvalue()).json["id"]

    def ask(self, method, path, content=None):
        return self.host.population(method, path, content, name=self.name)

    def folder_of(self, job):
        return self.host.folder / "jobs" / job


@pytest.fixture
def found(host, packaged):
    yield lambda **terms: Population(host, packaged, **terms)
    for job in host.jobs():
        if job["state"] == "running":
            host.job(job["id"], "cancel")


@pytest.fixture
def app(found):
    return found()


@pytest.fixture
def relay(app):
    with CountingRelay(app.link) as relay:
        yield relay
