"""A small recommender whose devices each touch a few rows of its table, and what dense FedAvg makes of it."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy

import numpy as np
import safetensors.torch
import torch
from torch import nn

import edge_sdk
from device_runtime import Device
from tests.support.fleets import train_config
from tests.support.hosting import eventually
from tests.support.relays import Relay
from tests.support.service import serving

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


def serve_to(folder, start_other=None, spoil=None):
    """Serve the job to three devices, and return each one's relay.

    `start_other(link, examples)` gives the process of another client, to be the first device. `spoil(reply)` changes
    that device's patches.
    """
    edge_sdk.package(write_job(folder), folder / "given.edge", engines="onnx")
    with serving(folder, rounds=ROUNDS, devices_per_round=len(SIZES)) as peer, ExitStack() as stack:
        first, *_ = relays = [stack.enter_context(Relay(peer.link.text())) for _ in SIZES]
        if spoil:
            first.fault = lambda request: (spoil if "/since/" in request.path else copy)(first.forward(request))
        threads, running = stack.enter_context(ThreadPoolExecutor(len(SIZES))), []
        for at, relay in enumerate(relays):
            if start_other and relay is first:
                running.append(stack.enter_context(start_other(relay.link, examples_of(at))))
            else:
                device = Device(relay.link, examples_of(at), folder / f"{at}")
                stack.callback(device.abort)
                running.append(threads.submit(device.run))
        for each in running:
            each.result()
        eventually((folder / "run" / "model.safetensors").exists)
    assert_is_dense_fedavg(folder / "run")
    return relays


def assert_moved_only_rows(relay):
    """Each patch began at the version that the last one led to, no version came whole, and uploads were small."""
    downloads = [request.path.partition("/since/") for request in relay.seen("blob")]
    patches = [(blob, held) for blob, _, held in downloads if held]
    assert len(patches) >= ROUNDS - 1 and [held for _, held in patches[1:]] == [blob[-64:] for blob, _ in patches[:-1]]
    assert not {blob for blob, _ in patches[-(ROUNDS - 1) :]} & {blob for blob, _, held in downloads if not held}
    assert [len(request.body) < 0.02 * TABLE_BYTES for request in relay.seen("upload")] == ROUNDS * [True]
