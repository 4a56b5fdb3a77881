"""The other bindings as dialects: REST, JSON-RPC of 0.3, and WebSocket. No code is shared with the server."""

import asyncio
import base64
import itertools
import os
import struct
from typing import Any, TypeVar

import msgspec

from bench.clients.http import HOST
from bench.clients.jsonrpc import JsonRpc, Params, Stream
from bench.harness.answers import BenchError, Event, expect

T = TypeVar("T")


class Rest(JsonRpc):
    def route(self, operation: str, params: Params, request_id: int) -> tuple[bytes, bytes, bytes]:
        if operation == "GetTask":
            return b"GET", f"/tasks/{params['id']}".encode(), b""
        if operation == "SubscribeToTask":
            return b"POST", f"/tasks/{params['id']}:subscribe".encode(), b""
        path = {"SendMessage": b"/message:send", "SendStreamingMessage": b"/message:stream"}[operation]
        return b"POST", path, msgspec.json.encode(params)

    def unwrap(self, document: bytes, request_id: int, answer: type[T]) -> T:
        return msgspec.json.decode(document, type=answer)


class JsonRpc03(JsonRpc):
    METHODS = {
        "SendMessage": "message/send",
        "SendStreamingMessage": "message/stream",
        "GetTask": "tasks/get",
        "SubscribeToTask": "tasks/resubscribe",
    }
    KINDS = {"task": "task", "status-update": "statusUpdate", "artifact-update": "artifactUpdate"}

    def __init__(self, port: int) -> None:
        super().__init__(port, {"A2A-Version": "0.3"})

    def route(self, operation: str, params: Params, request_id: int) -> tuple[bytes, bytes, bytes]:
        message: Any = params.get("message")
        if message:
            parts = [{"kind": "text", **part} for part in message["parts"]]
            params = {
                "message": {**message, "kind": "message", "role": "user", "parts": parts},
                "configuration": {"blocking": "configuration" not in params},
            }
        return super().route(self.METHODS[operation], params, request_id)

    def unwrap(self, document: bytes, request_id: int, answer: type[T]) -> T:
        result: dict[str, Any] = super().unwrap(document, request_id, dict)
        if status := result.get("status"):
            status["state"] = f"TASK_STATE_{status['state'].upper().replace('-', '_')}"
        return msgspec.convert({self.KINDS[result["kind"]]: result} if answer is Event else result, answer)


class _Addressed(msgspec.Struct, gc=False):
    id: int


class WebSocket(asyncio.Protocol):
    """All calls share one connection. Each is written by itself, as it is made."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._json_rpc = JsonRpc(port)
        self._ids = itertools.count(1)
        self._opening: asyncio.Future[None] | None = None
        self._transport: asyncio.Transport | None = None
        self._waiting: dict[int, asyncio.Future[bytes]] = {}
        self._buffer = b""

    async def call(self, operation: str, params: Params, answer: type[T]) -> T:
        if self._opening is None:
            self._opening = asyncio.ensure_future(self._open())
        await self._opening
        request_id = next(self._ids)
        body = self._json_rpc.route(operation, params, request_id)[2]
        mask = os.urandom(4)
        masked = int.from_bytes(body) ^ int.from_bytes((mask * len(body))[: len(body)])
        head = (
            bytes((0x81, 0x80 | len(body))) if len(body) < 126 else struct.pack("!BBH", 0x81, 0xFE, len(body))
        )
        reply = await self._exchange(request_id, head + mask + masked.to_bytes(len(body)))
        return self._json_rpc.unwrap(reply, request_id, answer)

    async def stream(self, operation: str, params: Params) -> Stream:
        raise BenchError("this dialect makes plain calls only")

    async def _open(self) -> None:
        self._transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: self, HOST, self._port
        )
        key = base64.b64encode(os.urandom(16)).decode()
        handshake = (
            f"GET /ws HTTP/1.1\r\nHost: {HOST}:{self._port}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            f"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}\r\n\r\n"
        )
        expect("the handshake", (await self._exchange(0, handshake.encode()))[:12], b"HTTP/1.1 101")

    def _exchange(self, request_id: int, data: bytes) -> "asyncio.Future[bytes]":
        assert self._transport is not None
        reply = self._waiting[request_id] = asyncio.get_running_loop().create_future()
        self._transport.write(data)
        return reply

    def data_received(self, data: bytes) -> None:
        buffer, at = self._buffer + data, 0
        if 0 in self._waiting:
            if b"\r\n\r\n" not in buffer:
                self._buffer = buffer
                return
            head, _, buffer = buffer.partition(b"\r\n\r\n")
            self._waiting.pop(0).set_result(head)
        while len(buffer) >= at + 2:
            start = at + {126: 4, 127: 10}.get(buffer[at + 1], 2)
            end = start + (int.from_bytes(buffer[at + 2 : start]) or buffer[at + 1])
            if len(buffer) < end:
                break
            if buffer[at] == 0x81:  # a trial is too short to owe a pong
                payload = buffer[start:end]
                self._waiting.pop(msgspec.json.decode(payload, type=_Addressed).id).set_result(payload)
            at = end
        self._buffer = buffer[at:]

    def connection_lost(self, exc: Exception | None) -> None:
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(BenchError("the WebSocket closed with calls in flight"))

    def close(self) -> None:
        if self._transport is not None:
            self._transport.abort()
