"""An a2a-sdk executor on this runtime, and the same agent as a behaviour."""

from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Part

from a2a_actors import Agent, Ask, Turn, agent_from_executor


class Greeter(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
            await updater.requires_input(updater.new_agent_message([Part(text="Who are you?")]))
        else:
            await updater.add_artifact([Part(text=f"Hello, {context.get_user_input()}")])
            await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


agent = agent_from_executor(Greeter(), name="Greeter", description="Greets you")


async def ask(turn: Turn) -> Ask:
    return Ask("Who are you?", then=greet)


async def greet(turn: Turn) -> str:
    return f"Hello, {turn.text}"


rewritten = Agent(ask, name="Greeter", description="Greets you", behaviours=[greet], loop="asyncio")
