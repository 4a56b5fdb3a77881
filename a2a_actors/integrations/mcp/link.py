"""The connection to one agent. It is opened at the start, and again on demand if that failed."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TypeAlias, final

import trio

from ...net.errors import ConnectionFailed
from ...protocol.errors import A2AError, ConfigError
from ...runtime.handle import AgentHandle

logger = logging.getLogger("a2a_actors")

Opener: TypeAlias = Callable[[], AbstractAsyncContextManager[AgentHandle]]


@final
class AgentLink:
    def __init__(self, name: str, opener: Opener) -> None:
        self.name = name
        self.agent: AgentHandle | None = None
        self._opener = opener
        self._problem = ""
        self._is_wanted = trio.Event()
        self._has_tried = trio.Event()

    async def open(self) -> AgentHandle:
        """Raises ConnectionFailed if the agent is still down. Concurrent callers share one attempt."""
        if self.agent is None:
            self._is_wanted.set()
            await self._has_tried.wait()
        if self.agent is None:
            raise ConnectionFailed(self._problem)
        return self.agent

    async def keep_open(self) -> None:
        while True:
            try:
                async with self._opener() as self.agent:
                    self._has_tried.set()
                    await trio.sleep_forever()
            except Exception as error:
                # Whatever one agent raises, such as from its lifespan, the others go on.
                is_expected = isinstance(error, A2AError | ConfigError)
                reason = str(error) if is_expected else "It failed to start; the server's log says why."
                self._problem = f"The agent {self.name} is not available. {reason}"
                logger.warning("%s", self._problem, exc_info=not is_expected)
            self.agent = None
            self._has_tried.set()
            self._is_wanted, self._has_tried = trio.Event(), trio.Event()
            await self._is_wanted.wait()


@asynccontextmanager
async def keeping_open(links: Sequence[AgentLink]) -> AsyncIterator[None]:
    """The links outlive a cancellation of the block, so that its calls can still cancel their tasks."""
    lifetime = trio.CancelScope(shield=True)

    async def keep_all() -> None:
        with lifetime:
            async with trio.open_nursery() as keepers:
                for link in links:
                    keepers.start_soon(link.keep_open)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_all)
        try:
            yield
        finally:
            lifetime.cancel()
