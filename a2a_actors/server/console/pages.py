"""Pages for a site's operator, such as its metrics. They get no CORS headers, so no other site reads them."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias, final

from ...protocol.errors import A2AError, Unauthenticated
from ..bindings import rest
from ..bindings.endpoint import hints_for
from ..http.messages import Headers, RequestHead, Response, Route
from ..security.auth import Gate
from ..security.identity import Credentials, Identity
from ..security.origins import Arrival

Pages: TypeAlias = Mapping[str, Callable[[RequestHead, Arrival], Route]]  # by path

PRIVATE: Headers = (("cache-control", "no-store"), ("x-content-type-options", "nosniff"))


@final
class Page:
    """A `Route` behind `gate`'s authentication, if given. It does not count against a caller's rate."""

    def __init__(
        self,
        gate: Gate | None,
        make: Callable[[Identity], Awaitable[Response]],
        head: RequestHead,
        arrival: Arrival,
    ) -> None:
        self._gate = gate
        self._make = make
        self._credentials = Credentials(head.headers, arrival.address, head.certificate)

    async def screen(self) -> Response | None:
        return await self.respond(b"")

    async def respond(self, body: bytes) -> Response:
        try:
            identity = await self._gate.identify(self._credentials) if self._gate else Identity("")
            return await self._make(identity)
        except A2AError as error:
            return self.refuse(error)

    def refuse(self, error: A2AError) -> Response:
        if self._gate and isinstance(error, Unauthenticated):
            return rest.error_response(error, (("www-authenticate", self._gate.challenge),))
        return rest.error_response(error, hints_for(error))
