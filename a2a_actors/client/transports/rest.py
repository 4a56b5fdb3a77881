"""The HTTP+JSON binding (A2A section 11)."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from ...net.http import Headers
from ...protocol.errors import CODES, A2AError, InvalidAgentResponse, InvalidParams
from ...protocol.requests import Empty, Operation
from ...protocol.rest import spell
from ...protocol.types import Event
from .base import Reply, decoded, encoded
from .http import HttpReply, HttpTransport, refusal

_NO_EVENT = Event()


class _Failure(Struct):
    error: Any = None


def rejection(status: int, headers: Mapping[bytes, bytes], body: bytes) -> A2AError:
    """The error in a body of this binding, or else the one that the status stands for."""
    error = _error_in(body)
    if error is None:
        return refusal(status, headers, body.decode(errors="replace"))
    # Without a reason among its details, only this code tells an A2A error from a wrong URL.
    code = CODES[InvalidParams].json_rpc if error.get("code") == 400 else None
    return refusal(status, headers, error.get("message"), error.get("details"), code)


def _error_in(body: bytes) -> dict[str, Any] | None:
    try:
        error = decoded(body, _Failure).error
    except InvalidAgentResponse:
        return None
    return error if isinstance(error, dict) else None


class RestReply(HttpReply):
    def read(self, payload: bytes) -> Any:
        kind, response = self.operation.response_type, self.response
        if 200 <= response.status < 300:
            result = Empty() if kind is Empty else decoded(payload, kind)
            # An error in mid-stream reads as an event with no field that we know.
            if result != _NO_EVENT or _error_in(payload) is None:
                return result
        raise rejection(response.status, response.headers, payload)


class RestTransport(HttpTransport):
    async def start(self, operation: Operation, request: Any, headers: Headers) -> Reply:
        encoded(request)  # refuses what JSON would not carry intact
        method, route, body = spell(operation, request)
        path, _, query = self.endpoint.address.target.partition("?")
        target = path.rstrip("/") + route + (f"{'&' if '?' in route else '?'}{query}" if query else "")
        address = structs.replace(self.endpoint.address, target=target)
        response = await self.request(operation, method, address, headers, body)
        return RestReply(operation, response, self.endpoint.limits)
