"""What the two callers of bench.abuse do. Every abuse has a fixed size, and all of it stays on loopback."""

import asyncio
import contextlib
import re
import socket
import struct
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from bench.clients.http import HOST
from bench.harness.answers import COMPLETED

MB = 1_000_000
_AT_ONCE = {"returnImmediately": True}
_ABUSERS_ADDRESS = "127.0.0.2"
_BIND_ADDRESS_NO_PORT = 24  # Linux's option; without it, each bind searches all the ports that are in use
_HANDSHAKE = (
    "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)
_NEIGHBOURS_INTERVAL = 0.05
_NEIGHBOURS_PATIENCE = 10

_Line = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def _rpc(method: str, params: object, call_id: int = 1) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", "id": call_id, "method": method, "params": params})


def _send(text: str, configuration: object = None, **fields: object) -> bytes:
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}], **fields}
    return _rpc("SendMessage", {"message": message, "configuration": configuration or {}})


def _head(token: str, size: int, start: str = "POST /", more: str = "") -> bytes:
    return (
        f"{start} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {token}\r\nA2A-Version: 1.0\r\n"
        f"Content-Type: application/json\r\nContent-Length: {size}\r\n{more}\r\n"
    ).encode()


async def _answer(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    size = re.search(rb"content-length: (\d+)", head)
    return int(head[9:12]), await reader.readexactly(int(size[1]) if size else 0)


class Abuser:
    def __init__(self, port: int, token: str) -> None:
        self._port, self._token = port, token
        self.statuses: Counter[str] = Counter()
        self.stack = contextlib.ExitStack()

    def close(self) -> None:
        self.stack.close()

    async def connect(self) -> socket.socket:
        """A socket that nothing reads."""
        line = self.stack.enter_context(socket.socket())
        line.setblocking(False)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        line.setsockopt(socket.IPPROTO_IP, _BIND_ADDRESS_NO_PORT, 1)
        line.bind((_ABUSERS_ADDRESS, 0))
        await asyncio.get_running_loop().sock_connect(line, (HOST, self._port))
        return line

    async def unread(self, bodies: Iterable[bytes], missing: int = 0) -> None:
        """Each on a connection of its own, and without its last `missing` bytes."""
        for body in bodies:
            with contextlib.suppress(ConnectionError):
                line, send = await self.connect(), asyncio.get_running_loop().sock_sendall
                await send(line, _head(self._token, len(body) + missing))
                await send(line, body)

    async def unread_on_websocket(self, bodies: Iterable[bytes]) -> None:
        frames = [struct.pack("!BBI", 0x81, 0x80 | len(body), 0) + body for body in bodies]
        data = _head(self._token, 0, "GET /ws", _HANDSHAKE) + b"".join(frames)
        await asyncio.get_running_loop().sock_sendall(await self.connect(), data)

    async def call(self, bodies: Iterable[bytes], connections: int = 1) -> list[str]:
        """Reads every answer. Returns the ids of the tasks."""
        ids, waiting = [], iter(bodies)

        async def keep_calling() -> None:
            line: _Line | None = None
            for body in waiting:
                try:
                    if line is None:
                        line = await asyncio.open_connection(
                            HOST, self._port, local_addr=(_ABUSERS_ADDRESS, 0)
                        )
                        self.stack.callback(line[1].transport.abort)
                    line[1].writelines((_head(self._token, len(body)), body))
                    status, answer = await _answer(line[0])
                except (OSError, EOFError, RuntimeError):
                    self.statuses["closed"] += 1
                    line = None
                    continue
                self.statuses["refused" if status == 200 and b'"error"' in answer[:60] else str(status)] += 1
                if found := re.search(rb'"task":{"id":"([^"]+)', answer[:100]):
                    ids.append(found[1].decode())
                if status != 200 and len(body) > MB:  # The server closes after refusing an upload.
                    line[1].transport.abort()
                    line = None

        await asyncio.gather(*[keep_calling() for _ in range(connections)])
        return ids

    async def large_tasks(self, count: int) -> list[str]:
        return await self.call([_send("large 60")] * count)


async def _gets_on_websocket(abuser: Abuser) -> None:
    [task] = await abuser.large_tasks(1)
    for _ in range(2):
        await abuser.unread_on_websocket(_rpc("GetTask", {"id": task}, n) for n in range(1000))


def _unread(method: str, calls: int, tasks: int = 1, **params: object) -> Callable[[Abuser], Awaitable[None]]:
    async def run(abuser: Abuser) -> None:
        bodies = [_rpc(method, params or {"id": task}) for task in await abuser.large_tasks(tasks)]
        await abuser.unread(bodies * (calls // tasks))

    return run


async def _queued_sends(abuser: Abuser) -> None:
    await abuser.call([_send("sleep 600000", _AT_ONCE, contextId="slow")])
    large = _send("quit " + "x" * 15 * MB, {**_AT_ONCE, "historyLength": 0}, contextId="slow")
    await abuser.call([large] * 1670, 32)


async def _parked_answers(abuser: Abuser) -> None:
    parked = await abuser.call([_send("ask")] * 2000, 16)
    start, end = _send("ask " + "x" * 15 * MB, {"historyLength": 0}, taskId="@").split(b"@")
    await abuser.call((task.encode().join((start, end)) for task in parked), 4)


async def _dribbled_uploads(abuser: Abuser) -> None:
    await abuser.unread([b" " * 10 * MB] * 530, missing=MB)


async def _idle_connections(abuser: Abuser) -> None:
    for _ in range(19_500):
        await abuser.connect()


async def _hanging_webhooks(abuser: Abuser) -> None:
    """The kernel accepts a few connections for each of these listeners, and nothing ever answers."""
    hosts = [abuser.stack.enter_context(socket.create_server((f"127.0.1.{n + 1}", 0))) for n in range(64)]
    urls = ["http://{}:{}/".format(*host.getsockname()) for host in hosts]
    await abuser.call([_send("quit", {"taskPushNotificationConfig": {"url": url}}) for url in urls] * 625, 32)


def _repeated(
    body: Callable[[], bytes], times: int, connections: int
) -> Callable[[Abuser], Awaitable[object]]:
    return lambda abuser: abuser.call([body()] * times, connections)


class Abuse(NamedTuple):
    run: Callable[[Abuser], Awaitable[object]]
    agent: str = "agent"
    store: str = ""  # in place of the one that was chosen
    has_webhook: bool = False  # the second caller's time then runs until its own webhook is called


ABUSES = {
    "get-websocket": Abuse(_gets_on_websocket),
    "get-http": Abuse(_unread("GetTask", 5000)),
    "get-many": Abuse(_unread("GetTask", 5000, tasks=10)),
    "list": Abuse(_unread("ListTasks", 5000, includeArtifacts=True)),
    "subscribe": Abuse(_unread("SubscribeToTask", 1000)),
    "subscribe-many": Abuse(_unread("SubscribeToTask", 1000, tasks=10)),
    "queued-sends": Abuse(_queued_sends),
    "parked-answers": Abuse(_parked_answers, store="memory"),
    "many-parts": Abuse(_repeated(lambda: _send("", parts=[{"text": ""}] * MB), 10, 10)),
    "many-values": Abuse(
        _repeated(lambda: _send("", parts=[{"text": "quit"}, {"data": [[0]] * 499_000}]), 10, 10)
    ),
    "sleeping-turns": Abuse(_repeated(lambda: _send("sleep 600000", _AT_ONCE), 100_000, 64)),
    "blocking-turns": Abuse(_repeated(lambda: _send("block 600000", _AT_ONCE), 2600, 16), agent="blocking"),
    "uploads": Abuse(_dribbled_uploads),
    "connections": Abuse(_idle_connections),
    "webhooks": Abuse(_hanging_webhooks, has_webhook=True),
    "memories": Abuse(_repeated(lambda: _send("remember 50", _AT_ONCE), 640, 4)),
    "memories-at-once": Abuse(_repeated(lambda: _send("remember 50 2", _AT_ONCE), 640, 16)),
}


def neighbour(port: int, token: str, has_webhook: bool, stop: Path) -> tuple[list[float], list[str]]:
    """The time of each call from when it was due, and the errors. It calls until `stop` exists."""
    return asyncio.run(_neighbour(port, token, has_webhook, stop))


async def _neighbour(port: int, token: str, has_webhook: bool, stop: Path) -> tuple[list[float], list[str]]:
    errors: list[str] = []
    heard: dict[bytes, asyncio.Event] = {}

    async def webhook(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                size: Any = re.search(rb"(?i)content-length: (\d+)", head)
                await reader.readexactly(int(size[1]))
                writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
                heard[head.split()[1]].set()

    async def call(number: int, due: float) -> float:
        called = heard[b"/%d" % number] = asyncio.Event()
        hook = {"taskPushNotificationConfig": {"url": f"{url}/{number}"}}
        # Every tenth is large enough to count as an upload, and as bytes in flight.
        body = _send("echo " + "x" * (10 if number % 10 else 200_000), hook if has_webhook else None)
        try:
            async with asyncio.timeout(_NEIGHBOURS_PATIENCE):
                reader, writer = await asyncio.open_connection(HOST, port)
                with contextlib.closing(writer):
                    writer.write(_head(token, len(body)) + body)
                    status, answer = await _answer(reader)
                if COMPLETED.encode() not in answer:
                    errors.append(f"{status} {answer[:200]!r}")
                elif has_webhook:
                    await called.wait()
        except (OSError, EOFError) as error:
            errors.append(repr(error))
        return time.monotonic() - due

    receiver = await asyncio.start_server(webhook, HOST, 0)
    url = f"http://{HOST}:{receiver.sockets[0].getsockname()[1]}"
    calls: list[asyncio.Task[float]] = []
    due = time.monotonic()
    with contextlib.closing(receiver):
        while not (calls and stop.exists()):
            calls.append(asyncio.create_task(call(len(calls), due)))
            due += _NEIGHBOURS_INTERVAL
            await asyncio.sleep(due - time.monotonic())
        return await asyncio.gather(*calls), errors
