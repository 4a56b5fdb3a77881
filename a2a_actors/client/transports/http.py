"""What the bindings on HTTP share: their connections, and a response as one JSON body or a stream of them."""

from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from typing import Any, Self, TypeAlias, final

from ...net.headers import Headers
from ...net.http import HttpClient, Response
from ...net.url import Url
from ...protocol.errors import A2AError
from ...protocol.requests import Operation
from .base import Endpoint, Reply, Result, Transport
from .limits import ClientLimits
from .sse import EventParser

# Returns the result in a body or in an event's data, or raises the error that it holds instead.
Reader: TypeAlias = Callable[[Operation, Response, bytes], Any]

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
        with closing(HttpClient(endpoint.connector)) as http:
            yield cls(endpoint, http)

    async def request(
        self, operation: Operation, method: str, url: Url, headers: Headers, body: bytes, read: Reader
    ) -> Reply:
        headers = [*(STREAM_HEADERS if operation.streams else CALL_HEADERS), *self.endpoint.headers, *headers]
        response = await self._http.request(method, url, [_JSON, *headers] if body else headers, body)
        return _HttpReply(operation, response, read, self.endpoint.limits)


@final
class _HttpReply(Reply):
    def __init__(self, operation: Operation, response: Response, read: Reader, limits: ClientLimits) -> None:
        self._operation = operation
        self._response = response
        self._read = read
        self._limits = limits
        self._parser: EventParser | None = None
        self._error: A2AError | None = None
        self._has_ended = False

    async def receive(self) -> list[Result] | None:
        if self._error is not None:
            raise self._error
        operation, response = self._operation, self._response
        if self._parser is None:
            if self._has_ended:
                return None
            await response.read_head()
            is_stream = response.header(b"content-type").lower().startswith("text/event-stream")
            if response.status != 200 or not is_stream:
                body = await response.read_all(self._limits.max_response_bytes)
                self._has_ended = True
                return [(None, self._read(operation, response, body.removeprefix(BOM_UTF8)))]
            self._parser = EventParser(self._limits.max_event_bytes)
        if (received := await response.read_some()) is None:
            return None
        results: list[Result] = []
        try:
            for event_id, data in self._parser.feed(received):
                results.append((event_id, self._read(operation, response, data)))
        except A2AError as error:
            self._error = error  # Raised by the next call, so that the events before it are not lost.
        return results

    def close(self) -> None:
        self._response.close()
