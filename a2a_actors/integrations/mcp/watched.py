"""An agent as one tool call sees it. `AgentTool` returns only text, so this notes the rest on the way."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from math import inf
from typing import Any, TypeAlias, final

import trio
from msgspec import structs

from ...client.stream.reconnect import RemoteStream
from ...exception_groups import without_lone_groups
from ...net.transfers import InlineRoom, PartialFile, Progress
from ...protocol.card import AgentCard
from ...protocol.errors import A2AError
from ...protocol.requests import Operation
from ...protocol.types import SETTLED, Part, Task
from ...runtime.embedded import Runtime
from ...runtime.handle import AgentHandle, EventStream, Outgoing, TaskRef

OnProgress: TypeAlias = Callable[[str], Awaitable[None]]

_CHUNK_REPORT_INTERVAL = 1


@final
class WatchedAgent(AgentHandle):
    """Reports a task's progress while it is waited for, and keeps the settled task."""

    def __init__(self, agent: AgentHandle, max_wait: float, on_progress: OnProgress) -> None:
        self.task: Task | None = None
        self.task_ref = TaskRef()
        self._agent = agent
        self._max_wait = max_wait
        self._on_progress = on_progress

    @property
    def card(self) -> AgentCard:
        return self._agent.card

    async def cancel(self, task_id: str) -> Task:
        self.task_ref = TaskRef()  # so that nobody cancels it a second time
        return await self._agent.cancel(task_id)

    async def _within(
        self, max_wait: float | None, task_ref: TaskRef, settle: Callable[[], Awaitable[Task]]
    ) -> Task:
        self.task_ref, self.task = task_ref, None
        self.task = await self._agent._within(self._default_max_wait, task_ref, settle)
        return self.task

    async def _send(self, sending: Outgoing, task_ref: TaskRef) -> Task:
        if isinstance(self._agent, Runtime):
            # Its streams do not add up to a task, and a subscription to it costs next to nothing.
            configuration = structs.replace(sending.request.configuration, return_immediately=True)
            request = structs.replace(sending.request, configuration=configuration)
            await self._agent._send(structs.replace(sending, request=request), task_ref)
            return await self._wait(task_ref)
        stream = self._stream(sending, detach=True)  # `send` decides whether to cancel
        assert isinstance(stream, RemoteStream)
        try:
            async with stream:
                task_ref.context_id = stream.task.context_id
                await self._report(stream)
                return stream.task
        finally:
            task_ref.task_id = stream.task_id

    async def _wait(self, task_ref: TaskRef) -> Task:
        async def follow() -> None:
            with suppress(A2AError):  # the wait itself reports any trouble
                async with self.subscribe(task_ref.task_id) as events:
                    await self._report(events)

        with without_lone_groups():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(follow)
                task = await self._agent._wait(task_ref)
                nursery.cancel_scope.cancel()
        return task

    async def _report(self, events: EventStream) -> None:
        characters, reported_at = 0, -inf
        async for event in events:
            if (status := event.status) and status.state not in SETTLED:
                await self._on_progress(status.text or str(status.state))
            elif event.artifact_update:
                characters += len(event.text)
                if trio.current_time() - reported_at >= _CHUNK_REPORT_INTERVAL:
                    reported_at = trio.current_time()
                    await self._on_progress(f"Answering: {characters:,} characters so far")

    # The rest only passes calls on.

    @property
    def _default_max_wait(self) -> float:
        return self._max_wait

    def subscribe(
        self, task_id: str, *, last_event_id: str | None = None
    ) -> AbstractAsyncContextManager[EventStream]:
        return self._agent.subscribe(task_id, last_event_id=last_event_id)

    def _stream(self, sending: Outgoing, *, detach: bool) -> AbstractAsyncContextManager[EventStream]:
        return self._agent._stream(sending, detach=detach)

    async def _call(self, operation: Operation, request: Any) -> Any:
        return await self._agent._call(operation, request)

    async def _room_for_files(self, parts: tuple[Part, ...]) -> InlineRoom:
        return await self._agent._room_for_files(parts)

    async def _upload(self, part: Part, progress: Progress) -> Part:
        return await self._agent._upload(part, progress)

    async def _download(self, url: str, target: PartialFile, *, allow_foreign: bool) -> None:
        await self._agent._download(url, target, allow_foreign=allow_foreign)
