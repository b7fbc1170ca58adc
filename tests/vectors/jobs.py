"""The small jobs whose bundles the vectors hold."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import nn

from device_runtime.bundle.resources import DeviceSettings
from device_runtime.privacy.modes import guarantee_of
from device_runtime.specs import Feature
from host.packager import BundleSpec, ObservedLabel, package
from tests.support.staging import always_cut
from tests.support.totals import metric
from tests.vectors.notation import FOLDER

KEY = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
BUNDLES = FOLDER / "bundles"
SILENT = 1e-8
"""A noise multiplier whose noise always rounds to no step of the grid, so that a private update has one answer."""
CLIP_NORM = 0.05
MAX_LOSS, SHARE = 2, 0.36
"""Of a private loss, which leaves the update 0.8 of the clip norm."""


def component(kind, name, **args):
    return {"type": kind, "name": name} | ({"args": args} if args else {})


def config(*others, **trainer):
    return {"components": [component("Trainer.DLTrainer", "trainer", **trainer), *others]}


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.dropout, self.head = nn.Embedding(11, 3), nn.Dropout(0.25), nn.Linear(3, 2)

    def forward(self, ids, mask, age):
        return self.head(self.dropout(self.table(ids) * mask.unsqueeze(-1)).sum(1) + age)


class Masked(nn.Linear):
    """Booleans as a feature, a frozen weight and a buffer that each step turns over."""

    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("allowed", torch.tensor([[True, False, True], [False, True, True]]))
        self.register_buffer("is_odd", torch.tensor(False))

    def forward(self, x):
        if self.training:
            self.is_odd.logical_not_()
        signs = torch.where(x ^ self.is_odd, 1.0, -0.5)
        return nn.functional.linear(signs, self.weight.masked_fill(~self.allowed, 0), self.bias)


class Restless(nn.Linear):
    """It stays random when it is evaluated."""

    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.5, training=True))


class Tagger(nn.Module):
    """Its mean over the steps takes in the padding, so a batch that is padded too far gives other numbers."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 2), nn.Linear(2, 3)

    def forward(self, x, mask, steps):
        hidden = self.table(x)
        return self.head(hidden.mean(1, keepdim=True) + hidden * mask.unsqueeze(-1) / steps.reshape(-1, 1, 1))


class Strided(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.25, self.training).transpose(1, 2))


class Narrow(nn.Module):
    """A frozen table and matrix that are large enough to be rounded, and a buffer of each small integer type."""

    def __init__(self):
        super().__init__()
        self.table, self.frozen = nn.Embedding(32, 32).requires_grad_(False), nn.Linear(32, 33).requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(32))
        for name, low, high in ("int8", -128, 128), ("uint8", 0, 256), ("int16", -999, 999):
            self.register_buffer(name, torch.randint(low, high, (33, 32), dtype=getattr(torch, name)))

    def forward(self, x):
        mixing = (self.int8.float() + self.uint8.float() + self.int16.float()) / 999
        return self.frozen(self.table(x).mean(1) * self.gain) @ mixing


class Tower(nn.Module):
    """Frozen blocks that are all alike, each with a trained gain, between a table and its own transpose."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(64, 32).requires_grad_(False)
        self.blocks = nn.ModuleList(nn.Linear(32, 32).requires_grad_(False) for _ in range(6))
        self.gains = nn.ParameterList(torch.ones(32) for _ in self.blocks)

    def forward(self, x):
        hidden = self.table(x)
        for block, gain in zip(self.blocks, self.gains, strict=True):
            hidden = hidden + torch.tanh(block(hidden * gain))
        return hidden.mean(1) @ self.table.weight.T / 8


def _linear():
    return BundleSpec(nn.Linear(2, 2), config(batch_size=4, shuffle=False), {"x": Feature(shape=(2,))})


def _normed():
    """Frozen weights, buffers, optimizer state, a shortest batch of 2, and statistics."""
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))
    others = component("Optimizer.SGD", "sgd", momentum=0.9), component("Handler.StatsKeeper", "stats")
    train = config(*others, epoch=2, batch_size=4, shuffle=False, optimizer="@sgd")
    lists = {"handlers": ["@stats"], "out_filters": ["@stats"]}
    return BundleSpec(model, train | lists, {"x": Feature(shape=(3,))}, holdout=0.0, asks_devices=True)


def _accumulating():
    """Three batches to a step, parameter groups, clipping and FedProx, on the model of `normed`."""
    groups = [{"params": ["1.*"], "lr": 0.005, "momentum": 0.5}]
    others = (
        component("Optimizer.SGD", "sgd", momentum=0.9, param_groups=groups),
        component("Handler.StatsKeeper", "stats"),
    )
    args = {"gradient_accumulation_steps": 3, "max_grad_norm": 0.5, "proximal_mu": 0.5}
    train = config(*others, epoch=2, batch_size=3, shuffle=False, optimizer="@sgd", **args)
    lists = {"handlers": ["@stats"], "out_filters": ["@stats"]}
    return BundleSpec(_normed().model, train | lists, {"x": Feature(shape=(3,))})


def _images():
    """Transforms, one of which makes the program's input smaller than the stored feature."""
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2))
    others = (
        component("Transform.rotate", "turn", angle=90),
        component("Transform.crop", "crop", size=3, random=False),
        component("Transform.normalize", "scale", mean=0.5, std=2),
    )
    train = config(*others, batch_size=2, shuffle=False, transforms=["@turn", "@crop", "@scale"])
    return BundleSpec(model, train, {"x": Feature(shape=(1, 4, 4))})


def _tokens():
    """Several features, of every dtype, and random draws."""
    features = {
        "ids": Feature(shape=(4,), dtype="int64"),
        "mask": Feature(shape=(4,), dtype="bool"),
        "age": Feature(shape=(3,)),
    }
    return BundleSpec(Tokens(), config(component("Optimizer.Adam", "adam"), batch_size=5, optimizer="@adam"), features)


def _restless():
    return BundleSpec(Restless(3, 2), config(batch_size=3), {"x": Feature(shape=(3,))}, holdout=0.0, asks_devices=True)


def _masked():
    return BundleSpec(Masked(), config(batch_size=4, shuffle=False), {"x": Feature(shape=(3,), dtype="bool")})


def _sequences():
    """A free length, with a mask and lengths that the device makes, and a holdout that it scores."""
    free = {"shape": (8,), "length": "time"}
    features = {
        "x": Feature(dtype="int64", pad=6, **free),
        "mask": Feature(dtype="bool", pad=0, mask_of="x", **free),
        "steps": Feature(shape=(), dtype="int64", length_of="x"),
    }
    labels = {"y": ObservedLabel("y", is_integer=True, pad=-100, **free)}
    train = config(batch_size=3, shuffle=False)
    return BundleSpec(Tagger(), train, features, labels=labels, holdout=0.4, asks_devices=True)


def _strided():
    """A shortest length above 1, random draws of a free length, and a prediction whose size is `any`."""

    def objective(model, batch):
        return model(batch["x"]).square().mean()

    features = {"x": Feature(shape=(12, 2), pad=0, length="time")}
    return BundleSpec(Strided(2, 3, 3, stride=2), config(batch_size=3), features, labels={}, objective=objective)


def _narrow():
    """Weights in int4, a table in int8, and buffers of small integers."""
    return BundleSpec(Narrow(), config(batch_size=3), {"x": Feature(shape=(2,), dtype="int64")}, frozen_dtype="int4")


def _half():
    return replace(_narrow(), frozen_dtype="float16")


def _cut():
    """Weights in int8, and programs that are cut into stages, of which several have one file."""
    features = {"x": Feature(shape=(4,), dtype="int64")}
    return BundleSpec(Tower(), config(batch_size=4, shuffle=False), features, frozen_dtype="int8")


def _sliced():
    """A batch that is taken two rows at a time, and an evaluation that gives a summary for the device to score."""
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.25), nn.Linear(4, 7))
    scored = {"metrics": (metric("perplexity"), metric("top_k")), "holdout": 0.4, "asks_devices": True}
    device = DeviceSettings(max_memory="100MB")
    return BundleSpec(model, config(batch_size=5), {"x": Feature(shape=(3,))}, device=device, **scored)


def _tables():
    """A table that is trained on its touched rows, with optimizer state that grows, under accumulation."""
    model = nn.Sequential(nn.Embedding(512, 1), nn.Flatten(), nn.Linear(3, 2))
    adagrad = component("Optimizer.Adagrad", "adagrad", initial_accumulator_value=0.25)
    train = config(adagrad, batch_size=4, optimizer="@adagrad", gradient_accumulation_steps=2)
    return BundleSpec(model, train, {"x": Feature(shape=(3,), dtype="int64")})


def _private():
    mechanism = component("Filter.DP", "dp", clip_norm=CLIP_NORM, noise_multiplier=SILENT, releases=2)
    train = config(mechanism, component("Handler.StatsKeeper", "stats"), batch_size=4, shuffle=False)
    lists = {"handlers": ["@stats"], "out_filters": ["@dp", "@stats"]}
    return BundleSpec(nn.Linear(2, 2), train | lists, {"x": Feature(shape=(2,))})


def _guaranteed(mode, **stats):
    """Two updates from a device, under a `privacy` section."""
    train = config(component("Handler.StatsKeeper", "stats", **stats), batch_size=4, shuffle=False)
    privacy = guarantee_of(mode=mode, clip_norm=CLIP_NORM, noise_multiplier=SILENT, max_participations=2)
    lists = {"handlers": ["@stats"], "out_filters": ["@stats"]}
    return replace(_linear(), train_config=train | lists, privacy=privacy)


def _local():
    return _guaranteed("local", private=True, max_loss=MAX_LOSS, share=SHARE)


def _central():
    return _guaranteed("central")


def _dp_sgd():
    """Two updates from a device, each of two noised steps on all of its examples."""
    terms = {"clip_norm": CLIP_NORM, "noise_multiplier": 1, "max_participations": 2, "sample_rate": 1, "steps": 2}
    return replace(_linear(), privacy=guarantee_of(mode="dp_sgd", **terms))


_CUTS = {"cut": {}, "sliced": {"rows": 2, "summarises": True}}

OPTIONAL_JOBS = {"dp-sgd": _dp_sgd}
"""Jobs that a client need not be able to open."""

JOBS = {
    job.__name__.lstrip("_"): job
    for job in (
        _linear,
        _normed,
        _accumulating,
        _images,
        _tokens,
        _restless,
        _masked,
        _sequences,
        _strided,
        _narrow,
        _half,
        _cut,
        _sliced,
        _tables,
        _private,
        _local,
        _central,
    )
}


@cache
def packaged(name):
    BUNDLES.mkdir(exist_ok=True)
    return package_into(BUNDLES, name)


def package_into(folder, name):
    """The job's model in PyTorch, and its bundle."""
    torch.manual_seed(0)
    blueprint = (JOBS | OPTIONAL_JOBS)[name]()
    engines = ("onnx",) if name in ("linear", *_CUTS) else ("onnx", "executorch")  # These would be too large.
    with always_cut(**_CUTS[name]) if name in _CUTS else nullcontext():
        return blueprint.model, package(blueprint, folder / f"{name}.edge", engines, KEY)
