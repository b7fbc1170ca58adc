"""Telling a user which extra to install, before an import fails somewhere deep."""

import logging
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from device_runtime.engines import ENGINES
from device_runtime.errors import EdgeError

logger = logging.getLogger(__name__)

SERVICE_MODULES = (
    "fastapi",
    "httptools",
    "jinja2",
    "jwt",
    "platformdirs",
    "prometheus_client",
    "psutil",
    "segno",
    "uvicorn",
    "yaml",
)
"""What a standing host and its operator need, and serving a bundle. The server extra installs just these."""
DATA_MODULES = ("msgpack", "msgspec", "platformdirs", "pyarrow", "yaml")
"""What describing and converting datasets needs."""
HOST_MODULES = ("torch", "onnx", "cloudpickle", "sklearn", *SERVICE_MODULES, *DATA_MODULES)


def require_host(modules: tuple[str, ...] = HOST_MODULES) -> None:
    if missing := next((module for module in modules if not _is_installed(module)), None):
        extra = "server" if set(modules) <= set(SERVICE_MODULES) else "host"
        raise EdgeError(
            f'this needs the {extra} extra ({missing} is missing); in the checkout, run: pip install ".[{extra}]"'
        )


def require_extra(name: str) -> None:
    """Raise unless the library of one of the extras that are named after theirs is installed."""
    if not _is_installed(name):
        raise EdgeError(f'{name} is not installed; in the checkout, run: pip install ".[{name}]"')


def installed_engines() -> list[str]:
    """Return the engines that a bundle is for by default, with a warning if that leaves ExecuTorch out."""
    if _is_installed("executorch.extension"):  # Any folder named executorch would pass for the package itself.
        return list(ENGINES)
    logger.warning(
        "ExecuTorch is not installed, so this bundle is for ONNX Runtime alone. To say that you mean that, name the "
        'engine with --engines onnx; for both, in the checkout, run: pip install ".[executorch]"'
    )
    return ["onnx"]


def import_lazily(module: str) -> ModuleType:
    """Import the module of a public name. If that fails for lack of the host extra, say so."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        require_host()
        raise


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False
