"""An executor with the habits of real ones, for a2a-sdk 0.3 or 1.x. The first word of a message picks one.

`agent` is that executor on our runtime. Run as a script, it is served by the SDK's own server.
"""

import asyncio
import sys
from importlib.metadata import version

from a2a import types as sdk
from a2a.server.agent_execution import AgentExecutor
from a2a.server.tasks import TaskUpdater
from a2a.utils import errors

from a2a_actors import agent_from_executor

IS_OLD = version("a2a-sdk").startswith("0.")

if IS_OLD:
    from a2a.utils import new_agent_text_message as new_message
    from a2a.utils import new_task

    WORKING = sdk.TaskState.working
else:
    from a2a.helpers import new_task_from_user_message as new_task
    from a2a.helpers import new_text_message as new_message

    WORKING = sdk.TaskState.TASK_STATE_WORKING


def text(words):
    return [sdk.Part(root=sdk.TextPart(text=words)) if IS_OLD else sdk.Part(text=words)]


def card(url="http://127.0.0.1/"):
    interface = {"url": url, "protocol_binding": "JSONRPC", "protocol_version": "1.0"}
    return sdk.AgentCard(
        name="Habits",
        description="Does as real executors do",
        version="1",
        capabilities=sdk.AgentCapabilities(streaming=True),
        default_input_modes=["text/plain"],
        default_output_modes=["text"],
        skills=[sdk.AgentSkill(id="s", name="S", description="Does it", tags=[])],
        **{"url": url} if IS_OLD else {"supported_interfaces": [interface]},
    )


class Habits(AgentExecutor):
    def __init__(self):
        self.notes = {}

    def note(self, name):
        return self.notes.setdefault(name, asyncio.get_running_loop().create_future())

    async def execute(self, context, event_queue):
        habit, _, name = context.get_user_input().partition(" ")
        if habit == "tell":  # Other habits wait for a note, or leave one.
            self.note(name).set_result("told")
        if habit in ("tell", "hear"):
            await event_queue.enqueue_event(new_message(await self.note(name)))
            return
        if context.current_task is None:
            await event_queue.enqueue_event(new_task(context.message))
        await getattr(self, habit)(
            context, TaskUpdater(event_queue, context.task_id, context.context_id), name
        )

    async def cancel(self, context, event_queue):
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        self.note(f"cancel-{context.current_task.id}").set_result(str(context.metadata))
        await updater.add_artifact(text("farewell"))
        await updater.cancel(updater.new_agent_message(text("Stopped")))

    async def chunks(self, context, updater, _):
        await updater.add_artifact(text("a"), "story", name="Story", metadata={"k": "v"})
        await updater.add_artifact(text("b"), "story", append=True, last_chunk=True)
        await updater.requires_input(updater.new_agent_message(text("More?")))

    async def more(self, context, updater, _):
        task, asked = context.current_task, context.configuration
        seen = task.artifacts[0].name, task.history[-1].parts == context.message.parts, asked.history_length
        await updater.add_artifact(text(f"c {seen} {context.metadata}"), "story", append=True)
        await updater.complete(updater.new_agent_message(text("Done")))

    async def mirror(self, context, updater, _):
        await updater.add_artifact(context.message.parts, "mirror")
        await updater.complete()

    async def statuses(self, context, updater, then):
        for token in "ha", "ha", "!":
            await updater.update_status(WORKING, updater.new_agent_message(text(token)))
        if then == "complete":
            await updater.complete()

    async def whole(self, context, updater, _):
        """Ends with a whole Task, as the 0.3 samples do, that repeats what it has streamed."""
        await updater.add_artifact(text("a"), "one")
        await updater.add_artifact(text("b"), "one", append=True)
        artifacts = [sdk.Artifact(artifact_id=key, parts=text("ab")) for key in ("one", "two")]
        status = sdk.TaskStatus(state=sdk.TaskState.completed, timestamp="2026-01-01T00:00:00")
        task = sdk.Task(id=context.task_id, context_id=context.context_id, status=status, artifacts=artifacts)
        await updater.event_queue.enqueue_event(task)

    async def linger(self, context, updater, name):
        await updater.complete(updater.new_agent_message(text("Done")))
        await self.note(name)
        self.note(f"{name}-after").set_result("cleaned up")

    async def login(self, context, updater, name):
        await updater.requires_auth(updater.new_agent_message(text("Log in")))
        try:
            await asyncio.shield(self.note(name))
        except asyncio.CancelledError:
            self.note(f"{name}-after").set_result("cancelled")
            raise
        await updater.add_artifact(text("the secret"), "secret")
        await updater.complete()

    async def error(self, context, updater, kind):
        raise errors.ServerError(getattr(sdk, kind)(message="Name a city"))

    async def sleep(self, context, updater, _):
        await updater.start_work()
        await asyncio.sleep(60)


agent = agent_from_executor(Habits(), card())

if __name__ == "__main__":
    import uvicorn
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.tasks import InMemoryTaskStore

    port = int(sys.argv[sys.argv.index("--port") + 1])
    served = card(f"http://127.0.0.1:{port}/")
    if IS_OLD:
        from a2a.server.apps import A2AStarletteApplication

        app = A2AStarletteApplication(served, DefaultRequestHandler(Habits(), InMemoryTaskStore())).build()
    else:
        from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
        from starlette.applications import Starlette

        handler = DefaultRequestHandler(Habits(), InMemoryTaskStore(), served)
        app = Starlette(routes=[*create_agent_card_routes(served), *create_jsonrpc_routes(handler, "/")])
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error")
