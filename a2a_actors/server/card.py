"""Serves the agent card, naming the address by which it was reached."""

import hashlib
from email.utils import formatdate

from msgspec import structs

from ..protocol.card import PROTOCOL_VERSION, AgentCard, AgentInterface
from ..protocol.codec import encode
from .http import JSON, RequestHead, Response

_MAX_AGE = 300


class CardRoute:
    def __init__(self, card: AgentCard) -> None:
        self._card = card
        self._modified = formatdate(usegmt=True)

    def respond(self, head: RequestHead, base_url: str) -> Response:
        interface = AgentInterface(
            url=f"{base_url}/", protocol_binding="JSONRPC", protocol_version=PROTOCOL_VERSION
        )
        body = encode(structs.replace(self._card, supported_interfaces=(interface,)))
        tag = f'"{hashlib.sha256(body).hexdigest()[:32]}"'
        headers = (("cache-control", f"max-age={_MAX_AGE}"), ("etag", tag), ("last-modified", self._modified))
        if (known_tags := head.headers.get("if-none-match")) is not None:
            is_current = tag in known_tags or known_tags == "*"
        else:
            is_current = head.headers.get("if-modified-since") == self._modified
        return Response(304, headers) if is_current else Response(200, JSON + headers, body)
