"""The JSON-RPC binding (A2A section 9), in version 1.0 and, by translation, in 0.3."""

from functools import cache
from typing import Any

import msgspec

from ...net.http import Headers
from ...protocol import codec, v03
from ...protocol.errors import InvalidAgentResponse, InvalidParams, UnsupportedOperation
from ...protocol.requests import Empty, Operation
from ...protocol.v03.card import card_up
from ..errors import invalid_response, not_a2a
from .base import EXTENSIONS_HEADER, Reply, decoded, encoded
from .http import HttpReply, HttpTransport, refusal

# HTTP pairs a reply with its request, so the id has nothing to tell apart.
_REQUEST = b'{"jsonrpc":"2.0","id":1,"method":"%b","params":%b}'


@cache
def _envelope_of(kind: Any) -> type[Any]:
    """Typed, so that the envelope and its result are read in one pass."""
    result: Any = Any if kind in (Empty, object) else kind | None
    return msgspec.defstruct("Envelope", [("result", result, None), ("error", Any, None)])


class JsonRpcReply(HttpReply):
    def read(self, payload: bytes) -> Any:
        return self._result_in(payload, self.operation.response_type)

    def _result_in(self, payload: bytes, kind: type) -> Any:
        status, headers = self.response.status, self.response.headers
        try:
            envelope = decoded(payload, _envelope_of(kind))
        except InvalidAgentResponse:
            if status == 200:
                raise
            envelope = _envelope_of(kind)()
        if isinstance(error := envelope.error, dict):
            raise refusal(status, headers, error.get("message"), error.get("data"), error.get("code"))
        if status != 200:
            raise refusal(status, headers, payload.decode(errors="replace"))
        if error or (envelope.result is None and self.operation.response_type is not Empty):
            raise invalid_response("The agent's reply is not JSON-RPC: it has no result.", error or "")
        return Empty() if kind is Empty else envelope.result


class JsonRpcTransport(HttpTransport):
    async def start(self, operation: Operation, request: Any, headers: Headers) -> Reply:
        body = _REQUEST % (operation.method.encode(), encoded(request))
        response = await self.request(operation, "POST", self.endpoint.address, headers, body)
        return JsonRpcReply(operation, response, self.endpoint.limits)


class OldJsonRpcReply(JsonRpcReply):
    def read(self, payload: bytes) -> Any:
        operation, result = self.operation, self._result_in(payload, object)
        try:
            if operation is Operation.EXTENDED_CARD:
                return card_up(result)
            return codec.convert(v03.result_up(operation, result), operation.response_type)
        except InvalidParams as error:
            raise not_a2a("The agent's reply", error) from None


class OldJsonRpcTransport(HttpTransport):
    async def start(self, operation: Operation, request: Any, headers: Headers) -> Reply:
        if operation not in v03.METHODS:
            raise UnsupportedOperation(f"Protocol {v03.VERSION} has no {operation.method}.")
        params = v03.params_down(operation, msgspec.json.decode(encoded(request)))
        body = _REQUEST % (v03.METHODS[operation].encode(), codec.encode(params))
        headers = [(v03.EXTENSIONS_HEADER if n == EXTENSIONS_HEADER else n, value) for n, value in headers]
        response = await self.request(operation, "POST", self.endpoint.address, headers, body)
        return OldJsonRpcReply(operation, response, self.endpoint.limits)
