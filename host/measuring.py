"""What a bundle costs a device, measured on this machine.

Each engine gets a fresh process, so that its memory is its own. That process runs only the code of a device.
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from device_runtime.bundle.archive import Bundle
from device_runtime.engines import ENGINES, import_engine
from device_runtime.engines.compiled import CompiledModel, CompiledTraining
from device_runtime.engines.self_test import (
    Stream,
    Trial,
    answer,
    read_self_test,
    run_self_test,
    synthetic_batch,
    synthetic_evaluation,
)
from device_runtime.errors import EdgeError
from device_runtime.interfaces import Batch

MAX_SECONDS = 1800
MAX_ROWS = 256
"""The largest batch in a self-test, and the largest that is measured unless the job has a budget of memory."""

_TIMING_SECONDS = 0.25


class Measurement(NamedTuple):
    batch_size: int
    step_seconds: float
    """The median time of a step, or 0 for a draft."""
    peak_memory_bytes: int | None
    """The peak resident memory of the process, mapped pages included, or None if the system does not report it."""
    idle_memory_bytes: int | None
    """The part of that which Python and the engine's bindings took before the bundle was opened."""


def measure(bundle: Path, engine: str, *, is_draft: bool = False) -> Measurement | str:
    """Measure a bundle on one engine, or return the reason why that cannot be done. A draft has no self-test yet."""
    if engine not in ENGINES:
        return "this release does not have that engine"
    # Without -P, a numpy.py in the working folder would be imported.
    command = [sys.executable, "-P", "-m", __name__, str(bundle), engine, "draft" if is_draft else "whole"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired:
        return f"its self-test and steps take over {MAX_SECONDS} s on this machine"
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"its process ended with status {done.returncode}" + (f": {last_words:.300}" if last_words else "")
    found = json.loads(done.stdout.splitlines()[-1])  # A runtime may have printed before it.
    return found if isinstance(found, str) else Measurement(*found)


def _measure_here(path: Path, engine: str, *, is_draft: bool) -> Measurement:
    import_engine(engine)
    idle, bundle = _peak_memory(), Bundle(path)
    model, rows = CompiledModel(bundle, engine), bundle.manifest.train.max_batch
    rows = rows if bundle.manifest.device.max_memory else min(rows, MAX_ROWS)
    _run_every_program(model, rows)
    if is_draft:
        return Measurement(rows, 0, _peak_memory(), idle)
    run_self_test(model)
    batch = synthetic_batch(bundle.manifest, Stream(read_self_test(bundle).cases[0][0].seed), rows)
    # A learning rate of 0 costs as much as any other, and repeating one batch at it cannot end in NaN.
    seconds = _step_seconds(model.train(bundle.starting_weights, 0.0, np.random.default_rng(0)), batch)
    return Measurement(rows, seconds, _peak_memory(), idle)


@np.errstate(all="ignore")
def _run_every_program(model: CompiledModel, rows: int) -> None:
    """Run every program on so many of the longest `rows`, as the self-test does. A second step holds the most."""
    bundle, manifest = model.bundle, model.manifest
    weights = bundle.local | bundle.starting_weights
    answer(model, bundle, weights, Trial(seed=0, lr=0, rows=(rows, rows)))
    if manifest.split:
        answer(
            model, bundle, weights, Trial(seed=0, lr=0, rows=(1, 1) if manifest.has_sequences else (3, 1), split=True)
        )
    if manifest.score:
        longest = {name: each.max for name, each in manifest.score.lengths.items()}
        model.score(synthetic_evaluation(manifest, rows, longest), rows)


def _step_seconds(training: CompiledTraining, batch: Batch) -> float:
    times = [time.perf_counter()]
    while times[-1] - times[0] < _TIMING_SECONDS:
        training.step(batch)
        times.append(time.perf_counter())
    return float(np.median(np.diff(times)))


def _peak_memory() -> int | None:
    if sys.platform == "linux":  # There, `getrusage` starts from the peak of the parent process.
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return int(found[1]) * 1024 if found else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


if __name__ == "__main__":
    try:
        measured = _measure_here(Path(sys.argv[1]), sys.argv[2], is_draft=sys.argv[3] == "draft")
        print(f"\n{json.dumps(measured)}")
    except EdgeError as error:
        print(f"\n{json.dumps(str(error))}")
