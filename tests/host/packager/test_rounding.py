"""`model.frozen_dtype` and buffers of small integers, from the job file to a device's programs and to each export."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import edge_sdk
from device_runtime.errors import EdgeError
from device_runtime.specs import Feature, Weight
from exporters.models.step import BoundModel
from host.packager.rounding import store_narrowly
from tests.exporters.formats.test_templates import delivered, predicted
from tests.support.compiling import Lambda, assert_trains_as_pytorch, below, compile_model, normal, train_config
from tests.support.runs import assert_predicts_as, make_run

DTYPES = ("int8", "int4", "float16")


def speller():
    """A trained layer first, so that its gradient passes back through a frozen kernel, a matrix and a tied table."""

    def forward(self, tokens):
        hidden = self.conv(self.first(self.table(tokens)).transpose(1, 2)).tanh().mean(2)
        return self.head(self.norm(self.dense(hidden)))

    torch.manual_seed(0)
    frozen = {"table": nn.Embedding(40, 32), "conv": nn.Conv1d(32, 128, 3), "dense": nn.Linear(128, 32)}
    frozen |= {"norm": nn.LayerNorm(32), "head": nn.Linear(32, 40, bias=False)}
    frozen["head"].weight = frozen["table"].weight
    return Lambda(forward, first=nn.Linear(32, 32), **{name: x.requires_grad_(False) for name, x in frozen.items()})


def rounded(model, dtype):
    network = store_narrowly(BoundModel(copy.deepcopy(model), {}), ("first.weight", "first.bias"), dtype)
    return network.module, network.stored


def values_in(bundle):
    return sum(array.nbytes for array in bundle.frozen.values())


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "share"), [("int8", 0.28), ("int4", 0.19), ("float16", 0.53)])
def test_devices_train_the_rounded_model_exactly(dtype, share):
    model = speller()
    before = copy.deepcopy(model.state_dict())
    reference, _ = rounded(model, dtype)
    bundle = assert_trains_as_pytorch(model, below(40, 5), reference=reference, frozen_dtype=dtype, lr=0.01)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())
    assert values_in(bundle) < share * sum(each.nbytes for each in model.parameters() if not each.requires_grad)
    stored = {spec.name: spec.stored_as for spec in bundle.manifest.weights if spec.stored_as}
    assert stored == {"table.weight": dtype.replace("4", "8"), "conv.weight": dtype, "dense.weight": dtype}
    assert bundle.manifest.features["x0"].limit == 40
    nodes = onnx.load_model_from_string(bytes(bundle.read("train.onnx"))).graph.node
    assert any(node.op_type == "Gather" and node.input[0] == "weight.table.weight:codes" for node in nodes)


@pytest.mark.parametrize(("dtype", "most"), [("int8", 0.01), ("int4", 0.1), ("float16", 3e-4)])
@pytest.mark.parametrize("shape", [(40, 128), (33, 100), (2, 600, 128), (64, 8, 3, 3)])
def test_rounding_is_as_fine_as_its_bits_allow_in_every_row(dtype, most, shape):
    torch.manual_seed(0)
    weight = torch.randn(shape) * torch.logspace(-2, 2, shape[0]).view(-1, *[1] * (len(shape) - 1))
    weight[1] = 0
    module, stored = rounded(Lambda(None, weight=nn.Parameter(weight, False)), dtype)
    errors, sizes = ((each.flatten(1).norm(dim=1)) for each in (module.weight - weight, weight))
    assert stored["weight"].spec.stored_as == dtype and errors.any() and (errors <= 1.4 * most * sizes).all()


def test_small_and_delicate_tensors_stay_exact():
    layers = {"depthwise": nn.Conv2d(128, 128, 3, groups=128), "norm": nn.LayerNorm((32, 32)), "few": nn.Linear(32, 8)}
    model = Lambda(None, odd=nn.Linear(33, 40), positions=nn.Parameter(torch.ones(32, 32)), **layers)
    _, stored = rounded(model.requires_grad_(False), "int4")
    assert {name: each.spec.stored_as for name, each in stored.items()} == {"odd.weight": "int8"}


@pytest.mark.parametrize(
    ("dtype", "factor", "first"),
    [("float16", 1, 1e5), ("float16", 1e-9, 0), *((dtype, 1, bad) for dtype in DTYPES for bad in (np.inf, np.nan))],
)
def test_a_tensor_that_its_type_cannot_hold_stays_exact_with_a_warning(dtype, factor, first, caplog):
    model = speller()
    model.dense.weight.mul_(factor)[0, 0] = first
    module, stored = rounded(model, dtype)
    np.testing.assert_array_equal(module.dense.weight, model.dense.weight)
    assert stored.keys() == {"table.weight", "conv.weight"} and "'dense.weight' stays in float32" in caplog.text


def test_a_model_with_nothing_to_round_is_refused():
    with pytest.raises(EdgeError, match=r"no frozen matrix.*list the layers that are not trained in model.frozen"):
        compile_model(nn.Linear(64, 64), (64,), frozen_dtype="int8")


def test_a_checkpoint_in_bfloat16_is_rounded_from_its_own_values():
    model, features = speller().bfloat16(), {"x": Feature(shape=(5,), dtype="int64")}
    bundle = compile_model(model, features, frozen_dtype="float16")
    for name, array in bundle.state_dict(bundle.starting_weights).items():
        np.testing.assert_allclose(array, model.state_dict()[name].float(), rtol=0, atol=2**-25)


@pytest.mark.slow
def test_buffers_of_small_integers_keep_their_width():
    def forward(self, x):
        return self.first(x) @ (self.signed.float() + self.unsigned * 0.5 + self.wide / 100) / 500

    torch.manual_seed(0)
    ranges = {"signed": (-128, 128, torch.int8), "unsigned": (0, 256, torch.uint8), "wide": (-999, 999, torch.int16)}
    buffers = {name: torch.randint(low, high, (64, 64), dtype=dtype) for name, (low, high, dtype) in ranges.items()}
    bundle = assert_trains_as_pytorch(Lambda(forward, first=nn.Linear(4, 64), **buffers), normal(4))
    assert values_in(bundle) == 4 * 64 * 64 and bundle.unpacked_size("train.onnx") < 64 * 64


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int4", "float16"])
def test_exports_and_the_promoted_model_have_the_rounded_weights_and_keep_them_narrow(dtype, tmp_path):
    inputs, (model, _) = {"x": below(40, 5)}, rounded(speller(), dtype)
    bundle = compile_model(speller(), {"x": Feature(shape=(5,), dtype="int64")}, frozen_dtype=dtype)
    trained = make_run(tmp_path, model, inputs, bundle=bundle)
    full_size = sum(each.nbytes for each in model.parameters())
    for format, name in ("onnx", "model.onnx"), ("executorch", "model.pte"):
        assert_predicts_as(trained, edge_sdk.export(tmp_path, tmp_path / name, format=format), inputs)
    assert_predicts_as(
        trained, edge_sdk.export(tmp_path, tmp_path / "8.onnx", format="onnx", int8=True), inputs, tolerance=0.05
    )
    _, promoted = delivered(bundle, trained.state_dict())
    tokens = inputs["x"](3)
    np.testing.assert_allclose(predicted(promoted, x=tokens), trained(tokens).detach(), atol=1e-4)
    assert max(len(promoted), (tmp_path / "model.onnx").stat().st_size) < 0.65 * full_size
    saved = torch.load(edge_sdk.export(tmp_path, tmp_path / "model.pt", format="pytorch").path)
    assert all(saved[name].equal(tensor) for name, tensor in trained.state_dict().items())


@pytest.mark.slow
def test_a_frozen_transposed_convolution_is_exported_after_training_under_adam(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.ConvTranspose2d(16, 16, 2).requires_grad_(False), nn.Flatten(), nn.Linear(144, 3))
    bundle = compile_model(model, (16, 2, 2), train_config(("Adam", {})), frozen_dtype="int8")
    model = store_narrowly(BoundModel(model, {}), ("2.weight", "2.bias"), "int8").module
    trained = make_run(tmp_path, model, inputs := {"x": normal(16, 2, 2)}, bundle=bundle)
    assert_predicts_as(trained, edge_sdk.export(tmp_path, tmp_path / "model.onnx", format="onnx"), inputs)


@pytest.mark.slow
def test_both_engines_emulate_the_same_run_which_another_type_cannot_resume(tmp_path):
    tokens = np.random.default_rng(0).integers(40, size=(24, 5))
    np.savez(tmp_path / "data.npz", x=tokens, y=tokens[:, 0], device=[0, 1] * 12)

    def emulate(out, dtype, **emulator):
        keys = {"data": {"path": tmp_path / "data.npz", "client": "device"}, "emulator": {"workers": 1, **emulator}}
        model, federation = {"build": speller, "frozen_dtype": dtype}, {"rounds": 2, "devices_per_round": 2}
        return edge_sdk.emulate(None, tmp_path / out, progress=False, model=model, federation=federation, **keys)

    compiled, eager = (emulate(engine, "int4", engine=engine).weights for engine in ("onnx", "torch"))
    expected = rounded(speller(), "int4")[0].state_dict()
    for name, tensor in compiled.items():
        np.testing.assert_allclose(tensor, eager[name], atol=1e-5)
        assert np.array_equal(tensor, expected[name]) != name.startswith("first.")
    with pytest.raises(EdgeError, match=r"model.frozen_dtype was 'int4' and is now 'int8'"):
        emulate("onnx", "int8")


@pytest.mark.parametrize(
    "fields",
    [
        {"stored_as": "int8"},
        {"group": 4},
        {"stored_as": "int8", "group": 5},
        {"stored_as": "int4", "group": 3, "shape": (4, 9)},
        {"stored_as": "int4", "dtype": "int64"},
        {"stored_as": "float16", "kind": "shared"},
    ],
)
def test_a_manifest_cannot_describe_an_impossible_layout(fields):
    with pytest.raises(ValueError, match="cannot be stored as"):
        Weight(**{"name": "w", "shape": (4, 8), "dtype": "float32", "kind": "frozen"} | fields)
