"""A private job whose devices score it, and the scores that NumPy gives on the same examples."""

import json

import numpy as np

from device_runtime.interfaces import Batch
from device_runtime.pipeline.holdout import held_by_content

DEVICES, ROWS = 3, 160
MODEL = """
import torch

def build():
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[-1.0, 0.0], [1.0, 0.0]])
    return layer
"""
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(DEVICES * ROWS, 2)).astype(np.float32)
Y = (X.sum(axis=1) > 0).astype(np.int64)
HELD = held_by_content(Batch(X, Y), 0.5)
NOISED = {"noise_multiplier": 0.002, "clip_norm": 0.01}
MODES = {
    "central": {"mode": "central", **NOISED},
    "secure ftrl": {"mode": "ftrl", "min_separation": 1, "secure_aggregation": True, **NOISED},
    "local": {"mode": "local", **NOISED},
    "dp_sgd": {"mode": "dp_sgd", "sample_rate": 1, "steps": 1, "noise_multiplier": 0.3},
    "secure": {"mode": "none", "secure_aggregation": True},
}


def write_job(folder, mode):
    """A job whose model all but stands still, so that every version has the scores of the first."""
    np.savez(folder / "train.npz", x=X, y=Y, device=np.arange(len(X)) // ROWS)
    (folder / "model.py").write_text(MODEL)
    keys = {
        "model": "model.py:build",
        "data": {"path": "train.npz", "client": "device"},
        "train": {"components": [{"type": "Trainer.DLTrainer", "name": "trainer", "args": {"lr": 1e-4}}]},
        "federation": {"rounds": 3, "devices_per_round": DEVICES},
        "evaluation": {"devices": 2 * DEVICES, "holdout": 0.5, "metrics": ["recall"]},
        "emulator": {"workers": 1, "seeded_noise": True},
        "privacy": MODES[mode],
    }
    (folder / "job.json").write_text(json.dumps(keys))
    return folder / "job.json"


def assert_scores_as_expected(history, *, by_example=False):
    weights = HELD if by_example else HELD / HELD.reshape(DEVICES, ROWS).sum(axis=1).repeat(ROWS)
    is_right, margins = (X[:, 0] > 0) == Y, np.where(Y, 2, -2) * X[:, 0]
    expected = {
        "accuracy": np.average(is_right, weights=weights),
        "loss": np.average(np.log1p(np.exp(-margins)), weights=weights),
        "recall": np.mean([np.average(is_right, weights=weights * (each == Y)) for each in (0, 1)]),
    }
    last = history[-1]["device_metrics"]
    assert (last["version"], last["rounds"], last["devices"], last["examples"]) == (3, 2, 2 * DEVICES, 0)
    for name, score in expected.items():
        low, high = last["intervals"][name]
        assert abs(last["pooled"][name] - score) <= high - low + 1e-3
        assert high - low < (0.25 if name == "loss" else 0.1)
    return last


def share_of(device):
    return {"x": np.split(X, DEVICES)[device], "y": np.split(Y, DEVICES)[device]}
