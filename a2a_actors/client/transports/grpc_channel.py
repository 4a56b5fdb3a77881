"""A gRPC channel to one agent, and what its failures mean. All here runs on an asyncio loop beside trio.

A request leaves only on a channel that is connected, so a failure to connect is known not to have run it.
"""

import asyncio
import base64
import ssl
from types import MappingProxyType
from typing import Any, final
from urllib.parse import quote

import grpc

from ...net.connect import broken, proxy_for
from ...net.http import Headers, revealed
from ...net.pem import PemContext
from ...portal import ThreadChannel
from ...protocol import errors
from ...protocol.errors import A2AError, ConfigError, InvalidParams, LimitExceeded, ParseError
from ...protocol.grpc import FIRST_EVENT_ID, SERVICE, STATUS_DETAILS
from ...protocol.grpc import codec as protobuf
from ...protocol.requests import Operation
from ..errors import ConnectionFailed, TimedOut, event_too_large, not_a2a, remote_error, reply_too_large
from .base import Endpoint, Item

EVENTS_AHEAD = 256

_INT32 = 2**31 - 1
_State = grpc.ChannelConnectivity
# What a status means that comes without an ErrorInfo.
_BY_STATUS = MappingProxyType(
    {
        "UNAUTHENTICATED": errors.Unauthenticated,
        "PERMISSION_DENIED": errors.PermissionDenied,
        "INVALID_ARGUMENT": errors.InvalidParams,
        "NOT_FOUND": errors.TaskNotFound,
        "FAILED_PRECONDITION": errors.UnsupportedOperation,
        "UNIMPLEMENTED": errors.MethodNotFound,
        "RESOURCE_EXHAUSTED": errors.Unavailable,
        "DEADLINE_EXCEEDED": errors.Unavailable,
    }
)


class NotConnected(ConnectionFailed):
    """gRPC does not say why."""

    may_have_run = False


@final
class Channel:
    """Raises ConfigError. It is made on trio, and connects at its first call."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._options = _options(endpoint)
        self._credentials = (
            _credentials(endpoint.dialer.ssl_context) if endpoint.address.is_encrypted else None
        )
        self._current: grpc.aio.Channel | None = None
        self._calls: dict[grpc.aio.Channel, int] = {}

    async def call(
        self, operation: Operation, request: bytes, headers: Headers, items: ThreadChannel[Item]
    ) -> None:
        """Put each response into `items`, as fast as they are taken out."""
        channel = self._current = self._current or self._open()
        self._calls[channel] = self._calls.get(channel, 0) + 1
        try:
            await self._connect(channel)
            await self._exchange(channel, operation, request, headers, items)
            return
        except grpc.aio.AioRpcError as error:
            failure = self._explained(error, operation)  # raised outside, as the cause quotes the peer
        finally:
            self._calls[channel] -= 1
            if channel is not self._current and not self._calls[channel]:
                del self._calls[channel]
                await channel.close()
        raise failure

    async def close(self) -> None:
        channel, self._current = self._current, None
        if channel is not None:
            await channel.close()

    def _open(self) -> grpc.aio.Channel:
        # With the scheme spelled out, a host named `unix` is still a host.
        target = f"dns:///{self._endpoint.address.host_and_port}"
        if self._credentials is None:
            return grpc.aio.insecure_channel(target, self._options)
        return grpc.aio.secure_channel(target, self._credentials, self._options)

    async def _connect(self, channel: grpc.aio.Channel) -> None:
        if channel.get_state() is _State.READY:
            return
        place, timeout = self._endpoint.address.host_and_port, self._endpoint.limits.connect_timeout
        failure: ConnectionFailed = NotConnected(
            f"{place} takes connections, and none for gRPC could be made."
        )
        try:
            async with asyncio.timeout(timeout):
                while (state := channel.get_state(try_to_connect=True)) in (_State.IDLE, _State.CONNECTING):
                    await channel.wait_for_state_change(state)
            if state is _State.READY:
                return
        except TimeoutError:
            failure = TimedOut.of(f"There was no connection to {place}", "connect_timeout", timeout)
            failure.may_have_run = False
        if channel is self._current:
            self._current = None  # it would back off by a schedule of its own
        raise failure

    async def _exchange(
        self,
        channel: grpc.aio.Channel,
        operation: Operation,
        request: bytes,
        headers: Headers,
        items: ThreadChannel[Item],
    ) -> None:
        method = f"/{SERVICE}/{operation.method}"
        start: Any = channel.unary_stream(method) if operation.streams else channel.unary_unary(method)
        call = start(request, metadata=[(name.lower(), value) for name, value in revealed(headers)])
        try:
            if not operation.streams:
                await items.put((None, self._decoded(await call, operation)))
                return
            first = str((await call.initial_metadata()).get(FIRST_EVENT_ID))
            number = int(first) if first.isascii() and first.isdigit() and len(first) < 20 else None
            while isinstance(payload := await call.read(), bytes):
                item = None if number is None else str(number), self._decoded(payload, operation)
                await items.put(
                    item, fills=len(payload) * EVENTS_AHEAD > self._endpoint.limits.max_unread_bytes
                )
                number = None if number is None else number + 1
        finally:
            call.cancel()

    def _decoded(self, payload: bytes, operation: Operation) -> Any:
        limits = self._endpoint.limits
        if len(payload) > (limits.max_event_bytes if operation.streams else limits.max_response_bytes):
            raise self._too_large(operation)
        try:
            return protobuf.decode(payload, operation.response_type)
        except (ParseError, InvalidParams) as error:
            raise not_a2a("The agent's reply", error) from None

    def _too_large(self, operation: Operation) -> LimitExceeded:
        limits = self._endpoint.limits
        if operation.streams:
            return event_too_large(limits.max_event_bytes)
        return reply_too_large(limits.max_response_bytes)

    def _explained(self, failure: grpc.aio.AioRpcError, operation: Operation) -> A2AError:
        status, text = failure.code().name, failure.details() or ""
        trailers: dict[str, Any] = dict(list(failure.trailing_metadata() or ()))
        if details := protobuf.error_details(trailers.get(STATUS_DETAILS, b"")):
            error = remote_error(text, details, retry_after=trailers.get("retry-after", ""))
            if type(error) is not errors.InternalError or status not in _BY_STATUS:
                return error
        if status in ("UNAVAILABLE", "CANCELLED"):
            error = broken(self._endpoint.address)
        else:
            kind = _BY_STATUS.get(status, errors.InternalError)
            # gRPC itself refuses a large message, on either side, and only its words tell which.
            if status == "RESOURCE_EXHAUSTED" and "larger than max" in text:
                if "CLIENT: " in text:
                    return self._too_large(operation)
                kind = errors.RequestTooLarge
            error = kind(f"The agent answered with the gRPC status {status}. See remote_message.")
        error.remote_message = text
        return error


def _options(endpoint: Endpoint) -> list[tuple[str, Any]]:
    limits, proxy = endpoint.limits, proxy_for(endpoint.address)
    largest = max(limits.max_response_bytes, limits.max_event_bytes)
    options: dict[str, Any] = {
        "max_receive_message_length": min(largest, _INT32),
        "use_local_subchannel_pool": 1,
        "service_config_disable_resolution": 1,  # or DNS could turn on retries of a send
        "enable_http_proxy": int(proxy is not None),
        "primary_user_agent": "a2a-actors",
    }
    if proxy is not None:
        login = "".join(f"{base64.b64decode(v.reveal().split()[1]).decode()}@" for _, v in proxy.headers)
        if proxy.address.is_encrypted or login.count("@") > 1:  # gRPC would go round it instead
            raise ConfigError("gRPC can use only a proxy whose own URL is http://, with no @ in its login.")
        options["http_proxy"] = f"http://{quote(login, safe=':@')}{proxy.address.host_and_port}"
    return [(f"grpc.{name}", value) for name, value in options.items()]


def _credentials(given: ssl.SSLContext | None) -> grpc.ChannelCredentials:
    context = given or ssl.create_default_context()
    trusted = "".join(map(ssl.DER_cert_to_PEM_cert, context.get_ca_certs(binary_form=True))).encode()
    chain = key = b""
    if isinstance(context, PemContext):
        trusted, chain, key = trusted + context.authorities, context.chain, context.key
    if chain and not key:
        raise ConfigError("gRPC cannot use an encrypted key. Give it without a passphrase.")
    if given and not trusted:  # gRPC would trust its own list of authorities instead
        raise ConfigError(
            "gRPC finds no authority to trust in ssl_context. Load one into a PemContext, by cafile."
        )
    return grpc.ssl_channel_credentials(trusted or None, key or None, chain or None)
