"""A job under DP-SGD from end to end: on each engine of the emulator, and on a real device."""

import numpy as np
import pytest

from device_runtime import Device
from device_runtime.errors import EdgeError
from tests.support.fleets import emulate, examples, history_in, model_in, train_config, write_job
from tests.support.hosting import copies, eventually, hosting

pytestmark = pytest.mark.slow


PRIVACY = {"mode": "dp_sgd", "epsilon": 4, "sample_rate": 0.1, "steps": 10, "max_participations": 3}


def job_in(folder, **keys):
    train = train_config(batch_size=20, lr=0.5, momentum=0.5)
    return write_job(folder, [200] * 4, train=train, plugins=[], **{"privacy": PRIVACY} | keys)


def test_it_learns_and_stops_at_its_budget_alike_on_every_engine(tmp_path):
    job = job_in(tmp_path, federation={"rounds": 5})
    for engine in "onnx", "torch":
        emulate(job, tmp_path / engine, f"emulator.engine={engine}", "federation.evaluate_every=1")
    history = history_in(tmp_path / "onnx")
    assert [record["epsilon"] for record in history] == sorted({record["epsilon"] for record in history})
    assert len(history) == 3 and 3.99 < history[-1]["epsilon"] <= 4 and history[-1]["metrics"]["accuracy"] > 0.85
    for name, weight in model_in(tmp_path / "onnx").items():
        np.testing.assert_allclose(model_in(tmp_path / "torch")[name], weight, atol=1e-4)


def test_a_real_device_trains_until_its_budget_is_spent(tmp_path):
    job = job_in(tmp_path, federation={"rounds": 3, "devices_per_round": 1})
    np.savez(tmp_path / "mine.npz", **examples([400]))
    with hosting(tmp_path / "run", copies(job, ["one", "other"])) as served:
        with Device(served["one"].link, tmp_path / "mine.npz", tmp_path / "state") as device:
            device.run()
        eventually((served["one"].folder / "model.safetensors").exists)
    history = history_in(served["one"].folder)
    assert 3.99 < history[-1]["epsilon"] <= 4 and history[-1]["metrics"]["accuracy"] > 0.6


def test_batch_norm_is_refused_with_the_reason(tmp_path):
    job = job_in(tmp_path, model={"build": "model.py:build", "args": {"norm": True}})
    with pytest.raises(EdgeError, match=r"job\.json: privacy\.mode dp_sgd cannot go with the BatchNorm1d"):
        emulate(job, tmp_path / "run")


def test_a_holdout_by_time_is_refused_since_one_example_could_move_others(tmp_path):
    job = job_in(tmp_path, evaluation={"holdout": 0.2, "holdout_by": "time", "time_column": "y"})
    with pytest.raises(EdgeError, match="only an example's own content may decide"):
        emulate(job, tmp_path / "run")
