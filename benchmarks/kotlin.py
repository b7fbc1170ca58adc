"""The Kotlin device beside the Python one: python benchmarks/kotlin.py [MODEL ...]. Run `make kotlin` first.

It takes about ten minutes, most of which the devices spend waiting for the host's next round.

Each device is its own command, with default settings, and trains the same bundle on the same examples for a real host.

A step's time is what the device's `Handler.StatsKeeper` reports, so it includes shuffling and batching. The devices
take turns, and each figure is the median over the later half of their tasks, when the JVM has compiled its code.

Memory is the Kotlin device's resident size as it uploads each of 1,000 tasks. The JVM would size its heap by this
machine's memory, so it gets the 64 MB that a modest phone gives an app.
"""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL

import models
import numpy as np
import psutil
import safetensors.numpy
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime.protocol.messages import unpack_upload
from device_runtime.specs import Feature
from host.packager import BundleSpec, package
from tests.support.relays import Relay
from tests.support.service import serving

JAR = Path(__file__).parents[1] / "clients/kotlin/target/edge-device.jar"
PYTHON, KOTLIN = [sys.executable, "-m", "device_runtime.cli"], ["java", "-Xmx64m", "-jar", JAR]
BATCH, STEPS = 20, 20
TURNS, TASKS_A_TURN, LONG_RUN = 3, 16, 1_000
CONFIG = {
    "components": [
        {"type": "Trainer.DLTrainer", "name": "trainer", "args": {"batch_size": BATCH, "lr": 1e-4}},
        {"type": "Handler.StatsKeeper", "name": "stats"},
    ],
    "handlers": ["@stats"],
    "out_filters": ["@stats"],
}


@contextmanager
def prepared(name: str) -> Iterator[Path]:
    """Give a folder with the model's bundle and a device's examples."""
    torch.manual_seed(0)
    shape, random = models.SHAPES[name], np.random.default_rng(0)
    rows = {"x": random.random((BATCH * STEPS, *shape), np.float32), "y": random.integers(10, size=BATCH * STEPS)}
    with tempfile.TemporaryDirectory() as folder:
        spec = BundleSpec(getattr(models, name)(), CONFIG, {"x": Feature(shape=shape)})
        package(spec, Path(folder, "given.edge"), ("onnx",), Ed25519PrivateKey.generate())
        safetensors.numpy.save_file(rows, Path(folder, "rows.safetensors"))
        np.savez(Path(folder, "rows.npz"), **rows)
        yield Path(folder)


def run_tasks(command: list, data: Path, tasks: int) -> tuple[list[float], list[float]]:
    """Return a step's seconds in each task, and the device's resident megabytes at the end of each."""
    seconds, megabytes = [], []

    def watch(request):
        if request.kind == "upload":
            stats = unpack_upload(request.body)[0].stats
            seconds.append(stats["seconds"] / stats["steps"])
            megabytes.append(device.memory_info().rss / 1e6)
        relay.requests.clear()
        return relay.forward(request)

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "given.edge").symlink_to(data.with_name("given.edge"))
        with serving(Path(scratch), rounds=tasks, devices_per_round=1) as peer, Relay(peer.link.text()) as relay:
            relay.fault = watch
            arguments = ["run", relay.link, "--data", data, "--state", Path(scratch, "state")]
            device = psutil.Popen([*command, *arguments], stdout=DEVNULL, stderr=DEVNULL)
            if device.wait() or len(seconds) != tasks:
                sys.exit("the device did not finish the job")
    return seconds, megabytes


def compare_steps(name: str) -> float:
    python, kotlin = [], []
    with prepared(name) as folder:
        for _ in range(TURNS):
            python += run_tasks(PYTHON, folder / "rows.npz", TASKS_A_TURN)[0][TASKS_A_TURN // 2 :]
            kotlin += run_tasks(KOTLIN, folder / "rows.safetensors", TASKS_A_TURN)[0][TASKS_A_TURN // 2 :]
    peer, ours = map(statistics.median, (python, kotlin))
    print(f"{name:12} Python {peer * 1e3:7.2f} ms   Kotlin {ours * 1e3:7.2f} ms   ratio {ours / peer:.2f}", flush=True)
    return ours / peer


def main(names: list[str]) -> None:
    print(f"geometric mean of the ratios: {statistics.geometric_mean(map(compare_steps, names)):.2f}")
    with prepared("lenet") as folder:
        megabytes = run_tasks(KOTLIN, folder / "rows.safetensors", LONG_RUN)[1]
    hundreds = (statistics.median(megabytes[start : start + 100]) for start in range(0, LONG_RUN, 100))
    print("median resident MB in each hundred tasks:", *(f"{each:.0f}" for each in hundreds))


if __name__ == "__main__":
    main(sys.argv[1:] or list(models.PLAIN))
