import copy
import sys
import tempfile

import numpy as np
import pytest
import torch
from torch import nn

import edge_sdk
from device_runtime.bundle.archive import Bundle
from edge_sdk.starters import table
from tests.support.commands import spawn
from tests.support.manual import example

X = np.random.default_rng(0).normal(size=(120, 3)).astype(np.float32)
Y = (X[:, 0] > X[:, 1]).astype(np.int64)


def keys(labels=Y, **more):
    data = {
        "path": {"x": X[:90], "y": labels[:90]},
        "test_path": {"x": X[90:], "y": labels[90:]},
        "partition": {"type": "iid", "clients": 5},
    }
    return {"data": data, "federation": {"rounds": 3}, "emulator": {"workers": 1}} | more


def test_importing_is_light_and_exports_little():
    script = "import sys, edge_sdk; print(*sorted({'numpy', 'pydantic', 'rich', 'torch', 'typer'} & set(sys.modules)))"
    assert spawn(command=[sys.executable, "-c", script]) == (0, "\n", "")
    classes = "Aggregator AnalysisResult EdgeError ExchangeFormat ExportResult JobFailed Metric RunResult"
    classes += " ServerOptimizer SubmitResult SweepResult"
    functions = (
        "analyze build_stack convert_params emulate export host link package serve submit sweep torch_hook "
        "validate_format_pair"
    )
    assert edge_sdk.__all__ == [*classes.split(), *functions.split()]


@pytest.mark.slow
def test_a_live_module_is_left_alone_and_takes_the_trained_weights(tmp_path, capfd):
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).eval()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = edge_sdk.emulate(out=tmp_path, progress=False, **keys(model=model))

    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)

    assert (result.rounds, result.updates, result.stopped, result.folder) == (3, 15, "finished", tmp_path)
    assert [record["version"] for record in result.history] == [1, 2, 3]
    assert not torch.equal(result.weights["0.weight"], before["0.weight"])
    model.load_state_dict(result.weights)
    scores, labels = model(torch.from_numpy(X[90:])), torch.from_numpy(Y[90:])
    loss, accuracy = nn.functional.cross_entropy(scores, labels), (scores.argmax(1) == labels).float().mean()
    assert result.metrics == pytest.approx({"loss": loss.item(), "accuracy": accuracy.item()}, abs=1e-5)


@pytest.mark.slow
def test_the_manuals_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example("training.md", "edge_sdk.emulate("), names)
    assert names["result"].metrics["accuracy"] > 0.9
    np.testing.assert_array_equal(Bundle("trained.edge").starting_weights["0.bias"], names["result"].weights["0.bias"])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.second.weight = self.first.weight
        self.head.requires_grad_(False)
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)

    def forward(self, x):
        return self.head(self.second(self.first(x * self.scale).tanh()))


@pytest.mark.slow
def test_tied_frozen_and_unsaved_tensors_load_strictly_after_a_regression(tmp_path):
    components = [
        {"type": "Trainer.DLTrainer", "name": "trainer", "args": {"loss": "@loss"}},
        {"type": "Loss.MSELoss", "name": "loss"},
    ]
    result = edge_sdk.emulate(out=tmp_path, **keys(X[:, 0], model=Tied, train={"components": components}))
    model = Tied()
    model.load_state_dict(result.weights)
    error = (model(torch.from_numpy(X[90:])).detach().numpy()[:, 0] - X[90:, 0]) ** 2
    assert result.metrics == pytest.approx({"loss": error.mean()}, abs=1e-5)


@pytest.mark.slow
def test_without_a_folder_a_run_gets_a_temporary_one_which_a_mistake_removes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(edge_sdk.EdgeError, match="devices_per_round"):
        edge_sdk.emulate(**keys(model=nn.Linear(3, 2), federation={"devices_per_round": 6}))
    result = edge_sdk.emulate(**keys(model=nn.Linear(3, 2)))
    assert list(tmp_path.glob("edge-sdk-run-*")) == [result.folder]
    assert (result.folder / "report.html").exists()


@pytest.mark.slow
def test_keywords_merge_over_a_job_file(tmp_path):
    table.write(tmp_path)
    result = edge_sdk.emulate(
        tmp_path / "job.yaml", tmp_path / "run", federation={"rounds": 2}, emulator={"workers": 1}
    )
    assert (result.rounds, result.updates) == (2, 16)


def test_package_takes_a_live_module_and_declared_inputs(tmp_path):
    model = nn.Linear(3, 2)
    path = edge_sdk.package(out=str(tmp_path / "a.edge"), model=model, inputs={"x": {"shape": [3]}})
    assert path == tmp_path / "a.edge"
    np.testing.assert_array_equal(Bundle(path).starting_weights["weight"], model.weight.detach())


@pytest.mark.parametrize(
    ("args", "keywords", "words"),
    [
        ((), {}, "model"),
        ((nn.Linear(3, 2),), {}, "keywords"),
        ((), keys(model=nn.Linear(3, 2), federaton={}), "did you mean 'federation'"),
    ],
)
def test_a_mistake_is_an_edge_error(args, keywords, words):
    with pytest.raises(edge_sdk.EdgeError, match=words):
        edge_sdk.emulate(*args, **keywords)
