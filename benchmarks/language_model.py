"""A language model with LoRA in a phone's memory: python benchmarks/language_model.py --help. Only for Linux.

It packages a job with the real command, has a real device train one round of it for a real host, and then times the
step against PyTorch with PEFT in float32, both on one thread. SmolLM2-135M takes about three minutes, and the model
of a billion parameters, whose weights are random, about eight minutes and 8 GB before its step is timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

JAR = Path(__file__).parents[1] / "clients/kotlin/target/edge-device.jar"
SDK = [sys.executable, "-m", "edge_sdk"]
DEVICES = {"Python": [sys.executable, "-m", "device_runtime.cli"], "Kotlin": ["java", "-jar", str(JAR)]}
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
BILLION = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_attention_heads": 32}
BILLION |= {"num_key_value_heads": 4, "vocab_size": 32_000}
ROWS, TOKENS, REPEATS = 2, 128, 2


def build(billion: bool = False):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    if billion:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**BILLION, use_cache=False))
    else:
        model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32, use_cache=False)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"]))


def write_job(folder: Path, options: argparse.Namespace) -> None:
    tokens = np.random.default_rng(0).integers(32_000, size=(2 * ROWS, TOKENS))
    safetensors.numpy.save_file({"input_ids": tokens, "labels": tokens}, folder / "rows.safetensors")
    np.savez(folder / "rows.npz", input_ids=tokens, labels=tokens, user=np.zeros(len(tokens), int))
    trainer = {"type": "Trainer.DLTrainer", "name": "trainer", "args": {"batch_size": ROWS, "optimizer": "@adamw"}}
    job = {
        "model": {"build": f"{__file__}:build", "args": {"billion": options.billion}, "frozen_dtype": options.dtype},
        "objective": "model",
        "train": {"components": [trainer, {"type": "Optimizer.AdamW", "name": "adamw", "args": {"lr": 0.001}}]},
        "data": {"path": "rows.npz", "features": ["input_ids"], "label": "labels", "client": "user"},
        "device": {"max_memory": options.max_memory or ("1GB" if options.billion else "400MB")},
        "federation": {"rounds": 1, "devices_per_round": 1, "round_timeout": 3600},
    }
    (folder / "job.yaml").write_text(json.dumps(job))


def run(*command: object) -> tuple[float, float, float]:
    """Return a command's seconds, its seconds of CPU, and its peak resident MB. This process must still be small."""
    began, arguments = time.perf_counter(), list(map(str, command))
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawnp(arguments[0], arguments, os.environ, file_actions=quiet), 0)
    if status:
        sys.exit(f"{' '.join(arguments[:4])} failed")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def device_peak(folder: Path, name: str) -> float:
    """Return the peak resident MB of a device that downloads the job, tests itself, and trains for a round."""
    with tempfile.TemporaryDirectory() as scratch:
        link, data = Path(scratch, "run/join.txt"), folder / ("rows.npz" if name == "Python" else "rows.safetensors")
        serve = [
            *SDK,
            "serve",
            folder / "job.yaml",
            "--bundle",
            folder / "job.edge",
            "--out",
            link.parent,
            "--port",
            "0",
        ]
        with subprocess.Popen(serve, stdout=subprocess.DEVNULL) as host:
            try:
                while not link.exists() and host.poll() is None:
                    time.sleep(0.2)
                return run(
                    *DEVICES[name], "run", link.read_text().strip(), "--data", data, "--state", f"{scratch}/state"
                )[2]
            finally:
                host.terminate()


def step_seconds(folder: Path, billion: bool) -> tuple[float, float]:
    """Return the least CPU time of our step and of PyTorch's, which take turns after a first that is not counted."""
    import torch

    from device_runtime.bundle.archive import Bundle
    from device_runtime.engines.compiled import CompiledModel
    from device_runtime.interfaces import Batch

    torch.set_num_threads(1)
    bundle, model, tokens = Bundle(folder / "job.edge"), build(billion), np.load(folder / "rows.npz")["labels"][:ROWS]
    training = CompiledModel(bundle).train(bundle.starting_weights, 0.001, np.random.default_rng(0))
    optimizer = torch.optim.AdamW(each for each in model.train().parameters() if each.requires_grad)

    def eager() -> None:
        optimizer.zero_grad()
        model(input_ids=torch.from_numpy(tokens), labels=torch.from_numpy(tokens)).loss.backward()
        optimizer.step()

    def seconds(step) -> float:
        began = time.process_time()
        step()
        return time.process_time() - began

    times = [[seconds(lambda: training.step(Batch(tokens, tokens))), seconds(eager)] for _ in range(1 + REPEATS)]
    return tuple(np.min(times[1:], axis=0))


def main(options: argparse.Namespace, folder: Path) -> None:
    bundle = folder / "job.edge"
    write_job(folder, options)
    if "package" in options.parts:
        os.environ["EDGE_SDK_HOME"] = str(folder / "home")  # No earlier bundle is in this cache.
        wall, cpu, peak = run(*SDK, "package", folder / "job.yaml", "-o", bundle, "--engines", "onnx")
        print(f"bundle: {bundle.stat().st_size / 1e6:.0f} MB")
        print(f"packaging: {wall:.0f} s, {cpu:.0f} s of CPU, {peak:,.0f} MB", flush=True)
    for name in DEVICES:
        if name.lower() in options.parts and (name == "Python" or JAR.exists()):
            print(f"{name} device: {device_peak(folder, name):.0f} MB at its peak", flush=True)
    if "step" in options.parts:
        ours, theirs = step_seconds(folder, options.billion)
        print(f"step: {ours:.2f} s, against {theirs:.2f} s for PyTorch with PEFT: {theirs / ours:.2f}x")


if __name__ == "__main__":
    parts = ["package", "python", "kotlin", "step"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--billion", action="store_true", help="use a Llama of 1.1 billion parameters")
    parser.add_argument("--dtype", default="int8", help="the job's model.frozen_dtype")
    parser.add_argument("--max-memory", help="the job's budget; by default 400MB, or 1GB for the billion")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="`kotlin` needs `make kotlin`")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the job and its bundle")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (given.keep or Path(temporary)).mkdir(exist_ok=True)
        main(given, given.keep or Path(temporary))
