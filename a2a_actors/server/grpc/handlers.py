"""The gRPC binding (A2A section 10): its calls, as handlers on an asyncio loop. Needs the extra `grpc`.

Each handler is declared to take a stream of requests, which is the same on the wire. That way it starts
before its one request is read, so it can refuse a caller first, and bound the wait.
"""

import asyncio
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeAlias, TypeVar, final
from urllib.parse import unquote

import grpc
import msgspec

from ...actors.subscriber import Batch, Subscriber
from ...portal import Portal
from ...protocol import codec
from ...protocol.card import PROTOCOL_VERSION
from ...protocol.errors import A2AError, InvalidRequest, LimitExceeded, Unavailable
from ...protocol.grpc import FIRST_EVENT_ID, STATUS_DETAILS
from ...protocol.grpc import codec as protobuf
from ...protocol.requests import Operation
from ...protocol.types import Event
from ...runtime.caller import Call
from ..bindings.endpoint import Endpoint, Mount
from ..bindings.parameters import version_of, wrong_version
from ..bridge.batcher import Convoy
from ..bridge.request import Relay
from ..http.messages import RequestHead, joined_headers
from ..security.origins import Arrival, Exposure
from .uploads import Reads

T = TypeVar("T")

_Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
_Certificate: TypeAlias = tuple[tuple[str, tuple[bytes, ...]], ...]

# Converting more than this may take long enough to hold up other calls.
_LARGE = 256 * 1024
_DEEPEST = protobuf.MAX_STRUCT_DEPTH + 10  # no request that can be read nests this deep
_NAME_KINDS = (("peer_dns", "DNS"), ("peer_uri", "URI"), ("peer_email", "email"), ("peer_ip", "IP Address"))
_CERTIFIED = ("x509_common_name", "x509_subject_alternative_name", *(key for key, _ in _NAME_KINDS))


@final
class Handlers:
    """Those of one agent. `portal` is the trio loop of its runtime."""

    def __init__(
        self, mount: Mount, exposure: Exposure, own_url: str, portal: Portal, *, has_tls: bool
    ) -> None:
        self._mount, self._exposure, self._portal, self._has_tls = mount, exposure, portal, has_tls
        self._base_url = exposure.public_url or own_url
        self._supervisor = mount.gate.supervisor
        self._limits = self._supervisor.limits
        self._convoy = Convoy()
        self._reads = Reads(portal, self._supervisor)
        # As on HTTP, the same credentials on the same connection keep their checked identity.
        self._endpoint_for = lru_cache(maxsize=256)(self._endpoint)

    def by_method(self) -> dict[str, Any]:
        return {
            operation.method: (
                grpc.stream_stream_rpc_method_handler
                if operation.streams
                else grpc.stream_unary_rpc_method_handler
            )(partial(self._handle, operation))
            for operation in Operation
        }

    def _endpoint(self, peer: str, metadata: tuple[Any, ...], certificate: _Certificate) -> Endpoint:
        headers = joined_headers((key, value) for key, value in metadata if isinstance(value, str))
        address = unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
        head = RequestHead("POST", "", "", headers, "", address, certificate=_as_in_ssl(dict(certificate)))
        arrival = Arrival(self._base_url, self._exposure.client_address(head), ())
        # The service of 0.3 has another name, so a call to this one without a version cannot mean that.
        return Endpoint(self._mount, head, arrival, version_of(head, PROTOCOL_VERSION))

    async def _handle(self, operation: Operation, _requests: object, context: _Context) -> bytes | None:
        certified = context.auth_context() if self._has_tls else {}
        certificate = tuple([(key, tuple(certified[key])) for key in _CERTIFIED if key in certified])
        endpoint = self._endpoint_for(context.peer(), tuple(context.invocation_metadata() or ()), certificate)
        try:
            with self._convoy:
                return await self._answer(operation, endpoint, context)
        except A2AError as error:
            code = grpc.StatusCode[error.codes.grpc]
            text, status = protobuf.encode_error(error, code.value[0])
            await context.abort(code, text, (*endpoint.error_headers(error), (STATUS_DETAILS, status)))

    async def _answer(self, operation: Operation, endpoint: Endpoint, context: _Context) -> bytes | None:
        call = endpoint.visit.standing or await self._admit(endpoint)
        if endpoint.version != PROTOCOL_VERSION:
            raise wrong_version(endpoint.version)
        request = await self._read(operation, context)
        with Relay(
            self._portal, self._mount.load, partial(endpoint.perform, operation, request, call)
        ) as relay:
            result = await relay.answer()
            if isinstance(result, Subscriber):
                await self._stream(relay, endpoint, context)
                return None
        if endpoint.headers:
            await context.send_initial_metadata(endpoint.headers)
        return await _convert(_encode, result, operation.response_type)

    async def _admit(self, endpoint: Endpoint) -> Call:
        with Relay(self._portal, self._mount.load, endpoint.visit.admit) as relay:
            return await relay.answer()

    async def _read(self, operation: Operation, context: _Context) -> Any:
        payload = await self._reads.bounded(context.read())
        if not isinstance(payload, bytes):
            raise InvalidRequest("The call has no request.")
        await self._convoy.join()
        request = await _convert(protobuf.decode, payload, operation.request_type)
        if (most := self._mount.service.limits.max_json_depth) < _DEEPEST:
            codec.check_depth(codec.encode(request), most)
        return request

    async def _stream(self, relay: Relay[Any], endpoint: Endpoint, context: _Context) -> None:
        now, timeout, has_begun = asyncio.get_running_loop().time, self._limits.write_timeout, False
        async for batch in relay:
            assert batch is not None
            if not has_begun:
                has_begun = True
                await context.send_initial_metadata((*endpoint.headers, (FIRST_EVENT_ID, str(batch.first))))
            is_large = sum(map(len, batch.events)) > _LARGE
            messages = (
                await asyncio.to_thread(batch.rendered, _messages) if is_large else batch.rendered(_messages)
            )
            try:
                async with asyncio.timeout(None) as writing:
                    for message in messages:
                        if now() + timeout > (writing.when() or 0):  # seldom, since timers are dear
                            writing.reschedule(now() + timeout * 1.01)
                        await context.write(message)
            except TimeoutError:
                self._portal.post(self._supervisor.count, "errors", "write_timeout")
                raise Unavailable(f"The stream was not read within write_timeout={timeout:g}.") from None
            if len(messages) < len(batch.events):
                _encode(batch.events[len(messages)], Event)  # raises what is wrong with it


async def _convert(function: Callable[[bytes, Any], T], payload: bytes, kind: type) -> T:
    return (
        function(payload, kind)
        if len(payload) <= _LARGE
        else await asyncio.to_thread(function, payload, kind)
    )


def _messages(batch: Batch) -> tuple[bytes, ...]:
    """Up to the first event that gRPC cannot carry."""
    messages = []
    for event in batch.events:
        try:
            messages.append(protobuf.encode(event, Event))
        except LimitExceeded:
            break
    return tuple(messages)


def _encode(result: bytes, kind: type) -> bytes:
    try:
        return protobuf.encode(result, kind)
    except LimitExceeded as error:
        error.args = (f"The answer cannot be sent. {error} Read it over another binding.",)
        # The work is done by now, and its caller may have no other way to learn the task's id.
        for name, inner in msgspec.json.decode(result).items():
            if (
                isinstance(inner, dict)
                and name != "metadata"
                and (found := inner.get("taskId") or inner.get("id"))
            ):
                error.metadata["taskId"] = found
        raise


def _as_in_ssl(certified: dict[str, tuple[bytes, ...]]) -> dict[str, Any] | None:
    """The names of a certificate, in the form of `SSLSocket.getpeercert`."""
    if not certified:
        return None
    kinds = {name: kind for key, kind in _NAME_KINDS for name in certified.get(key, ())}
    common, others = certified.get("x509_common_name", ()), certified.get("x509_subject_alternative_name", ())
    return {
        "subject": tuple((("commonName", name.decode()),) for name in common if name),  # gRPC has "" for none
        "subjectAltName": tuple((kinds[name], name.decode()) for name in others if name in kinds),
    }
