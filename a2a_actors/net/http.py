"""HTTP/1.1 to one origin, on h11.

Taking and returning a connection costs the same however many are in use. Cancelling a read loses nothing.
No time limit is set here, and nothing is logged.
"""

import socket
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TypeAlias, final

import h11
import trio

from ..client.config import Secret
from ..client.errors import invalid_response, reply_too_large, used_after_close
from .connect import BREAKS, Dialer, broken, proxy_for
from .url import Url

Headers: TypeAlias = Iterable[tuple[str, str | Secret]]

READ_SIZE = 64 * 1024
# Under the 5 s after which uvicorn and Node close an idle connection, so that no request races that.
_KEEP_ALIVE = 4
_MOST_IDLE = 256


def revealed(headers: Headers) -> list[tuple[str, str]]:
    """Keep the result out of local variables that a traceback could show."""
    return [(name, (value if isinstance(value, str) else value.reveal()).strip()) for name, value in headers]


@final
class _Connection:
    """Plain TCP goes straight to the socket, which saves a failed read and two steps for each event."""

    __slots__ = ("_socket", "_tls", "idle_since", "parser")

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._tls = stream if isinstance(stream, trio.SSLStream) else None
        while isinstance(stream, trio.SSLStream):
            stream = stream.transport_stream
        assert isinstance(stream, trio.SocketStream)
        self._socket: socket.socket | trio.socket.SocketType = stream.socket
        if self._tls is None:
            self._socket = socket.socket(fileno=stream.socket.detach())
            self._socket.setblocking(False)
        self.parser = h11.Connection(h11.CLIENT)
        self.idle_since = 0.0

    async def send(self, data: memoryview) -> None:
        if self._tls is not None:
            return await self._tls.send_all(data)
        assert isinstance(self._socket, socket.socket)
        while data:
            try:
                data = data[self._socket.send(data) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._socket)
        return None

    async def receive(self) -> bytes | bytearray:
        if self._tls is not None:
            return await self._tls.receive_some(READ_SIZE)
        assert isinstance(self._socket, socket.socket)
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                return self._socket.recv(READ_SIZE)
            except BlockingIOError:
                continue

    def is_quiet(self) -> bool:
        """An idle connection has something to read only if its peer has closed it."""
        if not isinstance(self._socket, socket.socket):
            return not self._socket.is_readable()
        try:
            self._socket.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        if isinstance(self._socket, socket.socket) and self._socket.fileno() != -1:
            trio.lowlevel.notify_closing(self._socket)
        self._socket.close()


@final
class HttpClient:
    def __init__(self, address: Url, dialer: Dialer) -> None:
        self.address = address
        self._dialer = dialer
        self._proxy = proxy_for(address)
        self._headers: Headers = (("host", address.authority),)
        self._target_prefix = ""
        if self._proxy is not None and not address.is_encrypted:
            self._headers = (*self._headers, *self._proxy.headers)
            self._target_prefix = address.origin
        self._idle: deque[_Connection] = deque()
        self._busy: set[_Connection] = set()
        self._is_closed = False

    async def start(self, method: str, address: Url, headers: Headers, body: bytes = b"") -> "Response":
        """Write a request to a target of this origin. Close the response in the end."""
        await trio.lowlevel.checkpoint_if_cancelled()
        connection = self._take_idle() or _Connection(
            await self._dialer.open(self.address, self._proxy, tunnel=not self._target_prefix)
        )
        self._busy.add(connection)
        try:
            if self._is_closed:
                raise used_after_close()
            request = self._encoded(connection.parser, method, address, headers, body)
            with suppress(*BREAKS):  # a server may refuse a request, and say why, before it has all of it
                await connection.send(request)
        except BaseException:
            self.release(connection)
            raise
        return Response(self, connection)

    def _encoded(
        self, parser: h11.Connection, method: str, address: Url, headers: Headers, body: bytes
    ) -> memoryview:
        """A view, so that a traceback with local variables shows no credentials."""
        fields = revealed((*self._headers, *headers))
        if body or method == "POST":
            fields.append(("content-length", str(len(body))))
        head = h11.Request(method=method, target=self._target_prefix + address.target, headers=fields)
        return memoryview(parser.send(head) + parser.send(h11.Data(body)) + parser.send(h11.EndOfMessage()))

    def _take_idle(self) -> _Connection | None:
        idle, oldest = self._idle, trio.current_time() - _KEEP_ALIVE
        while idle and idle[0].idle_since < oldest:
            idle.popleft().close()
        while idle:
            if (connection := idle.pop()).is_quiet():
                return connection
            connection.close()
        return None

    def release(self, connection: _Connection) -> None:
        self._busy.discard(connection)
        parser = connection.parser
        is_clean = parser.our_state is parser.their_state is h11.DONE and parser.trailing_data == (b"", False)
        if is_clean and not self._is_closed and len(self._idle) < _MOST_IDLE:
            parser.start_next_cycle()
            connection.idle_since = trio.current_time()
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        self._is_closed = True
        for connection in (*self._idle, *self._busy):
            connection.close()
        self._idle.clear()


@final
class Response:
    __slots__ = (
        "_client",
        "_connection",
        "_has_ended",
        "_inflater",
        "_unread",
        "_whole",
        "headers",
        "status",
    )

    def __init__(self, client: HttpClient, connection: _Connection) -> None:
        self._client = client
        self._connection: _Connection | None = connection
        self._inflater: zlib._Decompress | None = None
        self._unread = b""
        self._whole = bytearray()
        self._has_ended = False
        self.status = 0
        self.headers: Mapping[bytes, bytes] = {}

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    async def read_head(self) -> None:
        while not self.status:
            await self._receive()

    async def read_some(self) -> bytes | None:
        """Perhaps some of the body, decompressed, or None at its end."""
        if not self._unread:
            if self._has_ended:
                return None
            await self._receive()
        if self._inflater is None:
            data, self._unread = self._unread, b""
            return data
        await trio.lowlevel.checkpoint()
        try:
            data = self._inflater.decompress(self._unread, READ_SIZE)
        except zlib.error:
            raise invalid_response("The agent's reply is not the gzip that it claims to be.") from None
        self._unread = b"" if self._inflater.eof else self._inflater.unconsumed_tail
        if self._inflater.eof:
            self._inflater = None
        elif not self._unread:
            data += self._inflater.decompress(b"")  # output held back at the bound
        return data

    async def read_all(self, max_response_bytes: int) -> bytes:
        await self.read_head()
        announced = int(self.headers.get(b"content-length", 0))
        while max(announced, len(self._whole)) <= max_response_bytes:
            if (data := await self.read_some()) is None:
                return bytes(self._whole)
            self._whole += data
        raise reply_too_large(max_response_bytes)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            self._client.release(connection)

    async def _receive(self) -> None:
        """One read, and all that it completes."""
        if self._connection is None:
            raise broken(self._client.address)
        parser = self._connection.parser
        try:
            received = await self._connection.receive()
        except BREAKS as error:
            raise broken(self._client.address, error) from None
        parser.receive_data(received)  # type: ignore[arg-type]  # it takes a bytearray too
        pieces = []
        try:
            while (event := parser.next_event()) is not h11.NEED_DATA:
                if type(event) is h11.Data:
                    pieces.append(event.data)
                elif type(event) is h11.Response:
                    self._begin(event)
                elif type(event) is not h11.InformationalResponse:
                    self._has_ended = True
                    self.close()
                    break
        except h11.RemoteProtocolError as error:
            if not received:
                raise broken(self._client.address) from None
            raise invalid_response("The agent's reply is not valid HTTP.", error) from None
        self._unread = b"".join(pieces)

    def _begin(self, head: h11.Response) -> None:
        self.status = head.status_code
        self.headers = {name.lower(): value for name, value in head.headers.raw_items()}
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        if encoding == b"gzip":
            self._inflater = zlib.decompressobj(wbits=31)
        elif encoding != b"identity":
            raise invalid_response("The agent's reply has an encoding that was not asked for.", encoding)
