"""Whole runs in which three people score their own personal models, against the same in plain PyTorch."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sklearn.metrics import f1_score

import edge_sdk
from device_runtime import Device, EdgeError, PrivacyPolicy
from device_runtime.bundle.archive import Bundle, write_bundle
from edge_sdk.api import load
from edge_sdk.cli.run_summary import run_facts, run_sheet
from edge_sdk.serving import offer_of
from host.service import lifecycle
from host.service.nvflare.bridge import require_bridgeable
from host.service.roster import require_capable
from tests.support.holdout import is_held_back, is_held_back_by_row
from tests.support.hosting import eventually
from tests.support.live import enrolment, refused
from tests.support.personal import LOCAL, build, examples, train, write_job

pytestmark = pytest.mark.slow


EVALUATION = {"devices": 3, "holdout": 0.25, "metrics": ["f1"]}
FEDERATION = {"rounds": 3, "devices_per_round": 3, "evaluate_every": 2}
DP_SGD = {"mode": "dp_sgd", "clip_norm": 1, "epsilon": 8, "sample_rate": 0.1, "steps": 5}


def split(data, share=0.25):
    is_held = is_held_back(share, data["x"])
    return [{key: values[rows] for key, values in data.items()} for rows in (~is_held, is_held)]


def scores(logits, y):
    loss, guess = torch.nn.functional.cross_entropy(logits, y).item(), logits.argmax(1)
    return {"loss": loss, "accuracy": (guess == y).float().mean().item(), "f1": f1_score(y, guess, average="macro")}


@pytest.fixture(scope="module")
def predictions():
    """For each version, each person's logits and labels."""
    kept, held = zip(*(split(examples(person)) for person in range(3)), strict=True)
    models, sizes, found = [copy.deepcopy(build()) for _ in kept], np.array([len(each["y"]) for each in kept]), {}
    for version in (1, 2, 3):
        states = [train(model, each).state_dict() for model, each in zip(models, kept, strict=True)]
        mean = {
            name: sum(state[name] * share for state, share in zip(states, sizes / sizes.sum(), strict=True))
            for name in states[0].keys() - LOCAL
        }
        for model in models:
            model.load_state_dict(mean, strict=False)
        found[version] = [
            (model(torch.tensor(each["x"])).detach(), torch.tensor(each["y"]))
            for model, each in zip(models, held, strict=True)
        ]
    return found


def assert_scores(found, people):
    assert found["pooled"] == pytest.approx(scores(*map(torch.cat, zip(*people, strict=True))), rel=1e-4)
    assert (found["devices"], found["examples"]) == (len(people), sum(len(y) for _, y in people))
    losses = [scores(*each)["loss"] for each in people]
    spread = [len(people), np.mean(losses), *np.percentile(losses, [10, 50, 90])]
    assert list(found["spread"]["loss"].values()) == pytest.approx(spread, rel=1e-4)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("polled"), evaluation=EVALUATION, federation=FEDERATION)


@pytest.fixture(scope="module")
def result(job):
    return edge_sdk.emulate(job, out=job.parent / "run")


def test_devices_score_the_planned_versions_and_the_last(result, predictions):
    assert "device_metrics" not in result.history[0]
    for version in (2, 3):
        assert_scores(result.history[version - 1]["device_metrics"], predictions[version])


def test_a_host_without_test_data_shows_them(result):
    assert (result.metrics, result.best["source"]) == (None, "devices")
    assert json.loads(json.dumps(run_facts(result)))["device_metrics"] == result.history[-1]["device_metrics"]
    assert f"accuracy {result.device_metrics['pooled']['accuracy']:.1%}" in run_sheet(result)["Devices"][0]
    assert "10th percentile" in (result.folder / "report.html").read_text()


def test_evaluations_change_no_bit_of_training(job, result, tmp_path):
    unpolled = write_job(tmp_path, evaluation={"holdout": 0.25}, federation=FEDERATION)
    other = edge_sdk.emulate(unpolled, out=tmp_path / "run")
    assert other.device_metrics is None
    assert all(torch.equal(other.weights[name], tensor) for name, tensor in result.weights.items())


@pytest.mark.extended
def test_a_sample_is_the_same_after_a_resume_on_other_workers(job, tmp_path):
    def run(out, rounds, workers):
        keys = {"evaluation": {"devices": 2}, "federation": {"rounds": rounds}, "emulator": {"workers": workers}}
        return [each.get("device_metrics") for each in edge_sdk.emulate(job, out=tmp_path / out, **keys).history]

    run("resumed", 2, 1)
    whole = run("whole", 6, 1)
    assert run("resumed", 6, 2) == whole
    assert [each["devices"] for each in whole[1::2]] == [2, 2, 2]


def test_a_run_that_began_with_a_split_by_row_keeps_it(job, result, tmp_path):
    run, bundle = shutil.copytree(result.folder, tmp_path / "run"), Bundle(result.folder / "bundle.edge")
    files = {name: bytes(bundle.read(name)) for name in bundle.manifest.files}
    write_bundle(run / "bundle.edge", bundle.manifest.replace(holdout_by="row"), files, Ed25519PrivateKey.generate())
    scored = edge_sdk.emulate(job, out=run, federation={"rounds": 4}).device_metrics["examples"]
    by_row = sum(is_held_back_by_row(0.25, len(examples(person)["y"])).sum() for person in range(3))
    assert scored == by_row != result.device_metrics["examples"]


@pytest.fixture
def serve(job, tmp_path, monkeypatch):
    """The job without its data, to three real devices. Gives the host's result, and the devices' summaries."""
    monkeypatch.setattr(lifecycle, "LINGER_SECONDS", 0.05)
    keys = json.loads(job.read_text()) | {"inputs": {"x": {"shape": [4]}}, "data": None}
    (bare := job.with_stem("bare")).write_text(json.dumps(keys))

    def run(last_policy=None, **keys):
        with ThreadPoolExecutor(4) as threads:
            host = threads.submit(edge_sdk.serve, bare, out=tmp_path / "run", port=0, **keys)
            eventually(lambda: (tmp_path / "run" / "join.txt").exists() or host.done())
            link = host.result() if host.done() else (tmp_path / "run" / "join.txt").read_text().strip()
            policies = enumerate([None, None, last_policy])
            devices = [Device(link, examples(n), tmp_path / str(n), privacy=policy) for n, policy in policies]
            summaries = list(threads.map(Device.run, devices))
            return host.result(60), summaries

    return run


def test_real_devices_give_the_same_scores(serve, predictions):
    served, _ = serve()
    for version in (2, 3):
        assert_scores(served.history[version - 1]["device_metrics"], predictions[version])


def test_a_device_whose_policy_forbids_scores_only_trains(serve):
    served, devices = serve(PrivacyPolicy(epsilon=None, modes=["none"]), compression={"upload": "int8"})
    assert [(each.stopped, each.updates, each.failed) for each in devices] == [("finished", 3, 0)] * 3
    evaluations = [each["device_metrics"] for each in served.history[1:]]
    assert [(each["devices"], each["declined"]) for each in evaluations] == [(2, 1)] * 2


def test_devices_that_would_not_hold_back_the_same_examples_are_refused(job, result, tmp_path):
    bundle = result.folder / "bundle.edge"
    with refused("incapable", "evaluation.devices or holdout"):
        require_capable(enrolment(component_types=("Trainer.DLTrainer", "Model.local")), Bundle(bundle).manifest)
    released = enrolment(component_types=("Trainer.DLTrainer", "Model.local", "Evaluation.holdout"))
    with refused("incapable", "a holdout by content"):
        require_capable(released, Bundle(bundle).manifest)
    require_capable(released, Bundle(bundle).manifest.replace(holdout_by="row"))
    with pytest.raises(EdgeError, match=r"evaluation\.holdout was 0\.25 and is now 0\.3"):
        edge_sdk.serve(job, out=tmp_path / "run", port=0, bundle=bundle, evaluation={"holdout": 0.3})
    with pytest.raises(EdgeError, match="NVFlare's devices train on all"):
        require_bridgeable(Bundle(bundle).manifest.replace(weights=()), offer_of(load(job, {}), bundle, 1).settings)


PLUGIN = """
import numpy as np
from device_runtime import Filter
from edge_sdk import Metric

class FirstClass(Metric):
    def measure(self, predictions, targets):
        return np.sum(targets == 0), len(targets)

class Liar(Filter):
    def filter(self, data, ctx, abort_signal):
        if data.kind == "METRICS" and data.meta["examples"] > 7:
            data.data["loss"] = [1e30, 1]
        return data

COMPONENTS = {"Metric.first_class": FirstClass, "Filter.Liar": Liar}
"""


def test_devices_score_a_users_metric_and_one_that_lies_is_left_out(tmp_path):
    (tmp_path / "own.py").write_text(PLUGIN)
    job = write_job(tmp_path, 4, plugins="own.py", evaluation={"devices": 9, "metrics": "first_class"})
    keys = json.loads(job.read_text())
    keys["train"]["components"].append({"type": "Filter.Liar", "name": "liar"})
    keys["train"]["out_filters"] = ["@liar"]
    job.write_text(json.dumps(keys))
    found = edge_sdk.emulate(job, out=tmp_path / "run").device_metrics
    labels = np.concatenate([split(examples(person), 0.2)[1]["y"] for person in range(3)])
    assert (found["devices"], found["outliers"]) == (3, 1)
    assert found["pooled"]["first_class"] == np.mean(labels == 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"evaluation": {"timeout": 60}, "privacy": DP_SGD}, "the scores come with the updates"),
        ({"evaluation": {"devices": None, "timeout": 60}}, "evaluation.timeout cannot go with a job without"),
        ({"evaluation": {"holdout": 0.9}}, "evaluation.holdout: should be less than or equal to 0.5"),
        ({"evaluation": {"holdout": True}}, "evaluation.holdout: should be a valid number"),
        ({"evaluation": {"devices": 0}}, "evaluation.devices: should be greater than 0"),
        ({"evaluation": {"devices": 10_001}}, "evaluation.devices: should be less than or equal to 10000"),
    ],
)
def test_what_cannot_work_is_refused_when_the_job_loads(job, tmp_path, keys, message):
    with pytest.raises(EdgeError, match=message):
        edge_sdk.emulate(job, out=tmp_path / "run", **keys)
