"""The WebSocket binding, which docs/bindings.md describes: many calls on one connection, told apart by id.

The connection never waits for a stream's reader, so no stream holds up another. What a reader has not taken
is kept up to `max_unread_bytes`; then the stream is dropped, and resumed when the reader gets there.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from copy import deepcopy
from itertools import count
from typing import Any, Self, final

import msgspec
import trio

from ...exception_groups import without_lone_groups
from ...net.connect import broken, proxy_for
from ...net.http import Headers, revealed
from ...net.url import Url
from ...protocol.codec import encode
from ...protocol.errors import A2AError, RequestTooLarge
from ...protocol.requests import Empty, Operation
from ..errors import (
    FellBehind,
    event_too_large,
    invalid_response,
    remote_error,
    reply_too_large,
    used_after_close,
)
from .base import Endpoint, Item, Reply, Transport, decoded, encoded
from .websocket_connection import Line

_REQUEST = b'{"jsonrpc":"2.0","id":%d,"method":"%b","params":%b,"serviceParams":%b}'
_CANCEL = '{"jsonrpc":"2.0","id":%d,"cancelStream":true}'
# Half of what a server takes by default, since it counts a call until our cancel has reached it.
_CALLS_PER_LINE = 500
_FAREWELL = 0.5


class _Frame(msgspec.Struct, rename="camel"):
    id: Any = None
    event_id: Any = None
    result: msgspec.Raw = msgspec.Raw()
    error: Any = None
    stream_end: Any = None


@final
class _Call(Reply):
    def __init__(self, calls: "_Calls", call_id: int, operation: Operation, request_size: int) -> None:
        self._calls = calls
        self.id, self.operation, self.request_size = call_id, operation, request_size
        self.is_answered = self.has_ended = False
        self.error: A2AError | None = None
        self.unread: list[_Frame] = []
        self.unread_bytes = 0
        self.news = trio.Event()

    async def receive(self) -> list[Item] | None:
        if not (self.unread or self.has_ended):
            await self.news.wait()
            self.news = trio.Event()
        frames, self.unread, self.unread_bytes = self.unread, [], 0
        if not frames and self.has_ended:
            if self.error is not None:
                raise self.error
            return None
        kind = self.operation.response_type
        items: list[Item] = []
        try:
            for frame in frames:
                result = Empty() if kind is Empty else decoded(bytes(frame.result), kind)
                items.append((None if frame.event_id is None else str(frame.event_id), result))
        except A2AError as error:
            self._calls.abandon(self, error)  # the events before it come first
        return items

    def close(self) -> None:
        self._calls.abandon(self, None)


@final
class _Calls:
    """The calls in flight on one line."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self.line = Line(endpoint, self)
        self.is_ready = trio.Event()  # or has failed
        self.failure: A2AError | None = None
        self.load = 0  # calls in flight, or waiting for the line to open
        self._ids = count(1)
        self._in_flight: dict[int, _Call] = {}
        self._outbox: dict[int, str] = {}
        self._has_mail = trio.Event()

    async def run(self) -> None:
        failure = self.failure = await self.line.run(self.is_ready.set)
        self.is_ready.set()
        culprit = None
        if isinstance(failure, RequestTooLarge):
            sent = [c for c in self._in_flight.values() if not (c.is_answered or c.id in self._outbox)]
            culprit = max(sent, key=lambda call: call.request_size, default=None)
            failure = broken(self._endpoint.address)
        for call in tuple(self._in_flight.values()):
            # A copy for each, since those who catch it add to it.
            self._end(call, deepcopy(self.failure if call is culprit else failure))

    async def start(self, operation: Operation, params: bytes, headers: Headers) -> _Call:
        self.load += 1
        try:
            await self.is_ready.wait()
        finally:
            self.load -= 1
        if self.failure is not None:
            raise deepcopy(self.failure)
        call_id = next(self._ids)
        message = _REQUEST % (call_id, operation.method.encode(), params, encode(dict(revealed(headers))))
        call = self._in_flight[call_id] = _Call(self, call_id, operation, len(message))
        self.load += 1
        self._post(call_id, message.decode())
        return call

    def abandon(self, call: _Call, error: A2AError | None) -> None:
        if call.id in self._in_flight and self._outbox.pop(call.id, None) is None:
            self._post(call.id, _CANCEL % call.id)
        self._end(call, error)

    def _end(self, call: _Call, error: A2AError | None) -> None:
        if self._in_flight.pop(call.id, None):
            self.load -= 1
        call.has_ended, call.error = True, error
        call.news.set()

    def _post(self, call_id: int, message: str) -> None:
        self._outbox[call_id] = message
        self._has_mail.set()

    # As the user of a line.

    async def next_to_send(self) -> str:
        while not self._outbox:
            self._has_mail = trio.Event()
            await self._has_mail.wait()
        return self._outbox.pop(next(iter(self._outbox)))

    def on_sign_of_life(self) -> None:
        for call in self._in_flight.values():
            if call.is_answered:  # a live line says nothing for a request that may have been lost
                call.news.set()

    def on_message(self, message: bytes) -> None:
        frame, limits = decoded(message, _Frame), self._endpoint.limits
        call = self._in_flight.get(frame.id) if type(frame.id) is int else None
        if call is None:
            return  # it was on its way when the call was abandoned
        is_first, call.is_answered, streams = not call.is_answered, True, call.operation.streams
        if isinstance(error := frame.error, dict):
            self._end(call, remote_error(error.get("message"), error.get("data"), code=error.get("code")))
        elif frame.stream_end is True:
            self._end(call, None)
        elif not frame.result:
            self.abandon(call, invalid_response("The agent's reply is not JSON-RPC: it has no result."))
        elif streams and len(message) > limits.max_event_bytes:
            self.abandon(call, event_too_large(limits.max_event_bytes))
        elif not streams and len(message) > limits.max_response_bytes:
            self._end(call, reply_too_large(limits.max_response_bytes))
        else:
            call.unread.append(frame)
            call.unread_bytes += 0 if is_first else len(message)  # or resuming might never get past it
            call.news.set()
            if not streams:
                self._end(call, None)
            elif call.unread_bytes > limits.max_unread_bytes:
                self.abandon(call, FellBehind("The stream's reader fell behind by max_unread_bytes."))


@final
class WebSocketTransport(Transport):
    """Connects at the first call, and again at the first call after a break."""

    def __init__(self, endpoint: Endpoint, nursery: trio.Nursery) -> None:
        self._endpoint = endpoint
        self._nursery = nursery
        self._lines: list[_Calls] = []
        self._is_closed = False

    @staticmethod
    def address_of(url: str, card: Url) -> Url:
        return Url.parse(url, ("ws", "wss"))

    @classmethod
    @asynccontextmanager
    async def open(cls, endpoint: Endpoint) -> AsyncIterator[Self]:
        proxy_for(endpoint.address)  # a mistake in the environment is raised here, as on HTTP
        with without_lone_groups():
            async with trio.open_nursery() as nursery:
                transport = cls(endpoint, nursery)
                try:
                    yield transport
                finally:
                    await transport._close()

    async def _close(self) -> None:
        self._is_closed = True
        with trio.move_on_after(_FAREWELL, shield=True):
            for calls in self._lines:
                await calls.line.say_goodbye()
        for calls in self._lines:
            calls.line.stop()

    async def start(self, operation: Operation, request: Any, headers: Headers) -> Reply:
        if self._is_closed:
            raise used_after_close()
        params = encoded(request)
        self._lines = [calls for calls in self._lines if calls.failure is None]
        calls = next((calls for calls in self._lines if calls.load < _CALLS_PER_LINE), None)
        if calls is None:
            self._lines.append(calls := _Calls(self._endpoint))
            self._nursery.start_soon(calls.run)
        return await calls.start(operation, params, headers)
