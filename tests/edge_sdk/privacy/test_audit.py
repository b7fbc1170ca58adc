"""The audit passes the real code, and refutes it once it has been broken."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import yaml

from device_runtime.client.loop import DeviceLoop
from device_runtime.pipeline.state import DeviceState
from device_runtime.privacy import central, dp_sgd, ftrl, mechanism
from device_runtime.privacy.dp_sgd import DPSGD
from device_runtime.privacy.ftrl import DPFTRL
from device_runtime.privacy.local import LocalDP
from device_runtime.privacy.secagg.encoding import FixedPoint
from edge_sdk.job import load_job
from edge_sdk.privacy.audit.games import decorrelating
from edge_sdk.privacy.audit.run import run_audit
from tests.support.commands import call

LAYERS = 4
TRIALS = 250
MODEL = f"""
from torch import nn
def build():
    return nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range({LAYERS})))
"""
PLUGIN = """
from device_runtime import DXO, Filter
class Blank(Filter):
    def filter(self, data, ctx, abort_signal):
        return DXO(data.kind, {name: 0 * tensor for name, tensor in data.data.items()}, data.meta)
class Repeatable(Filter):
    def filter(self, data, ctx, abort_signal):
        ctx["randomness"].key = lambda purpose: bytes(32)
        return data
COMPONENTS = {"Filter.Blank": Blank, "Filter.Repeatable": Repeatable}
"""
# Noise for a μ near 1.5, at which few trials go furthest.
MODES = {
    "local": {"mode": "local", "noise_multiplier": 1.3, "max_participations": 1},
    "central": {"mode": "central", "noise_multiplier": 1},
    "ftrl": {"mode": "ftrl", "noise_multiplier": 1.3, "min_separation": 2},
    "dp_sgd": {"mode": "dp_sgd", "noise_multiplier": 0.65, "max_participations": 1, "sample_rate": 0.1, "steps": 20},
    "secure": {"mode": "central", "noise_multiplier": 0.65, "max_participations": 1, "secure_aggregation": True},
}


def train_config(*filters):
    components = [{"type": kind, "name": f"f{index}", "args": args} for index, (kind, args) in enumerate(filters)]
    return {
        "components": [{"type": "Trainer.DLTrainer", "name": "trainer", "args": {"lr": 0.1}}, *components],
        "executors": {"train": "@trainer"},
        "out_filters": [f"@{each['name']}" for each in components],
    }


@pytest.fixture(scope="module")
def write_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audited")
    (folder / "model.py").write_text(MODEL)
    (folder / "filters.py").write_text(PLUGIN)

    def write(**keys):
        job = {
            "name": "audited",
            "model": "model.py:build",
            "plugins": ["filters.py"],
            "inputs": {"x": {"shape": [3], "dtype": "float32"}},
            "train": train_config(),
            "federation": {"rounds": 8, "devices_per_round": 10},
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(job | keys))
        return folder / "job.yaml"

    return write


@pytest.fixture
def audit(write_job):
    return lambda mode: run_audit(load_job(write_job(privacy=MODES[mode]), {}, ()), TRIALS, seed=0)


@pytest.fixture
def command(capfd):
    return partial(call, capfd, "audit")


def halve_the_noise(patch):
    def halved(key, real=mechanism.gaussian_stream):
        normals = real(key)
        return lambda count: normals(count) / 2

    for module in mechanism, central, ftrl:
        patch.setattr(module, "gaussian_stream", halved)


def halve_the_noise_of_examples_scores(patch):
    patch.setattr(DPSGD, "score_noise", property(lambda self, real=DPSGD.score_noise.fget: real(self) / 2))


def clip_each_layer(patch):
    def clip(vector, clip_norm, real=mechanism._clip):
        for layer in np.split(vector, LAYERS):
            real(layer, clip_norm)

    def encode(self, update, real=FixedPoint.encode):
        layers = ({name: tensor * (name == only) for name, tensor in update.items()} for only in update)
        return sum(real(self, layer) for layer in layers)

    patch.setattr(mechanism, "_clip", clip)
    patch.setattr(FixedPoint, "encode", encode)


def noise_again_on_retry(patch):
    def retry(self, away, real=DeviceLoop._retry):
        self._store.amend(self._job, outgoing=None)
        self._store.save(self._store.memory.replace(device=DeviceState()))
        return real(self, away)

    patch.setattr(DeviceLoop, "_retry", retry)


def reuse_the_noise(patch):
    def repeating(key, real=mechanism.gaussian_stream):
        return real(bytes(32))

    for module in mechanism, central, ftrl:
        patch.setattr(module, "gaussian_stream", repeating)


def spare_empty_batches(patch):
    def privatize_sum(terms, zeros, *args, real=dp_sgd.privatize_sum):
        return real(terms, zeros, *args) if (terms := list(terms)) else zeros

    patch.setattr(dp_sgd, "privatize_sum", privatize_sum)


def forget_that_updates_can_be_opposite(patch):
    patch.setattr(LocalDP, "epsilon_after", central.CentralDP.epsilon_after)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_it_passes_each_mode_and_finds_all_that_is_claimed(audit, mode):
    verdict = audit(mode)
    assert verdict.outcome == "passed"
    assert verdict.evidence.mu_low < verdict.claim < verdict.evidence.mu_high


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "fault"),
    [
        *product(MODES, [halve_the_noise, clip_each_layer]),
        *product(["local", "dp_sgd"], [noise_again_on_retry]),
        ("local", forget_that_updates_can_be_opposite),
        ("central", reuse_the_noise),
        ("dp_sgd", spare_empty_batches),
    ],
)
def test_it_refutes_broken_code(audit, monkeypatch, mode, fault):
    fault(monkeypatch)
    assert audit(mode).outcome == "refuted"


def test_the_adversary_gets_all_that_there_is_out_of_correlated_noise():
    """Each coordinate stands for a trial. A plain sum of the canary's rounds falls short of the sensitivity."""
    signs, state, rounds = np.array([1, 0, 1, 0]), {}, []
    host = DPFTRL(clip_norm=1, noise_multiplier=1)
    for version in range(len(signs)):
        noised, state = host.noise_sum({"w": np.zeros(200_000)}, state, bytes([version] * 32))
        rounds.append(noised["w"])

    def mu(weights):
        return np.dot(weights, signs) / np.dot(weights, rounds).std()

    assert mu(decorrelating(signs)) == pytest.approx(ftrl.sensitivity(4, 2, 2), rel=0.01)
    assert mu(signs) < 0.9 * mu(decorrelating(signs))


@pytest.mark.slow
def test_the_command_audits_filter_dp_with_the_systems_own_entropy(command, write_job):
    job = write_job(train=train_config(("Filter.DP", {"noise_multiplier": 2})))
    facts = command(job, "--trials", 100, "--json").json
    assert (facts["mode"], facts["participations"], facts["trials"]) == ("local", 2, 100)
    assert facts["mu_low"] < facts["mu_claimed"] == pytest.approx(2**0.5)


def test_the_command_exits_1_when_a_jobs_own_filter_breaks_the_guarantee(command, write_job):
    job = write_job(privacy=MODES["local"], train=train_config(("Filter.Repeatable", {})))
    ended = command(job, "--trials", 100, "--seed", 0)
    assert ended.status == 1 and "refuted" in ended.out


@pytest.mark.slow
def test_a_canary_that_never_arrives_is_no_pass(command, write_job):
    job = write_job(privacy=MODES["central"], train=train_config(("Filter.Blank", {})))
    ended = command(job, "--trials", 200, "--seed", 0)
    assert ended.status == 0 and "inconclusive: the canary did not arrive" in ended.out


def test_a_claim_beyond_the_trials_is_no_pass(command, write_job):
    job = write_job(privacy={"mode": "central", "noise_multiplier": 0.1})
    facts = command(job, "--trials", 100, "--seed", 0, "--json").json
    assert (facts["verdict"], facts["mu_detectable"], facts["mu_high"]) == ("inconclusive", None, None)


@pytest.mark.parametrize("keys", [{}, {"privacy": {"mode": "none", "secure_aggregation": True}}])
def test_a_job_without_noise_has_nothing_to_audit(command, write_job, keys):
    assert "claims no epsilon to audit" in command(write_job(**keys)).mistake


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "fault"),
    [
        ("central", halve_the_noise),
        pytest.param("secure", halve_the_noise, marks=pytest.mark.extended),
        pytest.param("local", halve_the_noise, marks=pytest.mark.extended),
        pytest.param("dp_sgd", halve_the_noise_of_examples_scores, marks=pytest.mark.extended),
    ],
)
def test_private_evaluation_passes_and_is_refuted_with_half_the_noise(write_job, command, monkeypatch, mode, fault):
    """The scores take nearly all of the norm, so it is they that carry the canary."""
    scores = {"devices": 10, "share": 0.9, "metrics": ["precision", "recall", "f1"]}
    audit = partial(command, write_job(privacy=MODES[mode], evaluation=scores), "--trials", TRIALS, "--seed", 0)
    assert audit("--json").json["verdict"] == "passed"
    fault(monkeypatch)
    assert (ended := audit()).status == 1 and "refuted" in ended.out
