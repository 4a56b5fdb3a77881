"""Carries a line of text messages on an upgraded connection.

trio-websocket does the handshake, the reading and the control frames. It sends one message at a time, from
a task. So text frames join its frames in one outbox, where a whole batch of events is one write.
"""

import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import NoReturn

import trio
from trio_websocket import ConnectionClosed, WebSocketConnection, wrap_server_stream

from ..actors.mailbox import Promise
from ..actors.supervisor import Supervisor
from ..protocol.errors import Unavailable
from ..protocol.websocket import SUBPROTOCOL
from .http import LineUser, RequestHead, Response, Upgrade, text_response
from .uploads import Upload
from .websocket import FULL, GOING_AWAY, NOT_TEXT, OVERFULL, too_big
from .wire import Wire

_KEY = re.compile(r"[A-Za-z0-9+/]{22}==")
_HANDSHAKE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: %b\r\n%b\r\n"
)
_FRAMING_ALLOWANCE = 1024 * 1024
_TEXT_FRAME, _CLOSE_FRAME = 0x81, 0x88
_UNSENDABLE_CODES = (1005, 1006)
_TRY_AGAIN_LATER = 1013
_FAREWELL = 1


def refuse_handshake(head: RequestHead) -> Response | None:
    """The library hangs on a bad handshake, so it only ever sees a good one."""
    headers = head.headers
    if headers.get("sec-websocket-version") != "13":
        return text_response(426, "Use version 13 of WebSocket.", (("sec-websocket-version", "13"),))
    has_key = _KEY.fullmatch(headers.get("sec-websocket-key", ""))
    if head.is_http_1_0 or not has_key or "upgrade" not in headers.get("connection", "").lower():
        return text_response(400, "A handshake needs HTTP/1.1, Connection: Upgrade and Sec-WebSocket-Key.")
    return None


class WebSocketLine(trio.abc.Stream):
    """A `Line` to its user, and the underlying stream to the library."""

    def __init__(self, supervisor: Supervisor, wire: Wire, head: RequestHead, early: bytes) -> None:
        self._supervisor, self._limits, self._wire = supervisor, supervisor.limits, wire
        offers = head.headers.get("sec-websocket-protocol", "").split(",")
        self._subprotocol = SUBPROTOCOL if SUBPROTOCOL in map(str.strip, offers) else None
        offer = f"Sec-WebSocket-Protocol: {SUBPROTOCOL}\r\n" if self._subprotocol else ""
        self._handshake = _HANDSHAKE % (head.headers["sec-websocket-key"].encode(), offer.encode())
        self._early = early
        self._accepted = trio.Event()
        self._scope = trio.CancelScope()
        self._inbox: list[bytes] = []
        self._outbox: list[bytes] = []
        self._undelivered = 0  # bytes read since the last whole message
        self._upload = Upload(supervisor)
        self._backlog = 0  # bytes in the outbox or on their way out
        self._has_mail: Promise[None] = Promise()
        self._has_drained: Promise[None] = Promise()
        self._is_reading = self._is_closed = self._is_peer_alive = False
        self._user: LineUser

    async def run(self, upgrade: Upgrade) -> None:
        self._user = upgrade.start(self)
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._write_forever)
                    request = await wrap_server_stream(nursery, self, FULL, self._limits.max_request_size)
                    headers = [(name.encode(), value.encode()) for name, value in upgrade.headers]
                    connection = await request.accept(subprotocol=self._subprotocol, extra_headers=headers)
                    self._accepted.set()
                    nursery.start_soon(self._ping_forever, connection)
                    await self._read(connection)
        finally:
            self.close(GOING_AWAY, "")
            self._upload.hold(0)
            self._user.close()
            with suppress(OSError):
                self._wire.write(b"".join(self._outbox))
        with self._supervisor.deadline(self._limits.write_timeout):
            while self._wire.unsent is not None:
                await self._wire.wait_writable()
                self._wire.push()
        self._wire.end_writing()
        with self._supervisor.deadline(_FAREWELL):  # closing on unread bytes would reset the close frame away
            while await self._wire.receive():
                pass

    async def _read(self, connection: WebSocketConnection) -> None:
        try:
            while isinstance(text := await connection.get_message(), str):
                self._undelivered = 0
                self._upload.hold(0)
                if (
                    len(message := text.encode()) > self._limits.max_request_size
                ):  # the library counts characters
                    self._close_as_too_big()
                    return
                self._inbox.append(message)
                del text, message
                if self._is_reading:
                    self._hand_over()
            self.close(*NOT_TEXT)
        except ConnectionClosed as closed:
            # Of a fault in the peer's frames the library tells us, and not the peer.
            code = closed.reason.code if closed.reason else GOING_AWAY
            self.close(GOING_AWAY if code in _UNSENDABLE_CODES else code, "")

    def _close_as_too_big(self) -> None:
        self.close(*too_big(self._limits.max_request_size))

    def _hand_over(self) -> None:
        """Calls that came in one read start together, so that they share a commit and a write."""
        inbox, self._inbox = self._inbox, []
        for message in inbox:
            self._user.receive(message)

    async def _write_forever(self) -> None:
        wire = self._wire
        while True:
            if not self._outbox:
                self._has_mail = Promise()
                await self._has_mail.wait()
            data, self._outbox = b"".join(self._outbox), []
            self._supervisor.exchanges += 1
            try:
                if not wire.write(data):
                    await self._flush()
            except OSError:
                await self._abandon()
            finally:
                self._supervisor.exchanges -= 1
            self._backlog -= len(data)
            del data
            self._has_drained.give(None)
            self._user.drained()
            if self._outbox:
                await trio.lowlevel.checkpoint()

    async def _flush(self) -> None:
        while self._wire.unsent is not None:
            with self._supervisor.deadline(self._limits.write_timeout) as waiting:
                await self._wire.wait_writable()
            if self._wire.push():
                self._is_peer_alive = True
            elif waiting.cancelled_caught:
                self._supervisor.count("errors", "write_timeout")
                await self._abandon()

    async def _abandon(self) -> NoReturn:
        self._wire.unsent, self._outbox, self._is_closed = None, [], True
        with suppress(OSError):
            self._wire.end_writing()
        self._scope.cancel()
        await trio.sleep_forever()

    async def _ping_forever(self, connection: WebSocketConnection) -> None:
        with suppress(ConnectionClosed):
            while True:
                await trio.sleep(self._limits.heartbeat_interval)
                if self._backlog:  # the write timeout watches this peer
                    continue
                self._is_peer_alive = False
                with self._supervisor.deadline(self._limits.read_timeout):
                    await connection.ping()
                if not self._is_peer_alive:
                    self.close(GOING_AWAY, "No answer to a ping within read_timeout.")

    # As a line.

    @property
    def has_room(self) -> bool:
        return self._backlog < FULL and not self._is_closed

    def send(self, messages: Iterable[bytes]) -> None:
        self._post(b"".join([_frame(_TEXT_FRAME, message) for message in messages]))

    def close(self, code: int, reason: str) -> None:
        self._post(_frame(_CLOSE_FRAME, code.to_bytes(2) + reason.encode()))

    def _post(self, frames: bytes) -> None:
        if self._is_closed or not frames:
            return
        self._outbox.append(frames)
        self._backlog += len(frames)
        self._has_mail.give(None)
        if frames[0] == _CLOSE_FRAME:
            self._is_closed = True
            self._scope.cancel()

    # As a stream.

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if self._handshake:
            data, self._handshake = self._handshake, b""
            return data
        if not self._accepted.is_set():  # or the library would lose frames that came with the handshake
            await self._accepted.wait()
            if self._early:
                data, self._early = self._early, b""
                return data
        self._hand_over()
        self._is_reading = True
        try:
            if self._backlog > OVERFULL:
                self._has_drained = Promise()
                await self._has_drained.wait()
            data = await self._wire.receive()
        except OSError:
            await self._abandon()
        self._is_reading, self._is_peer_alive = False, True
        self._undelivered += len(data)
        # The library keeps every fragment, and its own limit does not see empty ones.
        if self._undelivered > self._limits.max_request_size + _FRAMING_ALLOWANCE:
            self._close_as_too_big()
        try:
            self._upload.hold(self._undelivered)
        except Unavailable as error:
            self.close(_TRY_AGAIN_LATER, str(error))
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self._post(bytes(data))

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        """The connection closes its own socket."""


def _frame(first_byte: int, payload: bytes) -> bytes:
    """A whole, unmasked frame (RFC 6455, section 5.2)."""
    size = len(payload)
    if size < 126:
        return struct.pack("!BB", first_byte, size) + payload
    if size < 1 << 16:
        return struct.pack("!BBH", first_byte, 126, size) + payload
    return struct.pack("!BBQ", first_byte, 127, size) + payload
