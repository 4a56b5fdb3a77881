"""The JSON-RPC binding (A2A section 9)."""

from codecs import BOM_UTF8
from types import MappingProxyType

import msgspec

from ..actors.subscriber import Batch, Subscriber
from ..limits import HandlerLimits
from ..protocol import codec
from ..protocol.errors import A2AError, InvalidRequest, LimitExceeded, MethodNotFound, ParseError
from ..protocol.requests import Operation
from ..runtime.service import Service
from .http import JSON, EventResponse, RequestHead, Response
from .parameters import call_of, check_content_type, check_version, error_headers

NO_ID = b"null"

_OPERATIONS = MappingProxyType({operation.method: operation for operation in Operation})
# Errors travel with status 200, but for those that proxies and HTTP clients know how to act on.
_HTTP_LEVEL = (401, 403, 413, 429, 503)
_NO_PARAMS = msgspec.Raw(b"{}")


class Envelope(msgspec.Struct):
    jsonrpc: object = None
    id: str | int | float | None = None
    method: object = None
    params: msgspec.Raw = _NO_PARAMS


_decode_envelope = msgspec.json.Decoder(Envelope).decode


async def respond(service: Service, head: RequestHead, body: bytes) -> Response | EventResponse:
    call_id = NO_ID
    try:
        check_content_type(head)
        envelope, call_id = read_envelope(body, service.limits)
        method = method_of(envelope)
        check_version(head)
        operation = _OPERATIONS.get(method)
        if operation is None:
            raise MethodNotFound(f"There is no method {method[:100]!r}. Use one of {', '.join(_OPERATIONS)}.")
        params = (
            _NO_PARAMS if len(envelope.params) == 4 and bytes(envelope.params) == b"null" else envelope.params
        )
        result = await service.handle(operation, codec.decode(params, operation.request_type), call_of(head))
    except A2AError as error:
        return error_response(error, call_id)
    if isinstance(result, Subscriber):
        return EventResponse(result, EventFraming(call_id))
    return Response(200, JSON, b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (call_id, result))


def read_envelope(payload: bytes, limits: HandlerLimits) -> tuple[Envelope, bytes]:
    """The request, and its id as JSON."""
    codec.check_depth(payload, limits.max_json_depth)
    try:
        envelope = _decode_envelope(payload.removeprefix(BOM_UTF8))
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"This is not one JSON-RPC request: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ParseError(f"Invalid JSON: {error}") from None
    # The id is repeated in every event of a stream.
    if isinstance(envelope.id, str) and len(envelope.id) > limits.effective_max_message_id_length:
        raise LimitExceeded.of("The request's id", "max_id_length", limits.effective_max_message_id_length)
    return envelope, codec.encode(envelope.id)


def method_of(envelope: Envelope) -> str:
    if envelope.jsonrpc != "2.0":
        raise InvalidRequest('The request needs "jsonrpc": "2.0".')
    if not isinstance(envelope.method, str):
        raise InvalidRequest('The request needs a "method", which is a string.')
    return envelope.method


def encode_error(error: A2AError, call_id: bytes) -> bytes:
    body = {"code": error.codes.json_rpc, "message": str(error), "data": error.details()}
    return b'{"jsonrpc":"2.0","id":%b,"error":%b}' % (call_id, codec.encode(body))


def error_response(error: A2AError, call_id: bytes = NO_ID) -> Response:
    status = error.codes.http if error.codes.http in _HTTP_LEVEL else 200
    return Response(status, JSON + error_headers(error), encode_error(error, call_id))


class EventFraming:
    __slots__ = ("_call_id",)

    def __init__(self, call_id: bytes) -> None:
        self._call_id = call_id

    def events(self, batch: Batch) -> bytes:
        return self._call_id.join(batch.rendered(_around_the_id))

    def error(self, error: A2AError) -> bytes:
        return b"data: %b\n\n" % encode_error(error, self._call_id)


def _around_the_id(batch: Batch) -> tuple[bytes, ...]:
    """The batch as server-sent events, cut wherever a subscriber's own id goes."""
    *events, last = batch.events
    return (
        b'id: %d\ndata: {"jsonrpc":"2.0","id":' % batch.first,
        *[
            b',"result":%b}\n\nid: %d\ndata: {"jsonrpc":"2.0","id":' % (event, following)
            for following, event in enumerate(events, batch.first + 1)
        ],
        b',"result":%b}\n\n' % last,
    )
