"""A host with no data, whose Kotlin and Python devices bring raw records, held against plain PyTorch."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from device_runtime import Device, ExampleStore
from tests.support.commands import call
from tests.support.processes import Process
from tests.support.standing import standing

JOB = {
    "model": "model.py:build",
    "columns": {"age": {"type": "number", "fill": 2, "log": True}, "shop": {"type": "category", "values": [7]}},
    "label": "y",
    "federation": {"rounds": 1, "devices_per_round": 2},
    "evaluation": {"devices": 2, "holdout": 0.25, "holdout_by": "time", "time_column": "at"},
}
COLUMNS = {"age": [1.0, np.nan, 5, 9], "shop": [8, 7, 7, 8], "at": [3, 4, 1, 2], "y": [0, 1, 1, 0]}
LATEST = {"age": None, "shop": "007"}


@pytest.mark.slow
def test_both_score_their_latest_record_as_the_promoted_model_reads_it(kotlin, tmp_path, capfd):
    (tmp_path / "model.py").write_text("from torch import nn\ndef build(): return nn.LazyLinear(2)")
    (tmp_path / "job.json").write_text(json.dumps(JOB))
    safetensors.numpy.save_file({name: np.array(each) for name, each in COLUMNS.items()}, tmp_path / "a.safetensors")
    store = ExampleStore(tmp_path / "store")
    for cells in zip(*COLUMNS.values(), strict=True):
        store.add({name: str(cell) for name, cell in zip(COLUMNS, cells, strict=True)} | {"y": cells[-1]})

    with standing(tmp_path) as host, ThreadPoolExecutor(1) as thread:
        link = call(capfd, "link", host.folder, "--population", "app", "--json").json["link"]
        command = "submit", tmp_path / "job.json", "--to", host.folder, "--population", "app", "--json"
        job, python = call(capfd, *command).json["job"], Device(link, store, tmp_path / "b")
        with Process(tmp_path, *kotlin, "run", link, "--data", "a.safetensors", "--state", "a"):
            thread.submit(python.run)
            try:
                assert host.ended(job)["state"] == "finished"
            finally:
                python.abort()
        assert call(capfd, "admin", host.folder, "promote", 1, "--job", job).status == 0
        model = Device(link, None, tmp_path / "c").promoted_model()

    run = host.folder / "jobs" / job
    weights = safetensors.torch.load_file(run / "model.safetensors")
    expected = torch.nn.functional.linear(torch.tensor([[np.log(3), 0, 1]]).float(), weights["weight"], weights["bias"])
    [scores] = onnxruntime.InferenceSession(model.path).run(None, model.encoder.encode(LATEST))
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    scored = json.loads((run / "history.jsonl").read_text().splitlines()[-1])["device_metrics"]
    loss = torch.nn.functional.cross_entropy(expected, torch.tensor([1])).item()
    assert (scored["examples"], scored["pooled"]["loss"]) == (2, pytest.approx(loss, rel=1e-5))
