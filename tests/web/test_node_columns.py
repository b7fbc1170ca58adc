"""A Node device brings a messy table to a standing host, whose results are held against the trained model."""

import json

import numpy as np
import onnxruntime
import pytest

import edge_sdk
from device_runtime import Device, PersonalModel
from tests.support.commands import call
from tests.support.processes import Process
from tests.support.standing import standing

pytestmark = [pytest.mark.slow, pytest.mark.extended]

MODEL = """
import torch
from torch import nn

class Shop(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.head = nn.Embedding(600, 2), nn.LazyLinear(2)

    def forward(self, item, x):
        return self.head(torch.cat([x, self.items(item)], dim=1))
"""
TABLE = """item;price;town;seen;buys
1234567890123456789;1,5; OSLO ;2024-03-01;yes
7;?;Nowhere;2024-03-04 18:30;no
;4;=cmd();;no
007;2,25;oslo;2024-03-02;yes
"""
LATEST = {"item": 7, "price": None, "town": "Nowhere", "seen": "2024-03-04", "buys": "no"}
COLUMNS = {
    "item": {"type": "hash", "buckets": 600},
    "price": {"type": "number", "fill": 2, "log": True},
    "town": {"type": "category", "values": ["Oslo", "=cmd()"]},
    "seen": "date",
}


def test_node_scores_its_latest_record_and_a_later_job_keeps_the_rules(example, tmp_path, capfd, caplog):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "rows.csv").write_text(TABLE)
    run = tmp_path / "run"
    keys = {
        "model": f"{tmp_path / 'model.py'}:Shop",
        "label": "buys",
        "federation": {"rounds": 1, "devices_per_round": 1},
        "evaluation": {"devices": 1, "holdout": 0.25, "holdout_by": "time", "time_column": "seen"},
    }
    with standing(tmp_path) as host:
        link, to = edge_sdk.link(host.folder, "app"), {"to": host.folder, "population": "app"}
        job = edge_sdk.submit(columns=COLUMNS, classes=["no", "yes"], **to, **keys).job
        with Process(tmp_path, *example, link, "rows.csv", "node"):
            assert host.ended(job)["state"] == "finished"
        assert call(capfd, "admin", host.folder, "promote", 1, "--job", job).status == 0
        assert call(capfd, "admin", host.folder, "download", "--job", job, "-o", run).status == 0
        promoted = Device(link, None, tmp_path / "python").promoted_model()

        edge_sdk.submit(columns=run / "columns.yaml", start_from=job, **to, **keys)
        assert "encodes its columns otherwise" not in caplog.text
        edge_sdk.submit(columns=dict(reversed(COLUMNS.items())), classes=["no", "yes"], start_from=job, **to, **keys)
        assert "encodes its columns otherwise" in caplog.text

    trained = PersonalModel.load(run)
    [scores] = onnxruntime.InferenceSession(promoted.path).run(None, promoted.encoder.encode(LATEST))
    np.testing.assert_allclose(scores, trained.predict([LATEST]), atol=1e-6)
    scored = json.loads((run / "history.jsonl").read_text().splitlines()[-1])["device_metrics"]
    assert (scored["examples"], scored["pooled"]["loss"]) == (
        1,
        pytest.approx(trained.evaluate([LATEST])["loss"], 1e-5),
    )
