"""An agent in another process, with the methods of an embedded one."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any, Unpack, final

from msgspec import structs

from ..protocol.card import IDEMPOTENCY_EXTENSION, AgentCard, AgentInterface
from ..protocol.content import Content
from ..protocol.errors import ConfigError, PushNotificationNotSupported, StillWorking, UnsupportedOperation
from ..protocol.ids import new_id
from ..protocol.requests import Operation
from ..protocol.types import Message, Task
from ..runtime.handle import AgentHandle, MessageOptions, Outgoing, Sighting, outgoing
from .calling import Caller, HeaderHook
from .config import AgentConfig
from .dialing import Dialer
from .discovery import FetchedCard, choose_interface, fetch_card
from .errors import TimedOut
from .following import RemoteStream
from .tool import AgentTool
from .transport import Endpoint

_PUSH = (Operation.CREATE_PUSH, Operation.GET_PUSH, Operation.LIST_PUSH, Operation.DELETE_PUSH)


@asynccontextmanager
async def connect(
    config: AgentConfig | str,
    *,
    card: AgentCard | None = None,
    binding: str | None = None,
    tenant: str = "",
    extensions: Iterable[str] = (),
    ssl_context: ssl.SSLContext | None = None,
    header_hook: HeaderHook | None = None,
) -> AsyncIterator["RemoteAgent"]:
    """Reach an agent, by its config or its bare URL, for the length of the block.

    `card` saves fetching it. `binding`, such as "JSONRPC", overrides the card's order, and `tenant` the
    interface's tenant. `extensions` are asked for in every call. `header_hook(operation)` is called in the
    calling task for each request, and returns more headers, such as a trace's. It is not for credentials.
    """
    config = AgentConfig("agent", config) if isinstance(config, str) else config
    if not isinstance(config, AgentConfig):
        raise ConfigError("connect takes an AgentConfig or a URL.")
    config.validate()
    dialer = Dialer(config.limits.connect_timeout, ssl_context)
    fetched = FetchedCard(card) if card else await fetch_card(config, dialer)
    interface, address, kind = choose_interface(config, fetched.card, binding)
    interface = structs.replace(interface, tenant=tenant or interface.tenant)
    async with kind.open(Endpoint(address, dialer, config.limits)) as transport:
        caller = Caller(config, interface, transport, extensions, header_hook)
        yield RemoteAgent(config, dialer, fetched, interface, caller)


@final
class RemoteAgent(AgentHandle):
    """Made by `connect`. Any number of trio tasks may call it at once."""

    def __init__(
        self,
        config: AgentConfig,
        dialer: Dialer,
        fetched: FetchedCard,
        interface: AgentInterface,
        caller: Caller,
    ) -> None:
        self.config = config
        self.interface = interface
        self._dialer = dialer
        self._fetched = fetched
        self._caller = caller

    def __repr__(self) -> str:
        return f"<RemoteAgent {self.config.name!r}>"

    @property
    def card(self) -> AgentCard:
        return self._fetched.card

    async def refresh_card(self) -> AgentCard:
        """Fetch the card again, if it has changed. The interface in use stays."""
        self._fetched = await fetch_card(self.config, self._dialer, self._fetched)
        return self.card

    def as_tool(self) -> AgentTool:
        """This agent as a tool for a language model."""
        return AgentTool(self, self.config.name, self.config.limits.max_output_bytes)

    def stream(self, content: Content | Message, **options: Unpack[MessageOptions]) -> RemoteStream:
        """Send a message, and follow its task until it is finished or parked. Leaving stops nothing."""
        return self._stream(outgoing(content, options, return_immediately=False))

    def subscribe(self, task_id: str, *, last_event_id: str | None = None) -> RemoteStream:
        return self._following(
            Sighting(task_id), lambda stream: stream.begin_subscribing(last_event_id), until_settled=False
        )

    @property
    def _default_max_wait(self) -> float:
        return self.config.limits.max_wait

    async def _within(
        self, max_wait: float | None, sighting: Sighting, settle: Callable[[], Awaitable[Task]]
    ) -> Task:
        try:
            return await super()._within(max_wait, sighting, settle)
        except StillWorking:
            if sighting.task_id:
                raise
        limit = self._default_max_wait if max_wait is None else max_wait
        raise TimedOut.of("The agent may have got the message, but named no task", "max_wait", limit)

    async def _call(self, operation: Operation, request: Any) -> Any:
        if operation in _PUSH:
            self._check_push()
        elif operation is Operation.EXTENDED_CARD and not self.card.capabilities.extended_agent_card:
            raise UnsupportedOperation("The agent's card announces no extended card.")
        return await self._caller.call(operation, request)

    async def _send(self, sending: Outgoing, sighting: Sighting) -> Task:
        configuration = sending.request.configuration
        async with self._sending(sending, sighting, shows_events=False) as stream:
            task = stream.task if configuration.return_immediately else await stream.result()
        if (length := configuration.history_length) is not None:
            return structs.replace(task, history=task.history[-length:] if length else ())
        return task

    async def _wait(self, sighting: Sighting) -> Task:
        async with self._following(sighting, RemoteStream.begin_waiting, until_settled=True) as stream:
            return await stream.result()

    def _stream(self, sending: Outgoing) -> RemoteStream:
        return self._sending(sending, Sighting(), shows_events=True)

    def _sending(self, sending: Outgoing, sighting: Sighting, *, shows_events: bool) -> RemoteStream:
        if sending.request.configuration.task_push_notification_config is not None:
            self._check_push()
        runs_once = any(each.uri == IDEMPOTENCY_EXTENSION for each in self.card.capabilities.extensions)
        if sending.idempotency_key and not runs_once:
            raise UnsupportedOperation(
                "The agent's card does not announce idempotency keys, so a repeated send would run again."
            )
        if runs_once and not sending.idempotency_key:
            sending = structs.replace(sending, idempotency_key=new_id())
        return self._following(
            sighting,
            lambda stream: stream.begin_sending(sending, runs_once=runs_once, shows_events=shows_events),
            until_settled=True,
        )

    def _following(
        self, sighting: Sighting, begin: Callable[[RemoteStream], Awaitable[None]], *, until_settled: bool
    ) -> RemoteStream:
        can_stream = bool(self.card.capabilities.streaming)
        return RemoteStream(self._caller, sighting, begin, can_stream=can_stream, until_settled=until_settled)

    def _check_push(self) -> None:
        if not self.card.capabilities.push_notifications:
            raise PushNotificationNotSupported("The agent's card says that it does not call webhooks.")
