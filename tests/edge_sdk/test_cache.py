import json
import py_compile
import subprocess
import sys

import pytest

from edge_sdk import cache
from edge_sdk.bundling import bundle_for
from edge_sdk.job import load_job

MODEL = """
from pathlib import Path
from torch import nn
from sizes import OUTPUTS

def build(bias=True):
    model = nn.Linear(4, OUTPUTS, bias)
    nn.init.constant_(model.weight, float(Path(__file__).with_name("start.txt").read_text()))
    return model
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "sizes.py").write_text("OUTPUTS = 3")
    (tmp_path / "start.txt").write_text("1")
    (tmp_path / "job.json").write_text(json.dumps({"model": "model.py:build", "inputs": {"x": {"shape": [4]}}}))
    return tmp_path


def bundled(folder, *overrides):
    return bundle_for(load_job(folder / "job.json", {}, overrides), None, ["onnx"])


def test_a_second_packaging_needs_no_torch(folder):
    script = "import sys, edge_sdk; edge_sdk.package('job.json', sys.argv[1]); print('torch' in sys.modules)"
    said = [subprocess.check_output([sys.executable, "-c", script, out], cwd=folder) for out in ("a.edge", "b.edge")]
    assert [line.strip() for line in said] == [b"True", b"False"]
    assert (folder / "a.edge").read_bytes() == (folder / "b.edge").read_bytes()


def test_whatever_the_build_reads_counts(folder):
    py_compile.compile(folder / "sizes.py", invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH)
    first = bundled(folder)
    assert bundled(folder, "federation.rounds=3").path == first.path
    (folder / "start.txt").write_text("2")
    assert (bundled(folder).starting_weights["weight"] == 2).all()
    (folder / "sizes.py").write_text("OUTPUTS = 5")
    assert bundled(folder).manifest.label.class_count == 5
    (folder / "model.py").write_text(MODEL.replace("float(", "-float("))
    assert (bundled(folder).starting_weights["weight"] == -2).all()
    assert "bias" not in bundled(folder, "model.args.bias=false").starting_weights


def test_a_model_that_reads_the_environment_is_compiled_every_time(folder, monkeypatch):
    (folder / "sizes.py").write_text("import os\nOUTPUTS = int(os.environ['OUTPUTS'])")
    for outputs in (2, 6):
        monkeypatch.setenv("OUTPUTS", str(outputs))
        assert bundled(folder).manifest.label.class_count == outputs


def test_a_damaged_entry_is_compiled_again_and_old_ones_make_room(folder, monkeypatch):
    monkeypatch.setenv("EDGE_SDK_HOME", str(folder / "home"))
    monkeypatch.setattr(cache, "MAX_FILES", 2)
    bundled(folder).path.write_bytes(b"half")
    for seed in range(4):
        assert bundled(folder, f"seed={seed}").manifest.label.class_count == 3
    assert len(list((folder / "home" / "cache").iterdir())) == 4
