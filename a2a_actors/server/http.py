"""HTTP requests and responses as routes see them, apart from any socket."""

from collections.abc import Mapping
from typing import Protocol, TypeAlias

from msgspec import Struct

from ..actors.subscriber import Batch, Subscriber
from ..protocol.errors import A2AError

Headers: TypeAlias = tuple[tuple[str, str], ...]

JSON: Headers = (("content-type", "application/json"),)
TEXT: Headers = (("content-type", "text/plain; charset=utf-8"), ("x-content-type-options", "nosniff"))
EVENT_STREAM: Headers = (
    ("content-type", "text/event-stream"),
    ("cache-control", "no-store"),
    ("x-accel-buffering", "no"),  # or nginx holds events back
)


class RequestHead(Struct, frozen=True):
    method: str
    path: str  # still percent-encoded
    query: str
    headers: Mapping[str, str]  # by lower-case name, repeats joined by commas, without Content-Length
    scheme: str
    peer: str  # its address
    is_http_1_0: bool = False


class Response(Struct, frozen=True):
    status: int
    headers: Headers
    body: bytes = b""


class Framing(Protocol):
    """How a binding spells a stream as server-sent events."""

    def events(self, batch: Batch) -> bytes: ...

    def error(self, error: A2AError) -> bytes: ...


class EventResponse(Struct, frozen=True):
    subscriber: Subscriber
    framing: Framing
    headers: Headers = EVENT_STREAM


class Site(Protocol):
    """All the routes of one port."""

    async def respond(self, head: RequestHead, body: bytes) -> Response | EventResponse: ...

    def refuse(self, head: RequestHead | None, error: A2AError) -> Response:
        """The response to a request that was not read to its end, in the words of the binding it was for."""


def text_response(status: int, text: str, headers: Headers = ()) -> Response:
    return Response(status, TEXT + headers, f"{text}\n".encode())
