"""The WebSocket binding: many JSON-RPC calls at once over a line of text messages. No socket is seen here.

Each call ends with exactly one of a result, an error and `streamEnd`, after which its id is free again.
Streams that find the line full wait their turn in one queue, so none starves another or keeps a backlog.
"""

import re
from collections import deque
from collections.abc import Iterable
from typing import Any, TypeAlias

import trio
from msgspec import structs

from ...actors.actor import Promise
from ...actors.subscriber import Attach, Batch, Flow, Subscriber
from ...protocol import codec
from ...protocol.card import PROTOCOL_VERSION
from ...protocol.errors import (
    A2AError,
    InternalError,
    InvalidRequest,
    LimitExceeded,
    Unauthenticated,
    Unavailable,
)
from ...runtime.caller import Call
from ..http.messages import Line, RequestHead, Response, Upgrade, text_response
from ..security.origins import Arrival
from . import rest
from .endpoint import Endpoint, Mount
from .envelope import (
    NO_ID,
    OPERATIONS,
    RESULT,
    Envelope,
    encode_error,
    method_of,
    no_such_method,
    read_envelope,
)
from .parameters import call_of, version_of, wrong_version

# For whatever carries a line: the unsent bytes at which it has no room, and at which no more is read from a
# peer that does not read its answers; and what it closes with.
FULL = 64 * 1024
OVERFULL = 1024 * 1024
GOING_AWAY = 1001
POLICY_VIOLATION = 1008
NOT_TEXT = (1003, "Send each request as a text frame.")

_STREAM_END = b'{"jsonrpc":"2.0","id":%b,"streamEnd":true}'
_LEADING_ID = re.compile(rb'{\s*(?:"jsonrpc":\s*"2\.0",\s*)?"id":\s*(0|[1-9]\d{0,17}|"[\w-]{1,36}")\s*,')
_MOST_IDLE_WORKERS = 32

_Job: TypeAlias = tuple[Envelope, bytes]


def too_big(max_request_size: int) -> tuple[int, str]:
    return 1009, f"A message is past the limit max_request_size={max_request_size}."


class WebSocketRoute(Endpoint):
    __slots__ = ()

    def __init__(self, mount: Mount, head: RequestHead, arrival: Arrival) -> None:
        # A browser cannot set a header here, and 0.3 has no such binding that it could mean.
        super().__init__(mount, head, arrival, version_of(head, PROTOCOL_VERSION))

    async def respond(self, body: bytes) -> Response | Upgrade:
        try:
            await self.admit()
            if self.version != PROTOCOL_VERSION:
                raise wrong_version(self.version)
        except A2AError as error:
            return self.refuse(error)
        if self.head.method != "GET" or self.head.headers.get("upgrade", "").lower() != "websocket":
            return text_response(426, "Open a WebSocket here.", (*self.headers, ("upgrade", "websocket")))
        return Upgrade(lambda line: Calls(self, line), self.headers)

    def refuse(self, error: A2AError) -> Response:
        return rest.error_response(error, self.error_headers(error))


class Calls:
    """The calls in flight on one line."""

    def __init__(self, endpoint: Endpoint, line: Line) -> None:
        self._endpoint = endpoint
        self._load = endpoint.mount.load
        self._supervisor = self._load.supervisor
        self.line = line
        self._in_flight: dict[bytes, trio.CancelScope | Subscriber] = {}
        self._idle: list[tuple[trio.CancelScope, Promise[_Job | None]]] = []
        self._is_closed = False
        self.paused: deque[Subscriber] = deque()

    def receive(self, message: bytes) -> None:
        call_id = NO_ID
        try:
            envelope, call_id = read_envelope(message, self._endpoint.service.limits)
            if envelope.cancel_stream is True:
                self._stop(call_id)
                return
            if envelope.id is None:
                raise InvalidRequest('The request needs an "id", by which its answer is told from others.')
            if call_id in self._in_flight:
                # Under that id, the error would look like the end of the first call.
                call_id, taken = NO_ID, call_id.decode()
                raise InvalidRequest(f"The id {taken} belongs to a call that is still in flight.")
            if len(self._in_flight) >= (most := self._endpoint.mount.max_websocket_calls):
                raise Unavailable(f"This connection is at its limit max_websocket_calls={most}.")
        except A2AError as error:
            # A request too deep to parse may still show its id, by which its sender can place the error.
            found = isinstance(error, LimitExceeded) and _LEADING_ID.match(message)
            if found and found[1] not in self._in_flight:
                call_id = found[1]
            self.line.send((encode_error(error, call_id),))
            return
        if self._idle:
            scope, job = self._idle.pop()
        else:
            scope, job = trio.CancelScope(), Promise()
            self._supervisor.spawn(self._work, scope, [job])
        self._in_flight[call_id] = scope
        self._load.requests_in_flight += 1
        job.give((envelope, call_id))

    def drained(self) -> None:
        while self.paused and self.line.has_room:
            self.paused.popleft().tell(Flow.DRAINED)

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop()[1].give(None)
        for call_id in tuple(self._in_flight):
            self._stop(call_id)

    def finish(self, call_id: bytes, last_message: bytes) -> None:
        del self._in_flight[call_id]
        self._load.requests_in_flight -= 1
        self.line.send((last_message,))

    def _stop(self, call_id: bytes) -> None:
        """The task goes on. An unknown id is no mistake, since a cancel may cross the end of its stream."""
        running = self._in_flight.get(call_id)
        if isinstance(running, Subscriber):
            running.tell(Flow.CLOSE)
        elif running is not None:
            running.cancel()

    async def _work(self, scope: trio.CancelScope, first: list[Promise[_Job | None]]) -> None:
        """Run one call after another, since a task and a scope for each would add a tenth to its cost."""
        job = first.pop()  # a task's arguments live as long as it does, and a request may be large
        with scope:
            while (next_call := await job.wait()) is not None:
                await self._run(*next_call, scope)
                del next_call
                if scope.cancel_called or len(self._idle) >= _MOST_IDLE_WORKERS or self._is_closed:
                    return
                job = Promise()
                self._idle.append((scope, job))

    async def _run(self, envelope: Envelope, call_id: bytes, scope: trio.CancelScope) -> None:
        endpoint, subscriber, has_expired = self._endpoint, None, False
        answer = _STREAM_END % call_id
        try:
            call = endpoint.visit.standing or await endpoint.admit()
            method = method_of(envelope)
            operation = OPERATIONS.get(method)
            if operation is None:
                raise no_such_method(method)
            if envelope.service_params is not None or call.idempotency_key or call.last_event_id:
                call = _with_own_parameters(call, envelope.service_params)
            result = await endpoint.perform(
                operation, codec.decode(envelope.params, operation.request_type), call
            )
            if isinstance(result, Subscriber):
                subscriber = result
            else:
                answer = RESULT % (call_id, result)
        except A2AError as error:
            answer, has_expired = encode_error(error, call_id), isinstance(error, Unauthenticated)
        except Exception as error:
            self._supervisor.report_crash("route", error)
            answer = encode_error(InternalError("The server failed."), call_id)
        finally:
            if subscriber is None:
                self.finish(call_id, answer)
        if has_expired:
            self.line.close(POLICY_VIOLATION, "The credentials are no longer valid.")
        elif subscriber is not None:
            self._in_flight[call_id] = subscriber
            subscriber.tell(Attach(_Stream(self, call_id, subscriber)))
            if scope.cancel_called:
                subscriber.tell(Flow.CLOSE)


class _Stream:
    __slots__ = ("_call_id", "_calls", "_subscriber")

    def __init__(self, calls: Calls, call_id: bytes, subscriber: Subscriber) -> None:
        self._calls, self._call_id, self._subscriber = calls, call_id, subscriber

    def write(self, batch: Batch) -> bool:
        calls, start = self._calls, b'{"jsonrpc":"2.0","id":%b' % self._call_id
        calls.line.send([start + remainder for remainder in batch.rendered(_after_the_id)])
        if calls.line.has_room:
            return True
        calls.paused.append(self._subscriber)
        return False

    def end(self, error: A2AError | None) -> None:
        call_id = self._call_id
        self._calls.finish(call_id, _STREAM_END % call_id if error is None else encode_error(error, call_id))


def _after_the_id(batch: Batch) -> Iterable[bytes]:
    return tuple(
        b',"eventId":"%d","result":%b}' % numbered for numbered in enumerate(batch.events, batch.first)
    )


def _with_own_parameters(call: Call, parameters: Any) -> Call:
    """A key or an event's number is about one call, so those of the handshake do not count."""
    parameters = {} if parameters is None else parameters
    if not (isinstance(parameters, dict) and all(isinstance(value, str) for value in parameters.values())):
        raise InvalidRequest("serviceParams must be an object of strings, like HTTP headers.")
    own = call_of({name.lower(): value for name, value in parameters.items()}, call.version)
    return structs.replace(
        call,
        extensions=own.extensions or call.extensions,
        idempotency_key=own.idempotency_key,
        last_event_id=own.last_event_id,
        trace=own.trace or call.trace,
    )
