"""Which binding answers which path."""

from ..protocol.card import CARD_PATH
from ..protocol.errors import A2AError
from ..runtime.service import Service
from . import jsonrpc
from .card import CardRoute
from .http import EventResponse, RequestHead, Response, text_response


class Routes:
    def __init__(self, service: Service, own_url: str, public_url: str | None) -> None:
        self._service = service
        self._own_url = own_url
        self._public_url = public_url and public_url.rstrip("/")
        self._card = CardRoute(service.card)

    async def respond(self, head: RequestHead, body: bytes) -> Response | EventResponse:
        if head.path == "/":
            if head.method == "POST":
                return await jsonrpc.respond(self._service, head, body)
            hint = f"This is an A2A agent. POST JSON-RPC here; its card is at {CARD_PATH}."
            return text_response(405, hint, (("allow", "POST"),))
        if head.path == CARD_PATH:
            if head.method in ("GET", "HEAD"):
                return self._card.respond(head, self._base_url(head))
            return text_response(405, "The card can only be read.", (("allow", "GET, HEAD"),))
        return text_response(404, f"Nothing is here. The agent's card is at {CARD_PATH}.")

    def refuse(self, head: RequestHead | None, error: A2AError) -> Response:
        return jsonrpc.error_response(error)

    def _base_url(self, head: RequestHead) -> str:
        host = head.headers.get("host")
        return self._public_url or (f"{head.scheme}://{host}" if host else self._own_url)
