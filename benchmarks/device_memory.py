"""The peak memory of the Kotlin and the Python device: python benchmarks/device_memory.py [language | weights]

Run `make kotlin` first. Each device is its own command, with no flags, and trains one bundle for a real host. A peak is
the kernel's high-water mark of resident memory, so it includes mapped pages, the download and the self-test.

- `language` trains LoRA of rank 8 on SmolLM2-135M in int8, on 2 by 128 tokens, under a budget of 400 MB. It
  needs that model in Hugging Face's cache. A second argument names a bundle of that job, in place of packaging it.
- `weights` trains two widths of one network under SGD, and gives the memory for each further MB of trained weights.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.resources import DeviceSettings
from device_runtime.protocol.messages import unpack_upload
from device_runtime.specs import Feature
from device_runtime.tensors import Tensors
from tests.support.relays import Relay
from tests.support.service import serving

JAR = Path(__file__).parents[1] / "clients/kotlin/target/edge-device.jar"
COMMANDS = {"Kotlin": ["java", "-jar", JAR], "Python": [sys.executable, "-m", "device_runtime.cli"]}
PRETRAINED, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
ROUNDS, STEPS = 2, 2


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


def packaged(model, features: dict[str, Feature], batch_size: int, path: Path, **keys) -> Path:
    from host.packager import BundleSpec, package

    args = {"batch_size": batch_size, "lr": 0.01, "shuffle": False}
    config = {"components": [{"type": "Trainer.DLTrainer", "name": "trainer", "args": args}]}
    return package(BundleSpec(model, config, features, **keys), path, ("onnx",), Ed25519PrivateKey.generate()).path


def language_bundle(path: Path) -> Path:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from host.packager import ObservedLabel

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(PRETRAINED, use_cache=False, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))
    features = {"input_ids": Feature(shape=(TOKENS,), dtype="int64")}
    labels = {"labels": ObservedLabel("labels", (TOKENS,), is_integer=True)}
    keys = {"objective": "model", "frozen_dtype": "int8", "device": DeviceSettings(max_memory="400MB")}
    return packaged(model, features, 2, path, labels=labels, **keys)


def language(folder: Path, given: str | None = None) -> None:
    bundle = Path(shutil.copy(given, folder)) if given else language_bundle(folder / "language.edge")
    manifest, ids = Bundle(bundle).manifest, np.random.default_rng(0).integers(1000, size=(2 * STEPS, TOKENS))
    print(f"The bundle has {len(manifest.train.stages)} stages, and says that it needs {manifest.memory / 1e6:.0f} MB.")
    rows, updates = dict.fromkeys([*manifest.features, *manifest.labels], ids), []
    for name in COMMANDS:
        peak, seconds, update = run_device(name, bundle, rows, ROUNDS)
        updates.append(np.concatenate([update[key].ravel() for key in sorted(update)]))
        print(f"{name}: a peak of {peak:.0f} MB, in {seconds:.0f} s of processor time", flush=True)
    difference = np.linalg.norm(np.subtract(*updates)) / np.linalg.norm(updates[1])
    print(f"Their updates differ by {difference:.1e} of the norm.")


def weights(folder: Path) -> None:
    import torch
    from torch import nn

    torch.manual_seed(0)
    random, sizes, peaks = np.random.default_rng(0), [], {name: [] for name in COMMANDS}
    rows = {"x": random.random((8 * STEPS, 64), np.float32), "y": random.integers(10, size=8 * STEPS)}
    for width in 256, 2048:
        hidden = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())]
        model = nn.Sequential(nn.Linear(64, width), *hidden, nn.Linear(width, 10))
        sizes.append(sum(each.nbytes for each in model.parameters()) / 1e6)
        bundle = packaged(model, {"x": Feature(shape=(64,))}, 8, folder / f"{width}.edge")
        for name, found in peaks.items():
            found.append(run_device(name, bundle, rows, ROUNDS + 1)[0])
    for name, (small, large) in peaks.items():
        slope = (large - small) / (sizes[1] - sizes[0])
        print(f"{name}: peaks of {small:.0f} and {large:.0f} MB, which is {slope:.1f} MB for each MB of weights")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for kind in sys.argv[1:2] or ("weights", "language"):
            {"language": language, "weights": weights}[kind](Path(temporary), *sys.argv[2:])
