"""Reads an ordinary request head with httptools, which is optional and many times quicker than h11.

It declines whatever is unusual or wrong, and h11 then reads that from its start. So the two never disagree.
"""

from typing import final

import httptools

_UNUSUAL_HEADERS = frozenset(("transfer-encoding", "expect", "upgrade"))


@final
class _Collector:
    """Its callbacks are methods of built-in types, so that parsing runs no Python code."""

    __slots__ = ("on_header", "on_url")

    def __init__(self, fields: dict[bytes, bytes], target: list[bytes]) -> None:
        self.on_header, self.on_url = fields.__setitem__, target.append


def read_plain_head(head: bytes) -> tuple[str, str, dict[str, str]] | None:
    """The method, the target and the headers of a whole head, which ends in its empty line."""
    fields: dict[bytes, bytes] = {}
    target: list[bytes] = []
    parser = httptools.HttpRequestParser(_Collector(fields, target))
    try:
        parser.feed_data(head)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    method = parser.get_method()
    headers = {name.decode().lower(): value.decode("latin-1").rstrip(" \t") for name, value in fields.items()}
    is_plain = (
        len(target) == 1
        and head.startswith(b"%b %b HTTP/1.1\r\n" % (method, target[0]))
        and target[0].isascii()
        and head.count(b"\n") == len(headers) + 2  # no header is repeated or folded
        and "host" in headers
        and headers.get("content-length", "0").isdecimal()
        and _UNUSUAL_HEADERS.isdisjoint(headers)
    )
    return (method.decode(), target[0].decode(), headers) if is_plain else None
