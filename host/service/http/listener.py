"""Running an app on a socket, and stopping it at once."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import uvicorn
from uvicorn.server import ServerState

from host.service.http.app import App
from host.service.http.connection import Connection
from host.service.http.limits import Limits
from host.service.network import BACKLOG

T = TypeVar("T")

_LAST_ANSWERS_SECONDS = 0.5


def run(main: Coroutine[Any, Any, T]) -> T:
    """On uvloop, where there is one."""
    _allow_many_connections()
    try:
        from uvloop import new_event_loop
    except ImportError:
        return asyncio.run(main)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(main)


@asynccontextmanager
async def listening(app: App, sock: socket.socket, tls: ssl.SSLContext | None, limits: Limits) -> AsyncIterator[None]:
    """uvicorn's own Server would take over the process's signals, and wait for the slowest phone before it stops."""
    config = uvicorn.Config(
        app, ws="none", log_config=None, proxy_headers=False, timeout_keep_alive=round(limits.stall_seconds) + 1
    )
    config.load()
    state, loop = ServerState(), asyncio.get_running_loop()
    connect = partial(
        Connection, limits=limits, on_refusal=app.refusals.record, config=config, server_state=state, app_state={}
    )
    server = await loop.create_server(connect, sock=sock, ssl=tls, backlog=BACKLOG)
    try:
        yield
    finally:
        server.close()
        await _hang_up(state)


async def _hang_up(state: ServerState) -> None:
    """A request that is nearly done gets its answer. Any other device sends its bytes again, to the next host."""
    for connection in list(state.connections):
        connection.shutdown()
    if state.tasks:
        await asyncio.wait(state.tasks, timeout=_LAST_ANSWERS_SECONDS)
    for connection in list(state.connections):
        connection.transport.abort()
    if state.tasks:
        await asyncio.wait(state.tasks, timeout=_LAST_ANSWERS_SECONDS)


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files, or 256 on macOS, is a small fleet."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
