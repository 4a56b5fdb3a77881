"""What the bindings on HTTP share: their connections, and a response as one JSON body or a stream of them."""

from abc import abstractmethod
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from typing import Any, Self

from ...net.http import Headers, HttpClient, Response
from ...net.url import Url
from ...protocol.errors import A2AError
from ...protocol.requests import Operation
from ..config import ClientLimits
from ..errors import remote_error
from .base import Endpoint, Item, Reply, Transport
from .sse import EventParser

CALL_HEADERS = (("accept", "application/json"), ("accept-encoding", "gzip"))
# A server that compresses a stream tends to hold its events back.
STREAM_HEADERS = (("accept", "text/event-stream"), ("accept-encoding", "identity"))
_JSON = ("content-type", "application/json")


class HttpTransport(Transport):
    def __init__(self, endpoint: Endpoint, http: HttpClient) -> None:
        self.endpoint = endpoint
        self._http = http

    @classmethod
    @asynccontextmanager
    async def open(cls, endpoint: Endpoint) -> AsyncIterator[Self]:
        with closing(HttpClient(endpoint.address, endpoint.dialer)) as http:
            yield cls(endpoint, http)

    async def request(
        self, operation: Operation, method: str, address: Url, headers: Headers, body: bytes
    ) -> Response:
        headers = [*(STREAM_HEADERS if operation.streams else CALL_HEADERS), *self.endpoint.headers, *headers]
        return await self._http.start(method, address, [_JSON, *headers] if body else headers, body)


class HttpReply(Reply):
    def __init__(self, operation: Operation, response: Response, limits: ClientLimits) -> None:
        self.operation = operation
        self.response = response
        self._limits = limits
        self._parser: EventParser | None = None
        self._error: A2AError | None = None
        self._has_ended = False

    @abstractmethod
    def read(self, payload: bytes) -> Any:
        """The response in a body or in an event's data. Raises the error that it holds instead."""

    async def receive(self) -> list[Item] | None:
        if self._error is not None:
            raise self._error
        if self._parser is None:
            if self._has_ended:
                return None
            response = self.response
            await response.read_head()
            is_stream = response.header(b"content-type").lower().startswith("text/event-stream")
            if response.status != 200 or not is_stream:
                body = await response.read_all(self._limits.max_response_bytes)
                self._has_ended = True
                return [(None, self.read(body.removeprefix(BOM_UTF8)))]
            self._parser = EventParser(self._limits.max_event_bytes)
        if (received := await self.response.read_some()) is None:
            return None
        items: list[Item] = []
        try:
            for event_id, data in self._parser.feed(received):
                items.append((event_id, self.read(data)))
        except A2AError as error:
            self._error = error  # the events before it come first
        return items

    def close(self) -> None:
        self.response.close()


def refusal(
    status: int, headers: Mapping[bytes, bytes], message: object, details: object = None, code: object = None
) -> A2AError:
    retry_after = headers.get(b"retry-after", b"").decode("latin-1")
    message = headers.get(b"location", b"").decode("latin-1") if 300 <= status < 400 else message
    return remote_error(message, details, code=code, status=status, retry_after=retry_after)
