"""Request bodies in a content coding (RFC 9110, section 8.4)."""

import zlib
from types import MappingProxyType

from ..protocol.errors import BodyIsNotJson, ParseError
from .load import check_body_size
from .messages import Headers

# Deflate spends at least two bits on 258 bytes (RFC 1951, section 3.2.5).
MOST_EXPANSION = 1032
ACCEPT_ENCODING: Headers = (("accept-encoding", "gzip, deflate"),)

# zlib's `wbits` for the container of each coding.
_CONTAINERS = MappingProxyType(
    {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
)


def coding_of(content_encoding: str) -> str:
    """Empty for none."""
    coding = content_encoding.lower()
    return "" if coding == "identity" else coding


def unknown_coding(coding: str) -> BodyIsNotJson | None:
    if coding in _CONTAINERS:
        return None
    return BodyIsNotJson(f"Send Content-Encoding: gzip, deflate or none, not {coding[:100]!r}.")


def decompress(body: bytes, coding: str, max_request_size: int) -> bytes:
    """Stops at the limit, however much the body would expand to."""
    decoder = zlib.decompressobj(_CONTAINERS[coding])
    try:
        plain = decoder.decompress(body, max_request_size + 1)
    except zlib.error:
        plain = b""
    check_body_size(len(plain), max_request_size)
    if body and (not decoder.eof or decoder.unused_data):
        raise ParseError(f"The body is not one whole {coding} stream, as its Content-Encoding says.")
    return plain
