"""The models that a device makes of an inference graph, against the user's trained module and against `export`."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import nn

import edge_sdk
from device_runtime import Transform, tensors
from device_runtime.bundle.archive import FROZEN, Bundle
from device_runtime.bundle.inference_graph import InferenceGraph
from device_runtime.bundle.signers import Signers, fingerprint
from device_runtime.data.examples import StoredLabel
from device_runtime.specs import Feature
from edge_sdk.exporting import inference_graph_of
from exporters.formats import programs, templates
from tests.exporters.formats.test_programs import convolutions, recurrent, tied_tokens
from tests.exporters.formats.test_transforms import NORMALIZE, saved
from tests.support.compiling import Lambda, compile_model, normal
from tests.support.runs import MSE, make_run

KEY = Ed25519PrivateKey.generate()
SIGNERS = Signers(fingerprint(KEY.public_key().public_bytes_raw()))


def adapter():
    """LoRA, whose second factor starts at zero, beside a frozen mask of infinities and a layer that nothing reads."""

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x)) + self.mask).softmax(1)

    layers = {"base": nn.Linear(40, 40).requires_grad_(False), "down": nn.Linear(40, 2), "up": nn.Linear(2, 40, False)}
    nn.init.zeros_(layers["up"].weight)
    mask = torch.zeros(40).index_fill(0, torch.tensor([3]), -torch.inf)
    return Lambda(forward, mask=mask, unused=nn.Linear(2, 2).requires_grad_(False), **layers), {"x": normal(40)}


def counters():
    """Integer and bool buffers that training changes, and others that it does not."""

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.is_warm.copy_(self.steps > 3)
        return torch.where(self.is_warm, self.head(x[:, self.order]) * self.keep * self.steps, -1)

    fixed = {"order": torch.tensor([2, 0, 1]), "keep": torch.tensor([True, False])}
    model = Lambda(forward, head=nn.Linear(3, 2), steps=torch.tensor(0), is_warm=torch.tensor(False), **fixed)
    return model, {"x": normal(3)}


def delivered(bundle, state):
    """The graph, and the model that a device makes of it from what a host stores of `state`."""
    graph, file = InferenceGraph(inference_graph_of(bundle, KEY, ()), SIGNERS), io.BytesIO()
    version = {name: np.asarray(state[name]) for name in bundle.starting_weights}
    graph.write(file, tensors.encode(version), bundle.read(FROZEN))
    return graph, file.getvalue()


def predicted(model, **batch):
    return onnxruntime.InferenceSession(model).run(None, {name: np.asarray(x) for name, x in batch.items()})[0]


@pytest.mark.slow
@pytest.mark.parametrize("build", [convolutions, tied_tokens, recurrent, adapter, counters])
def test_it_predicts_as_the_trained_model_and_is_named_as_an_export(tmp_path, build):
    torch.manual_seed(0)
    model, inputs = build()
    trained = make_run(tmp_path, model, inputs)
    graph, content = delivered(Bundle(tmp_path / "bundle.edge"), trained.state_dict())
    export = edge_sdk.export(tmp_path, tmp_path / "export.onnx", format="onnx")
    for rows in (1, 3, 100):
        batch = {name: make(rows) for name, make in inputs.items()}
        expected, given = trained(*batch.values()).detach().numpy(), predicted(content, **batch)
        np.testing.assert_allclose(given, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
        np.testing.assert_allclose(given, predicted(export.path, **batch), rtol=0, atol=1e-4 * np.abs(expected).max())

    ours, theirs = onnx.load_model_from_string(content), onnx.load(export.path)
    onnx.checker.check_model(ours, full_check=True)
    assert (ours.graph.input, ours.graph.output) == (theirs.graph.input, theirs.graph.output)
    assert [slot.name for slot in (*graph.inputs, graph.output)] == [*export.inputs, *export.outputs]
    once_each = sum(tensor.nbytes for tensor in (*trained.parameters(), *trained.buffers()))
    assert graph.size == len(content) < once_each + 20_000


@pytest.mark.parametrize("bias", [False, True])
def test_the_runtime_folds_batch_norm_away_as_it_loads(tmp_path, bias):
    bundle = compile_model(nn.Sequential(nn.Conv2d(2, 3, 2, bias=bias), nn.BatchNorm2d(3)), (2, 4, 4), MSE)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    onnxruntime.InferenceSession(delivered(bundle, bundle.starting_weights)[1], options)
    assert [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node] == ["Conv"]


def test_it_names_its_bundle_and_its_classes():
    bundle = compile_model(nn.Linear(2, 2), (2,), name="pets", stored={"y": StoredLabel(classes=("cat", "dög"))})
    graph, content = delivered(bundle, bundle.starting_weights)
    assert (graph.name, graph.classes, graph.signer) == ("pets", ("cat", "dög"), SIGNERS.current)
    assert (graph.bundle_digest, graph.frozen_sha256) == (bundle.signed_digest, bundle.manifest.files[FROZEN])
    metadata = onnxruntime.InferenceSession(content).get_modelmeta()
    assert (metadata.graph_name, metadata.custom_metadata_map) == ("pets", {"classes": '["cat", "d\\u00f6g"]'})


def test_local_tensors_have_their_starting_values(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    trained = make_run(tmp_path, model, {"x": normal(3)}, local=("2.*",))
    _, content = delivered(Bundle(tmp_path / "bundle.edge"), trained.state_dict())
    x = torch.randn(5, 3)
    np.testing.assert_allclose(predicted(content, x=x), model[2](trained[:2](x)).detach(), atol=1e-6)


def test_a_model_that_stays_random_takes_its_draws_as_inputs(tmp_path):
    model = Lambda(lambda self, x: F.dropout(self.head(x), 0.5), head=nn.Linear(3, 4))
    trained = make_run(tmp_path, model, {"x": normal(3)})
    graph, content = delivered(Bundle(tmp_path / "bundle.edge"), trained.state_dict())
    assert [(slot.role, slot.name) for slot in graph.inputs] == [("feature", "x"), ("random", "random_0")]
    x, draws = torch.randn(2, 3), torch.rand(2, 4)
    expected = (trained.head(x) * (draws < 0.5) * 2).detach()
    np.testing.assert_allclose(predicted(content, x=x, random_0=draws), expected, atol=1e-6)


def test_the_transforms_are_inside_and_a_feature_may_be_named_like_a_weight(tmp_path):
    model, x = nn.Linear(2, 1), torch.tensor([[130.0, -2.5], [20, -4]])
    bundle = Bundle(saved(tmp_path, model, {"weight.bias": Feature(shape=(2,))}, [NORMALIZE]) / "bundle.edge")
    _, content = delivered(bundle, model.state_dict())
    expected = model((x - torch.tensor([100, -3])) / torch.tensor([50, 0.5])).detach()
    np.testing.assert_allclose(predicted(content, **{"weight.bias": x}), expected, atol=1e-6)

    with pytest.raises(edge_sdk.EdgeError, match=r"normalize.*code of your own"):
        inference_graph_of(bundle, KEY, ["Transform.normalize"])


def test_a_transform_of_the_users_own_leaves_a_job_with_no_graph(tmp_path):
    class Unchanged(Transform):
        def transform(self, batch, *_):
            return batch

    features, own = {"x": Feature(shape=(2,))}, {"Transform.mine": Unchanged}
    folder = saved(tmp_path, nn.Linear(2, 1), features, [("Transform.mine", {})], components=own)
    with pytest.raises(edge_sdk.EdgeError, match=r"mine.*code of your own"):
        inference_graph_of(Bundle(folder / "bundle.edge"), KEY, ())


def test_a_graph_that_holds_on_to_a_starting_weight_is_never_returned(monkeypatch):
    bundle = compile_model(nn.Linear(2, 2), (2,), MSE)

    def with_the_bias_built_in(program, supplied, frozen, real=templates._with_holes):
        model = onnx.load_model_from_string(program)
        model.graph.initializer.append(onnx.numpy_helper.from_array(bundle.starting_weights["bias"], "built_in"))
        for node in model.graph.node:
            node.input[:] = [name.replace("weight.bias", "built_in") for name in node.input]
        return real(model.SerializeToString(), supplied, frozen)

    monkeypatch.setattr(templates, "_with_holes", with_the_bias_built_in)
    with pytest.raises(edge_sdk.EdgeError, match="does not predict as PyTorch does"):
        inference_graph_of(bundle, KEY, ())


@pytest.mark.parametrize("spec", [{}, {"frozen": ("weight",)}, {"local": ("weight",)}])
def test_weights_of_every_kind_count_towards_what_one_file_holds(monkeypatch, spec):
    bundle = compile_model(nn.Linear(30, 2), (30,), MSE, **spec)
    monkeypatch.setattr(programs, "MAX_WEIGHT_BYTES", 200)
    with pytest.raises(edge_sdk.EdgeError, match="past the 2 GB"):
        inference_graph_of(bundle, KEY, ())
