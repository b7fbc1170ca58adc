"""The npm package scores a private job, and answers an analysis, beside Python devices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edge_sdk
from device_runtime import Device
from tests.support import private_scores
from tests.support.fleets import history_in
from tests.support.following import step_until
from tests.support.hosting import copies, eventually, hosting
from tests.support.processes import Process
from tests.support.standing import standing

pytestmark = pytest.mark.slow


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["central", "local"])
def test_node_scores_a_private_job(example, tmp_path, mode):
    np.savez(tmp_path / "own.npz", **private_scores.share_of(0))
    with hosting(tmp_path / "run", copies(private_scores.write_job(tmp_path, mode), ["scored", "idle"])) as served:
        link, folder = served["scored"].link, served["scored"].folder
        devices = [Device(link, private_scores.share_of(each), tmp_path / str(each)) for each in (1, 2)]
        with Process(tmp_path, *example, link, "own.npz", "0") as node:
            eventually(lambda: {device.step().status for device in devices} == {"finished"}, 300)
            node.result()
        for device in devices:
            device.close()
        eventually((folder / "report.html").exists)
    private_scores.assert_scores_as_expected(history_in(folder))


def test_node_answers_an_analysis_that_has_no_secure_sum(example, tmp_path):
    (tmp_path / "rows.csv").write_text("city,level\nZürich,1.5\nZÜRICH,\nBern,3.5\n", encoding="utf-8")
    analysis = {"columns": {"city": "category", "level": {"range": [0, 4]}}, "min_devices": 2, "devices": 2}
    keys = {"analysis": analysis, "privacy": {"epsilon": 1e7, "secure_aggregation": False}}
    with ThreadPoolExecutor(1) as thread, standing(tmp_path) as host:
        link = edge_sdk.link(host.folder, "app")
        with Process(tmp_path, *example, link, "rows.csv", "node"):
            python = Device(link, tmp_path / "rows.csv", tmp_path / "python")
            asked = thread.submit(edge_sdk.analyze, out=tmp_path / "found", to=host.folder, population="app", **keys)
            step_until(asked.done, python)
            python.close()
        found = asked.result().statistics
    counts = {each["value"]: each["count"]["value"] for each in found["city"]["values"]}
    assert counts == pytest.approx({"zürich": 4, "bern": 2}, abs=0.1)
    assert [found["level"][key]["value"] for key in ("mean", "missing")] == pytest.approx([2.5, 2], abs=0.05)
