"""Devices' scores under every privacy mode, against the scores that PyTorch gives on the same examples."""

import json

import numpy as np
import pytest

from device_runtime import Device
from device_runtime.errors import EdgeError
from device_runtime.privacy.accounting import ORDERS, divergences
from device_runtime.privacy.central import CentralDP
from device_runtime.privacy.dp_sgd import DPSGD
from device_runtime.privacy.ftrl import DPFTRL
from device_runtime.privacy.scores import SCORES, BoundedScore, PrivateScores
from edge_sdk.job import load_job
from host import figures
from tests.support.fleets import emulate, history_in
from tests.support.hosting import copies, eventually, hosting
from tests.support.private_scores import DEVICES, MODES, assert_scores_as_expected, share_of, write_job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("scored"), "secure ftrl")


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode", [each if each in ("local", "dp_sgd") else pytest.param(each, marks=pytest.mark.extended) for each in MODES]
)
def test_emulated_scores_are_those_of_the_held_back_examples(job, tmp_path, mode):
    emulate(job, tmp_path / "run", f"privacy={json.dumps(MODES[mode])}")
    last = assert_scores_as_expected(history_in(tmp_path / "run"), by_example=mode == "dp_sgd")
    interval, report = figures.interval("accuracy", last["intervals"]["accuracy"]), tmp_path / "run" / "report.html"
    assert f"{interval} given its noise, for the models that rounds 2 to 3 began with" in report.read_text()


@pytest.mark.slow
def test_served_scores_come_through_a_secure_sum_and_correlated_noise(job, tmp_path):
    with hosting(tmp_path / "run", copies(job, ["scored", "idle"])) as served:
        devices = [Device(served["scored"].link, share_of(each), tmp_path / str(each)) for each in range(DEVICES)]
        eventually(lambda: {device.step().status for device in devices} == {"finished"}, 300)
        for device in devices:
            device.close()
        eventually((served["scored"].folder / "report.html").exists)
    assert_scores_as_expected(history_in(served["scored"].folder))


def test_scores_change_no_term_of_the_guarantee(job):
    assert load_job(job).guarantee == load_job(job, overrides=["evaluation=null"]).guarantee


@pytest.mark.parametrize("total", [1e300, -1e300, np.nan, np.inf])
def test_no_totals_take_an_update_past_its_norm(total):
    terms = PrivateScores(
        share=0.3, metrics=(BoundedScore(name="loss", bounds=(0, 5)), BoundedScore(name="f1", size=6))
    )
    vector = terms.vector({"loss": np.array([total, 1]), "f1": np.full(6, total)}, 1)
    clipped = terms.clip({"weight": np.full(3, 1e6), SCORES: 1e6 * vector}, 2.0)
    assert np.linalg.norm(vector) <= 1 + 1e-6
    assert np.linalg.norm(np.concatenate(list(clipped.values()))) <= 2
    assert np.linalg.norm(clipped[SCORES]) == pytest.approx(2 * 0.3**0.5)


def test_a_held_back_example_pays_no_more_than_one_that_trains():
    terms = DPSGD(clip_norm=1, noise_multiplier=1.1, sample_rate=0.05, steps=20)
    ratios = ORDERS / (2 * terms.score_noise**2) / (20 * divergences(0.05, 1.1))
    assert ratios.max() == pytest.approx(1)


@pytest.mark.parametrize("kind", [CentralDP, DPFTRL])
def test_the_stated_noise_of_a_pool_is_the_noise_that_it_has(kind):
    terms, state, sums = kind(clip_norm=2, noise_multiplier=3), {}, []
    for version in range(8):
        noised, state = terms.noise_sum({SCORES: np.zeros(20_000)}, state, bytes([version]) * 32)
        sums.append(noised[SCORES])
    assert np.sum(sums[-5:], axis=0).std() == pytest.approx(terms.noise_in_sum(100, 5, 8), rel=0.02)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("evaluation.timeout=5", "nothing waits for them"),
        ("evaluation={share: 0.5}", "it bounds the scores that get noise"),
        ("evaluation.ranges={loss: [2, 1]}", "a low and a higher number"),
        pytest.param("evaluation.metrics=[auc]", "auc: under privacy, devices can score only", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_scored_privately_is_refused(job, tmp_path, override, message):
    with pytest.raises(EdgeError, match=message):
        emulate(job, tmp_path / "run", override)
