"""Responses as bytes. A server sends only a few different heads, so each is checked and encoded once."""

import time
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

import h11

from ..messages import STATUSES_WITHOUT_BODY, FileResponse, Headers, Response

CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"


def response_bytes(response: Response, *, closes: bool, with_body: bool = True) -> bytes:
    start = _start(response.status, response.headers, closes, int(time.time()))
    if response.status in STATUSES_WITHOUT_BODY:
        return start + b"\r\n"
    return b"%bcontent-length: %d\r\n\r\n%b" % (
        start,
        len(response.body),
        response.body if with_body else b"",
    )


def stream_head(headers: Headers, *, closes: bool, is_chunked: bool) -> bytes:
    start = _start(200, headers, closes, int(time.time()))
    return start + (b"transfer-encoding: chunked\r\n\r\n" if is_chunked else b"\r\n")


def file_head(response: FileResponse, *, closes: bool) -> bytes:
    """It is never sent twice, so it is not cached."""
    return _start.__wrapped__(response.status, response.headers, closes, int(time.time())) + b"\r\n"


@lru_cache(maxsize=64)
def _start(status: int, headers: Headers, closes: bool, second: int) -> bytes:
    fields = [*headers, ("date", formatdate(second, usegmt=True))]
    if closes:
        fields.append(("connection", "close"))
    checked = h11.Response(status_code=status, headers=fields).headers  # refuses header injection
    lines = b"".join(b"%b: %b\r\n" % field for field in checked)
    return b"HTTP/1.1 %d %b\r\n%b" % (status, HTTPStatus(status).phrase.encode(), lines)
