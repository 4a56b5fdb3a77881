"""The default sender: HTTP/1.1 over pooled connections.

It resolves a name itself and connects to an address that it has checked, so a name cannot change its
answer in between. Connections are pooled by name, and TLS checks that name. It follows no redirect, uses
no proxy, and reads a bounded reply.
"""

import socket
import ssl
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from typing import TypeAlias, final

import trio

from .address_policy import AddressPolicy, Target, literal_address, parse_target
from .connection import Disconnected, WebhookConnection
from .contract import PushRequest, WebhookRefused

Resolver: TypeAlias = Callable[[str], Awaitable[Sequence[str]]]
_Origin: TypeAlias = tuple[str, str, int]

_KEEP_ALIVE = 30
_LOOKUP_THREADS = 32
_NEXT_ADDRESS_AFTER = 1


@final
class HttpPushSender:
    """`allow` admits hosts, addresses and CIDR ranges that are not public. Call `close` in the end."""

    def __init__(
        self,
        allow: Iterable[str] = (),
        *,
        max_connections: int = 256,
        ssl_context: ssl.SSLContext | None = None,
        resolver: Resolver | None = None,
    ) -> None:
        self._policy = AddressPolicy(allow)
        self._max_connections = max_connections
        self._ssl_context = ssl_context
        self._resolve = resolver or self._system_resolver
        self._lookups = trio.CapacityLimiter(_LOOKUP_THREADS)
        self._target = lru_cache(max_connections)(parse_target)
        self._idle: dict[_Origin, list[WebhookConnection]] = {}  # the least recently used origin first
        self._idle_count = self._busy_count = 0

    def check_url(self, url: str) -> None:
        self._policy.check(parse_target(url).host)

    def close(self) -> None:
        while self._idle:
            self._take_idle(next(iter(self._idle))).close()

    async def send(self, request: PushRequest) -> int:
        target = self._target(request.url)
        origin = target[:3]
        self._busy_count += 1
        try:
            if origin in self._idle:
                connection = self._take_idle(origin)
                if trio.current_time() - connection.idle_since < _KEEP_ALIVE:
                    with suppress(Disconnected):  # the peer had closed it; a repeat is within "at least once"
                        return await self._post(connection, target, request)
                connection.close()
            while self._idle and self._idle_count + self._busy_count > self._max_connections:
                self._take_idle(next(iter(self._idle))).close()
            return await self._post(await self._connect(target), target, request)
        finally:
            self._busy_count -= 1

    def _take_idle(self, origin: _Origin) -> WebhookConnection:
        connections = self._idle[origin]
        if len(connections) == 1:
            del self._idle[origin]
        self._idle_count -= 1
        return connections.pop()

    async def _post(self, connection: WebhookConnection, target: Target, request: PushRequest) -> int:
        try:
            return await connection.post(target, request)
        finally:
            if connection.is_reusable:
                origin = target[:3]
                self._idle[origin] = [*self._idle.pop(origin, ()), connection]
                self._idle_count += 1
            else:
                connection.close()

    async def _connect(self, target: Target) -> WebhookConnection:
        if target.scheme == "http":
            plain = await self._open_tcp(target)
            return WebhookConnection(plain, plain)
        context = self._ssl_context = self._ssl_context or ssl.create_default_context()
        plain = await self._open_tcp(target)
        # The handshake happens with the first request.
        secure = trio.SSLStream(plain, context, server_hostname=target.host, https_compatible=True)
        return WebhookConnection(plain, secure)

    async def _open_tcp(self, target: Target) -> trio.SocketStream:
        literal = literal_address(target.host)
        found = [literal] if literal else map(ip_address, await self._resolve(target.host))
        admitted = [str(address) for address in found if self._policy.admits(target.host, address)]
        if not admitted:
            raise WebhookRefused
        for address in admitted[:-1]:
            with trio.move_on_after(_NEXT_ADDRESS_AFTER):
                try:
                    return await trio.open_tcp_stream(address, target.port)
                except OSError:
                    continue
        return await trio.open_tcp_stream(admitted[-1], target.port)

    async def _system_resolver(self, host: str) -> Sequence[str]:
        # Under its own limiter, so that a slow name server takes no thread from anything else.
        records = await trio.to_thread.run_sync(
            lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM),
            limiter=self._lookups,
            abandon_on_cancel=True,
        )
        return [str(record[4][0]) for record in records]
