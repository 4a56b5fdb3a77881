"""A connected socket that is tried first and waited for only when it is not ready."""

import socket
import sys
from collections.abc import Mapping
from typing import Any

import trio

READ_SIZE = 64 * 1024


class Wire:
    __slots__ = ("_read_ahead", "_socket", "certificate", "peer", "unsent")

    scheme = "http"

    def __init__(self, connected: socket.socket, peer: str) -> None:
        self._socket = connected
        self.peer = sys.intern(peer)  # behind a proxy, thousands of connections have the same one
        self.certificate: Mapping[str, Any] | None = None
        self.unsent: memoryview | None = None
        self._read_ahead = b""

    async def establish(self) -> None:
        """Comes before any other use."""

    async def receive(self) -> bytes:
        """Some bytes, or none once the peer has closed. Always a checkpoint, which keeps connections fair."""
        if self._read_ahead:
            await trio.lowlevel.checkpoint()
            data, self._read_ahead = self._read_ahead, b""
            return data
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                return self._socket.recv(READ_SIZE)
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
        """The end may lie behind other bytes, such as the farewell of TLS. Those are kept for `receive`."""
        try:
            while len(self._read_ahead) < READ_SIZE:
                if not (data := self._socket.recv(READ_SIZE)):
                    return True
                self._read_ahead += data
        except BlockingIOError:
            pass
        except OSError:
            return True
        return False

    def end_writing(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        trio.lowlevel.notify_closing(self._socket)
        self._socket.close()
