"""Stand-ins for what an agent calls: other agents, and webhooks."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import final

import trio

from ..behaviour.agent import Agent
from ..behaviour.outcomes import Fail
from ..behaviour.turn import Turn
from ..exception_groups import without_lone_groups
from ..limits import HandlerLimits
from ..protocol import codec
from ..protocol.types import Event, Message, TaskState
from ..runtime.embedded import Runtime
from ..runtime.lifespan import open_runtime
from ..webhooks.contract import PushRequest


@final
class FakeAgent:
    """Answers each message with the next of `replies`, after `delay` seconds.

    A reply is anything that a behaviour may return, such as text or `Ask("...")`. It runs on the real
    runtime, so streaming, questions and cancelling work as they do on a remote agent.
    """

    def __init__(self, *replies: object, name: str = "Fake", delay: float = 0) -> None:
        self.received: list[Message] = []
        self.cancelled: list[Message] = []
        self._replies = deque(replies)
        self._delay = delay
        self._agent = Agent(self._answer, name=name, description="Gives prepared replies")

    async def _answer(self, turn: Turn) -> object:
        self.received.append(turn.message)
        reply = self._replies.popleft() if self._replies else Fail("The fake agent has no reply left.")
        try:
            await trio.sleep(self._delay)
        except trio.Cancelled:
            self.cancelled.append(turn.message)
            raise
        return reply

    def open(self) -> AbstractAsyncContextManager[Runtime]:
        """Use this in place of `connect(config)`. It needs no socket, so it works on virtual time."""
        return open_runtime(self._agent, limits=HandlerLimits(shutdown_grace=0))

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[str]:
        """Its URL on a free loopback port, for code that calls `connect` itself."""
        from ..server.listener import serve

        with without_lone_groups():
            async with self.open() as runtime, trio.open_nursery() as nursery:
                yield str(await nursery.start(partial(serve, runtime, port=0)))
                nursery.cancel_scope.cancel()


@final
class WebhookRecorder:
    """A `push_sender` that calls nothing. It answers with each of `statuses` in turn, and then with 200."""

    def __init__(self, *statuses: int) -> None:
        self.requests: list[PushRequest] = []  # every attempt
        self.events: list[Event] = []  # of the attempts that succeeded
        self._statuses = deque(statuses)
        self._changed = trio.Event()

    async def send(self, request: PushRequest) -> int:
        self.requests.append(request)
        status = self._statuses.popleft() if self._statuses else 200
        if 200 <= status < 300:
            self.events.append(codec.decode(request.body, Event))
            self._changed.set()
            self._changed = trio.Event()
        return status

    async def wait_state(self, state: TaskState) -> None:
        """Wait until a webhook has been told of this state."""
        while not any(event.status and event.status.state is state for event in self.events):
            await self._changed.wait()
