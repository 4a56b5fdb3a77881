"""The JSON-RPC envelope, which HTTP and WebSocket both carry."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from types import MappingProxyType

import msgspec

from ...limits import HandlerLimits
from ...protocol import codec
from ...protocol.errors import A2AError, InvalidRequest, LimitExceeded, MethodNotFound, ParseError
from ...protocol.requests import Operation

NO_ID = b"null"
RESULT = b'{"jsonrpc":"2.0","id":%b,"result":%b}'
OPERATIONS = MappingProxyType({operation.method: operation for operation in Operation})

_NO_PARAMS = msgspec.Raw(b"{}")


class Envelope(msgspec.Struct, rename="camel"):
    jsonrpc: object = None
    id: str | int | float | None = None
    method: object = None
    params: msgspec.Raw = _NO_PARAMS
    # On WebSocket only.
    service_params: object = None
    cancel_stream: object = None


_decode_envelope = msgspec.json.Decoder(Envelope).decode


def read_envelope(payload: bytes, limits: HandlerLimits) -> tuple[Envelope, bytes]:
    """The request, and its id as JSON."""
    codec.check_depth(payload, limits.max_json_depth)
    try:
        envelope = _decode_envelope(payload.removeprefix(BOM_UTF8))
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"This is not one JSON-RPC request: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ParseError(f"Invalid JSON: {error}") from None
    call_id = codec.encode(envelope.id)
    # The id is repeated in every event of a stream.
    if len(call_id) > limits.max_id_length and len(str(envelope.id)) > limits.effective_max_message_id_length:
        raise LimitExceeded.of("The request's id", "max_id_length", limits.effective_max_message_id_length)
    if len(envelope.params) == 4 and bytes(envelope.params) == b"null":
        envelope.params = _NO_PARAMS
    return envelope, call_id


def method_of(envelope: Envelope) -> str:
    if envelope.jsonrpc != "2.0":
        raise InvalidRequest('The request needs "jsonrpc": "2.0".')
    if not isinstance(envelope.method, str):
        raise InvalidRequest('The request needs a "method", which is a string.')
    return envelope.method


def no_such_method(method: str, known: Mapping[str, Operation] = OPERATIONS) -> MethodNotFound:
    return MethodNotFound(
        f"There is no method {method[:100]!r} in this version. Use one of {', '.join(known)}."
    )


def encode_error(error: A2AError, call_id: bytes) -> bytes:
    body = {"code": error.codes.json_rpc, "message": str(error), "data": error.details()}
    return b'{"jsonrpc":"2.0","id":%b,"error":%b}' % (call_id, codec.encode(body))
