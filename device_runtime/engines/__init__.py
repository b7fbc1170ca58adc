"""The stock inference runtimes, and the code that makes their programs train."""

import importlib
from types import ModuleType

ENGINES = ("onnx", "executorch")
"""The engines' names. Each has a module here, with three names in it.

- `RUNTIME` is the name and version of its library.
- `load(program, threads, is_frugal)` returns an `InferenceSession`. A frugal one keeps no memory from run to run.
- `load_forgetful` takes the same, and returns one in which no run can affect another, whoever wrote the program.
"""


def import_engine(engine: str) -> ModuleType:
    """Import an engine's module. If its library is missing or does not load, an `EdgeError` says what to install."""
    return importlib.import_module(f"{__name__}.{engine}")
