"""One HTTP/1.1 connection to a webhook, on h11. It has no timeouts: the push actor's scope bounds it."""

import ssl
from contextlib import suppress

import h11
import trio

from .address_policy import Target
from .contract import PushRequest

_READ_SIZE = 16 * 1024
_LARGEST_REPLY = 64 * 1024
_BODY_WAIT = 0.1
_END = h11.EndOfMessage()


class Disconnected(Exception):
    """The peer closed the connection without a reply."""


class WebhookConnection:
    def __init__(self, plain: trio.SocketStream, stream: trio.abc.Stream) -> None:
        self._plain = plain
        self._stream = stream
        self._h11 = h11.Connection(h11.CLIENT, _LARGEST_REPLY)
        self.is_reusable = False
        self.idle_since = 0.0

    def close(self) -> None:
        self._plain.socket.close()

    async def post(self, target: Target, request: PushRequest) -> int:
        connection = self._h11
        self.is_reusable = False
        headers = [("Host", target.authority), ("Content-Length", str(len(request.body))), *request.headers]
        events = (
            h11.Request(method=b"POST", target=target.path, headers=headers),
            h11.Data(request.body),
            _END,
        )
        try:
            await self._stream.send_all(b"".join([connection.send(event) or b"" for event in events]))
        except trio.BrokenResourceError as error:
            # Our log names only the kind of an error, and a bad certificate is worth naming.
            raise (
                error.__cause__
                if isinstance(error.__cause__, ssl.SSLCertVerificationError)
                else Disconnected()
            ) from None
        return await self._read_reply()

    async def _read_reply(self) -> int:
        """The status is the answer. The body is read only so that the connection can be used again."""
        connection = self._h11
        status, room = 0, _LARGEST_REPLY
        try:
            with trio.CancelScope() as reading, suppress(trio.BrokenResourceError):
                while room > 0 and (data := await self._stream.receive_some(_READ_SIZE)):
                    room -= len(data)
                    connection.receive_data(bytes(data))
                    while (event := connection.next_event()) is not h11.NEED_DATA:
                        if type(event) is h11.Response:
                            status = event.status_code
                        elif type(event) is h11.EndOfMessage or event is h11.PAUSED:
                            self._prepare_for_reuse()
                            return status
                    if status:
                        reading.deadline = min(reading.deadline, trio.current_time() + _BODY_WAIT)
        except h11.RemoteProtocolError:
            if not status:
                raise
        if not status:
            raise Disconnected
        return status

    def _prepare_for_reuse(self) -> None:
        connection = self._h11
        if connection.our_state is connection.their_state is h11.DONE and not connection.trailing_data[0]:
            connection.start_next_cycle()
            self.is_reusable = True
            self.idle_since = trio.current_time()
