"""HTTP requests and responses as routes see them, apart from any socket."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeAlias

from msgspec import Struct

from ...actors.subscriber import Batch, Subscriber
from ...protocol.errors import A2AError
from ..load import Load

Headers: TypeAlias = tuple[tuple[str, str], ...]

JSON: Headers = (("content-type", "application/json"),)
TEXT: Headers = (("content-type", "text/plain; charset=utf-8"), ("x-content-type-options", "nosniff"))
EVENT_STREAM: Headers = (
    ("content-type", "text/event-stream"),
    ("cache-control", "no-store"),
    ("x-accel-buffering", "no"),  # or nginx holds events back
)
NO_BODY = (204, 304)  # statuses whose responses have none
HEARTBEAT = b": heartbeat\n\n"


class RequestHead(Struct, frozen=True):
    method: str
    path: str  # still percent-encoded
    query: str
    headers: Mapping[str, str]  # by lower-case name, repeats joined by commas, without Content-Length
    scheme: str
    peer: str  # its address
    is_http_1_0: bool = False
    certificate: Mapping[str, Any] | None = None  # the peer's, if TLS has verified one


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


class Line(Protocol):
    """The sending side of a WebSocket. Nothing here blocks, and once it is closed nothing has an effect."""

    @property
    def has_room(self) -> bool:
        """Once it has been False, the user is told `drained` when that may have changed."""

    def send(self, messages: Iterable[bytes]) -> None:
        """Each is one text message, in UTF-8."""

    def close(self, code: int, reason: str) -> None: ...


class LineUser(Protocol):
    def receive(self, message: bytes) -> None: ...

    def drained(self) -> None: ...

    def close(self) -> None:
        """The line is gone. Must be called in the end."""


class Upgrade(Struct, frozen=True):
    """The request may become a WebSocket."""

    start: Callable[[Line], LineUser]
    headers: Headers


class Route(Protocol):
    """Answers the requests, one after another, that have one head."""

    async def screen(self) -> Response | None:
        """A response for which the body need not be read. Optional, and at most once before `respond`."""

    async def respond(self, body: bytes) -> Response | EventResponse | Upgrade: ...

    def refuse(self, error: A2AError) -> Response:
        """The response to a request that was not read to its end, in the words of its binding."""


class Site(Protocol):
    """All the routes of one port."""

    load: Load

    def route(self, head: RequestHead) -> Route: ...

    def refuse(self, error: A2AError) -> Response:
        """The response to a request of which not even the head was read."""


def joined_headers(fields: Iterable[tuple[str, str]]) -> dict[str, str]:
    """As `RequestHead` has them, from lower-case names."""
    headers: dict[str, str] = {}
    for name, value in fields:
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def encoded_headers(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def text_response(status: int, text: str, headers: Headers = ()) -> Response:
    return Response(status, TEXT + headers, f"{text}\n".encode())


def stalled_request(read_timeout: float) -> Response:
    return text_response(408, f"The request stalled past the limit read_timeout={read_timeout:g}.")
