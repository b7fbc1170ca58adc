"""Kotlin devices score a private job, and answer an analysis."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import safetensors.numpy

import edge_sdk
from device_runtime import Device
from tests.support import private_scores
from tests.support.fleets import history_in
from tests.support.following import step_until
from tests.support.hosting import copies, eventually, hosting
from tests.support.processes import Process
from tests.support.standing import standing

pytestmark = pytest.mark.slow


def running(kotlin, link, arrays, folder):
    folder.mkdir()
    safetensors.numpy.save_file(arrays, folder / "rows.safetensors")
    return Process(folder, *kotlin, "run", link, "--data", "rows.safetensors", "--state", "state")


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["secure ftrl", "dp_sgd"])
def test_a_kotlin_device_scores_a_private_job_beside_python_ones(kotlin, tmp_path, mode):
    with hosting(tmp_path / "run", copies(private_scores.write_job(tmp_path, mode), ["scored", "idle"])) as served:
        link, folder = served["scored"].link, served["scored"].folder
        devices = [Device(link, private_scores.share_of(each), tmp_path / str(each)) for each in (1, 2)]
        with running(kotlin, link, private_scores.share_of(0), tmp_path / "0") as process:
            eventually(lambda: {device.step().status for device in devices} == {"finished"}, 300)
            process.result()
        for device in devices:
            device.close()
        eventually((folder / "report.html").exists)
    private_scores.assert_scores_as_expected(history_in(folder), by_example=mode == "dp_sgd")


def test_a_kotlin_and_a_python_device_answer_an_analysis_in_one_secure_sum(kotlin, tmp_path):
    rows = {"zip": np.array([90210, 90210, 10001]), "level": np.array([1.5, 2.5, 3.5], np.float32)}
    analysis = {"columns": {"zip": "category", "level": {"range": [0, 4]}}, "min_devices": 2, "devices": 2}
    with ThreadPoolExecutor(1) as thread, standing(tmp_path) as host, ExitStack() as stack:
        link = edge_sdk.link(host.folder, "app")
        stack.enter_context(running(kotlin, link, rows, tmp_path / "kotlin"))
        stack.callback((python := Device(link, rows, tmp_path / "python")).close)
        keys = {"analysis": analysis, "privacy": {"epsilon": 1e7}}
        asked = thread.submit(edge_sdk.analyze, out=tmp_path / "found", to=host.folder, population="app", **keys)
        step_until(asked.done, python)
        found = asked.result().statistics
    counts = {each["value"]: each["count"]["value"] for each in found["zip"]["values"]}
    assert counts == pytest.approx({"90210": 4, "10001": 2}, abs=0.1)
    assert found["level"]["mean"]["value"] == pytest.approx(2.5, abs=0.05)
