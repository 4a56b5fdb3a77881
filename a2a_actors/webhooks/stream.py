"""A connection as httpcore2 uses it, less its timeouts: the push actor's cancel scope bounds everything."""

from typing import Any

import trio
from httpcore2 import AsyncNetworkStream


class CorkedStream(AsyncNetworkStream):
    """Holds writes back until the reply is wanted, so that a request's head and body leave in one packet."""

    def __init__(self, plain: trio.SocketStream, stream: trio.abc.Stream) -> None:
        self._plain = plain
        self._stream = stream
        self._unsent: list[bytes] = []

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        self._unsent.append(buffer)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        if self._unsent:
            request, self._unsent = b"".join(self._unsent), []
            await self._stream.send_all(request)
        return bytes(await self._stream.receive_some(max_bytes))

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        self._plain.socket.close()

    def get_extra_info(self, info: str) -> Any:
        """httpcore2 asks only whether an idle connection is readable, and so closed by its peer."""
        return None
