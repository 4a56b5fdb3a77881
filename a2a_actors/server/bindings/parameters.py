"""What A2A carries in HTTP headers (section 3.2.6), for every binding on HTTP."""

from collections.abc import Mapping
from urllib.parse import parse_qsl

from ...protocol import v03
from ...protocol.card import PROTOCOL_VERSION
from ...protocol.errors import BodyIsNotJson, VersionNotSupported
from ...runtime.caller import Call
from ..http.messages import RequestHead

EXTENSIONS_HEADER = "a2a-extensions"

_TRACE_HEADERS = ("traceparent", "tracestate")
_JSON_TYPES = ("application/json", "application/a2a+json", "application/json-rpc", "")


def call_of(headers: Mapping[str, str], version: str) -> Call:
    """Of a caller who is not known yet."""
    extensions = headers.get(EXTENSIONS_HEADER) or headers.get(v03.EXTENSIONS_HEADER)
    return Call(
        extensions=tuple(dict.fromkeys(filter(None, map(str.strip, extensions.split(",")))))
        if extensions
        else (),
        idempotency_key=headers.get("idempotency-key", ""),
        last_event_id=headers.get("last-event-id", ""),
        version=version,
        trace=tuple([(name, headers[name]) for name in _TRACE_HEADERS if name in headers])
        if "traceparent" in headers
        else (),
    )


def version_of(head: RequestHead, default: str = v03.VERSION) -> str:
    """Major and minor only. No version means 0.3 (section 3.6)."""
    version = head.headers.get("a2a-version")
    if version == PROTOCOL_VERSION:
        return version
    version = version or next((v for name, v in parse_qsl(head.query) if name.lower() == "a2a-version"), "")
    return ".".join(version.split(".")[:2]) or default


def wrong_version(version: str) -> VersionNotSupported:
    asked = "0.3, which no A2A-Version header means," if version == v03.VERSION else repr(version[:20])
    return VersionNotSupported(
        f"Version {asked} is not supported for this request. Send A2A-Version: {PROTOCOL_VERSION}."
    )


def is_json(content_type: str) -> bool:
    return content_type in _JSON_TYPES or content_type.partition(";")[0].strip().lower() in _JSON_TYPES


def not_json(head: RequestHead) -> BodyIsNotJson:
    return BodyIsNotJson(f"Send Content-Type: application/json, not {head.headers['content-type'][:100]!r}.")
