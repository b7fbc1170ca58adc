"""Memory for each MB of trained weights: python benchmarks/memory.py [SMALL_MB LARGE_MB [LAYERS]]. Not for Windows.

Each figure is the slope of a real command's peak resident memory between two sizes of one network, trained by SGD. The
host runs four rounds with the default screening of outliers, and scores each version on test data. The device runs its
self-test and then four tasks.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

FEATURES, CLASSES, EXAMPLES, ROUNDS = 32, 4, 32, 4
MODEL = f"""
from torch import nn

def build(width, layers):
    hidden = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(nn.Linear({FEATURES}, width), *hidden, nn.Linear(width, {CLASSES}))
"""


def start(folder: Path, command: str) -> subprocess.Popen[str]:
    program, *arguments = command.split()
    environment = os.environ | {"EDGE_SDK_HOME": str(folder / "home")}
    with (folder / "log").open("a") as log:
        call = [Path(sys.executable).with_name(program), *arguments]
        return subprocess.Popen(call, cwd=folder, env=environment, stdout=log, stderr=log, text=True)


def peak_megabytes(process: subprocess.Popen[str], folder: Path) -> float:
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def peaks(megabytes: float, layers: int) -> dict[str, float]:
    width, draws = round((megabytes * 1e6 / 4 / layers) ** 0.5), np.random.default_rng(0)
    trainer = {"type": "Trainer.DLTrainer", "name": "trainer", "args": {"batch_size": 8}}
    job = {
        "model": {"build": "model.py:build", "args": {"width": width, "layers": layers}},
        "data": {"path": "data.npz", "test_path": "data.npz", "partition": {"type": "iid", "clients": 1}},
        "train": {"components": [trainer]},
        "federation": {"rounds": ROUNDS, "devices_per_round": 1},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.py").write_text(MODEL)
        (folder / "job.json").write_text(json.dumps(job))
        x, y = draws.random((EXAMPLES, FEATURES), np.float32), np.arange(EXAMPLES) % CLASSES
        np.savez(folder / "data.npz", x=x, y=y)
        packager = peak_megabytes(start(folder, "edge-sdk package job.json -o job.edge --engines onnx"), folder)
        host = start(folder, "edge-sdk serve job.json --bundle job.edge --out run")
        try:
            while host.poll() is None and not (folder / "run" / "join.txt").exists():
                time.sleep(0.1)
            device = peak_megabytes(start(folder, "edge-device run run/join.txt --data data.npz --state own"), folder)
        except BaseException:
            host.kill()
            raise
        weights = 4 * (layers * (width + 1) * width + (FEATURES + 1) * width + (width + 1) * CLASSES) / 1e6
        return {"weights": weights, "packager": packager, "host": peak_megabytes(host, folder), "device": device}


def main(small_megabytes: float = 40, large_megabytes: float = 160, layers: float = 8) -> None:
    small, large = (peaks(megabytes, int(layers)) for megabytes in (small_megabytes, large_megabytes))
    low, high = small.pop("weights"), large.pop("weights")
    print(f"| | Peak MB with {low:.0f} MB of weights | With {high:.0f} MB | For each MB |\n|---|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]:.0f} | {large[name]:.0f} | {(large[name] - small[name]) / (high - low):.1f} |")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
