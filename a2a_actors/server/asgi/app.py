"""The routes of a site behind ASGI. All here runs on the host's asyncio loop, and asks trio by a `Relay`.

Finding a route and spelling a refusal touch nothing of the runtime, so they need not cross.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, final

from ...portal import Portal, PortalClosed
from ...protocol.errors import A2AError, MethodNotFound, RequestTooLarge
from ...runtime.embedded import Runtime
from ..bindings.websocket import POLICY_VIOLATION
from ..bridge.request import Relay, stopping
from ..http.messages import (
    HEARTBEAT,
    NO_BODY,
    EventResponse,
    Response,
    Route,
    Upgrade,
    encoded_headers,
    stalled_request,
    text_response,
)
from ..load import Upload
from ..options import SiteOptions, check_options
from ..routes import Routes
from .scope import MountedExposure, RawHead, Scope
from .websocket import AsgiLine, Receive, Send

# A larger body is not read for a caller who would be refused. Each write of this much has `write_timeout`.
_PIECE = 64 * 1024
# Watching for the peer takes a task, which a request that is answered sooner does without.
_PEER_CHECK_DELAY = 0.25


class _PeerGone(Exception):
    """It has hung up, or stopped reading."""


@final
class AsgiSite:
    """`portal` is the trio loop of the runtimes. Raises ConfigError."""

    def __init__(
        self, runtimes: Mapping[str, Runtime], portal: Portal, options: SiteOptions, *, websocket: bool = True
    ) -> None:
        check_options(options)
        self._routes = Routes(runtimes, MountedExposure(options), options)
        self._has_websocket = websocket
        for mount in self._routes.mounts:
            mount.cards.has_websocket = websocket
        self._routes.own_url = "http://localhost"
        self._portal = portal
        self._supervisor = self._routes.gate.supervisor
        self._limits = self._supervisor.limits
        self._under_way: set[Relay[Any] | AsgiLine] = set()
        # As on a connection of our own, a repeated head keeps its route, and with that its checked identity.
        self._known_route = lru_cache(maxsize=256)(self._route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A server may raise OSError for a send to a peer that has gone.
        with suppress(_PeerGone, OSError):
            if scope["type"] == "http":
                await self._serve_request(RawHead.of(scope), receive, send)
            else:
                await self._serve_websocket(scope, receive, send)

    def cut_all(self) -> None:
        """Tell the callers of all that is under way to come back."""
        for each in self._under_way:
            each.cut(stopping())

    def _route(self, head: RawHead) -> Route:
        return self._routes.route(head.parsed())

    async def _serve_request(self, head: RawHead, receive: Receive, send: Send) -> None:
        size = head.body_size()
        is_screened = size is None or size > _PIECE
        route = self._route(head) if is_screened else self._known_route(head)
        try:
            body = (is_screened and await self._ask(route.screen)) or await self._read_body(size, receive)
            response = body if isinstance(body, Response) else await self._respond(route, body, receive, send)
        except A2AError as error:
            response = route.refuse(error)
        if response is not None:
            await self._send_response(response, send, "http", with_body=head.method != "HEAD")

    async def _ask(self, question: Callable[[], Awaitable[Any]]) -> Any:
        with Relay(self._portal, self._routes.load, question) as relay:
            return await relay.answer()

    async def _read_body(self, size: int | None, receive: Receive) -> bytes | Response:
        most, timeout = self._limits.max_request_size, self._limits.read_timeout
        pieces, total = [], 0
        upload = None
        try:
            while max(total, size or 0) <= most:
                try:
                    async with asyncio.timeout(timeout):
                        message = await receive()
                except TimeoutError:
                    return stalled_request(timeout)
                if message["type"] != "http.request":
                    raise _PeerGone
                pieces.append(message.get("body", b""))
                total += len(pieces[-1])
                if total <= most and not message.get("more_body"):
                    return b"".join(pieces)
                if _PIECE < total <= most:
                    upload = upload or Upload(self._routes.load)
                    with suppress(PortalClosed):  # which the request is told once it has come
                        await self._portal.run(_hold, upload, total)
        finally:
            if upload is not None:
                self._portal.post(upload.hold, 0)
        raise RequestTooLarge.of("The request's body", "max_request_size", most)

    async def _respond(self, route: Route, body: bytes, receive: Receive, send: Send) -> Response | None:
        """None after a stream."""
        respond = partial(route.respond, body)
        with Relay(self._portal, self._routes.load, respond, self._limits.heartbeat_interval) as relay:
            watch = _PeerWatch(receive, relay)
            self._under_way.add(relay)
            try:
                response = await relay.answer()
                if isinstance(response, EventResponse):
                    await self._stream(response, relay, send)
                    return None
            finally:
                self._under_way.discard(relay)
                watch.close()
        if isinstance(response, Upgrade):
            return text_response(501, "The ASGI server before this agent does not speak WebSocket.")
        return response

    async def _stream(self, response: EventResponse, relay: Relay[Any], send: Send) -> None:
        headers = encoded_headers(response.headers)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for batch in relay:
                await self._write(HEARTBEAT if batch is None else response.framing.events(batch), send)
        except A2AError as error:
            await self._write(response.framing.error(error), send)
        await self._send_in_time({"type": "http.response.body"}, send)

    async def _send_response(self, response: Response, send: Send, kind: str, *, with_body: bool) -> None:
        headers, body = encoded_headers(response.headers), response.body if with_body else b""
        if response.status not in NO_BODY:
            headers.append((b"content-length", b"%d" % len(response.body)))
        await send({"type": f"{kind}.response.start", "status": response.status, "headers": headers})
        if len(body) > _PIECE:
            await self._write(body, send)
            await self._send_in_time({"type": f"{kind}.response.body"}, send)
        else:
            await send({"type": f"{kind}.response.body", "body": body})

    async def _write(self, data: bytes, send: Send) -> None:
        for at in range(0, len(data), _PIECE):
            piece = {"type": "http.response.body", "body": data[at : at + _PIECE], "more_body": True}
            await self._send_in_time(piece, send)

    async def _send_in_time(self, message: dict[str, Any], send: Send) -> None:
        try:
            async with asyncio.timeout(self._limits.write_timeout):
                await send(message)
        except TimeoutError:
            self._portal.post(self._supervisor.count, "errors", "write_timeout")
            raise _PeerGone from None

    async def _serve_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()  # websocket.connect
        head = RawHead.of(scope)
        # Over HTTP/2 a handshake has no such header.
        headers = (*(each for each in head.headers if each[0] != b"upgrade"), (b"upgrade", b"websocket"))
        route = self._route(head._replace(headers=headers))
        try:
            if not self._has_websocket:
                raise MethodNotFound("This agent does not serve WebSocket.")
            response = await self._ask(partial(route.respond, b""))
        except A2AError as error:
            response = route.refuse(error)
        if isinstance(response, Upgrade):
            line = AsgiLine(self._portal, self._routes.load, partial(self._send_in_time, send=send))
            self._under_way.add(line)
            try:
                await line.run(response, scope.get("subprotocols", ()), receive)
            finally:
                self._under_way.discard(line)
        elif isinstance(response, Response) and "websocket.http.response" in (scope.get("extensions") or ()):
            await self._send_response(response, send, "websocket.http", with_body=True)
        else:
            await send({"type": "websocket.close", "code": POLICY_VIOLATION})


async def _hold(upload: Upload, size: int) -> None:
    """On trio, which keeps the count."""
    upload.hold(size)


class _PeerWatch:
    """Cuts a relay when its peer leaves."""

    __slots__ = ("_pending",)

    def __init__(self, receive: Receive, relay: Relay[Any]) -> None:
        self._pending: asyncio.Handle | asyncio.Task[None]
        self._pending = asyncio.get_running_loop().call_later(_PEER_CHECK_DELAY, self._begin, receive, relay)

    def _begin(self, receive: Receive, relay: Relay[Any]) -> None:
        self._pending = asyncio.create_task(self._watch(receive, relay))

    async def _watch(self, receive: Receive, relay: Relay[Any]) -> None:
        if (await receive())["type"] == "http.disconnect":
            relay.cut(_PeerGone())

    def close(self) -> None:
        self._pending.cancel()
