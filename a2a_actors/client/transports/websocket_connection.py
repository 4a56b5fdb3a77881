"""One WebSocket connection on trio-websocket: text goes in and out, and it ends with one error that says why.

It is read all the time, or pings would go unanswered. One deadline watches it: `connect_timeout` for the
handshake, and from then on `stream_idle_timeout` since the last byte, which our pings keep from running out.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, final

import trio
from trio_websocket import ConnectionClosed, ConnectionRejected, WebSocketConnection, wrap_client_stream

from ...exception_groups import without_lone_groups
from ...net.connect import BREAKS, broken, proxy_for
from ...net.http import READ_SIZE, revealed
from ...protocol.errors import A2AError, LimitExceeded, RequestTooLarge
from ...protocol.websocket import SUBPROTOCOL
from ..errors import ConnectionFailed, TimedOut, invalid_response, reply_too_large, silent_stream
from .base import Endpoint
from .rest import rejection

_PINGS_PER_TIMEOUT = 3
_QUEUED_MESSAGES = 64
_FRAMING_ALLOWANCE = 4 * READ_SIZE
_TOO_BIG = 1009


class LineUser(Protocol):
    async def next_to_send(self) -> str: ...

    def on_message(self, message: bytes) -> None:
        """An A2AError ends the line."""

    def on_sign_of_life(self) -> None: ...


@final
class Line(trio.abc.Stream):
    """To the library it is the underlying stream, so that it sees every byte first."""

    def __init__(self, endpoint: Endpoint, user: LineUser) -> None:
        self._endpoint, self._limits, self._user = endpoint, endpoint.limits, user
        self._ping_interval = self._limits.stream_idle_timeout / _PINGS_PER_TIMEOUT
        # A message is held to its own limit once it is whole, since only then is its call known.
        limits = {
            n: getattr(self._limits, n) for n in ("max_task_bytes", "max_response_bytes", "max_event_bytes")
        }
        self._ceiling = max(limits.items(), key=lambda limit: limit[1])
        # Shielded, since a cancelled send still needs the line to cancel its task. `stop` ends it.
        self._scope = trio.CancelScope(shield=True)
        self._stream: trio.abc.Stream | None = None
        self._connection: WebSocketConnection | None = None
        self._undelivered = 0  # bytes read since the last whole message
        self._next_sign = 0.0
        self._failure: A2AError | None = None  # the first, since others follow from it

    async def run(self, on_open: Callable[[], object]) -> A2AError:
        """Returns what ended it."""
        address = self._endpoint.address
        try:
            with self._scope, without_lone_groups():
                self._stream = await self._endpoint.dialer.open(address, proxy_for(address))
                self._scope.relative_deadline = self._limits.connect_timeout
                await self._converse(on_open)
        except Exception as error:  # the library lets out whatever a peer provokes in its parsers
            self._failure = self._failure or self._explained(error)
        finally:
            if self._stream is not None:
                await trio.aclose_forcefully(self._stream)
        failure = self._failure or self._timed_out()
        if self._connection is None and isinstance(failure, ConnectionFailed):
            failure.may_have_run = False
        return failure

    async def say_goodbye(self) -> None:
        if self._connection is not None:
            await self._connection.aclose()

    def stop(self, failure: A2AError | None = None) -> None:
        self._failure = self._failure or failure or broken(self._endpoint.address)
        self._scope.cancel()

    async def _converse(self, on_open: Callable[[], object]) -> None:
        address = self._endpoint.address
        async with trio.open_nursery() as nursery:
            connection = self._connection = await wrap_client_stream(
                nursery,
                self,  # type: ignore[arg-type]  # any stream does
                address.authority,
                address.target,
                subprotocols=[SUBPROTOCOL],
                extra_headers=[(n.encode(), v.encode()) for n, v in revealed(self._endpoint.headers)],
                message_queue_size=_QUEUED_MESSAGES,
                # Never reached. The library counts characters, and misses empty fragments.
                max_message_size=self._ceiling[1] + 2 * _FRAMING_ALLOWANCE,
            )
            self._scope.relative_deadline = self._limits.stream_idle_timeout
            nursery.start_soon(self._write_forever, connection)
            nursery.start_soon(self._ping_forever, connection)
            on_open()
            while isinstance(text := await connection.get_message(), str):
                self._undelivered = 0
                self._user.on_message(text.encode())
            raise invalid_response("The agent sent a binary frame, which A2A does not use.")

    async def _write_forever(self, connection: WebSocketConnection) -> None:
        """The only writer of messages, so that a cancelled call cannot leave half a frame."""
        with suppress(ConnectionClosed):
            while True:
                await connection.send_message(await self._user.next_to_send())

    async def _ping_forever(self, connection: WebSocketConnection) -> None:
        with suppress(ConnectionClosed):
            while True:
                await trio.sleep(self._ping_interval)
                await connection.ping()

    def _explained(self, error: BaseException) -> A2AError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, A2AError):
            return error
        if isinstance(error, ConnectionRejected) and error.status_code >= 300:
            return rejection(error.status_code, dict(error.headers), error.body or b"")
        if not isinstance(error, ConnectionClosed):
            return invalid_response("The agent's reply is not WebSocket.")
        failure: A2AError = broken(self._endpoint.address)
        if error.reason is not None:
            if error.reason.code == _TOO_BIG:
                failure = RequestTooLarge("The agent refused the request as too large. See remote_message.")
            failure.remote_message = error.reason.reason or ""
        return failure

    def _timed_out(self) -> A2AError:
        limits, origin = self._limits, self._endpoint.address.origin
        if self._connection is None:
            return TimedOut.of(
                f"There was no WebSocket at {origin}", "connect_timeout", limits.connect_timeout
            )
        return silent_stream(limits)

    # As a stream. The library would wait for ever on a handshake that fails, so that is raised from here.

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        assert self._stream is not None
        try:
            data = await self._stream.receive_some(READ_SIZE)
        except BREAKS as error:
            if self._connection is None:
                raise broken(self._endpoint.address, error) from None
            return b""
        self._undelivered += len(data)
        if self._connection is None:
            if not data:
                raise broken(self._endpoint.address)
            if self._undelivered > (most := self._limits.max_response_bytes) + READ_SIZE:
                raise reply_too_large(most)
            return data
        if self._undelivered > self._ceiling[1] + _FRAMING_ALLOWANCE:
            self.stop(LimitExceeded.of("A message from the agent", *self._ceiling))
        now = trio.current_time()
        self._scope.deadline = now + self._limits.stream_idle_timeout
        if now >= self._next_sign:
            self._next_sign = now + self._ping_interval / 2
            self._user.on_sign_of_life()
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        assert self._stream is not None
        with suppress(*BREAKS):  # the reader finds out too, and may first read why
            await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        if self._connection is None:
            raise invalid_response("The agent's reply is not WebSocket.")
