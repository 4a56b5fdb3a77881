"""A connected socket that is tried first and waited for only when it is not ready."""

import socket

import trio

_READ_SIZE = 64 * 1024


class Wire:
    __slots__ = ("_socket", "peer", "unsent")

    scheme = "http"

    def __init__(self, connected: socket.socket, peer: str) -> None:
        self._socket = connected
        self.peer = peer
        self.unsent: memoryview | None = None

    async def receive(self) -> bytes:
        """Some bytes, or none once the peer has closed. Always a checkpoint, which keeps connections fair."""
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                return self._socket.recv(_READ_SIZE)
            except BlockingIOError:
                continue

    def write(self, data: bytes) -> bool:
        """Send what fits now and keep the rest for `push`. Returns whether it all fitted."""
        if self.unsent is not None:
            self.unsent = memoryview(b"".join((self.unsent, data)))
            return False
        try:
            sent = self._socket.send(data)
        except BlockingIOError:
            sent = 0
        if sent == len(data):
            return True
        self.unsent = memoryview(data)[sent:]
        return False

    def push(self) -> bool:
        """Send more of what is unsent. Returns whether any of it went."""
        if self.unsent is None:
            return False
        try:
            self.unsent = self.unsent[self._socket.send(self.unsent) :] or None
        except BlockingIOError:
            return False
        return True

    async def wait_writable(self) -> None:
        await trio.lowlevel.wait_writable(self._socket)

    def has_hung_up(self) -> bool:
        try:
            return not self._socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError:
            return True

    def end_writing(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        trio.lowlevel.notify_closing(self._socket)
        self._socket.close()
