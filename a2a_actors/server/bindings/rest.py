"""The HTTP+JSON binding (A2A section 11)."""

from codecs import BOM_UTF8

from ...actors.subscriber import Batch, Subscriber
from ...protocol import codec
from ...protocol.card import PROTOCOL_VERSION
from ...protocol.errors import A2AError
from ...protocol.rest import MEDIA_TYPE, Location, read_request
from ..http.messages import EVENT_STREAM, JSON, EventResponse, Headers, RequestHead, Response
from ..security.origins import Arrival
from .endpoint import Endpoint, Mount
from .parameters import not_json, version_of, wrong_version

_A2A_JSON: Headers = (("content-type", MEDIA_TYPE),)


class RestRoute(Endpoint):
    __slots__ = ("_content_type", "_location")

    def __init__(self, mount: Mount, head: RequestHead, arrival: Arrival, location: Location) -> None:
        super().__init__(mount, head, arrival, version_of(head))
        self._location = location
        # The specification prefers its own type, and some clients read nothing but application/json.
        named = head.headers.get("content-type", "") + head.headers.get("accept", "")
        self._content_type = _A2A_JSON if MEDIA_TYPE in named.lower() else JSON

    async def respond(self, body: bytes) -> Response | EventResponse:
        try:
            call = self.visit.standing or await self.admit()
            if body and not self.is_json:
                raise not_json(self.head)
            if self.version != PROTOCOL_VERSION:
                raise wrong_version(self.version)
            codec.check_depth(body, self.service.limits.max_json_depth)
            request = read_request(self._location, self.head.query, body.removeprefix(BOM_UTF8))
            result = await self.perform(self._location.operation, request, call)
        except A2AError as error:
            return self.refuse(error)
        if isinstance(result, Subscriber):
            return EventResponse(result, _FRAMING, EVENT_STREAM + self.headers)
        return Response(200, self._content_type + self.headers, result)

    def refuse(self, error: A2AError) -> Response:
        return error_response(error, self.error_headers(error), self._content_type)


def error_response(error: A2AError, headers: Headers, content_type: Headers = JSON) -> Response:
    return Response(error.codes.http, content_type + headers, _encode_error(error))


def _encode_error(error: A2AError) -> bytes:
    codes = error.codes
    status = {"code": codes.http, "status": codes.grpc, "message": str(error), "details": error.details()}
    return codec.encode({"error": status})


class _Framing:
    def events(self, batch: Batch) -> bytes:
        return batch.rendered(_events)

    def error(self, error: A2AError) -> bytes:
        return b"event: error\ndata: %b\n\n" % _encode_error(error)


_FRAMING = _Framing()


def _events(batch: Batch) -> bytes:
    return b"".join([b"id: %d\ndata: %b\n\n" % numbered for numbered in enumerate(batch.events, batch.first)])
