"""Starting Ray, or joining it. Ray itself retries a wrong address for minutes, so that is checked here first."""

import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import ray

from device_runtime.errors import EdgeError
from device_runtime.machine import usable_cores
from edge_sdk.emulator.backends.ray.reaper import kill_at_end

_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-f:.]+\]):(?P<port>[0-9]{1,5})")
_ANSWER_SECONDS = 3
# Ray's head speaks HTTP/2, where a server answers the client's greeting with its settings (RFC 9113, section 3.4).
_SETTINGS = b"\x04"
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(3) + _SETTINGS + bytes(5)


@contextmanager
def connection(address: str | None) -> Iterator[None]:
    """Connect to Ray until the block ends. A connection that the caller's program has made is used, and left open."""
    address = address.strip().lower() if address else None
    if ray.is_initialized():
        _check_is_current(address)
        yield
        return
    if address:
        _check_can_join(address)
    with ExitStack() as reapers:
        try:
            _connect(address)
            if not address:
                reapers.enter_context(kill_at_end(_agents()))
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def _agents() -> list[int]:
    """Return the children of the raylet that we started. After a crash they would linger, trying to report it."""
    return [agent.pid for child in psutil.Process().children() if _is_raylet(child) for agent in child.children()]


def _is_raylet(process: psutil.Process) -> bool:
    try:
        return process.name() in ("raylet", "raylet.exe")
    except psutil.Error:
        return False


def _connect(address: str | None) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address:
            ray.init(address, logging_level=logging.ERROR)
        else:  # Without "local", Ray would join any cluster that it happened to find.
            ray.init("local", num_cpus=usable_cores(), include_dashboard=False, logging_level=logging.ERROR)
    except Exception as error:  # Some of Ray's failures have no class of their own.
        attempt = f"emulator.address: cannot join Ray at {address}" if address else "emulator.backend: cannot start Ray"
        raise EdgeError(f"{attempt}: {' '.join(str(error.__cause__ or error).split())}") from error
    finally:
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray installs a handler of its own, and never removes it.


def _check_is_current(address: str | None) -> None:
    if address not in (None, "auto", current := ray.get_runtime_context().gcs_address):
        raise EdgeError(
            f"emulator.address: is {address}, but this program is already connected to Ray at {current}; "
            "remove the address, or call ray.shutdown() first"
        )


def _check_can_join(address: str) -> None:
    if address != "auto":
        parts = _ADDRESS.fullmatch(address)
        if not parts or not 0 < int(parts["port"]) < 1 << 16:
            raise EdgeError(
                f"emulator.address: {address!r:.80} is not the address of a Ray cluster's head; "
                "write HOST:PORT as `ray start --head` prints it, with no ray:// or http://, or else write auto"
            )
        if fault := _fault_at(parts["host"].strip("[]"), int(parts["port"])):
            raise EdgeError(
                f"emulator.address: no Ray cluster answers at {address} ({fault}); check the address, "
                "start a cluster there with `ray start --head`, or remove the address to run on this machine"
            )
    if not any(map(_is_raylet, psutil.process_iter())):
        raise EdgeError(
            "emulator.address: this machine is not a node of a Ray cluster; run the job on one that is, "
            f"or join with `ray start --address={'HOST:PORT' if address == 'auto' else address} --num-cpus=0`"
        )


def _fault_at(host: str, port: int) -> str | None:
    try:
        with socket.create_connection((host, port), _ANSWER_SECONDS) as head:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return None
            head.sendall(_GREETING)
            with head.makefile("rb") as answer:
                return None if answer.read(4)[3:] == _SETTINGS else "something else does"
    except TimeoutError:
        return f"waited {_ANSWER_SECONDS} seconds"
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or str(error)
