"""`AgentHandle` and its kin for asyncio and for blocking code. The logic is all in the trio classes."""

from typing import Self, final

from typing_extensions import TypeVar

from ..client import AgentTool, Dialogue, RemoteAgent
from ..limits import HandlerLimits
from ..observability.metrics import Statistics
from ..portal import TrioPortal
from ..protocol.card import AgentCard
from ..runtime.embedded import Runtime
from ..runtime.handle import AgentHandle
from ..server.listener import serve
from .wrappers import Crossed, awaited, awaited_stream, blocking, blocking_stream, served

Handle = TypeVar("Handle", bound=AgentHandle, default=AgentHandle, covariant=True)


class _CrossedDialogue(Crossed[Dialogue]):
    @property
    def context_id(self) -> str:
        return self.handle.context_id

    @property
    def task_id(self) -> str:
        return self.handle.task_id


@final
class AsyncioDialogue(_CrossedDialogue):
    send = awaited(Dialogue.send)
    wait = awaited(Dialogue.wait)
    stream = awaited_stream(Dialogue.stream)
    cancel = awaited(Dialogue.cancel)


@final
class BlockingDialogue(_CrossedDialogue):
    send = blocking(Dialogue.send)
    wait = blocking(Dialogue.wait)
    stream = blocking_stream(Dialogue.stream)
    cancel = blocking(Dialogue.cancel)


class _CrossedTool(Crossed[AgentTool]):
    def __init__(self, tool: AgentTool, portal: TrioPortal) -> None:
        super().__init__(tool, portal)
        self.name = tool.name
        self.description = tool.description
        self.input_schema = tool.input_schema


@final
class AsyncioTool(_CrossedTool):
    call = awaited(AgentTool.call)


@final
class BlockingTool(_CrossedTool):
    call = blocking(AgentTool.call)


class _CrossedHandle(Crossed[Handle]):
    @property
    def card(self) -> AgentCard:
        return self.handle.card


class AsyncioHandle(_CrossedHandle[Handle]):
    """An agent, embedded or remote, for asyncio code to call."""

    send = awaited(AgentHandle.send)
    wait = awaited(AgentHandle.wait)
    stream = awaited_stream(AgentHandle.stream)
    subscribe = awaited_stream(AgentHandle.subscribe)
    get = awaited(AgentHandle.get)
    list = awaited(AgentHandle.list)
    cancel = awaited(AgentHandle.cancel)
    create_push_config = awaited(AgentHandle.create_push_config)
    get_push_config = awaited(AgentHandle.get_push_config)
    list_push_configs = awaited(AgentHandle.list_push_configs)
    delete_push_config = awaited(AgentHandle.delete_push_config)
    extended_card = awaited(AgentHandle.extended_card)

    def dialogue(self, *, context_id: str = "", task_id: str = "") -> AsyncioDialogue:
        """A conversation that keeps track of the ids."""
        return AsyncioDialogue(Dialogue(self.handle, context_id=context_id, task_id=task_id), self.portal)


class BlockingHandle(_CrossedHandle[Handle]):
    """An agent, embedded or remote, for blocking code to call from any number of threads."""

    send = blocking(AgentHandle.send)
    wait = blocking(AgentHandle.wait)
    stream = blocking_stream(AgentHandle.stream)
    subscribe = blocking_stream(AgentHandle.subscribe)
    get = blocking(AgentHandle.get)
    list = blocking(AgentHandle.list)
    cancel = blocking(AgentHandle.cancel)
    create_push_config = blocking(AgentHandle.create_push_config)
    get_push_config = blocking(AgentHandle.get_push_config)
    list_push_configs = blocking(AgentHandle.list_push_configs)
    delete_push_config = blocking(AgentHandle.delete_push_config)
    extended_card = blocking(AgentHandle.extended_card)

    def dialogue(self, *, context_id: str = "", task_id: str = "") -> BlockingDialogue:
        """A conversation that keeps track of the ids."""
        return BlockingDialogue(Dialogue(self.handle, context_id=context_id, task_id=task_id), self.portal)


class _CrossedRuntime(_CrossedHandle[Runtime]):
    serving = served(serve)

    @property
    def limits(self) -> HandlerLimits:
        return self.handle.limits

    def acting_as(self, caller: str = "", *, tenant: str = "") -> Self:
        """The same runtime, as that caller sees it."""
        return type(self)(self.handle.acting_as(caller, tenant=tenant), self.portal)

    async def _statistics(self) -> Statistics:
        return self.handle.statistics()


@final
class AsyncioRuntime(_CrossedRuntime, AsyncioHandle[Runtime]):
    """A running agent. Made by `open_asyncio_runtime`."""

    resume = awaited(Runtime.resume)

    async def statistics(self) -> Statistics:
        return await self.portal.run(self._statistics)


@final
class BlockingRuntime(_CrossedRuntime, BlockingHandle[Runtime]):
    """A running agent. Made by `open_blocking_runtime`."""

    resume = blocking(Runtime.resume)

    def statistics(self) -> Statistics:
        return self.portal.run_blocking(self._statistics)


@final
class AsyncioRemote(AsyncioHandle[RemoteAgent]):
    """An agent in another process. Made by `connect_asyncio`."""

    refresh_card = awaited(RemoteAgent.refresh_card)

    def as_tool(self) -> AsyncioTool:
        """This agent as a tool for a language model."""
        return AsyncioTool(self.handle.as_tool(), self.portal)


@final
class BlockingRemote(BlockingHandle[RemoteAgent]):
    """An agent in another process. Made by `connect_blocking`."""

    refresh_card = blocking(RemoteAgent.refresh_card)

    def as_tool(self) -> BlockingTool:
        """This agent as a tool for a language model."""
        return BlockingTool(self.handle.as_tool(), self.portal)
