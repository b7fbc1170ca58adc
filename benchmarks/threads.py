"""A step on one thread and on more: python benchmarks/threads.py [MODEL ...]

The processor time is that of the whole process, so it shows what the further threads cost a battery.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from browser import BATCH, LR, build

from device_runtime.engines.compiled import CompiledModel
from device_runtime.engines.self_test import Stream, synthetic_batch
from device_runtime.machine import usable_cores

TURNS = 9


def main(names: list[str]) -> None:
    counts = [count for count in (1, 2, 4, 8) if count <= usable_cores()]
    print("| Model | Threads | Wall ms | Processor ms |\n|---|---|---|---|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            bundle = build(name, Path(folder))
            batch, times = synthetic_batch(bundle.manifest, Stream(0), BATCH), {count: [] for count in counts}
            runs = [
                CompiledModel(bundle, threads=each).train(bundle.starting_weights, LR, Stream(0)) for each in counts
            ]
            for _ in range(TURNS):
                for found, training in zip(times.values(), runs, strict=True):
                    wall, processor = time.perf_counter(), time.process_time()
                    training.step(batch)
                    found.append((time.perf_counter() - wall, time.process_time() - processor))
        for count, found in times.items():
            wall, processor = 1e3 * np.median(found, axis=0)
            print(f"| `{name}` | {count} | {wall:.3g} | {processor:.3g} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["mlp", "emnist", "resnet", "transformer"])
