import random
import re
import subprocess
import sys
import types

import cloudpickle
import numpy as np
import pytest
import torch

from edge_sdk.job import JobError, build_model, load_job, load_plugins

MODEL = """\
from __future__ import annotations
import dataclasses
import torch

@dataclasses.dataclass
class Size:
    inputs: int

def build(inputs=2):
    from widths import WIDTH
    return torch.nn.Linear(Size(inputs).inputs, WIDTH)
"""


def job_in(folder, files, **keywords):
    for name, text in {"job.yaml": "model: model.py:build", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return load_job(folder / "job.yaml", keywords)


def test_the_model_is_built_under_the_seed_and_the_callers_streams_are_kept(tmp_path):
    job = job_in(tmp_path, {"model.py": MODEL, "widths.py": "WIDTH = 3"}, seed=7, model={"args": {"inputs": 5}})
    torch.manual_seed(7)
    expected = torch.nn.Linear(5, 3)
    states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    assert torch.equal(build_model(job).weight, expected.weight)
    assert states == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())


def test_jobs_do_not_collide_with_each_other_or_with_the_caller(tmp_path, monkeypatch):
    callers = types.ModuleType("widths")
    callers.__file__, callers.WIDTH = str(tmp_path / "widths.py"), 9
    monkeypatch.setitem(sys.modules, "widths", callers)
    path = list(sys.path)
    jobs = [job_in(tmp_path / str(n), {"model.py": MODEL, "widths.py": f"WIDTH = {n}"}) for n in (3, 4)]
    assert [build_model(job).out_features for job in jobs * 2] == [3, 4, 3, 4]
    assert sys.modules["widths"] is callers and sys.path == path


def test_edited_files_are_read_afresh(tmp_path):
    for size in 3, 4:
        job = job_in(tmp_path, {"model.py": MODEL.replace("=2", f"={size}"), "widths.py": f"WIDTH = {size}"})
        assert build_model(job).weight.shape == (size, size)


def test_a_module_in_a_package_beside_the_job_can_import_relatively(tmp_path):
    files = {"nets/__init__.py": "", "nets/small.py": MODEL.replace("from w", "from .w"), "nets/widths.py": "WIDTH = 6"}
    assert build_model(job_in(tmp_path, files | {"job.yaml": "model: nets.small:build"})).out_features == 6


def test_live_and_installed_models():
    live = torch.nn.Linear(1, 2)
    assert build_model(load_job(None, {"model": live})) is live
    for build in torch.nn.Linear, "torch.nn:Linear":
        job = load_job(None, {"model": {"build": build, "args": {"in_features": 1, "out_features": 4}}})
        assert build_model(job).out_features == 4
    with pytest.raises(JobError, match="already built"):
        build_model(load_job(None, {"model": {"build": live, "args": {"width": 1}}}))


FAULTS = {
    "model.py, line 2: ZeroDivisionError: division by zero": "def build():\n    1 / 0",
    "model.py, line 3: TypeError": "import torch\ndef build():\n    return torch.nn.Linear('a', 1)",
    "helper.py, line 2: KeyError: 'k'": "import helper\ndef build():\n    helper.fail()",
    "model.py, line 3: the code exits, with 3": "import sys\ndef build():\n    sys.exit(3)",
    "model.py, line 2: SyntaxError": "\ndef build(:",
    "model.py, line 1: ModuleNotFoundError": "import absent_module",
    "model.py, line 2: the build returned nothing": "\ndef build():\n    pass",
    "model.py, line 1: TypeError: build() missing 1 required": "def build(width):\n    pass",
    "model.py defines no 'build'; did you mean 'built'?": "def built():\n    pass",
}


@pytest.mark.parametrize(("message", "code"), FAULTS.items(), ids=FAULTS)
def test_a_failing_build_is_reported_at_the_users_line(tmp_path, message, code):
    job = job_in(tmp_path, {"model.py": code, "helper.py": "def fail():\n    {}['k']"})
    with pytest.raises(JobError, match=rf"job\.yaml: model: \S*{re.escape(message)}"):
        build_model(job)


def test_a_missing_model_file_is_named(tmp_path):
    with pytest.raises(JobError, match=r"job\.yaml: model: \S*model\.py does not exist"):
        build_model(job_in(tmp_path, {}))


def test_plugins_of_every_kind_load_in_another_process(tmp_path):
    module = types.ModuleType("live")
    module.COMPONENTS = {"Filter.module": type("B", (), {"mark": "b"})}
    files = {"mine.py": "from marks import A\nCOMPONENTS = {'Filter.file': A}", "marks.py": "class A:\n    mark = 'a'"}
    job = job_in(tmp_path, files, plugins=[tmp_path / "mine.py", module, {"Filter.dict": type("C", (), {"mark": "c"})}])
    script = (
        "import sys, cloudpickle, edge_sdk.job as job\n"
        "print(*(kind.mark for kind in job.load_plugins(cloudpickle.load(sys.stdin.buffer)).values()))"
    )
    plugins = cloudpickle.dumps(job.plugins)
    assert subprocess.check_output([sys.executable, "-c", script], input=plugins).split() == [b"a", b"b", b"c"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("", "has no COMPONENTS"),
        ("COMPONENTS = {'Filter.a': 1}", "map each type name to a class"),
        ("COMPONENTS = {'Filter.taken': int}", r"'Filter.taken' is also in plugins\[0\]"),
        ("\nraise ValueError('no')", "line 2: ValueError: no"),
    ],
)
def test_a_faulty_plugin_is_named(tmp_path, code, message):
    job = job_in(tmp_path, {"mine.py": code}, plugins=[{"Filter.taken": str}, tmp_path / "mine.py"])
    with pytest.raises(JobError, match=rf"mine\.py.*{message}"):
        load_plugins(job.plugins)
