"""`analyze`, emulated and on a standing host, against NumPy's statistics of the same table."""

import csv
import json
from functools import partial

import numpy as np
import pytest

import edge_sdk
from device_runtime.errors import EdgeError
from device_runtime.privacy import central, mechanism
from edge_sdk.analytics.passes import Terms
from edge_sdk.analytics.survey import Sums, Survey
from edge_sdk.job import load_job
from edge_sdk.job.analysis import AnalysisSettings
from tests.support.analytics import HOSTILE, assert_finds_what_is_there, records, survey_of, write_table
from tests.support.commands import call

DEVICES = 40
SHARP = {"epsilon": 1e6}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysed")
    write_table(folder / "rows.csv", records(DEVICES))
    keys = {
        "data": {"path": "rows.csv", "client": "user"},
        "privacy": SHARP,
        "emulator": {"workers": 1, "seeded_noise": True},
    }
    (folder / "job.json").write_text(json.dumps(keys))
    return folder / "job.json"


@pytest.mark.slow
def test_a_job_with_only_data_is_analysed_and_its_result_serves_as_columns(job, tmp_path, capfd):
    found = call(capfd, "analyze", job, "--out", tmp_path / "found", "--json").json
    assert_finds_what_is_there(found["statistics"], records(DEVICES))
    assert found["privacy"]["epsilon"] == pytest.approx(1e6) and found["privacy"]["secure_aggregation"]
    assert (found["devices"], found["privacy"]["seeded_noise"]) == (DEVICES, "protects nobody")

    written = {path.name: path.read_text() for path in (tmp_path / "found").iterdir()}
    assert not any("alone" in text for text in written.values())
    assert HOSTILE not in written["report.html"] and "=&lt;img" in written["report.html"]
    assert f"'{HOSTILE}" in [row["of"] for row in csv.DictReader(written["statistics.csv"].splitlines())]

    from edge_sdk.job.columns import settle_columns

    trained, encodings = settle_columns(
        load_job(None, {"model": "m.py:f", "columns": tmp_path / "found", "label": "plan"})
    )
    assert trained.labels["plan"].classes == ("free", "paid")
    assert encodings["x"].columns == ("age", "spend", "latitude", "city")


def test_no_noise_is_so_small_that_a_value_of_too_few_devices_shows():
    """One device holds `alone` in all its records, and four hold `few`."""
    rows = records(DEVICES)
    rows["city"][np.isin(rows["user"], [1, 2, 3, 4])] = "few"
    shown = survey_of(rows, 1e-6, seed=0).statistics["city"].values
    assert {each.value for each in shown} == {"são paulo", "leeds", HOSTILE}


def test_a_value_that_was_spelt_is_still_not_shown_unless_enough_devices_hold_it(monkeypatch):
    from edge_sdk.analytics import texts

    monkeypatch.setattr(texts, "values_in", lambda question, answer: ["alone", "leeds"])
    assert [each.value for each in survey_of(records(DEVICES), 1e-6, seed=0).statistics["city"].values] == ["leeds"]


@pytest.mark.slow
def test_intervals_hold_the_truth_about_as_often_as_they_say():
    rows, hints = records(DEVICES), {"age": {"range": [0, 100]}, "plan": {"values": ["free", "paid"]}}
    hits = []
    for seed in range(30):
        found = survey_of(rows, 0.3, seed, columns=hints, max_examples=10).statistics
        [free] = (each.count for each in found["plan"].values if each.value == "free")
        truths = (
            (found["age"].mean, rows["age"].mean()),
            (found["age"].std, rows["age"].std()),
            (free, sum(rows["plan"] == "Free")),
        )
        hits += [figure.low <= truth <= figure.high for figure, truth in truths]
        assert found["age"].mean.high - found["age"].mean.low < 8
    assert 0.87 <= np.mean(hits) < 1


@pytest.mark.parametrize("deviation", [1e-6, 0.5])
def test_a_range_leaves_out_an_outlier_of_one_device(deviation):
    rows = records(DEVICES)
    rows["age"][:5] = 120
    assert survey_of(rows, deviation, seed=0, columns=["age"]).statistics["age"].range[1] < 120


def test_noise_alone_gives_no_range_and_no_value():
    random, settings = np.random.default_rng(0), AnalysisSettings(columns=["a", "b"])

    def play(asked):
        return Sums(random.normal(0, 7, sum(each.size for each in asked.questions)), 7, 3)

    found = Survey(settings.columns, settings, 1e-6, play).run()
    assert [each.type for each in found.statistics.values()] == ["unknown", "unknown"]


@pytest.mark.parametrize(
    ("privacy", "is_local", "epsilon", "is_secure"),
    [
        (None, False, 1, True),
        ({"mode": "ftrl", "min_separation": 2, "epsilon": 3}, False, 3, True),
        ({"epsilon": 2, "secure_aggregation": False}, False, 2, False),
        ({"mode": "none", "secure_aggregation": True}, False, 1, True),
        ({"mode": "dp_sgd", "sample_rate": 1, "steps": 1, "epsilon": 4}, True, 4, False),
    ],
)
def test_an_analysis_trusts_the_host_no_more_than_its_job_does(privacy, is_local, epsilon, is_secure):
    terms = Terms.of(load_job(None, {"model": "m.py:f", "privacy": privacy}, for_analysis=True), 3)
    assert (terms.is_local, bool(terms.secure)) == (is_local, is_secure)
    assert epsilon * 0.999999 < terms.spent(3).epsilon <= epsilon


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"analysis": {"columns": ["agee"]}}, "agee"),
        ({"analysis": {"columns": {"age": {"range": [5, 5]}}}}, "a low and a higher number"),
        ({"analysis": {"min_devices": 1}}, "min_devices"),
        ({"analysis": {"devices": DEVICES + 1}}, "the data has only 40"),
        ({"privacy": {"epsilon": 0}}, "privacy.epsilon"),
        ({"population": "app"}, "give both --to"),
    ],
)
def test_a_mistake_gets_a_message(job, tmp_path, keys, message):
    with pytest.raises(EdgeError, match=message):
        edge_sdk.analyze(job, tmp_path / "found", **keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "privacy",
    [
        "{epsilon: 8, secure_aggregation: false}",
        pytest.param("{epsilon: 8}", marks=pytest.mark.extended),
        pytest.param("{epsilon: 8, mode: local}", marks=pytest.mark.extended),
    ],
)
def test_the_audit_passes_an_analysis_and_refutes_it_with_half_the_noise(job, capfd, monkeypatch, privacy):
    def halved(key, real=mechanism.gaussian_stream):
        normals = real(key)
        return lambda count: normals(count) / 2

    audit = partial(call, capfd, "audit", job, "--set", f"privacy={privacy}", "--trials", 250, "--seed", 0)
    assert audit("--json").json["verdict"] == "passed"
    for module in mechanism, central:
        monkeypatch.setattr(module, "gaussian_stream", halved)
    assert (ended := audit()).status == 1 and "refuted" in ended.out
