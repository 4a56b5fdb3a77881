"""The JSON-RPC binding on HTTP (A2A section 9), in version 1.0 and, by translation, in 0.3."""

from collections.abc import Callable, Sequence
from types import MappingProxyType

import msgspec

from ...actors.subscriber import Batch, Subscriber
from ...protocol import codec, v03
from ...protocol.card import PROTOCOL_VERSION
from ...protocol.errors import A2AError, TaskNotFound
from ...protocol.requests import ListTaskPushNotificationConfigsRequest, Operation
from ...protocol.types import FINISHED, SETTLED, TaskState
from ...runtime.caller import Call
from ..http.messages import EVENT_STREAM, JSON, EventResponse, Headers, Response
from .endpoint import Endpoint
from .envelope import (
    NO_ID,
    OPERATIONS,
    RESULT,
    Envelope,
    encode_error,
    method_of,
    no_such_method,
    read_envelope,
)
from .parameters import not_json, wrong_version

# Errors travel with status 200, but for those that proxies and HTTP clients know how to act on.
_HTTP_LEVEL = (401, 403, 413, 429, 503)
_OLD_OPERATIONS = MappingProxyType({method: operation for operation, method in v03.METHODS.items()})
_parse = msgspec.json.Decoder().decode


class JsonRpcRoute(Endpoint):
    __slots__ = ()

    async def respond(self, body: bytes) -> Response | EventResponse:
        call_id = NO_ID
        try:
            call = self.visit.standing or await self.admit()
            if not self.is_json:
                raise not_json(self.head)
            envelope, call_id = read_envelope(body, self.service.limits)
            method = method_of(envelope)
            if self.version != PROTOCOL_VERSION:
                return await self._respond_in_0_3(method, envelope, call_id, call)
            operation = OPERATIONS.get(method)
            if operation is None:
                raise no_such_method(method)
            result = await self.perform(
                operation, codec.decode(envelope.params, operation.request_type), call
            )
        except A2AError as error:
            return error_response(error, self.error_headers(error), call_id)
        if isinstance(result, Subscriber):
            return EventResponse(result, _Framing(call_id, _events), EVENT_STREAM + self.headers)
        return Response(200, JSON + self.headers, RESULT % (call_id, result))

    def refuse(self, error: A2AError) -> Response:
        return error_response(error, self.error_headers(error))

    async def _respond_in_0_3(
        self, method: str, envelope: Envelope, call_id: bytes, call: Call
    ) -> Response | EventResponse:
        if self.version != v03.VERSION or not self.mount.speaks_0_3 or method in OPERATIONS:
            raise wrong_version(self.version)
        operation = _OLD_OPERATIONS.get(method)
        if operation is None:
            raise no_such_method(method, _OLD_OPERATIONS)
        params = v03.params_up(operation, codec.decode(envelope.params, object))
        request = codec.convert(params, operation.request_type)
        if operation is Operation.GET_PUSH and not request.id:
            result: bytes | Subscriber = await self._first_push_config(request.task_id, call)
        else:
            result = await self.perform(operation, request, call)
        if isinstance(result, Subscriber):
            render = _old_send_events if operation is Operation.STREAM else _old_subscription_events
            return EventResponse(result, _Framing(call_id, render), EVENT_STREAM + self.headers)
        if operation is not Operation.EXTENDED_CARD:
            result = codec.encode(v03.result_down(operation, _parse(result)))
        return Response(200, JSON + self.headers, RESULT % (call_id, result))

    async def _first_push_config(self, task_id: str, call: Call) -> bytes:
        """In 0.3 a task mostly has one config, so its id may be left out."""
        request = ListTaskPushNotificationConfigsRequest(task_id=task_id, page_size=1)
        page = await self.perform(Operation.LIST_PUSH, request, call)
        assert isinstance(page, bytes)
        for config in _parse(page).get("configs", ()):
            return codec.encode(config)
        raise TaskNotFound(f"Task {task_id} has no push config.", taskId=task_id)


def error_response(error: A2AError, headers: Headers, call_id: bytes = NO_ID) -> Response:
    status = error.codes.http if error.codes.http in _HTTP_LEVEL else 200
    return Response(status, JSON + headers, encode_error(error, call_id))


class _Framing:
    __slots__ = ("_call_id", "_render")

    def __init__(self, call_id: bytes, render: Callable[[Batch], tuple[bytes, ...]]) -> None:
        self._call_id = call_id
        self._render = render

    def events(self, batch: Batch) -> bytes:
        return self._call_id.join(batch.rendered(self._render))

    def error(self, error: A2AError) -> bytes:
        return b"data: %b\n\n" % encode_error(error, self._call_id)


def _events(batch: Batch, results: Sequence[bytes] = ()) -> tuple[bytes, ...]:
    """The batch as server-sent events, cut wherever a subscriber's own id goes."""
    *events, last = results or batch.events
    return (
        b'id: %d\ndata: {"jsonrpc":"2.0","id":' % batch.first,
        *[
            b',"result":%b}\n\nid: %d\ndata: {"jsonrpc":"2.0","id":' % (event, following)
            for following, event in enumerate(events, batch.first + 1)
        ],
        b',"result":%b}\n\n' % last,
    )


def _old_events(batch: Batch, last_states: frozenset[TaskState]) -> tuple[bytes, ...]:
    return _events(
        batch, [codec.encode(v03.event_down(_parse(event), last_states)) for event in batch.events]
    )


def _old_send_events(batch: Batch) -> tuple[bytes, ...]:
    return _old_events(batch, SETTLED)


def _old_subscription_events(batch: Batch) -> tuple[bytes, ...]:
    return _old_events(batch, FINISHED)
