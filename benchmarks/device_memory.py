"""The peak memory of the Kotlin and the Python device: python benchmarks/device_memory.py [FOLDER]

Run `make kotlin` first. Each device is its own command, with no flags, and trains one bundle for a real host. A peak is
the kernel's high-water mark of resident memory, so it includes mapped pages, the download and the self-test.

It trains two widths of one network under SGD, and gives the memory for each further MB of trained weights. Given the
folder that `benchmarks/language_model.py --keep FOLDER` has left, it trains that job, and compares the two updates.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime.bundle.archive import Bundle
from device_runtime.protocol.messages import unpack_upload
from device_runtime.specs import Feature
from device_runtime.tensors import Tensors
from tests.support.relays import Relay
from tests.support.service import serving

JAR = Path(__file__).parents[1] / "clients/kotlin/target/edge-device.jar"
COMMANDS = {"Kotlin": ["java", "-jar", JAR], "Python": [sys.executable, "-m", "device_runtime.cli"]}
ROUNDS, BATCH, STEPS = 3, 8, 2


def run_device(name: str, bundle: Path, rows: Tensors, rounds: int) -> tuple[float, float, Tensors]:
    """Return a device's peak in MB and its processor time, both at its last upload, and its first update."""
    facts, updates = [], []

    def watch(request):
        reply = relay.forward(request)
        if request.kind == "upload":
            status = Path(f"/proc/{device.pid}/status").read_text()
            facts.append((int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6, sum(device.cpu_times()[:2])))
            updates.append(unpack_upload(request.body)[1])
        relay.requests.clear()
        return reply

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "given.edge").symlink_to(bundle)
        data = Path(scratch, "rows.npz" if name == "Python" else "rows.safetensors")
        np.savez(data, **rows) if name == "Python" else safetensors.numpy.save_file(rows, data)
        federation = {"rounds": rounds, "devices_per_round": 1, "round_timeout": 3600}
        with serving(Path(scratch), **federation) as peer, Relay(peer.link.text()) as relay:
            relay.fault = watch
            arguments = ["run", relay.link, "--data", data, "--state", Path(scratch, "state")]
            device = psutil.Popen([*COMMANDS[name], *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
            log = device.communicate()[1].decode()
    if device.returncode or len(updates) != rounds or not all(updates):
        sys.exit(f"the {name} device did not finish the job:\n{log}")
    return *facts[-1], updates[0]


def compare(folder: Path) -> None:
    """Each device shuffles for itself, so it is given only one batch."""
    bundle, updates = (folder / "job.edge").resolve(), []
    manifest = Bundle(bundle).manifest
    rows = {name: each[: manifest.train.max_batch] for name, each in np.load(folder / "rows.npz").items()}
    print(f"The bundle has {len(manifest.train.stages)} stages, and says that it needs {manifest.memory / 1e6:.0f} MB.")
    for name in COMMANDS:
        peak, seconds, update = run_device(name, bundle, rows, ROUNDS)
        updates.append(np.concatenate([update[key].ravel() for key in sorted(update)]))
        print(f"{name}: a peak of {peak:.0f} MB, in {seconds:.0f} s of processor time", flush=True)
    difference = np.linalg.norm(np.subtract(*updates)) / np.linalg.norm(updates[1])
    print(f"Their first updates differ by {difference:.1e} of the norm.")


def weights(folder: Path) -> None:
    import torch
    from torch import nn

    from host.packager import BundleSpec, package

    config = {"components": [{"type": "Trainer.DLTrainer", "name": "trainer", "args": {"batch_size": BATCH}}]}
    torch.manual_seed(0)
    random, sizes, peaks = np.random.default_rng(0), [], {name: [] for name in COMMANDS}
    rows = {"x": random.random((BATCH * STEPS, 64), np.float32), "y": random.integers(10, size=BATCH * STEPS)}
    for width in 256, 2048:
        hidden = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())]
        model = nn.Sequential(nn.Linear(64, width), *hidden, nn.Linear(width, 10))
        sizes.append(sum(each.nbytes for each in model.parameters()) / 1e6)
        spec = BundleSpec(model, config, {"x": Feature(shape=(64,))})
        bundle = package(spec, folder / f"{width}.edge", ("onnx",), Ed25519PrivateKey.generate()).path
        for name, found in peaks.items():
            found.append(run_device(name, bundle, rows, ROUNDS)[0])
    for name, (small, large) in peaks.items():
        slope = (large - small) / (sizes[1] - sizes[0])
        print(f"{name}: peaks of {small:.0f} and {large:.0f} MB, which is {slope:.1f} MB for each MB of weights")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        compare(Path(sys.argv[1])) if sys.argv[1:] else weights(Path(temporary))
