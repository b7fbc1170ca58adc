"""A sweep of 20 trials on the demo's job, against one plain run of it: python benchmarks/sweep.py [FOLDER]

The sweep's time includes importing PyTorch and compiling. The plain run is of the best trial, in a process of its own,
and must give the same model. `--all` stops no trial early.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import edge_sdk
from edge_sdk.starters import digits

OVER = {
    "train.components.sgd.args.lr": {"low": 0.003, "high": 0.3, "log": True},
    "federation.server_optimizer.momentum": [0.0, 0.5, 0.9],
}


def now() -> tuple[float, float]:
    """Return the wall time, and the CPU time of this process and of the workers that have ended."""
    return time.perf_counter(), sum(os.times()[:4])


def since(start: tuple[float, float]) -> str:
    wall, cpu = (end - began for began, end in zip(start, now(), strict=True))
    return f"{wall:.1f} s, {cpu:.1f} s of CPU"


def main(folder: Path, *, stops_early: bool) -> None:
    start, keys = now(), {"data": digits.data(), "sweep": {"stop_early": stops_early}}
    result = edge_sdk.sweep(digits.JOB, folder / "sweep", over=OVER, trials=20, overwrite=True, **keys)
    print(f"{len(result.trials)} trials, {sum(each['rounds'] for each in result.trials)} rounds: {since(start)}")
    start, command = now(), ["emulate", str(result.job), "--out", str(folder / "plain"), "--overwrite"]
    subprocess.run([sys.executable, "-m", "edge_sdk", *command], check=True, capture_output=True)
    print(f"The best as a plain job: {since(start)}")
    assert result.best
    models = {Path(run, "model.safetensors").read_bytes() for run in (result.best["folder"], folder / "plain")}
    print(f"Best: {result.best['values']}, accuracy {result.best['score']:.1%}; the same model: {len(models) == 1}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kept = next((word for word in sys.argv[1:] if word != "--all"), scratch)
        main(Path(kept), stops_early="--all" not in sys.argv)
