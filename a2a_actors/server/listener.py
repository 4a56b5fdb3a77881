"""Listens on a port, and hands each connection to the runtime's supervisor.

Connections belong to the runtime and not to `serve`, so that when `serve` is cancelled, requests under way
still get the runtime's grace period.
"""

import socket
import ssl
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from ipaddress import ip_address
from math import inf
from typing import Unpack

import trio

from ..actors.supervisor import Supervisor, logger
from ..extras import require_extra
from ..protocol.errors import ConfigError
from ..runtime.embedded import Runtime
from .http.connection import Connection
from .http.messages import Site, host_and_port
from .http.tls import TlsWire
from .http.transport import Wire
from .load import REFUSALS
from .options import SiteOptions, check_options
from .routes import Routes
from .security.origins import Exposure

BACKLOG = 4096
_ACCEPTS_PER_STEP = 64
_PAUSE_WHEN_OUT_OF_DESCRIPTORS = 0.1


async def serve(
    runtime: Runtime | Mapping[str, Runtime],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    listener: socket.socket | None = None,
    tls: ssl.SSLContext | None = None,
    grpc_port: int | None = None,
    grpc_public_address: str | None = None,
    grpc_shares_port: bool = False,
    task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
    **options: Unpack[SiteOptions],
) -> None:
    """Serve until cancelled. `await nursery.start(serve, runtime)` returns the URL; port 0 picks one.

    A mapping serves several agents, each under its path prefix. The first one owns the connections and sets
    their limits, so open it first. `listener` is a TCP socket that listens already, in place of `host` and
    `port`; it is closed in the end. `grpc_port` serves gRPC too, on the same address, as docs/grpc.md
    describes. docs/security.md has the other options.
    """
    runtimes = runtime if isinstance(runtime, Mapping) else {"": runtime}
    if not all(isinstance(each, Runtime) for each in runtimes.values()):
        raise ConfigError(
            "serve takes a runtime: async with open_runtime(agent) as runtime: await serve(runtime)"
        )
    async with AsyncExitStack() as stack:
        if listener is None:
            family, *_, address = (await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))[0]
        else:
            if stack.enter_context(listener).family not in (socket.AF_INET, socket.AF_INET6):
                raise ConfigError("The listener must be a TCP socket.")
            address = listener.getsockname()
            host = address[0]
        exposure = _exposure(str(address[0]), options)
        site = Routes(runtimes, exposure, options)
        if listener is None:
            listener = stack.enter_context(socket.create_server(address, family=family, backlog=BACKLOG))
        listener.setblocking(False)
        stack.callback(trio.lowlevel.notify_closing, listener)
        scheme = "http" if tls is None else "https"
        site.own_url = f"{scheme}://{host_and_port(host, listener.getsockname()[1])}"
        if grpc_port is not None:
            require_extra("grpc", "grpc_port")
            from .grpc.listener import GrpcPorts, serving_grpc

            ports = GrpcPorts(str(address[0]), grpc_port, grpc_shares_port, grpc_public_address, tls)
            await stack.enter_async_context(serving_grpc(site, runtimes, exposure, ports))
        elif grpc_public_address:
            raise ConfigError("grpc_public_address needs a grpc_port.")
        task_status.started(site.own_url)
        await _accept_forever(listener, site.gate.supervisor, site, tls)


def _exposure(address: str, options: SiteOptions) -> Exposure:
    """Raises ConfigError, so it comes before any socket is opened."""
    check_options(options)
    exposure = Exposure(address, options)
    if options.get("card_signer") and not exposure.public_url and ip_address(address).is_unspecified:
        raise ConfigError("A signed card names one address. Give it as --public-url, or public_url=.")
    return exposure


@trio.lowlevel.enable_ki_protection
async def _accept_forever(
    listener: socket.socket, supervisor: Supervisor, site: Site, tls: ssl.SSLContext | None
) -> None:
    behind_since = inf
    while True:
        await trio.lowlevel.wait_readable(listener)
        # A queue that stands in the kernel is hidden from `Pressure`, and none of it could be refused.
        behind_since = min(behind_since, now := supervisor.now())
        is_standing = now - behind_since > supervisor.limits.max_loop_lag
        try:
            for _ in range(BACKLOG if is_standing else _ACCEPTS_PER_STEP):
                connected, (peer, *_) = listener.accept()
                _adopt(connected, peer, supervisor, site, tls)
        except BlockingIOError:
            behind_since = inf
        except ConnectionError:
            pass
        except OSError as error:
            logger.warning("Cannot accept a connection: %s.", error)
            await trio.sleep(_PAUSE_WHEN_OUT_OF_DESCRIPTORS)


def _adopt(
    connected: socket.socket, peer: str, supervisor: Supervisor, site: Site, tls: ssl.SSLContext | None
) -> None:
    if site.load.connections >= supervisor.limits.max_connections + REFUSALS or supervisor.stopping:
        connected.close()
        return
    connected.setblocking(False)
    with suppress(OSError):  # the peer may be gone already
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    refusal = site.load.refusal_if_full()  # before this connection is counted
    if connected.family == socket.AF_INET6 and "." in peer:
        peer = peer.removeprefix("::ffff:")
    wire = Wire(connected, peer) if tls is None else TlsWire(connected, peer, tls)
    supervisor.spawn(Connection(supervisor, site, wire).run, refusal)
