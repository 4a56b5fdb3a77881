"""The agent of bench/probe.py as an a2a-sdk executor."""

import asyncio
import time
import uuid

from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Part


class ProbeExecutor(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message is not None
        task = context.current_task
        if task is None:
            task = new_task_from_user_message(context.message)
            await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)

        line = next((part.text for part in context.message.parts if part.HasField("text")), "")
        verb, _, rest = line.partition(" ")
        if verb == "ask":
            await updater.requires_input(updater.new_agent_message([Part(text="next?")]))
            return
        if verb == "echo":
            await updater.add_artifact([Part(text=rest)], last_chunk=True)
        elif verb == "mirror":
            await updater.add_artifact(list(context.message.parts), last_chunk=True)
        elif verb == "stream":
            await _stream(updater, *map(float, rest.split()))
        elif verb == "sleep":
            await updater.start_work()
            await asyncio.sleep(float(rest) / 1000)
        elif verb == "quit":
            await updater.start_work()
        elif verb == "crash":
            raise RuntimeError("secret-detail")
        else:
            raise ValueError(f"unknown command {verb!r}")
        await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.task_id and context.context_id
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


async def _stream(
    updater: TaskUpdater, chunks: float, gap_ms: float = 0, delay_ms: float = 0, pad: float = 0
) -> None:
    artifact_id, padding = str(uuid.uuid4()), "x" * int(pad)
    await updater.start_work()
    if delay_ms:
        await asyncio.sleep(delay_ms / 1000)
    for index in range(int(chunks)):
        part = Part(text=f"#{index}@{time.time_ns() // 1000} {padding}")
        await updater.add_artifact([part], artifact_id, append=index > 0, last_chunk=index == chunks - 1)
        if gap_ms:
            await asyncio.sleep(gap_ms / 1000)
