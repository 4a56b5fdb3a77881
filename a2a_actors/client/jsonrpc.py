"""The JSON-RPC binding (A2A section 9)."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import cache
from typing import Any, Self

import msgspec

from ..protocol.errors import InvalidAgentResponse
from ..protocol.requests import Empty, Operation
from .errors import invalid_response
from .http import Headers, HttpClient
from .http_reply import CALL_HEADERS, STREAM_HEADERS, HttpReply, refusal
from .transport import Endpoint, Reply, Transport, decoded, encoded

_JSON = ("content-type", "application/json")


@cache
def _envelope_of(operation: Operation) -> type[Any]:
    """Typed, so that the envelope and its result are read in one pass."""
    kind = operation.response_type
    result: Any = Any if kind is Empty else kind | None
    return msgspec.defstruct("Envelope", [("result", result, None), ("error", Any, None)])


class JsonRpcReply(HttpReply):
    def read(self, payload: bytes) -> Any:
        kind, is_ok = self.operation.response_type, self.response.status == 200
        try:
            envelope = decoded(payload, _envelope_of(self.operation))
        except InvalidAgentResponse:
            if is_ok:
                raise
            envelope = _envelope_of(self.operation)()
        if isinstance(error := envelope.error, dict):
            raise refusal(self.response, error.get("message"), error.get("data"), error.get("code"))
        if not is_ok:
            raise refusal(self.response, payload.decode(errors="replace"))
        if error or (envelope.result is None and kind is not Empty):
            raise invalid_response("The agent's reply is not JSON-RPC: it has no result.", error or "")
        return Empty() if kind is Empty else envelope.result


class JsonRpcTransport(Transport):
    def __init__(self, endpoint: Endpoint, http: HttpClient) -> None:
        self._endpoint = endpoint
        self._http = http

    @classmethod
    @asynccontextmanager
    async def open(cls, endpoint: Endpoint) -> AsyncIterator[Self]:
        with closing(HttpClient(endpoint.address, endpoint.dialer)) as http:
            yield cls(endpoint, http)

    async def start(self, operation: Operation, request: Any, headers: Headers) -> Reply:
        # HTTP pairs a reply with its request, so the id has nothing to tell apart.
        body = b'{"jsonrpc":"2.0","id":1,"method":"%b","params":%b}' % (
            operation.method.encode(),
            encoded(request),
        )
        headers = (_JSON, *(STREAM_HEADERS if operation.streams else CALL_HEADERS), *headers)
        response = await self._http.start("POST", self._endpoint.address, headers, body)
        return JsonRpcReply(operation, response, self._endpoint.limits)
