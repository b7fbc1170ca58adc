"""Emulated updates a second with a large embedding table, by row and whole: python benchmarks/tables.py

The table has 100,000 rows of 32, and each of 1,000 devices looks up 20 of them. The whole-table run is the same job
under a packager that takes the table for an ordinary weight. Both must end at the same model.
"""

import statistics
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import edge_sdk

ROWS, WIDTH, DEVICES, COHORT, TOUCHED, EXAMPLES, ROUNDS = 100_000, 32, 1000, 100, 20, 60, 10


def run(out):
    rng = np.random.default_rng(0)
    ids = np.concatenate([np.resize(rng.choice(ROWS, TOUCHED, replace=False), EXAMPLES) for _ in range(DEVICES)])
    torch.manual_seed(0)
    trainer = {"type": "Trainer.DLTrainer", "name": "trainer", "args": {"batch_size": 20, "lr": 0.1}}
    return edge_sdk.emulate(
        model=nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, 2)),
        train={"components": [trainer]},
        data={"path": {"x": ids, "y": ids % 2, "owner": np.arange(DEVICES).repeat(EXAMPLES)}, "client": "owner"},
        federation={"rounds": ROUNDS, "devices_per_round": COHORT},
        out=out,
    )


def rate(result):
    """A round's time includes the saving of the one before. The first round also starts the workers."""
    return COHORT / statistics.median(record["seconds"] for record in result.history[1:])


def main():
    with tempfile.TemporaryDirectory() as folder:
        by_row = run(Path(folder, "by_row"))
        with mock.patch("exporters.tracing.tables.LEAST_ROWS", ROWS + 1):
            whole = run(Path(folder, "whole"))
        gap = max((each - whole.weights[name]).abs().max() for name, each in by_row.weights.items())
        sent = by_row.history[0]["bytes_up"] / whole.history[0]["bytes_up"]
        fast, slow = rate(by_row), rate(whole)
        print(f"Updates a second: {fast:,.0f} by row, {slow:,.0f} whole, which is {fast / slow:.1f} times as many.")
        print(f"An upload by row is {sent:.3%} of the whole. The two models differ by at most {gap:.1g}.")


if __name__ == "__main__":
    main()
