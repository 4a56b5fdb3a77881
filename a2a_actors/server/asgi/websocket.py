"""Carries a line of text messages on an ASGI WebSocket. Frames and pings are the ASGI server's affair.

The `Line` and its counts belong to trio; the outbox belongs to the host's loop. They meet only by posting.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any, TypeAlias, final

from ...actors.actor import Promise
from ...portal import Portal, ThreadChannel
from ...portal.asyncio_loop import AsyncioPortal
from ...protocol.websocket import SUBPROTOCOL
from ..bindings.websocket import FULL, GOING_AWAY, NOT_TEXT, OVERFULL, too_big
from ..http.messages import LineUser, Upgrade, encoded_headers
from ..load import Load

Receive: TypeAlias = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send: TypeAlias = Callable[[dict[str, Any]], Awaitable[None]]


@final
class AsgiLine:
    def __init__(self, portal: Portal, load: Load, send: Send) -> None:
        self._trio, self._host = portal, AsyncioPortal(asyncio.get_running_loop())
        self._load, self._supervisor, self._send = load, load.supervisor, send
        self._incoming: ThreadChannel[bytes] = ThreadChannel(4)
        # Lists of messages, or the code and reason to close with. `_backlog` bounds it.
        self._outbox: asyncio.Queue[list[bytes] | tuple[int, str]] = asyncio.Queue()
        self._backlog = 0
        self._is_closed = False
        self._has_drained: Promise[None] = Promise()
        self._user: LineUser

    # On the host's loop.

    async def run(self, upgrade: Upgrade, subprotocols: Iterable[str], receive: Receive) -> None:
        subprotocol = SUBPROTOCOL if SUBPROTOCOL in subprotocols else None
        headers = encoded_headers(upgrade.headers)
        await self._send({"type": "websocket.accept", "subprotocol": subprotocol, "headers": headers})
        job = self._trio.start(self._converse, upgrade)
        job.done.add_callback(lambda: self.close(GOING_AWAY, ""))
        tasks = [asyncio.create_task(self._read(receive)), asyncio.create_task(self._write())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            job.cancel()
            for task in tasks:
                task.cancel()

    def cut(self, error: Exception) -> None:
        self._outbox.put_nowait((GOING_AWAY, str(error)))

    async def _read(self, receive: Receive) -> None:
        while (event := await receive())["type"] == "websocket.receive":
            await self._pass_on(event.get("text"))
            del event  # not to be held while the line is quiet

    async def _pass_on(self, text: str | None) -> None:
        if text is None:
            self._outbox.put_nowait(NOT_TEXT)
        elif len(message := text.encode()) > (most := self._supervisor.limits.max_request_size):
            self._outbox.put_nowait(too_big(most))
        else:
            await self._incoming.put(message, fills=len(message) > FULL)

    async def _write(self) -> None:
        while isinstance(mail := await self._outbox.get(), list):
            for message in mail:
                await self._send({"type": "websocket.send", "text": message.decode()})
            self._trio.post(self._on_sent, sum(map(len, mail)))
            del mail, message
        await self._send({"type": "websocket.close", "code": mail[0], "reason": mail[1]})

    # On trio.

    async def _converse(self, upgrade: Upgrade) -> None:
        self._user = upgrade.start(self)
        self._load.connections += 1
        try:
            async for message in self._incoming:
                if self._supervisor.has_stopped:
                    return
                self._user.receive(message)
                del message
                while self._backlog > OVERFULL:
                    self._has_drained = Promise()
                    await self._has_drained.wait()
        finally:
            self._is_closed = True
            self._load.connections -= 1
            self._load.requests_in_flight -= bool(self._backlog)
            self._user.close()

    @property
    def has_room(self) -> bool:
        return self._backlog < FULL and not self._is_closed

    def send(self, messages: Iterable[bytes]) -> None:
        if not self._is_closed and (mail := list(messages)):
            self._load.requests_in_flight += not self._backlog
            self._backlog += sum(map(len, mail))
            self._host.post(self._outbox.put_nowait, mail)

    def close(self, code: int, reason: str) -> None:
        self._host.post(self._outbox.put_nowait, (code, reason))

    def _on_sent(self, size: int) -> None:
        if not self._is_closed:
            self._backlog -= size
            self._load.requests_in_flight -= not self._backlog
            self._has_drained.give(None)
            self._user.drained()
