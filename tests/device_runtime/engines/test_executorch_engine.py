"""The engine in a process of its own, where its imports and its noise show."""

import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from exporters import ir
from exporters.backends.executorch import emit

RUN = """
import pathlib, sys, numpy
from device_runtime.engines import executorch
frozen = numpy.frombuffer(numpy.float32([1, 2, 3]).tobytes(), numpy.float32)
print(*executorch.load(pathlib.Path(sys.argv[1]).read_bytes()).run([frozen]))
print(executorch.runtime._threadpool_get_thread_count(), "executorch.exir" in sys.modules)
session = executorch.load(pathlib.Path(sys.argv[1]).read_bytes(), threads=2)
print(*session.run([frozen]), executorch.runtime._threadpool_get_thread_count())
try:
    executorch.load(pathlib.Path(sys.argv[1]).read_bytes())
except executorch.EdgeError as error:
    print("in use" in str(error))
"""

IMPORT = """
from device_runtime.errors import EdgeError
try:
    import device_runtime.engines.executorch
except EdgeError as error:
    print(error)
"""


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True, check=True, cwd=cwd)


@pytest.mark.slow
def test_it_runs_quietly_on_the_threads_asked_for_without_the_exporter(tmp_path):
    x = ir.placeholder("x", (ir.BATCH,), "float32")
    (tmp_path / "double.pte").write_bytes(emit(ir.Graph((x,), (x * 2,)), 4))
    done = python(RUN, tmp_path / "double.pte")
    assert (done.stdout.splitlines(), done.stderr) == (["[2. 4. 6.]", "1 False", "[2. 4. 6.] 2", "True"], "")


def test_a_missing_extra_is_named_in_one_line():
    (line,) = python(f"import sys; sys.modules['torch'] = None{IMPORT}").stdout.splitlines()
    assert "torch is missing" in line and ".[executorch]" in line


def test_bindings_that_do_not_load_are_named_in_one_line(tmp_path):
    bindings = tmp_path / "executorch/extension/pybindings"
    bindings.mkdir(parents=True)
    (tmp_path / "executorch/__init__.py").touch()
    (tmp_path / "torch.py").touch()
    (bindings / f"_C{EXTENSION_SUFFIXES[0]}").write_bytes(b"no library")
    (line,) = python(IMPORT, cwd=tmp_path).stdout.splitlines()
    assert "ExecuTorch does not load" in line and ".[executorch]" in line
