"""Listens on a port, and hands each connection to the runtime's supervisor.

Connections belong to the runtime and not to `serve`, so that when `serve` is cancelled, requests under way
still get the runtime's grace period.
"""

import socket
from contextlib import ExitStack, suppress

import trio

from ..actors.supervisor import Supervisor, logger
from ..protocol.errors import Unavailable
from ..runtime.embedded import Runtime
from .connection import Connection
from .http import Site
from .routes import Routes
from .wire import Wire

_BACKLOG = 4096
_ACCEPTS_PER_STEP = 64
# How many connections past the limit may be open just to be told so.
_REFUSALS = 256
_PAUSE_WHEN_OUT_OF_DESCRIPTORS = 0.1


async def serve(
    runtime: Runtime,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    public_url: str | None = None,
    task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Serve until cancelled. `await nursery.start(serve, runtime)` returns the URL; port 0 picks one."""
    supervisor = runtime.service.supervisor
    family, *_, address = (await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))[0]
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(address, family=family, backlog=_BACKLOG))
        listener.setblocking(False)
        stack.callback(trio.lowlevel.notify_closing, listener)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        site = Routes(runtime.service, url, public_url)
        supervisor.has_served = True
        task_status.started(url)
        await _accept_forever(listener, supervisor, site)


@trio.lowlevel.enable_ki_protection
async def _accept_forever(listener: socket.socket, supervisor: Supervisor, site: Site) -> None:
    while True:
        await trio.lowlevel.wait_readable(listener)
        try:
            for _ in range(_ACCEPTS_PER_STEP):
                _adopt(*listener.accept(), supervisor, site)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:
            logger.warning("Cannot accept a connection: %s.", error)
            await trio.sleep(_PAUSE_WHEN_OUT_OF_DESCRIPTORS)


def _adopt(connected: socket.socket, address: tuple[str, int], supervisor: Supervisor, site: Site) -> None:
    most = supervisor.limits.max_connections
    if supervisor.connections >= most + _REFUSALS or supervisor.stopping:
        connected.close()
        return
    connected.setblocking(False)
    with suppress(OSError):  # the peer may be gone already
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    refusal = None
    if supervisor.connections >= most:
        refusal = Unavailable(f"The server is at its limit max_connections={most}.")
    supervisor.spawn(Connection(supervisor, site, Wire(connected, address[0])).run, refusal)
