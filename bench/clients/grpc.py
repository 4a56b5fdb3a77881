"""gRPC as a dialect, through a2a-sdk's generated classes. The server's card says where to call."""

import asyncio
import contextlib
from typing import Any, TypeVar

import grpc
import msgspec
from a2a.types import a2a_pb2
from google.protobuf import json_format, message_factory

from bench.clients.http import Pool
from bench.clients.jsonrpc import Params, Stream
from bench.harness.answers import BenchError

T = TypeVar("T")

_SERVICE = a2a_pb2.DESCRIPTOR.services_by_name["A2AService"]


class Grpc:
    """All calls share one connection."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._channel: asyncio.Future[grpc.aio.Channel] | None = None

    async def call(self, operation: str, params: Params, answer: type[T]) -> T:
        self._channel = self._channel or asyncio.ensure_future(self._open())
        method = _SERVICE.methods_by_name[operation]
        request = json_format.ParseDict(dict(params), message_factory.GetMessageClass(method.input_type)())
        invoke: Any = (await self._channel).unary_unary(f"/{_SERVICE.full_name}/{operation}")
        try:
            payload = await invoke(request.SerializeToString(), metadata=(("a2a-version", "1.0"),))
        except grpc.aio.AioRpcError as error:
            raise BenchError(f"{operation} failed: {error.details()}") from None
        response = message_factory.GetMessageClass(method.output_type).FromString(payload)
        return msgspec.convert(json_format.MessageToDict(response), answer)

    async def stream(self, operation: str, params: Params) -> Stream:
        raise BenchError("this dialect makes plain calls only")

    async def _open(self) -> grpc.aio.Channel:
        with contextlib.closing(Pool(self._port)) as pool:
            response = await pool.request(b"GET", b"/.well-known/agent-card.json")
            await response.ended.wait()
        interfaces = msgspec.json.decode(response.body)["supportedInterfaces"]
        address = next(each["url"] for each in interfaces if each["protocolBinding"] == "GRPC")
        return grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def close(self) -> None:
        self._channel = None  # a channel closes when it is dropped
