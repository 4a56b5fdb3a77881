"""The HTTP+JSON binding (A2A section 11)."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from ...net.headers import Headers
from ...net.http import Response
from ...protocol.errors import CODES, A2AError, InvalidAgentResponse, InvalidParams
from ...protocol.requests import Empty, Operation
from ...protocol.rest import write_request
from ...protocol.types import Event
from .base import Reply, decoded, encoded
from .errors import http_error
from .http import HttpTransport

_NO_EVENT = Event()


def rest_error(status: int, headers: Mapping[bytes, bytes], body: bytes) -> A2AError:
    """The error in a body of this binding, or else the one that the status stands for."""
    error = _error_in(body)
    if error is None:
        return http_error(status, headers, body.decode(errors="replace"))
    # Without a reason among its details, only this code tells an A2A error from a wrong URL.
    code = CODES[InvalidParams].json_rpc if error.get("code") == 400 else None
    return http_error(status, headers, error.get("message"), error.get("details"), code)


def _error_in(body: bytes) -> dict[str, Any] | None:
    try:
        error = decoded(body, dict).get("error")
    except InvalidAgentResponse:
        return None
    return error if isinstance(error, dict) else None


def _read(operation: Operation, response: Response, payload: bytes) -> Any:
    if 200 <= response.status < 300:
        result = Empty() if operation.response_type is Empty else decoded(payload, operation.response_type)
        # An error in mid-stream reads as an event with no field that we know.
        if result != _NO_EVENT or _error_in(payload) is None:
            return result
    raise rest_error(response.status, response.headers, payload)


class RestTransport(HttpTransport):
    async def start(self, operation: Operation, request: Any, headers: Headers) -> Reply:
        encoded(request)  # refuses what JSON would not carry intact
        method, route, body = write_request(operation, request)
        path, _, query = self.endpoint.url.target.partition("?")
        target = path.rstrip("/") + route + (f"{'&' if '?' in route else '?'}{query}" if query else "")
        url = structs.replace(self.endpoint.url, target=target)
        return await self.request(operation, method, url, headers, body, _read)
