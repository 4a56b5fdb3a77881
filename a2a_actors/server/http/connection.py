"""One HTTP/1.1 connection: requests in order, all under one alarm and one cancel scope.

An event stream needs nothing of the connection's task. Its subscriber writes to the socket in the
publisher's step, while the task waits for the next request, which is also how it sees the peer leave.
"""

from contextlib import suppress
from enum import Enum, auto
from math import inf
from typing import NoReturn

import trio

from ...actors.actor import Promise
from ...actors.subscriber import Attach, Batch, Flow
from ...actors.supervisor import Supervisor
from ...protocol.errors import A2AError, InternalError
from ..load import Upload
from .messages import (
    HEARTBEAT,
    EventResponse,
    RequestHead,
    Response,
    Route,
    Site,
    Upgrade,
    stalled_request,
    text_response,
)
from .parser import MalformedHttp, RequestParser
from .response_heads import CONTINUE, LAST_CHUNK, response_bytes, stream_head
from .transport import Wire

# How often a connection whose request is still being worked on looks for its peer.
_PEER_CHECK_INTERVAL = 1
# How long a refused body is read and dropped.
_LINGER = 5
# A late event loop may ring the alarm just before it reads bytes that came in time. This lets them be read.
_RESPITE = 0.01


class _Awaiting(Enum):
    REQUEST = auto()
    REST_OF_REQUEST = auto()
    ANSWER = auto()
    ROOM = auto()
    EVENTS = auto()


class Connection:
    __slots__ = (
        "_alarm",
        "_awaiting",
        "_closes",
        "_head",
        "_is_chunked",
        "_is_in_exchange",
        "_is_overdue",
        "_is_screened",
        "_parser",
        "_route",
        "_scope",
        "_site",
        "_stream",
        "_stream_done",
        "_stream_has_ended",
        "_supervisor",
        "_unsent_head",
        "_upload",
        "_wire",
    )

    def __init__(self, supervisor: Supervisor, site: Site, wire: Wire) -> None:
        self._supervisor = supervisor
        self._site = site
        self._wire = wire
        self._parser = RequestParser(supervisor.limits.max_request_size, wire)
        self._upload = Upload(site.load)
        self._head: RequestHead | None = None
        self._route: Route | None = None  # of that head
        self._is_screened = self._is_overdue = False
        self._scope = trio.CancelScope()
        self._alarm = supervisor.alarm(self, None)
        self._awaiting = _Awaiting.REQUEST
        self._closes = self._is_in_exchange = self._is_chunked = self._stream_has_ended = False
        self._stream: EventResponse | None = None
        self._stream_done: Promise[None] | None = None
        self._unsent_head = b""
        site.load.connections += 1

    async def run(self, refusal: A2AError | None = None) -> None:
        try:
            with self._scope:
                # The first request sets the alarm this early. Queueing it there now spares a second entry.
                self._alarm.set(_PEER_CHECK_INTERVAL)
                self._await(_Awaiting.REQUEST, self._supervisor.limits.read_timeout)
                await self._wire.establish(self._supervisor)
                if refusal is not None:
                    await self._refuse(self._site.refuse(refusal), _PEER_CHECK_INTERVAL)
                # A request that crosses the closing is not run, since it could not be answered.
                while (data := await self._wire.receive()) and not self._scope.cancel_called:
                    self._parser.feed(data)
                    del data  # not to be held while a stream is open
                    await self._serve_buffered()
        except OSError:
            pass
        finally:
            self._alarm.close()
            self._upload.hold(0)
            self._end_exchange()
            self._site.load.connections -= 1
            self._wire.close()

    async def _serve_buffered(self) -> None:
        parser = self._parser
        while True:
            if self._stream is not None:
                self._stream_done = Promise()
                await self._stream_done.wait()
            if self._closes:
                await self._leave()
            try:
                body = parser.next_body()
                self._upload.hold(parser.body_size)
            except MalformedHttp as error:
                await self._refuse(text_response(error.status, str(error)), _LINGER)
            except A2AError as error:
                refuser = self._site if parser.head is None else self._route_for(parser.head)
                await self._refuse(refuser.refuse(error), _LINGER)
            if body is None:
                if parser.head is not None and not self._is_screened:
                    await self._screen(parser.head)
                self._await_rest_of_request()
                return
            assert parser.head is not None
            await self._answer(parser.head, body)
            if not parser.buffer:
                return
            await trio.lowlevel.checkpoint()

    def _route_for(self, head: RequestHead) -> Route:
        if head is not self._head or self._route is None:
            self._head, self._route = head, self._site.route(head)
        return self._route

    async def _screen(self, head: RequestHead) -> None:
        """The body is yet to come, and is not read for a caller who would be refused anyway."""
        self._is_screened = True
        self._await(_Awaiting.ANSWER, _PEER_CHECK_INTERVAL)
        if (refusal := await self._route_for(head).screen()) is not None:
            await self._refuse(refusal, _LINGER, with_body=head.method != "HEAD")

    def _await_rest_of_request(self) -> None:
        parser = self._parser
        if parser.wants_continue:
            parser.wants_continue = False
            self._wire.write(CONTINUE)
        # A head has one deadline for all of it; a body only has to keep coming.
        if not parser.is_between_requests and (
            self._awaiting is _Awaiting.REQUEST or parser.head is not None
        ):
            self._await(_Awaiting.REST_OF_REQUEST, self._supervisor.limits.read_timeout)

    async def _answer(self, head: RequestHead, body: bytes) -> None:
        self._is_in_exchange, self._is_screened = True, False
        self._site.load.requests_in_flight += 1
        self._await(_Awaiting.ANSWER, _PEER_CHECK_INTERVAL)
        try:
            response = await self._route_for(head).respond(body)
        except Exception as error:
            self._supervisor.report_crash("route", error)
            response = (self._route or self._site).refuse(InternalError("The server failed."))
        self._closes = (
            head.is_http_1_0
            or "close" in head.headers.get("connection", "").lower()
            or self._supervisor.stopping
        )
        if isinstance(response, EventResponse):
            self._open_stream(response, is_chunked=not head.is_http_1_0)
            return
        if isinstance(response, Upgrade):
            await self._become_websocket(head, response)
        if not self._wire.write(
            response_bytes(response, closes=self._closes, with_body=head.method != "HEAD")
        ):
            await self._flush()
        self._await_next_request()

    async def _become_websocket(self, head: RequestHead, upgrade: Upgrade) -> NoReturn:
        from .websocket import WebSocketLine, refuse_handshake  # its library is slow to import

        if refusal := refuse_handshake(head):
            await self._refuse(refusal, _LINGER)
        self._alarm.clear()
        self._end_exchange()
        await WebSocketLine(self._site.load, self._wire).run(head, upgrade, self._parser.buffer)
        await self._leave()

    async def _flush(self) -> None:
        self._await(_Awaiting.ROOM, inf)
        await self._wire.flush(self._supervisor)

    async def _refuse(self, response: Response, linger: float, *, with_body: bool = True) -> NoReturn:
        self._parser.abandon()
        self._upload.hold(0)
        self._wire.write(response_bytes(response, closes=True, with_body=with_body))
        await self._flush()
        with self._supervisor.deadline(linger):
            await self._wire.linger()
        await self._leave()

    async def _leave(self) -> NoReturn:
        self._scope.cancel()
        await trio.sleep_forever()

    def _await_next_request(self) -> None:
        self._end_exchange()
        if self._closes:
            self._scope.cancel()
        self._await(_Awaiting.REQUEST, self._supervisor.limits.idle_connection_timeout)

    def _end_exchange(self) -> None:
        self._site.load.requests_in_flight -= self._is_in_exchange
        self._is_in_exchange = False
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.subscriber.tell(Flow.CLOSE)
            if self._stream_done is not None:
                self._stream_done.give(None)

    def _await(self, what: _Awaiting, seconds: float) -> None:
        self._awaiting, self._is_overdue = what, False
        self._alarm.set(seconds)

    def tell(self, _: None) -> None:
        """The alarm."""
        awaiting = self._awaiting
        if awaiting is _Awaiting.EVENTS:
            self._send(HEARTBEAT)
        elif awaiting is _Awaiting.ANSWER:
            if self._wire.has_hung_up():
                self._scope.cancel()
            else:
                self._alarm.set(_PEER_CHECK_INTERVAL)
        elif not self._is_overdue:
            self._is_overdue = True
            self._alarm.set(_RESPITE)
        else:
            if awaiting is _Awaiting.REST_OF_REQUEST:
                with suppress(OSError):
                    late = stalled_request(self._supervisor.limits.read_timeout)
                    self._wire.write(response_bytes(late, closes=True))
            self._scope.cancel()

    # The connection as the sink of a subscriber.

    def _open_stream(self, stream: EventResponse, *, is_chunked: bool) -> None:
        self._stream, self._is_chunked, self._stream_has_ended = stream, is_chunked, False
        self._unsent_head = stream_head(stream.headers, closes=self._closes, is_chunked=is_chunked)
        self._parser.forget()
        self._head = self._route = None
        self._await(_Awaiting.EVENTS, self._supervisor.limits.heartbeat_interval)
        stream.subscriber.tell(Attach(self))

    def write(self, batch: Batch) -> bool:
        return self._stream is not None and self._send(self._stream.framing.events(batch))

    def end(self, error: A2AError | None) -> None:
        if self._stream is not None:
            self._stream_has_ended = True
            if error is not None:
                self._send(self._stream.framing.error(error))
            if self._transmit(LAST_CHUNK if self._is_chunked else b""):
                self._await_next_request()

    def _send(self, payload: bytes) -> bool:
        return self._transmit(b"%x\r\n%b\r\n" % (len(payload), payload) if self._is_chunked else payload)

    def _transmit(self, data: bytes) -> bool:
        if self._unsent_head:
            data, self._unsent_head = self._unsent_head + data, b""
        try:
            if self._wire.write(data):
                self._alarm.set(self._supervisor.limits.heartbeat_interval)
                return True
        except OSError:
            self._scope.cancel()
            return False
        if self._awaiting is not _Awaiting.ROOM:
            self._await(_Awaiting.ROOM, inf)
            self._supervisor.spawn(self._drain)
        return False

    async def _drain(self) -> None:
        try:
            await self._flush()
        # A socket that was closed meanwhile has no descriptor to wait on.
        except (OSError, ValueError, trio.ClosedResourceError):
            self._scope.cancel()
            return
        if self._stream_has_ended:
            self._await_next_request()
        elif self._stream is not None:
            self._await(_Awaiting.EVENTS, self._supervisor.limits.heartbeat_interval)
            self._stream.subscriber.tell(Flow.DRAINED)
