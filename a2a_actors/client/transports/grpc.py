"""The gRPC binding (A2A section 10), on grpc.aio in an asyncio loop beside trio. Needs the extra `grpc`.

A stream is read only a little ahead of its reader, so HTTP/2 holds the agent back and no other call waits.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self, final

import trio

from ...net.connect import proxy_for
from ...net.http import Headers
from ...net.url import Url
from ...portal import Job, Portal, ThreadChannel
from ...portal.asyncio_loop import shared_asyncio_portal
from ...protocol.errors import ConfigError, InvalidParams
from ...protocol.grpc import codec as protobuf
from ...protocol.requests import Operation
from ..errors import used_after_close
from .base import Endpoint, Item, Reply, Transport, encoded
from .grpc_channel import EVENTS_AHEAD, Channel, NotConnected

_METADATA_KEY = re.compile(r"(?!grpc-)[0-9a-z_.-]+(?<!-bin)")
_HINT = "Check that the port is that of gRPC, and give any client certificate in a PemContext."


@final
class _Call(Reply):
    def __init__(self, transport: "GrpcTransport", job: Job[None], items: ThreadChannel[Item]) -> None:
        self._transport, self._job, self._items = transport, job, items
        transport.jobs.add(job)
        job.done.add_callback(lambda: items.close(job.done.value[1]))

    async def receive(self) -> list[Item] | None:
        try:
            return await self._items.take_all() or None
        except NotConnected as error:
            failure = error
        # A connection of our own meets the same obstacle, and says what it is.
        endpoint = self._transport.endpoint
        await trio.aclose_forcefully(
            await endpoint.dialer.open(endpoint.address, proxy_for(endpoint.address))
        )
        failure.args = (f"{failure} {_HINT}",)
        raise failure

    def close(self) -> None:
        self._job.cancel()
        self._transport.jobs.discard(self._job)


@final
class GrpcTransport(Transport):
    def __init__(self, endpoint: Endpoint, channel: Channel, portal: Portal) -> None:
        self.endpoint = endpoint
        self.jobs: set[Job[None]] = set()
        self._channel, self._portal = channel, portal
        self._is_closed = False

    @staticmethod
    def address_of(url: str, card: Url) -> Url:
        """The specification's `host:port` does not say whether it takes TLS. It does if its card did."""
        scheme, _, authority = url.rpartition("://")
        scheme = scheme.lower().replace("grpc", "http")
        if not scheme:
            if "/" in authority.rstrip("/"):
                raise ValueError("must be like host:port")
            has_other_port = re.search(r":(?!443/?$)\d+/?$", authority)
            scheme = "http" if has_other_port and not card.is_encrypted else "https"
        return Url.parse(f"{scheme}://{authority}")

    @classmethod
    @asynccontextmanager
    async def open(cls, endpoint: Endpoint) -> AsyncIterator[Self]:
        if complaint := _complaint_about(endpoint.headers):
            raise ConfigError(complaint)
        transport = cls(endpoint, Channel(endpoint), await shared_asyncio_portal())
        try:
            yield transport
        finally:
            transport._is_closed = True
            for job in transport.jobs:
                job.finish(error=used_after_close())
                job.stop(job)
            with trio.CancelScope(shield=True):  # closing does not wait for the peer
                await transport._portal.run(transport._channel.close)

    async def start(self, operation: Operation, request: Any, headers: Headers) -> Reply:
        if self._is_closed:
            raise used_after_close()
        if complaint := _complaint_about(headers):
            raise InvalidParams(complaint)
        payload = protobuf.encode(encoded(request), operation.request_type)
        items: ThreadChannel[Item] = ThreadChannel(EVENTS_AHEAD)
        job = self._portal.start(
            self._channel.call, operation, payload, [*self.endpoint.headers, *headers], items
        )
        return _Call(self, job, items)


def _complaint_about(headers: Headers) -> str | None:
    name = next((name for name, _ in headers if not _METADATA_KEY.fullmatch(name.lower())), None)
    return name and f"The header {name} cannot be sent as gRPC metadata."
