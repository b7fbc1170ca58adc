import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import torch
from torch import nn

import edge_sdk
from device_runtime.bundle.archive import Bundle
from device_runtime.engines import ENGINES
from edge_sdk.starters import table
from tests.support.compiling import normal, train_config
from tests.support.runs import assert_predicts_as, make_run

ONNX = ("export", "run", "--format", "onnx", "-o", "a.onnx")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The starter's run, and its model. The job's files are gone."""
    job, run = tmp_path_factory.mktemp("job"), tmp_path_factory.mktemp("run")
    table.write(job)
    result = edge_sdk.emulate(job / "job.yaml", run, progress=False, federation={"rounds": 2}, emulator={"workers": 1})
    exec((job / "model.py").read_text(), names := {})
    (model := names["build"](features=4, classes=4)).load_state_dict(result.weights)
    shutil.rmtree(job)
    return run, model.eval()


@pytest.fixture
def here(trained, tmp_path, monkeypatch):
    """The working folder, with a copy of that run in it."""
    shutil.copytree(trained[0], tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_moved_run_exports_without_its_code_and_is_left_as_it_was(cli, here, trained):
    before, features = snapshot(here / "run"), Bundle(here / "run" / "bundle.edge").manifest.features
    facts = cli(*ONNX, "--json").json
    assert facts["inputs"] == {"x": {"shape": ["batch", 4], "dtype": "float32"}}
    assert (facts["bytes"], facts["max_batch"], facts["drift"]) == ((here / "a.onnx").stat().st_size, None, None)
    x = torch.randn(2000, 4)
    (given,) = onnxruntime.InferenceSession("a.onnx").run(["prediction"], {"x": x.numpy()})
    np.testing.assert_allclose(given, trained[1](x).detach(), atol=1e-5)
    classes, columns = onnx.load("a.onnx").metadata_props
    assert (columns.key, json.loads(columns.value)) == ("columns", {"x": list(features["x"].columns)})
    assert json.loads(classes.value) == facts["classes"] == ["cycling", "resting", "running", "walking"]

    text = cli(*ONNX, "--int8").out
    assert "x: float32 [batch, 4]" in text and "from the float model's" in text
    for _ in range(2):
        assert cli("export", "run", "--format", "NumPy", "-o", "to/a.npz").status == 0
    assert snapshot(here / "run") == before


def test_executorch_has_a_generous_bound_that_a_flag_moves(cli, here, trained):
    result = edge_sdk.export("run", "a.pte", format="executorch")
    assert result.max_batch == 1024
    assert_predicts_as(trained[1], result, {"x": normal(4)}, rows=(1, 1024))
    args = ("export", "run", "--format", "executorch", "-o", "a.pte", "--max-batch")
    assert cli(*args, 3, "--json").json["checked_batches"] == [1, 2, 3]
    assert "smaller --max-batch" in cli(*args, 10**12).mistake


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.extended
def test_a_live_module_trained_on_either_engine(tmp_path, engine):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    x = torch.randn(60, 3).numpy() * 3 + 5
    data = {"path": {"x": x, "y": (x[:, 0] > 5).astype(int)}, "partition": {"type": "iid", "clients": 3}}
    settings = {"federation": {"rounds": 2, "devices_per_round": 3}, "emulator": {"workers": 1, "engine": engine}}
    model.load_state_dict(edge_sdk.emulate(out=tmp_path, progress=False, model=model, data=data, **settings).weights)
    for other in ENGINES:
        assert_predicts_as(model.eval(), edge_sdk.export(tmp_path, tmp_path / other, format=other), {"x": normal(3)})


def test_it_says_which_transforms_the_file_holds_and_which_an_app_must_apply(cli, tmp_path):
    config, turn = train_config(transforms=["@turn"]), "Transform.rotate(angle=90)"
    config["components"].append({"type": "Transform.rotate", "name": "turn", "args": {"angle": 90}})
    make_run(tmp_path, nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), {"x": normal(1, 4, 4)}, config)
    program = ("export", tmp_path, "--format", "onnx", "-o", tmp_path / "a.onnx")
    ended = cli(*program, "--json")
    assert (ended.json["transforms"], ended.json["pre_transforms"], ended.err) == (turn, None, "")
    assert f"Apply first  {turn}" in cli(*program, "--no-transforms").out
    ended = cli("export", tmp_path, "--format", "numpy", "-o", tmp_path / "a.npz", "--json")
    assert (ended.json["transforms"], ended.json["pre_transforms"]) == (None, turn)
    assert f"an app must apply: {turn}" in ended.err


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("run --format onxx -o a", "did you mean 'onnx'"),
        ("run --format gguf -o a", "choose from executorch, keras, numpy, onnx, peft, pytorch"),
        ("run --format keras --int8 -o a.npz", "weights alone"),
        ("run --format keras -o data.npz", "not an earlier export"),
        ("run --format pytorch --int8 -o a.pt", "weights alone"),
        ("run --format onnx --max-batch 4 -o a", "any size"),
        ("run --format executorch --max-batch 0 -o a", "from 1"),
        ("gone --format onnx -o a", "gone does not exist"),
        (". --format onnx -o a", "choose from run"),
        ("run/bundle.edge --format onnx -o a", "is a file"),
        ("run --format onnx -o run", "is a folder"),
        ("run --format pytorch -o run/model.safetensors", "left alone"),
        ("run --format numpy -o data.npz", "not an earlier export"),
        ("run --format numpy -o data.npz/a.npz", "cannot write"),
    ],
)
def test_a_faulty_command_changes_nothing(cli, here, args, words):
    np.savez("data.npz", x=np.ones(3))
    before = snapshot(here)
    assert words in cli("export", *args.split()).mistake
    assert snapshot(here) == before


def editing(change):
    def damage(path):
        state = safetensors.numpy.load_file(path)
        change(state, min(state))
        safetensors.numpy.save_file(state, path)

    return damage


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("model.safetensors", lambda path: path.unlink(), "whole folder"),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        ("model.safetensors", editing(lambda state, name: state.pop(name)), "lacks"),
        ("model.safetensors", editing(lambda state, name: state.update({name: state[name][:1]})), "[1], not"),
        ("model.safetensors", editing(lambda state, name: state.update({name: state[name] * np.nan})), "NaN"),
        ("bundle.edge", lambda path: path.unlink(), "not a whole run"),
        ("bundle.edge", lambda path: path.write_bytes(path.read_bytes()[:-99]), "truncated"),
    ],
)
def test_a_damaged_model_without_its_run_leaves_an_earlier_export_alone(cli, here, file, damage, words):
    (here / "a.onnx").write_text("earlier")
    for rest in [*(here / "run").glob("*edge-run*")]:
        rest.unlink()
    damage(here / "run" / file)
    message = cli(*ONNX).mistake
    assert file in message and words in message
    assert (here / "a.onnx").read_text() == "earlier"


@pytest.mark.parametrize(("name", "words"), [("1.weight", "is tied to"), ("0.bias", "is frozen")])
def test_tied_and_frozen_tensors_must_be_the_runs_own(tmp_path, name, words):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight, model[0].bias.requires_grad = model[0].weight, False
    make_run(tmp_path, model, {"x": normal(3)})
    editing(lambda state, _: state.update({name: state[name] + 1}))(tmp_path / "model.safetensors")
    with pytest.raises(edge_sdk.EdgeError, match=words):
        edge_sdk.export(tmp_path, tmp_path / "a.pt", format="pytorch")
