"""What `inspect` tells an app developer."""

import json
import os
import sys
import zipfile

import onnx
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from torch import nn

from device_runtime.bundle.archive import SELF_TEST, Bundle, write_bundle
from host import measuring
from tests.support.commands import spawn
from tests.support.compiling import compile_model

pytestmark = pytest.mark.slow


def rewritten(source, path, edit):
    bundle = Bundle(source)
    files = {name: bytes(bundle.read(name)) for name in bundle.manifest.files}
    write_bundle(path, edit(bundle.manifest, files), files, Ed25519PrivateKey.generate())
    return path


@pytest.mark.extended
def test_sizes_and_operators_are_those_of_the_programs(cli, starter_bundle):
    from executorch.exir._serialize._program import deserialize_pte_binary

    shipping = cli("inspect", starter_bundle, "--no-measure", "--json").json["shipping"]
    with zipfile.ZipFile(starter_bundle) as archive:
        onnxs, ptes = ([archive.read(name + end) for name in ("train", "evaluate")] for end in (".onnx", ".pte"))
        read = [each for each in archive.infolist() if not each.filename.startswith(("predict", "layers"))]
    assert shipping["onnx"] == {
        "download_bytes": sum(each.compress_size for each in read if not each.filename.endswith(".pte")),
        "program_bytes": sum(map(len, onnxs)),
        "operators": {
            "ai.onnx;18": sorted({node.op_type for each in onnxs for node in onnx.load_from_string(each).graph.node})
        },
        "measured": None,
        "not_measured": None,
    }
    plans = [plan for each in ptes for plan in deserialize_pte_binary(each).program.execution_plan]
    assert shipping["executorch"]["operators"] == {
        "delegates": ["XnnpackBackend"],
        "kernels": sorted({f"{op.name}.{op.overload}" for plan in plans for op in plan.operators}),
    }


@pytest.mark.skipif(sys.platform not in ("linux", "darwin"), reason="the system does not report memory")
@pytest.mark.extended
def test_memory_is_the_models_own_and_not_this_processs(cli, starter_bundle):
    large = compile_model(nn.Sequential(nn.Linear(2000, 1500), nn.Linear(1500, 2)), (2000,))
    small = cli("inspect", starter_bundle, "--json").json["shipping"]
    assert all(cost["measured"]["step_seconds"] > 0 and cost["measured"]["batch_size"] == 16 for cost in small.values())
    peak = measuring.measure(large.path, "onnx").peak_memory_bytes
    weights = 2000 * 1500 * 4
    assert weights < peak - small["onnx"]["measured"]["peak_memory_bytes"] < 10 * weights


def test_what_cannot_be_measured_is_left_out_with_the_reason(starter_bundle, tmp_path):
    def with_a_later_engine(manifest, files):
        files["train.npu"] = b"from a later release"
        (stage,) = manifest.train.stages
        stage = stage.replace(files=stage.files | {"npu": "train.npu"})
        return manifest.replace(train=manifest.train.replace(stages=(stage,)))

    path = rewritten(starter_bundle, tmp_path / "a.edge", with_a_later_engine)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(torch=None, executorch=None, onnx=None)")
    ended = spawn("inspect", path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    _, on_onnx, on_executorch, on_npu = ended.out.split("\nOn ")
    assert "Step time: " in on_onnx and "this machine" in on_onnx
    assert "not measured" in on_executorch and "pip install" in on_executorch and "XnnpackBackend" in on_executorch
    assert "this release does not have that engine" in on_npu


def test_a_program_that_fails_its_self_test_gets_no_figures(starter_bundle, tmp_path):
    def with_other_answers(manifest, files):
        test = json.loads(files[SELF_TEST])
        for trial in test["cases"][0]:
            trial["expected"]["evaluation loss"]["sample"][0] += 1
        files[SELF_TEST] = json.dumps(test).encode()
        return manifest

    path = rewritten(starter_bundle, tmp_path / "a.edge", with_other_answers)
    assert "fails its self-test" in measuring.measure(path, "onnx")


def test_measuring_is_bounded(starter_bundle, monkeypatch):
    monkeypatch.setattr(measuring, "MAX_SECONDS", 0.001)
    assert "take over 0.001 s" in measuring.measure(starter_bundle, "onnx")


@pytest.mark.extended
def test_packaging_loads_only_what_it_needs(starter):
    heavy = {"executorch", "sklearn"}
    script = "import atexit, sys; from edge_sdk.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    args, command = ("package", "job.yaml", "-o", "a.edge", "--engines", "onnx"), [sys.executable, "-c", script]
    loaded = set(spawn(*args, command=command).err.split())
    assert "torch" in loaded and not heavy & loaded
