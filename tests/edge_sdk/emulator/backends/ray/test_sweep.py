"""A sweep on two nodes, of which the second sees neither the job's files nor its trials' bundles."""

import tempfile

import edge_sdk
from tests.support.backends import InProcess
from tests.support.fleets import write_job


def test_a_sweep_on_ray_has_the_trials_of_one_on_this_machine(cluster, tmp_path, monkeypatch):
    job = write_job(cluster.hidden, plugins=[])
    monkeypatch.setattr(tempfile, "tempdir", str(cluster.hidden))
    keys = {"over": {"train.components.trainer.args.lr": [0.01, 0.1, 0.3]}, "progress": False}
    on_ray = {"backend": "ray", "address": cluster.address, "workers": 2}
    far = edge_sdk.sweep(job, tmp_path / "far", emulator=on_ray, **keys)
    near = edge_sdk.sweep(job, tmp_path / "near", backend=InProcess(), **keys)
    assert [trial["metrics"] for trial in far.trials] == [trial["metrics"] for trial in near.trials]
    assert len({trial["metrics"]["loss"] for trial in far.trials}) == 3
