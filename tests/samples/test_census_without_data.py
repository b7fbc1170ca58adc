import json
import shutil
import sys
from pathlib import Path

import pytest

import samples
from tests.support.commands import spawn


@pytest.mark.slow
@pytest.mark.extended
def test_a_host_with_no_data_reaches_84_percent_from_the_statistics_of_3000_devices(shared, tmp_path):
    shutil.copytree(Path(samples.__file__).parent, tmp_path / "samples")
    command = [sys.executable, "-m", "samples.census.without_data"]
    ended = spawn("--data", shared("data/adult.csv"), "--out", "out", command=command, cwd=tmp_path)
    assert ended.status == 0, ended.err
    found = json.loads((tmp_path / "out/statistics/statistics.json").read_text())
    assert (found["devices"], found["privacy"]["epsilon"]) == (3000, pytest.approx(1))
    last = json.loads((tmp_path / "out/run/history.jsonl").read_text().splitlines()[-1])
    assert last["device_metrics"]["pooled"]["accuracy"] > 0.84
