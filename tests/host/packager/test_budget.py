"""`device.max_memory` is met by a real process, or refused."""

import re
import sys

import pytest
import torch
from torch import nn

from device_runtime.bundle.resources import DeviceSettings
from device_runtime.specs import Feature
from exporters.errors import CompileError
from host import measuring
from host.packager import budget
from tests.support.compiling import compile_model, train_config

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it needs a process's peak memory")]


def packaged(max_memory=None, layers=12, side=64):
    """Each of the network's layers makes several activations, of 2 MB at the usual `side`."""
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Tanh()) for _ in range(layers))
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    device = DeviceSettings(max_memory=max_memory) if max_memory else DeviceSettings()
    return compile_model(model, (8, side, side), train_config(batch_size=16), device=device)


def need_of(bundle):
    measured = measuring.measure(bundle.path, "onnx")
    return budget.RUNTIME_BYTES + budget.DATA_BYTES + measured.peak_memory_bytes - measured.idle_memory_bytes


@pytest.mark.extended
def test_the_least_that_a_refusal_gives_is_met_and_is_less_than_no_budget_takes():
    with pytest.raises(CompileError, match=r"device\.max_memory: 100 MB is too little") as refusal:
        packaged("100MB")
    least = re.search(r"the least that this job can do with is (\d+MB)", str(refusal.value))[1]
    bundle = packaged(least)
    assert need_of(bundle) <= bundle.manifest.memory <= bundle.manifest.device.max_memory < need_of(packaged()) - 30e6


def test_a_roomy_budget_changes_no_program_and_gives_the_same_bundle_each_time():
    free, first, second = (packaged(size, layers=1, side=4) for size in (None, "1GB", "1GB"))
    assert first.path.read_bytes() == second.path.read_bytes()
    assert first.manifest.files == free.manifest.files and first.manifest.memory < 250e6


@pytest.mark.parametrize(
    ("layers", "feature", "batch_size"),
    [
        (lambda: [nn.Linear(8, 4096), nn.Tanh(), nn.Linear(4096, 3)], Feature(shape=(8,)), 60_000),
        (lambda: [nn.Embedding(100_000, 16), nn.Linear(16, 3)], Feature(shape=(), dtype="int64"), 8),
    ],
)
def test_with_no_budget_a_bundle_states_no_more_than_a_device_takes(layers, feature, batch_size):
    torch.manual_seed(0)
    config = train_config(("Adam", {}), batch_size=batch_size)
    bundle = compile_model(nn.Sequential(*layers()), {"x": feature}, config)
    assert budget.RUNTIME_BYTES + 4e6 < bundle.manifest.memory < need_of(bundle) - budget.DATA_BYTES


def test_what_this_machine_could_not_run_is_refused_unmeasured_and_threads_count(monkeypatch):
    def least(threads):
        with pytest.raises(CompileError, match="50 MB is too little") as refusal:
            compile_model(nn.Linear(2, 2), (2,), device=DeviceSettings(max_memory="50MB", threads=threads))
        return int(re.search(r"can do with is (\d+)MB", str(refusal.value))[1])

    monkeypatch.setattr(budget, "usable_memory", lambda: 100_000_000)
    monkeypatch.delattr(measuring, "measure")
    assert least(64) > least(1) + 10


def test_a_budget_that_the_runtime_alone_would_pass_is_refused():
    with pytest.raises(CompileError, match=r"50 MB is too little, and the least that this job can do with is 1\d\dMB"):
        packaged("50MB", layers=1, side=4)
