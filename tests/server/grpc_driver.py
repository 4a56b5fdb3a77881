"""The driver for gRPC. It uses a2a-sdk's generated classes, so it shares nothing with the server."""

import ssl
from contextlib import asynccontextmanager

import grpc
import trio
from a2a.types import a2a_pb2
from google.protobuf import json_format, message_factory
from google.rpc import error_details_pb2, status_pb2

from a2a_actors.portal.asyncio_loop import shared_asyncio_portal
from tests.server.drivers import Events, Refused
from tests.server.raw import PATIENCE, fetch, request

SERVICE = a2a_pb2.DESCRIPTOR.services_by_name["A2AService"]


async def grpc_address(url, tls=None):
    prefix = "/".join(["", *url.split("/")[3:]])
    asking = request(method="GET", path=f"{prefix}/.well-known/agent-card.json")
    interfaces = (await fetch(url, asking, tls=tls)).json["supportedInterfaces"]
    (address,) = [each["url"] for each in interfaces if each["protocolBinding"] == "GRPC"]
    return address


def refusal(error):
    trailers = dict(list(error.trailing_metadata()))
    if "grpc-status-details-bin" not in trailers:
        return error
    status, info = (
        status_pb2.Status.FromString(trailers["grpc-status-details-bin"]),
        error_details_pb2.ErrorInfo(),
    )
    assert status.details[0].Unpack(info)
    assert (status.code, status.message) == (error.code().value[0], error.details())
    details = [json_format.MessageToDict(info)]
    refused = Refused(
        {"code": error.code().name, "message": status.message, "details": details}, None, trailers
    )
    refused.metadata = dict(info.metadata)
    return refused


class Grpc:
    def __init__(self, portal, channel, headers):
        self._portal, self._channel, self._headers = portal, channel, {"A2A-Version": "1.0", **headers}

    @classmethod
    @asynccontextmanager
    async def open(cls, url, headers=None, tls=None, address=None):
        """`tls` is a PemContext."""
        # Without probing, a reader that pauses takes in little.
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.max_receive_message_length", -1),
            ("grpc.http2.bdp_probe", 0),
        ]
        # The card may name a public host.
        address = address or "127.0.0.1:" + (await grpc_address(url, tls)).rpartition(":")[2]

        def dial():
            if tls is None:
                return grpc.aio.insecure_channel(address, options)
            trusted = "".join(map(ssl.DER_cert_to_PEM_cert, tls.get_ca_certs(True))).encode()
            credentials = grpc.ssl_channel_credentials(trusted, tls.key or None, tls.chain or None)
            return grpc.aio.secure_channel(address.replace("127.0.0.1", "localhost"), credentials, options)

        portal = await shared_asyncio_portal()
        async with portal.enter(dial) as channel:
            yield cls(portal, channel, headers or {})

    async def call(self, method, params, headers=None):
        call = await self.start(method, params, headers)
        return self._document(method, await self.wait(lambda: call))

    @asynccontextmanager
    async def stream(self, method, params, headers=None):
        async def receive():
            nonlocal number
            payload = first.pop() if first else await self.wait(call.read)
            number += 1
            return None if payload is grpc.aio.EOF else (str(number - 1), self._document(method, payload))

        call = await self.start(method, params, headers)
        try:
            first = [await self.wait(call.read)]
            number = int((await self.wait(call.initial_metadata))["first-event-id"])
            yield Events(receive)
        finally:
            self._portal.post(call.cancel)

    async def start(self, method, params, headers=None):
        """`params` is JSON, the bytes to send, or an async iterator of those."""
        described = SERVICE.methods_by_name[method]
        if isinstance(params, dict):
            empty = message_factory.GetMessageClass(described.input_type)()
            params = json_format.ParseDict(params, empty, True, max_recursion_depth=900).SerializeToString()
        sent = "unary" if isinstance(params, bytes) else "stream"
        shape = f"{sent}_stream" if described.server_streaming else f"{sent}_unary"
        metadata = [
            (name.lower(), value) for name, value in (self._headers | (headers or {})).items() if value
        ]

        async def start():
            return getattr(self._channel, shape)(f"/{SERVICE.full_name}/{method}")(params, metadata=metadata)

        return await self._portal.run(start)

    async def wait(self, function):
        try:
            with trio.fail_after(PATIENCE):
                return await self._portal.run(function)
        except grpc.aio.AioRpcError as error:
            raise refusal(error) from None

    def _document(self, method, payload):
        kind = message_factory.GetMessageClass(SERVICE.methods_by_name[method].output_type)
        document = json_format.MessageToDict(kind.FromString(payload))
        # Protobuf does not tell an empty field from an absent one.
        return (
            {"tasks": [], "nextPageToken": "", "totalSize": 0} | document
            if method == "ListTasks"
            else document
        )
