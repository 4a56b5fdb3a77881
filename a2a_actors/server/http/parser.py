"""Requests out of a connection's bytes, on h11. No I/O here.

A client's requests on one connection mostly have the same head but for the digits of Content-Length. Such a
head is known to parse as it did before, so h11, the larger part of a small call's cost, sees it only once.
"""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Protocol
from urllib.parse import urlsplit

import h11

from ...protocol.errors import InvalidRequest, RequestTooLarge
from .messages import RequestHead, joined_headers

MAX_HEAD_SIZE = 64 * 1024

_CONTENT_LENGTH = re.compile(rb"(?im)^content-length:[ \t]*(\d+)\r\n(?![ \t])")
_LONGEST_LENGTH = 12


class MalformedHttp(InvalidRequest):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Transport(Protocol):
    @property
    def scheme(self) -> str: ...

    peer: str
    certificate: Mapping[str, Any] | None


class RequestParser:
    """Call `feed`, then `next_body` until it returns None. `head` is set as soon as one is complete."""

    __slots__ = (
        "_after_length",
        "_before_length",
        "_body",
        "_h11",
        "_known_head",
        "_max_size",
        "_missing",
        "_size",
        "_transport",
        "buffer",
        "head",
        "wants_continue",
    )

    def __init__(self, max_request_size: int, transport: Transport) -> None:
        self._max_size = max_request_size
        self._transport = transport
        self.buffer = b""  # received and not looked at yet
        self.head: RequestHead | None = None
        self.wants_continue = False
        self._h11: h11.Connection | None = None
        self._body: bytearray | None = None
        self._missing = self._size = 0
        self._known_head: RequestHead | None = None
        self._before_length = self._after_length = b""

    @property
    def is_between_requests(self) -> bool:
        return self._body is None and not self.buffer

    @property
    def body_size(self) -> int:
        """Of the request that is incomplete."""
        return len(self._body or b"")

    def abandon(self) -> None:
        """Free an incomplete request. No other can be read afterwards."""
        self.buffer, self._body, self._h11 = b"", None, None

    def feed(self, data: bytes) -> None:
        self.buffer += data

    def forget(self) -> None:
        """Free what only a next request would need, since a stream may stay open for hours."""
        self.head = self._known_head = None
        self._before_length = self._after_length = b""

    def next_body(self) -> bytes | None:
        """The body of the request in `head`, or None if more bytes are needed."""
        if self._body is None:
            self.head = None
            if self._known_head is not None and (start := self._match_known_head()):
                self.head = self._known_head
                if len(self.buffer) >= (end := start + self._missing):
                    body, self.buffer = self.buffer[start:end], self.buffer[end:]
                    return body
                self.buffer = self.buffer[start:]
            else:
                self.buffer = self.buffer.lstrip(b"\r\n")  # RFC 9112, section 2.2
                if not self.buffer:
                    return None
                self._h11 = h11.Connection(h11.SERVER, MAX_HEAD_SIZE)
                self._size = 0
            self._body = bytearray()
        if not (self._count_body(self._body) if self._h11 is None else self._parse(self._h11, self._body)):
            return None
        body = bytes(self._body)
        self._body = self._h11 = None
        self.wants_continue = False
        return body

    def _match_known_head(self) -> int:
        """Where the body starts, or 0."""
        buffer, start = self.buffer, len(self._before_length)
        if not buffer.startswith(self._before_length):
            return 0
        if not self._after_length:
            self._missing = 0
            return start
        end = buffer.find(b"\r", start, start + _LONGEST_LENGTH)
        if end < 0 or not buffer[start:end].isdigit() or not buffer.startswith(self._after_length, end):
            return 0
        self._missing = int(buffer[start:end])
        return end + len(self._after_length) if self._missing <= self._max_size else 0

    def _count_body(self, body: bytearray) -> bool:
        data, self.buffer = self.buffer[: self._missing], self.buffer[self._missing :]
        body += data
        self._missing -= len(data)
        return not self._missing

    def _parse(self, connection: h11.Connection, body: bytearray) -> bool:
        data, self.buffer = self.buffer, b""
        if data:
            connection.receive_data(data)
            self._size += len(data)
        try:
            while (event := connection.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    self._read_head(event, connection, data)
                elif isinstance(event, h11.Data):
                    body += event.data
                    self._check_size(len(body))
                else:
                    self.buffer = connection.trailing_data[0]
                    return True
        except h11.RemoteProtocolError as error:
            # Its message may quote a header, and so a credential.
            complaint = str(error).partition(":")[0][:100]
            raise MalformedHttp(
                f"This is not valid HTTP/1.1: {complaint}.", error.error_status_hint
            ) from None
        except ValueError:  # h11 lets this out for a number of thousands of digits
            raise MalformedHttp("This is not valid HTTP/1.1: a length is too long.") from None
        return False

    def _read_head(self, request: h11.Request, connection: h11.Connection, data: bytes) -> None:
        headers = joined_headers((name.decode(), value.decode("latin-1")) for name, value in request.headers)
        length = headers.pop("content-length", None)
        path, query = _split_target(request.target.decode("latin-1"))
        method, is_old = request.method.decode(), request.http_version < b"1.1"
        over = self._transport
        self.head = RequestHead(
            method, path, query, MappingProxyType(headers), over.scheme, over.peer, is_old, over.certificate
        )
        is_chunked = "transfer-encoding" in headers
        if is_chunked and length is not None:
            raise MalformedHttp("Send Content-Length or Transfer-Encoding, not both.")
        self._check_size(int(length or 0))
        rest = connection.trailing_data[0]
        if self._size - len(rest) > MAX_HEAD_SIZE:  # h11 checks only unfinished ones
            raise MalformedHttp(f"The request's head is past the limit of {MAX_HEAD_SIZE} bytes.", 431)
        self.wants_continue = connection.they_are_waiting_for_100_continue
        if self._size == len(data) and not (is_chunked or self.wants_continue):
            self._remember(data[: len(data) - len(rest)], length)

    def _remember(self, raw_head: bytes, length: str | None) -> None:
        if length is None:
            self._known_head, self._before_length, self._after_length = self.head, raw_head, b""
        elif raw_head.lower().count(b"content-length") == 1 and (match := _CONTENT_LENGTH.search(raw_head)):
            self._known_head = self.head
            self._before_length, self._after_length = raw_head[: match.start(1)], raw_head[match.end(1) :]

    def _check_size(self, size: int) -> None:
        if size > self._max_size:
            raise RequestTooLarge.of("The request's body", "max_request_size", self._max_size)


def _split_target(target: str) -> tuple[str, str]:
    if target.startswith("/"):
        path, _, query = target.partition("?")
        return path, query
    try:
        parts = urlsplit(target)
    except ValueError:
        raise MalformedHttp("The request's target is not a URL.") from None
    return parts.path or "/", parts.query
