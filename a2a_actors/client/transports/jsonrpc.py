"""The JSON-RPC binding (A2A section 9), in version 1.0 and, by translation, in 0.3."""

from functools import cache
from typing import Any

import msgspec

from ...net.errors import invalid_response
from ...net.headers import Headers
from ...net.http import Response
from ...protocol import codec, v03
from ...protocol.card import AgentCard
from ...protocol.errors import InvalidAgentResponse, InvalidParams, UnsupportedOperation
from ...protocol.requests import Empty, Operation, SendMessageResponse
from ...protocol.types import Event, Task
from .base import Reply, converted, decoded, decoded_if_canonical, encoded
from .errors import http_error, not_a2a
from .http import HttpTransport, headers_of_0_3

# HTTP pairs a reply with its request, so every request can have the same id.
_REQUEST = b'{"jsonrpc":"2.0","id":1,"method":"%b","params":%b}'


@cache
def _envelope_of(kind: Any) -> type[Any]:
    """Typed, so that the envelope and its result are read in one pass."""
    result: Any = Any if kind in (Empty, object) else kind | None
    return msgspec.defstruct("Envelope", [("result", result, None), ("error", Any, None)])


def _read(operation: Operation, response: Response, payload: bytes, kind: type | None = None) -> Any:
    kind, status, headers = kind or operation.response_type, response.status, response.headers
    envelope: Any = decoded_if_canonical(payload, _envelope_of(kind))
    is_canonical = envelope is not None
    try:
        envelope = envelope if is_canonical else decoded(payload, _envelope_of(object))
    except InvalidAgentResponse:
        if status == 200:
            raise
        envelope = _envelope_of(kind)()
    if isinstance(error := envelope.error, dict):
        raise http_error(status, headers, error.get("message"), error.get("data"), error.get("code"))
    if status != 200:
        raise http_error(status, headers, payload.decode(errors="replace"))
    if error or (envelope.result is None and operation.response_type is not Empty):
        raise invalid_response("The agent's reply is not JSON-RPC: it has no result.", error or "")
    if kind is Empty:
        return Empty()
    return envelope.result if is_canonical else converted(envelope.result, kind)


def _read_v03(operation: Operation, response: Response, payload: bytes) -> Any:
    result = _read(operation, response, payload, object)
    try:
        # The tolerant reader takes tasks, events and cards of either version.
        is_read_as_is = operation.response_type in (Task, Event, SendMessageResponse, AgentCard)
        return converted(
            result if is_read_as_is else v03.result_up(operation, result), operation.response_type
        )
    except InvalidParams as error:
        raise not_a2a("The agent's reply", error) from None


class JsonRpcTransport(HttpTransport):
    async def start(self, operation: Operation, request: Any, headers: Headers) -> Reply:
        body = _REQUEST % (operation.method.encode(), encoded(request))
        return await self.request(operation, "POST", self.endpoint.url, headers, body, _read)


class JsonRpcV03Transport(HttpTransport):
    async def start(self, operation: Operation, request: Any, headers: Headers) -> Reply:
        if operation not in v03.METHODS:
            raise UnsupportedOperation(f"Protocol {v03.VERSION} has no {operation.method}.")
        params = v03.params_down(operation, msgspec.json.decode(encoded(request)))
        body = _REQUEST % (v03.METHODS[operation].encode(), codec.encode(params))
        return await self.request(
            operation, "POST", self.endpoint.url, headers_of_0_3(headers), body, _read_v03
        )
