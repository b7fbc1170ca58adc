"""Telling a user which extra to install, before an import fails somewhere deep."""

from importlib.util import find_spec

from device_runtime.errors import EdgeError

HOST_MODULES = ("torch", "onnx", "executorch", "cloudpickle", "filelock", "jinja2", "platformdirs", "sklearn", "yaml")


def require_host() -> None:
    if missing := next((module for module in HOST_MODULES if not _is_installed(module)), None):
        raise EdgeError(
            f'this needs the host extra ({missing} is missing); in the checkout, run: pip install ".[host]"'
        )


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False
