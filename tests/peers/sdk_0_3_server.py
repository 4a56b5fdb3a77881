"""A stock server of a2a-sdk 0.3 with a few commands of the probe agent. It runs in a Python of its own."""

import asyncio
import sys

import uvicorn
from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryPushNotificationConfigStore, InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, Part, TextPart
from a2a.utils import new_task


def text(words):
    return [Part(root=TextPart(text=words))]


class Probe(AgentExecutor):
    async def execute(self, context, event_queue):
        task = context.current_task
        if task is None:
            await event_queue.enqueue_event(task := new_task(context.message))
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.start_work()
        verb, _, rest = context.message.parts[0].root.text.partition(" ")
        if verb == "ask":
            await updater.requires_input(updater.new_agent_message(text("next?")), final=True)
            return
        if verb == "stream":
            chunks, gap, *_ = *map(int, rest.split()), 0
            for index in range(chunks):
                await updater.add_artifact(text(f"#{index}@0 "), artifact_id="a", append=index > 0)
                await asyncio.sleep(gap / 1000)
        else:
            await updater.add_artifact(context.message.parts if verb == "mirror" else text(rest))
        await updater.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


if __name__ == "__main__":
    port = int(sys.argv[sys.argv.index("--port") + 1])
    card = AgentCard(
        name="Probe",
        description="Does what each message commands",
        version="1",
        url=f"http://127.0.0.1:{port}/",
        capabilities=AgentCapabilities(streaming=True, push_notifications=True),
        default_input_modes=["*/*"],
        default_output_modes=["text/plain"],
        skills=[],
    )
    handler = DefaultRequestHandler(
        Probe(), InMemoryTaskStore(), push_config_store=InMemoryPushNotificationConfigStore()
    )
    uvicorn.run(
        A2AStarletteApplication(card, handler).build(), host="127.0.0.1", port=port, log_level="error"
    )
