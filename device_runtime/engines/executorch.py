"""The stock ExecuTorch runtime. Its Python bindings need torch."""

import contextlib
import gc
import io
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from weakref import WeakSet

from device_runtime.errors import EdgeError, first_line
from device_runtime.tensors import Array

# The public `executorch.runtime` wraps these bindings, and takes seconds to import the whole exporter as well.
_BINDINGS, _BINDINGS_BEFORE_1_5 = "executorch.extension.pybindings._C", "executorch.extension.pybindings._portable_lib"

try:
    import torch  # Before 1.6, the bindings link to its libraries.

    runtime = import_module(_BINDINGS if find_spec(_BINDINGS) else _BINDINGS_BEFORE_1_5)
except ModuleNotFoundError as error:
    raise EdgeError(
        f"ExecuTorch programs need the executorch extra ({error.name} is missing); "
        'in the checkout, run: pip install ".[executorch]"'
    ) from None
except ImportError as error:
    raise EdgeError(
        f"ExecuTorch does not load ({first_line(error)}); "
        'in the checkout, run: pip uninstall executorch && pip install ".[executorch]"'
    ) from None

RUNTIME = f"ExecuTorch {version('executorch')}"

# Frozen weights are read-only memory maps, and no program writes to its inputs.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class _ThreadPool:
    """The runtime's one pool. A loaded program holds on to it, so it can be replaced only while there is none."""

    def __init__(self) -> None:
        self._users: WeakSet[object] = WeakSet()
        self._resize(1)

    def lend(self, user: object, threads: int) -> None:
        if threads != self._threads:
            gc.collect()
            if self._users:
                raise EdgeError(f"ExecuTorch has one pool for a process, and its {self._threads} threads are in use")
            self._resize(threads)
        self._users.add(user)

    def _resize(self, threads: int) -> None:
        with contextlib.redirect_stderr(io.StringIO()):  # The runtime narrates its search for the processor's cores.
            runtime._unsafe_reset_threadpool(threads)
        self._threads = threads


_POOL = _ThreadPool()


class ExecuTorchSession:
    def __init__(self, program: bytes, threads: int = 1) -> None:
        _POOL.lend(self, threads)
        self._program = program  # The runtime reads these bytes where they lie.
        verification = runtime.Verification.InternalConsistency
        loaded = runtime._load_program_from_buffer(program, program_verification=verification)
        self._method = loaded.load_method("forward")

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        tensors = [torch.from_numpy(array) for array in inputs]
        # The next run overwrites the outputs. NumPy copies them on this thread, where torch would wake its others.
        return [output.numpy().copy() for output in self._method.call(tensors, clone_outputs=False)]


class _PassingSession:
    """A session that loads the program for each run, and so holds its planned memory no longer than that."""

    def __init__(self, program: bytes, threads: int, *, copies: bool) -> None:
        self._program, self._threads, self._copies = program, threads, copies

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        given = [array.copy() for array in inputs] if self._copies else inputs
        return ExecuTorchSession(self._program, self._threads).run(given)


def load(program: bytes, threads: int = 1, *, is_frugal: bool = False) -> ExecuTorchSession | _PassingSession:
    return _PassingSession(program, threads, copies=False) if is_frugal else ExecuTorchSession(program, threads)


def load_forgetful(program: bytes, threads: int = 1, *, is_frugal: bool = False) -> _PassingSession:
    """A program may write to itself and to its inputs, so each run gets its own of both, which is always frugal."""
    return _PassingSession(program, threads, copies=True)
