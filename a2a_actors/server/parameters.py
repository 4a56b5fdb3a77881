"""What A2A carries in HTTP headers (section 3.2.6), for every binding on HTTP."""

from math import ceil
from urllib.parse import parse_qsl

from ..protocol.card import PROTOCOL_VERSION
from ..protocol.errors import A2AError, ContentTypeNotSupported, Unavailable, VersionNotSupported
from ..runtime.call import Call
from .http import Headers, RequestHead

_JSON_TYPES = ("application/json", "application/a2a+json", "application/json-rpc", "")


def call_of(head: RequestHead) -> Call:
    headers = head.headers
    extensions = headers.get("a2a-extensions")
    return Call(
        "",
        tuple(filter(None, map(str.strip, extensions.split(",")))) if extensions else (),
        headers.get("idempotency-key", ""),
        headers.get("last-event-id", ""),
    )


def check_content_type(head: RequestHead) -> None:
    content_type = head.headers.get("content-type", "")
    if content_type not in _JSON_TYPES and content_type.partition(";")[0].strip().lower() not in _JSON_TYPES:
        raise ContentTypeNotSupported(f"Send Content-Type: application/json, not {content_type[:100]!r}.")


def check_version(head: RequestHead) -> None:
    version = head.headers.get("a2a-version")
    if version == PROTOCOL_VERSION:
        return
    version = version or next((v for name, v in parse_qsl(head.query) if name.lower() == "a2a-version"), "")
    if ".".join(version.split(".")[:2]) != PROTOCOL_VERSION:
        asked = repr(version[:20]) if version else "0.3, which no A2A-Version header means,"
        raise VersionNotSupported(f"Version {asked} is not supported. Send A2A-Version: {PROTOCOL_VERSION}.")


def error_headers(error: A2AError) -> Headers:
    return (("retry-after", str(ceil(error.retry_after))),) if isinstance(error, Unavailable) else ()
