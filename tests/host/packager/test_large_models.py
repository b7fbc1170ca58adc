"""What the packager does to save time and memory on a large model changes nothing that it writes or refuses."""

import random

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F
from torch import nn

from device_runtime.engines.self_test import read_self_test
from device_runtime.specs import Feature
from exporters.errors import CompileError
from exporters.models.isolation import copy_module
from exporters.torch_internals import array_of
from host.packager import ObservedLabel, probe, spilling, verification
from tests.support.compiling import Lambda, compile_model, train_config

pytestmark = pytest.mark.slow

LENGTH = 40


def next_token(model, batch):
    return F.cross_entropy(model(batch["x"])[:, :-1].transpose(1, 2), batch["y"][:, 1:])


def packaged(forward, label_shape=(LENGTH,), length=None, **spec):
    torch.manual_seed(0)
    model = Lambda(forward, embed=nn.Embedding(50, 8), head=nn.Linear(8, 50), seen=torch.zeros(8))
    pad = {"pad": 0, "length": length} if length else {}
    features = {"x": Feature(shape=(LENGTH,), dtype="int64", **pad)}
    labels = {"y": ObservedLabel("y", label_shape, True, extremes=(0, 39), **pad)}
    return compile_model(model, features, train_config(batch_size=2), labels=labels, **spec)


def scores(model, x):
    return model.head(model.embed(x).cumsum(1).tanh())


@pytest.mark.parametrize(
    ("forward", "spec", "is_shortened"),
    [
        (scores, {"objective": next_token}, True),
        (scores, {"length": "steps"}, True),
        (lambda model, x: scores(model, x)[:, :, 0], {"label_shape": ()}, False),  # The classes are the places.
        (lambda model, x: scores(model, x) + torch.arange(LENGTH)[:, None], {}, False),
    ],
)
def test_short_probes_give_the_same_bundle(monkeypatch, forward, spec, is_shortened):
    shapes = []

    def watched(model, x):
        if type(x) is torch.Tensor:
            shapes.append(tuple(x.shape))
        return forward(model, x)

    expected = packaged(forward, **spec)
    monkeypatch.setattr(probe, "_LARGE", 0)
    monkeypatch.setattr(spilling, "_MOST_BYTES_HELD", 0)
    assert packaged(watched, **spec).path.read_bytes() == expected.path.read_bytes()
    assert ((probe.ROWS, LENGTH) not in shapes) == is_shortened


def keeps_examples(model, x):
    if x.shape[1] > 16:
        model.seen.copy_(model.embed(x)[0, 0].detach())
    return scores(model, x)


def tosses_a_coin(model, x):
    return scores(model, x) * (2 if x.shape[1] > 16 and random.random() < 0.01 else 1)


@pytest.mark.parametrize(("forward", "words"), [(keeps_examples, "from its examples"), (tosses_a_coin, "in Python")])
def test_a_fault_that_only_long_sequences_show_is_refused(monkeypatch, forward, words):
    monkeypatch.setattr(probe, "_LARGE", 0)
    with pytest.raises(CompileError, match=words):
        packaged(forward)


def test_a_large_models_self_test_is_one_case_with_a_spare_trial(monkeypatch):
    monkeypatch.setattr(verification, "_LARGE", 0)
    ((first, spare),) = read_self_test(packaged(scores)).cases
    assert first.rows == spare.rows == (2, 1, 1) and first.seed != spare.seed


@pytest.mark.parametrize(("perturbation", "perturbed_trials"), [(verification._PERTURBATION, 1), (0.1, 2)])
def test_a_spare_trial_is_perturbed_only_if_that_mattered_to_the_first(monkeypatch, perturbation, perturbed_trials):
    asked, ask = [], verification.ReferenceCheck._ask

    def counted(check, weights, *rest, **options):
        asked.append(weights is not check._weights)
        return ask(check, weights, *rest, **options)

    monkeypatch.setattr(verification, "_LARGE", 0)
    monkeypatch.setattr(verification, "_PERTURBATION", perturbation)
    monkeypatch.setattr(verification.ReferenceCheck, "_ask", counted)
    packaged(scores)
    assert sum(asked) == perturbed_trials


@pytest.mark.parametrize("rows", [1, 2])
def test_a_large_models_gradient_that_is_wrong_at_one_size_of_batch_is_refused(monkeypatch, rows):
    def steeper_in_pytorch(model, x):
        right = scores(model, x)
        return right + 0.1 * (type(x) is torch.Tensor and len(x) == rows) * (right - right.detach())

    monkeypatch.setattr(probe, "_LARGE", 0)
    monkeypatch.setattr(verification, "_LARGE", 0)
    with pytest.raises(CompileError, match=r"does not train as PyTorch does.* in the update of"):
        packaged(steeper_in_pytorch)


def test_activations_on_disk_give_the_same_gradients(monkeypatch):
    monkeypatch.setattr(spilling, "_SMALLEST_ACTIVATION", 0)
    torch.manual_seed(0)
    model, batches = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4), nn.Softmax(1)), torch.randn(3, 7, 5)

    def gradients():
        first, second = (model(x).square().sum() for x in batches[:2])
        found = [torch.autograd.grad(loss, model[0].weight)[0] for loss in (first, second)]
        return torch.stack([*found, *torch.autograd.grad(model(batches[2]).square().sum(), model[0].weight)])

    with spilling.activations_on_disk():
        spilled, hidden = gradients(), model[:2](batches[0])
        assert hidden.grad_fn._saved_result.data_ptr() != hidden.data_ptr()
    assert spilled.equal(gradients())


def test_a_copy_shares_memory_until_either_is_written_to():
    model = nn.Linear(3, 2)
    bias, before = model.bias.detach().numpy(), model.weight.tolist()
    copy = copy_module(model)
    array = array_of(copy.weight)
    assert array.ctypes.data == model.weight.const_data_ptr() and not array.flags.writeable
    with torch.no_grad():
        copy.weight.zero_()
        assert model.weight.tolist() == before
        model.weight.add_(1), model.bias.fill_(7)
    del copy
    assert array.tolist() == before
    np.testing.assert_array_equal(bias, 7)  # The user's own array still points at their tensor.


def test_a_model_file_is_widened_as_it_is_written(monkeypatch):
    monkeypatch.setattr(spilling, "_MOST_BYTES_HELD", 0)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 3))
    bundle = compile_model(model, (64,), frozen_dtype="int8")
    written = safetensors.numpy.load(b"".join(bundle.model_file(bundle.starting_weights)))
    np.testing.assert_equal(written, bundle.state_dict(bundle.starting_weights))
    np.testing.assert_allclose(written["0.weight"], model[0].weight, atol=1e-3)
