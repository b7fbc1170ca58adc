"""One SGD step on one thread, several ways, in one run: python benchmarks/step.py [--compile] [MODEL ...]

Ours is timed as a device runs it, through a real bundle. The contenders take turns, so that a change in the machine's
speed falls on all of them alike, and the clock is the thread's processor time. PyTorch runs as it does by default, and
on images also with `torch.channels_last`, which is often quicker. `--compile` adds `torch.compile` as a peer, which
needs a C++ compiler and up to a few minutes for each model.

Run it with MALLOC_MMAP_THRESHOLD_=33554432 and MALLOC_TRIM_THRESHOLD_=268435456, which keep `malloc` from handing
memory back between steps. "Of peak" is the step's arithmetic in products and convolutions, over the best
matrix-multiply rate in the same run.

On ONNX Runtime, over half of `emnist` goes to the wide convolution and its two gradients, in kernels that unfold and
then copy again. The rest is bound by memory, since an ONNX graph can fuse few passes, and update no weight in place.

These alternatives were measured on ONNX Runtime, and are not used:

- Wide convolutions as products over patches make `emnist` take a third longer.
- The same with the channels last takes 2% to 18% longer, whether the input's gradient is found by `ConvTranspose`, by
  unfolding or by scattering.
- Pooling with the channels last changes nothing, and nor does making the update an `Add` of its own.
- Binding the input and output buffers takes up to 8% off the smallest model and nothing off `emnist`, and the next step
  would overwrite the outputs.

In `resnet18` seven tenths of the step on ONNX Runtime are products, counting Winograd's transforms, and
a tenth is gathering tiles. In `mobilenet_v2` a quarter goes to the 1 × 1 convolutions, near the peak rate, over a third
to the depthwise ones, and a third to BatchNorm and ReLU6, which take some fifteen passes over memory with their
gradients. Two thirds of `resnet` are convolutions. With 16 channels, Winograd's transforms cost more than they save,
and ONNX Runtime's own kernels reach half the peak rate. These alternatives were measured, and are not used:

- Winograd's tiles of 6 × 6 in the forward pass round nearly three times as much as patches do, which is more than the
  check against PyTorch perturbs the weights by. Gradients use them, and the forward pass stops at 4 × 6.
- `BatchNormalization` in training mode would spare a fifth of a BatchNorm's time, but it writes to its inputs.
- A sum of products as a `MatMul` takes 0.21 ns an element against 0.33, but 1.75 unless one factor is transposed, so it
  rests on one special kernel. `ReduceSumSquare` takes 0.6.
- ONNX Runtime's own depthwise `Conv` makes a frozen `mobilenet_v2` take half as long again, unless the kernel is a
  constant. Of seven ways to tile five of its layers, none beats the estimated best by more than a sixth.
- Running each chain of passes on a few channels at a time, to stay in the cache, takes up to a fifth off `mobilenet_v2`
  on ExecuTorch, but adds as much on ONNX Runtime, and doubles the program.
- With every weight of a frozen backbone packed in the program, `mobilenet_v2` takes 21 ms on either engine, against 35
  and 25 with only its depthwise kernels, and `resnet18` a tenth less. Each program would then hold a copy of them all.

In `lstm` about half of the step is products, and the rest is some 18 small operations for each step of the sequence.
Both engines copy the recurrent matrix into panels at every step, since only a constant is packed once. That decides how
an LSTM compares with PyTorch's fused one. At a width of 256 it loses: with 10 rows it is 0.9 times as fast, and with
two layers and 20 rows 0.8, where the products alone take as long as PyTorch's step. In `keyboard` three quarters of the
step are products. These alternatives were measured, and are not used:

- ONNX Runtime's `LSTM` takes a fifth off the forward pass, but keeps no gates, and finding them again costs more.
- All gates in one product must be split afterwards, and take up to 6% longer than a product for each. Taking the
  input's share within the loop gains nothing either.
- Finding the gradient's coefficients within either loop takes 4% to 25% longer than finding them between the loops.
- A recurrent matrix that is laid out in panels beforehand is copied no faster.
- A bias's gradient as one more column of its matrix's gradient is slower than a sum.
- Cutting the recurrent matrix into blocks that fit the cache takes under a tenth off the forward product on ExecuTorch.
- `LayerNormalization` would take 1.5% off `transformer`, which does not pay for another operator on every device.
"""

import argparse
import copy
import logging
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import models
import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from device_runtime.engines import ENGINES
from device_runtime.engines import onnx as onnx_engine
from device_runtime.engines.compiled import CompiledModel
from device_runtime.interfaces import Batch
from device_runtime.specs import Feature
from exporters import ir
from exporters.backends import onnx
from exporters.models.isolation import plain_kernels
from host.packager import BundleSpec, ObservedLabel, package

BATCH, LR = 20, 1e-4
TURNS, SECONDS_A_TURN, SECONDS_IN_ALL = 9, 0.1, 5
PEERS = {"eager": "eager", "channels_last": "eager with the channels last", "compiled": "torch.compile"}
OURS = {"onnx": "ONNX Runtime", "executorch": "ExecuTorch"}


def loss_of(model, x, y):
    return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())


def pytorch(model, x, y, loss=loss_of):
    optimizer = torch.optim.SGD(model.parameters(), LR)

    def step():
        optimizer.zero_grad()
        loss(model, x, y).backward()
        optimizer.step()

    return step


def with_channels_last(model, x, y):
    return model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last), y


class Scored(nn.Module):
    """What ExecuTorch's training extension exports: the loss first, and the predicted class."""

    def __init__(self, model):
        super().__init__()
        self.model, self.loss = model, nn.CrossEntropyLoss()

    def forward(self, x, y):
        scores = self.model(x)
        return self.loss(scores, y), scores.detach().argmax(1)


def training_extension(model, x, y):
    from executorch.exir import to_edge
    from executorch.extension import training
    from torch.export.experimental import _export_forward_backward

    exported = _export_forward_backward(torch.export.export(Scored(model), (x, y), strict=True))
    program = to_edge(exported).to_executorch().buffer
    module = training._load_for_executorch_for_training_from_buffer(program)
    module.forward_backward("forward", (x, y))  # Its parameters have no names until it has run.
    optimizer = training.get_sgd_optimizer(module.named_parameters(), LR, 0, 0, 0, False)

    def step(kept_alive=program):
        module.forward_backward("forward", (x, y))
        optimizer.step(module.named_gradients())

    return step


def blueprint(model, x, y):
    config = {"components": [{"type": "Trainer.DLTrainer", "name": "trainer", "args": {"batch_size": len(x)}}]}
    features = {"x": Feature(shape=x.shape[1:], dtype=str(x.numpy().dtype))}
    return BundleSpec(model, config, features, labels={"y": ObservedLabel("y", tuple(y.shape[1:]), True)})


def ours(model, x, y, folder):
    path = Path(tempfile.mkdtemp(dir=folder), "model.edge")
    bundle = package(blueprint(model, x, y), path, ENGINES, Ed25519PrivateKey.generate())
    batch, draws = Batch(x.numpy(), y.numpy()), np.random.default_rng(0)
    runs = {engine: CompiledModel(bundle, engine).train(bundle.starting_weights, LR, draws) for engine in ENGINES}
    return {engine: lambda run=run: run.step(batch) for engine, run in runs.items()}


def median_seconds(contenders):
    times = {name: [] for name in contenders}
    for _ in range(TURNS):
        for name, step in contenders.items():
            if sum(times[name]) > SECONDS_IN_ALL and len(times[name]) >= 3:
                continue
            step()  # Bring its memory back into the cache.
            end = time.thread_time() + SECONDS_A_TURN
            while (start := time.thread_time()) < end:
                step()
                times[name].append(time.thread_time() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def matrix_peak():
    """The most floating-point operations a second that PyTorch or ONNX Runtime reaches on a product of any shape."""
    rates = []
    for rows, inner, columns in (1024, 1024, 1024), (1280, 576, 64), (256, 256, 256):
        a, b = torch.randn(rows, inner), torch.randn(inner, columns)
        left, right = ir.placeholder("a", (ir.BATCH, inner), "float32"), ir.placeholder("b", b.shape, "float32")
        program = onnx.emit(ir.Graph((left, right), (ir.matmul(left, right),)), rows)
        session, feed = onnx_engine.load(program), [a.numpy(), b.numpy()]
        seconds = median_seconds({"torch": lambda a=a, b=b: a @ b, "onnx": lambda s=session, f=feed: s.run(f)})
        rates.append(2 * rows * inner * columns / min(seconds.values()))
    return max(rates)


def operations(model, x, y):
    """In the products and convolutions of one step, each of which has two gradients as costly as itself."""
    with plain_kernels(), FlopCounterMode(display=False) as counter:
        loss_of(model, x, y)  # The counter would overlook a convolution's groups in the backward pass.
    return 3 * counter.get_total_flops()


def measure(name, folder, compiles):
    torch.manual_seed(0)
    case = getattr(models, name)(), *models.examples(name, BATCH)
    contenders = {"eager": pytorch(*copy.deepcopy(case)), **ours(*case, folder)}
    if case[1].ndim == 4:
        contenders["channels_last"] = pytorch(*with_channels_last(*copy.deepcopy(case)))
    if name in models.PLAIN:  # The extension cannot train the others.
        contenders["extension"] = training_extension(*copy.deepcopy(case))
    if compiles:
        torch.compiler.reset()
        contenders["compiled"] = pytorch(*copy.deepcopy(case), torch.compile(loss_of))
    return median_seconds(contenders), operations(*case)


def print_means(title, results):
    """Print the geometric mean and the least of the speed-ups, for each engine over each of PyTorch's ways."""
    for peer in PEERS:
        if not (timed := [each for each in results if peer in each]):
            continue
        ratios = {name: [each[peer] / each[engine] for each in timed] for engine, name in OURS.items()}
        means = (
            f"{name} {statistics.geometric_mean(each):.2f} (least {min(each):.2f})" for name, each in ratios.items()
        )
        print(f"{title}, {len(timed)} in all, against {PEERS[peer]}: {', '.join(means)}.")


def main(names, compiles):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    peak, results = matrix_peak(), {}
    print(f"Milliseconds a step, batch {BATCH}, one thread. The matrix-multiply peak is {peak / 1e9:.0f} GFLOP/s.\n")
    print("| Model | PyTorch eager | Channels last | `torch.compile` | Ours, ONNX Runtime | × eager | Of peak ", end="")
    print("| Ours, ExecuTorch | × eager | Training extension |\n|" + "---|" * 10)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in names:
            results[name], flops = measure(name, folder, compiles)
            ms = {way: f"{1e3 * each:.3g}" if each < 1 else f"{1e3 * each:,.0f}" for way, each in results[name].items()}
            base, ort, et = map(results[name].get, ("eager", "onnx", "executorch"))
            cells = [f"`{name}`", *(ms.get(peer, "") for peer in PEERS), ms["onnx"], f"{base / ort:.2f}"]
            cells += [f"{flops / ort / peak:.0%}", ms["executorch"], f"{base / et:.2f}", ms.get("extension", "")]
            print("|", " | ".join(cells), "|", flush=True)
    print("\nGeometric means of the speed-ups:")
    print_means("Plain networks", [each for name, each in results.items() if name in models.PLAIN])
    print_means("Other networks", [each for name, each in results.items() if name not in models.PLAIN])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", metavar="MODEL", default=[*models.SHAPES, *models.FULL_SIZE])
    parser.add_argument("--compile", action="store_true", dest="compiles", help="also time torch.compile")
    main(**vars(parser.parse_args()))
