"""One request on any transport: its headers, its time limit, and when it may be repeated."""

import random
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import closing
from typing import Any, TypeAlias, TypeVar, final

import trio
from msgspec import structs

from ..net.http import Headers
from ..protocol.card import AgentInterface
from ..protocol.errors import A2AError, InvalidParams, RateLimited, Unavailable
from ..protocol.requests import Operation
from .config import AgentConfig, ClientLimits, complaint_about, is_header_value
from .errors import ConnectionFailed, TimedOut, invalid_response, no_answer, silent_stream
from .transports.base import EXTENSIONS_HEADER, Item, Reply, Transport

T = TypeVar("T")

HeaderHook: TypeAlias = Callable[[Operation], Mapping[str, str]]

_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 10
_SHORTEST_SECRET = 6  # hiding anything shorter would garble ordinary words


@final
class Exchange:
    """A reply under its time limit: one for the whole of a call, or one for each silence of a stream."""

    __slots__ = ("_config", "_deadline", "_reply", "operation")

    def __init__(self, config: AgentConfig, operation: Operation, reply: Reply, deadline: float) -> None:
        self.operation = operation
        self._config = config
        self._reply = reply
        self._deadline = None if operation.streams else deadline

    async def receive(self) -> list[Item] | None:
        limits, streams = self._config.limits, self.operation.streams
        if self._deadline is None:
            self._deadline = trio.current_time() + limits.stream_idle_timeout
        try:
            with trio.CancelScope(deadline=self._deadline):
                items = await self._reply.receive()
                if streams:
                    self._deadline = None
                return items
        except A2AError as error:
            hide_secrets(error, self._config)
            raise
        if streams:
            raise silent_stream(limits)
        raise no_answer(limits)

    def close(self) -> None:
        self._reply.close()


@final
class Caller:
    def __init__(
        self,
        config: AgentConfig,
        interface: AgentInterface,
        transport: Transport,
        extensions: Iterable[str],
        header_hook: HeaderHook | None,
    ) -> None:
        self.limits = config.limits
        configured = [v.reveal() for name, v in config.headers.items() if name.lower() == EXTENSIONS_HEADER]
        self._extensions = (*configured, *([extensions] if isinstance(extensions, str) else extensions))
        self._config = config
        self._tenant = interface.tenant
        self._transport = transport
        self._header_hook = header_hook

    async def start(
        self,
        operation: Operation,
        request: Any,
        headers: Iterable[tuple[str, str]] = (),
        extensions: tuple[str, ...] = (),
    ) -> Exchange:
        if self._tenant:
            request = structs.replace(request, tenant=self._tenant)
        headers = self._own_headers(operation, list(headers), self._extensions + extensions)
        with trio.move_on_after(self.limits.request_timeout) as scope:
            try:
                reply = await self._transport.start(operation, request, headers)
            except A2AError as error:
                hide_secrets(error, self._config)
                raise
            return Exchange(self._config, operation, reply, scope.deadline)
        raise no_answer(self.limits)

    def _own_headers(
        self, operation: Operation, headers: list[tuple[str, str]], extensions: tuple[str, ...]
    ) -> list[tuple[str, str]]:
        if extensions:
            headers.append((EXTENSIONS_HEADER, ",".join(dict.fromkeys(extensions))))
        for name, value in headers:
            if not is_header_value(value):
                raise InvalidParams(f"The header {name} can carry only one line of printable ASCII.")
        if self._header_hook is not None:
            added = self._header_hook(operation)
            if complaint := complaint_about(added):
                raise InvalidParams(f"From header_hook, {complaint}.")
            headers += added.items()
        return headers

    async def call(self, operation: Operation, request: Any) -> Any:
        """Any operation with one response but a send, which `following` makes."""

        async def attempt() -> Any:
            with closing(await self.start(operation, request)) as exchange:
                while (items := await exchange.receive()) is not None:
                    if items:
                        return items[0][1]
            raise invalid_response("The agent's reply is empty.")

        # A push config without an id would be created twice.
        is_repeatable = operation is not Operation.CREATE_PUSH or bool(request.id)
        return await with_retries(attempt, self.limits, is_repeatable=is_repeatable)


async def with_retries(
    attempt: Callable[[], Awaitable[T]], limits: ClientLimits, *, is_repeatable: bool
) -> T:
    retries = 0
    while True:
        try:
            return await attempt()
        except (ConnectionFailed, Unavailable) as error:
            asked = pause_asked_for(error)
            is_worth_it = retries < limits.max_retries and asked <= limits.request_timeout
            if not (is_worth_it and _may_retry(error, is_repeatable)):
                raise
        await trio.sleep(asked + jittered(min(_FIRST_PAUSE * 2 ** min(retries, 10), _LONGEST_PAUSE)))
        retries += 1


def _may_retry(error: ConnectionFailed | Unavailable, is_repeatable: bool) -> bool:
    if isinstance(error, Unavailable):
        # A proxy also says 503 when the agent dropped a request that it had begun. Only 429 is a refusal.
        return is_repeatable or isinstance(error, RateLimited)
    # A call that has used up a time limit ends there, or the limit would not be one.
    return not (isinstance(error, TimedOut) or error.is_lasting) and (is_repeatable or not error.may_have_run)


def pause_asked_for(error: A2AError) -> float:
    return error.retry_after if isinstance(error, Unavailable) else 0


def jittered(seconds: float) -> float:
    """So that the clients of a restarted agent do not all come back at once."""
    return seconds * random.uniform(0.75, 1)


def standing_headers(config: AgentConfig, version: str) -> Headers:
    is_named = any(name.lower() == "user-agent" for name in config.headers)
    return (
        ("a2a-version", version),
        *(() if is_named else (("user-agent", "a2a-actors"),)),
        *(header for header in config.headers.items() if header[0].lower() != EXTENSIONS_HEADER),
    )


def hide_secrets(error: A2AError, config: AgentConfig) -> None:
    """Some agents quote the credentials that they refuse."""
    query = config.card_address().target.partition("?")[2]
    words = [pair.rpartition("=")[2] or pair for pair in query.split("&")]
    words += [secret.reveal().split()[-1] for secret in config.headers.values()]
    for word in words:
        if len(word) >= _SHORTEST_SECRET:
            error.remote_message = error.remote_message.replace(word, "***")
            for key in error.metadata.keys() - {"taskId"}:  # which may well hold a tenant's header
                error.metadata[key] = error.metadata[key].replace(word, "***")
