"""A conversation with one agent, embedded or remote, that keeps track of the ids."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Unpack, final

import trio

from ..protocol.content import Content
from ..protocol.errors import (
    InvalidParams,
    StillWorking,
    TaskNotCancelable,
    TaskNotFound,
    UnsupportedOperation,
)
from ..protocol.types import Event, Message, Task, TaskState
from ..runtime.handle import AgentHandle, EventStream, MessageOptions, is_cancellation


@final
class Dialogue:
    """A message answers the task that is asking, if one is, and else starts a task in the same context.

    To go on in another process, keep `context_id` and `task_id` and pass them in. Send one message at a time.
    """

    def __init__(self, agent: AgentHandle, *, context_id: str = "", task_id: str = "") -> None:
        self.agent = agent
        self.context_id = context_id
        self.task_id = task_id  # of the task that has not finished, if there is one
        self._is_parked = False

    async def send(
        self, content: Content | Message, *, max_wait: float | None = None, **options: Unpack[MessageOptions]
    ) -> Task:
        async with self._tracking_failures():
            try:
                task = await self.agent.send(content, max_wait=max_wait, **self._with_ids(options))
            except trio.Cancelled:
                self.task_id = ""  # a cancelled send cancels its task
                raise
        return self._tracked(task)

    async def wait(self, *, max_wait: float | None = None) -> Task:
        """Go on waiting after `StillWorking`."""
        if not self.task_id:
            raise TaskNotFound("This dialogue has no unfinished task to wait for.")
        return self._tracked(await self.agent.wait(self.task_id, max_wait=max_wait))

    @asynccontextmanager
    async def stream(
        self, content: Content | Message, *, detach: bool = False, **options: Unpack[MessageOptions]
    ) -> AsyncIterator[EventStream]:
        self._is_parked = False
        try:
            async with self.follow(
                self.agent.stream(content, detach=detach, **self._with_ids(options))
            ) as events:
                yield events
        except BaseException as error:
            if is_cancellation(error) and not (detach or self._is_parked):
                self.task_id = ""  # a cancelled stream cancels its task
            raise

    @asynccontextmanager
    async def follow(self, opening: AbstractAsyncContextManager[EventStream]) -> AsyncIterator[EventStream]:
        """Take the ids from any stream of the agent's, such as a subscription, as it is read."""
        async with self._tracking_failures(), opening as events:
            yield _TrackedStream(self, events)

    async def cancel(self) -> Task | None:
        """Cancel the unfinished task, if there is one. The context goes on."""
        try:
            return self._tracked(await self.agent.cancel(self.task_id)) if self.task_id else None
        except TaskNotCancelable:
            return self._tracked(await self.agent.get(self.task_id))

    def _with_ids(self, options: MessageOptions) -> MessageOptions:
        return {"task_id": self.task_id, "context_id": self.context_id, **options}

    def _track(self, task_id: str, context_id: str, state: TaskState) -> None:
        self.task_id = "" if state.is_finished else task_id
        self._is_parked = state.is_parked
        self.context_id = context_id or self.context_id

    def _tracked(self, task: Task) -> Task:
        self._track(task.id, task.context_id, task.state)
        return task

    @asynccontextmanager
    async def _tracking_failures(self) -> AsyncIterator[None]:
        try:
            yield
        except StillWorking as error:
            self._track(error.task_id, error.context_id, TaskState.WORKING)
            raise
        except (TaskNotFound, UnsupportedOperation, InvalidParams):
            # The task may have expired while it waited. Find out, so that the next message starts a new one.
            if self.task_id:
                try:
                    self._tracked(await self.agent.get(self.task_id, history_length=0))
                except TaskNotFound:
                    self.task_id = ""
            raise


@final
class _TrackedStream(EventStream):
    def __init__(self, dialogue: Dialogue, events: EventStream) -> None:
        self._dialogue = dialogue
        self._events = events

    async def __anext__(self) -> Event:
        event = await anext(self._events)
        self.last_event_id = self._events.last_event_id
        if task := event.task:
            self._dialogue._track(task.id, task.context_id, task.state)
        elif update := event.status_update:
            self._dialogue._track(update.task_id, update.context_id, update.status.state)
        elif message := event.message:
            self._dialogue._track("", message.context_id, TaskState.COMPLETED)
        return event
