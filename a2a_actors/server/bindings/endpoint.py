"""What the routes of all bindings share: the caller's admission, and the headers of their responses."""

from collections.abc import Awaitable
from math import ceil
from typing import Any

from msgspec import Struct

from ...actors.subscriber import Subscriber
from ...protocol import v03
from ...protocol.card import AgentCard
from ...protocol.errors import A2AError, MethodNotAllowed, Unauthenticated, Unavailable
from ...protocol.requests import Operation, SendMessageRequest
from ...runtime.caller import Call
from ...runtime.service import Service
from ..card import Cards
from ..http.messages import Headers, RequestHead, Response
from ..load import Load
from ..security.auth import Gate, Visit
from ..security.identity import Credentials
from ..security.origins import Arrival
from .parameters import EXTENSIONS_HEADER, call_of, is_json


class Mount(Struct, frozen=True):
    """One agent of a site."""

    prefix: str
    service: Service
    cards: Cards
    gate: Gate
    load: Load
    speaks_0_3: bool
    max_websocket_calls: int


class Endpoint:
    """The base of a `Route` to operations. It holds all that follows from the request's head alone."""

    __slots__ = ("_early", "head", "headers", "is_json", "mount", "service", "url", "version", "visit")

    def __init__(self, mount: Mount, head: RequestHead, arrival: Arrival, version: str) -> None:
        self.mount, self.service, self.head, self.version = mount, mount.service, head, version
        self.url = arrival.base_url + mount.prefix
        self.is_json = is_json(head.headers.get("content-type", ""))
        call = call_of(head.headers, version)
        self.visit = Visit(mount.gate, Credentials(head.headers, arrival.address, head.certificate), call)
        self.headers = arrival.headers
        if call.extensions:
            declared = self.service.card.capabilities.extensions
            if active := ", ".join(e.uri for e in declared if e.uri in call.extensions and e.uri.isascii()):
                name = v03.EXTENSIONS_HEADER if version == v03.VERSION else EXTENSIONS_HEADER
                self.headers += ((name, active),)
        self._early: Call | None = None

    async def screen(self) -> Response | None:
        try:
            self._early = await self.visit.admit()
        except A2AError as error:
            return self.refuse(error)
        return None

    async def admit(self) -> Call:
        """Once for each request, whether it was screened or not."""
        call, self._early = self._early, None
        return call or await self.visit.admit()

    def refuse(self, error: A2AError) -> Response:
        raise NotImplementedError

    def perform(self, operation: Operation, request: Any, call: Call) -> Awaitable[bytes | Subscriber]:
        if operation.request_type is SendMessageRequest:
            self.mount.gate.pressure.admit()
        result = self.service.handle(operation, request, call)
        return self._finish_card(result, call) if operation.response_type is AgentCard else result

    async def _finish_card(self, bare_card: Awaitable[bytes | Subscriber], call: Call) -> bytes:
        return self.mount.cards.finished(await bare_card, self.url, call.version)

    def error_headers(self, error: A2AError) -> Headers:
        if isinstance(error, Unauthenticated):
            return (*self.headers, ("www-authenticate", self.mount.gate.challenge))
        return self.headers + hints_for(error)


def hints_for(error: A2AError) -> Headers:
    if isinstance(error, Unavailable):
        return (("retry-after", str(ceil(error.retry_after))),)
    return (("allow", error.metadata["allow"]),) if isinstance(error, MethodNotAllowed) else ()
