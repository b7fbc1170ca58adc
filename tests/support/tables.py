"""A small recommender whose devices each touch a few rows of its table, and what dense FedAvg makes of it."""

import json

import numpy as np
import safetensors.torch
import torch
from torch import nn

from tests.support.fleets import train_config

TABLE_ROWS, WIDTH, SIZES, BATCH, LR, ROUNDS = 4000, 8, (5, 11, 20), 8, 0.1, 3
TABLE_BYTES = 4 * TABLE_ROWS * WIDTH
MODEL = f"""
from torch import nn

def build():
    return nn.Sequential(nn.Embedding({TABLE_ROWS}, {WIDTH}), nn.Flatten(), nn.Tanh(), nn.Linear({2 * WIDTH}, 3))
"""


def examples_of(device):
    """Each example has one of five rows that all devices share, and one from anywhere in the table."""
    rng, size = np.random.default_rng(device), SIZES[device]
    return {
        "x": np.stack([rng.integers(5, size=size), rng.integers(TABLE_ROWS, size=size)], 1),
        "y": rng.integers(3, size=size),
    }


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(TABLE_ROWS, WIDTH), nn.Flatten(), nn.Tanh(), nn.Linear(2 * WIDTH, 3))


def write_job(folder, **keys):
    (folder / "model.py").write_text(MODEL)
    safetensors.torch.save_file(network().state_dict(), folder / "start.safetensors")
    devices = [examples_of(device) | {"device": np.full(size, device)} for device, size in enumerate(SIZES)]
    np.savez(folder / "train.npz", **{name: np.concatenate([each[name] for each in devices]) for name in devices[0]})
    job = {
        "model": {"build": "model.py:build", "weights": "start.safetensors"},
        "train": train_config(lr=LR, batch_size=BATCH, shuffle=False),
        "data": {"path": "train.npz", "client": "device"},
        "federation": {"rounds": ROUNDS, "devices_per_round": len(SIZES)},
        "emulator": {"workers": 1},
    }
    (folder / "job.json").write_text(json.dumps(job | keys))
    return folder / "job.json"


def update_of(device, weights):
    model = network()
    model.load_state_dict(weights)
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9)
    for x, y in zip(*(torch.tensor(each).split(BATCH) for each in examples_of(device).values()), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return {name: each - weights[name] for name, each in model.state_dict().items()}


def weighted_mean(stacked):
    return torch.tensordot(torch.tensor(SIZES) / sum(SIZES), stacked, 1)


def assert_is_dense_fedavg(run, *, reduce=weighted_mean, clip_norm=None, server_momentum=0, tolerance=1e-6):
    weights = network().state_dict()
    velocity = dict.fromkeys(weights, 0)
    for _ in range(ROUNDS):
        updates = [update_of(device, weights) for device in range(len(SIZES))]
        for update in updates if clip_norm else ():
            scale = min(1, clip_norm / torch.cat([each.ravel() for each in update.values()]).norm())
            update |= {name: each * scale for name, each in update.items()}
        for name in weights:
            velocity[name] = server_momentum * velocity[name] + reduce(torch.stack([each[name] for each in updates]))
        weights = {name: each + velocity[name] for name, each in weights.items()}
    trained = safetensors.torch.load_file(run / "model.safetensors")
    torch.testing.assert_close(trained, weights, rtol=0, atol=tolerance)
