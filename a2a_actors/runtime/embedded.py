"""A runtime as the program that embeds it sees it."""

from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from math import inf
from typing import Any, TypeVar, final

import trio
from msgspec import structs

from ..actors.subscriber import Subscriber
from ..actors.task.messages import Want
from ..limits import HandlerLimits
from ..observability.metrics import Statistics
from ..protocol import codec
from ..protocol.card import AgentCard
from ..protocol.content import Content
from ..protocol.errors import InvalidParams
from ..protocol.ids import Scope
from ..protocol.log import TaskLog, encode_task
from ..protocol.requests import Operation, SubscribeToTaskRequest
from ..protocol.types import Task
from .caller import Call
from .handle import AgentHandle, EventStream, Outgoing, Sighting, outgoing
from .reader import BatchReader, LocalStream
from .service import Service
from .traced import in_span

R = TypeVar("R")


@final
class Runtime(AgentHandle):
    """A running agent. Made by `open_runtime`."""

    def __init__(self, service: Service, scope: Scope) -> None:
        self.service = service  # for bindings
        self._scope = scope
        # The host program is taken to understand its own agent's extensions.
        self._extensions = tuple(e.uri for e in service.card.capabilities.extensions if e.required)

    @property
    def card(self) -> AgentCard:
        return self.service.card

    @property
    def limits(self) -> HandlerLimits:
        return self.service.limits

    def statistics(self) -> Statistics:
        return self.service.system.statistics()

    def acting_as(self, caller: str = "", *, tenant: str = "") -> "Runtime":
        """The same runtime, as that caller sees it."""
        return Runtime(self.service, Scope(tenant, caller))

    async def resume(self, task_id: str, content: Content, *, key: str = "") -> Task:
        """Wake a waiting or parked task of any caller with a message, and return once that is accepted.

        If the turn that will wait for it is still running, this waits for that turn first. Repeating the call
        with the same `key` changes nothing.
        """
        await trio.lowlevel.checkpoint()
        request = self._checked(outgoing(content, {"task_id": task_id}, return_immediately=True).request)
        return _task(await self.service.resume(request, key))

    def subscribe(
        self, task_id: str, *, last_event_id: str | None = None
    ) -> AbstractAsyncContextManager[EventStream]:
        call = Call(self._scope.caller, self._extensions, last_event_id=last_event_id or "")
        return self._follow(Operation.SUBSCRIBE, SubscribeToTaskRequest(id=task_id), call)

    @property
    def _default_max_wait(self) -> float:
        return inf  # `turn_timeout` bounds each turn

    async def _call(self, operation: Operation, request: Any) -> Any:
        await trio.lowlevel.checkpoint()
        call = Call(self._scope.caller, self._extensions)
        response = await self.service.handle(operation, self._checked(request), call)
        assert isinstance(response, bytes)
        return codec.decode(response, operation.response_type)

    def _send(self, sending: Outgoing, sighting: Sighting) -> Coroutine[Any, Any, Task]:
        if self.service.tracer is None:
            return self._deliver(sending, sighting)
        return in_span(self.service.tracer, Operation.SEND.method, self._deliver, sending, sighting)

    async def _deliver(self, sending: Outgoing, sighting: Sighting) -> Task:
        await trio.lowlevel.checkpoint_if_cancelled()
        service, request, call = self.service, self._checked(sending.request), self._call_for(sending)
        configuration = request.configuration
        will_wait = not configuration.return_immediately
        scope = service.scope_of(Operation.SEND, request, call)
        # Shielded, or a cancellation could leave a task whose id nobody knows. `store_timeout` bounds it.
        with trio.CancelScope(shield=True):
            log = await service.deliver(request, scope, call, Want.ACCEPTED, will_wait=will_wait)
        sighting.task_id, sighting.context_id = log.task_id, log.context_id
        if will_wait:
            log = await service.settled(log.task_id, scope)
        return _task(log, configuration.history_length)

    async def _wait(self, sighting: Sighting) -> Task:
        await trio.lowlevel.checkpoint()
        return _task(await self.service.settled(sighting.task_id, self._scope))

    def _stream(self, sending: Outgoing) -> AbstractAsyncContextManager[EventStream]:
        return self._follow(Operation.STREAM, sending.request, self._call_for(sending))

    @asynccontextmanager
    async def _follow(self, operation: Operation, request: Any, call: Call) -> AsyncIterator[EventStream]:
        await trio.lowlevel.checkpoint()
        subscriber = await self.service.handle(operation, self._checked(request), call)
        assert isinstance(subscriber, Subscriber)
        with closing(BatchReader(subscriber)) as reader:
            yield LocalStream(reader)

    def _call_for(self, sending: Outgoing) -> Call:
        extensions = tuple(dict.fromkeys((*sending.extensions, *self._extensions)))
        return Call(self._scope.caller, extensions, sending.idempotency_key)

    def _checked(self, request: R) -> R:
        """Through JSON and back, which checks it as a binding would and shares nothing with the caller."""
        if self._scope.tenant:
            request = structs.replace(request, tenant=self._scope.tenant)  # type: ignore[type-var]
        try:
            return codec.decode(codec.encode_checked(request, self.limits.max_json_depth), type(request))
        except ValueError as error:
            raise InvalidParams(f"This cannot be sent: {error}.") from None


def _task(log: TaskLog, history_length: int | None = None) -> Task:
    return codec.decode(encode_task(log, history_length), Task)
