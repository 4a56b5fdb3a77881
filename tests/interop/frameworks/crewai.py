"""CrewAI."""

import asyncio
import json
import re
from functools import partial

from a2a.server.agent_execution import AgentExecutor
from a2a.server.apps import A2AStarletteApplication
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from crewai import Agent, BaseLLM, Task
from crewai.a2a import A2AClientConfig, A2AServerConfig
from crewai.a2a.utils import task as crewai_server
from crewai.events import crewai_event_bus
from crewai.events.types.a2a_events import A2AServerTaskCanceledEvent
from crewai_files import File, FileBytes

from tests.interop.gaps import NO_CANCEL, Gap
from tests.interop.hosting import asgi_server
from tests.interop.script import FILE, MEDIA_TYPE, Reply, tokens, was_stopped, whole

PACKAGES = ("crewai", "a2a-sdk")
EXECUTOR = "crewai/a2a/utils/task.py"
EXECUTOR_GAPS = {
    "question": Gap("Its executor never asks"),
    "file_out": Gap("Its executor writes only text and data"),
    "second": Gap("Its executor keeps nothing for a context", EXECUTOR, "task = Task("),
}
GAPS = {
    ("client", "file_out"): Gap("Its result keeps only text", "crewai/a2a/task_helpers.py", 'kind == "text"'),
    ("client", "cancel"): NO_CANCEL,
    ("server", "cancel"): Gap(
        "It names a task only once that is done", EXECUTOR, "event_queue.enqueue_event("
    ),
    **{(direction, case): gap for direction in ("server", "executor") for case, gap in EXECUTOR_GAPS.items()},
}
CHARACTER = {"role": "Scripted", "goal": "Follow the script", "backstory": "None", "max_retry_limit": 0}


def last_reply_in(prompt):
    """CrewAI shows its model the conversation's messages as JSON, and no artifact."""
    starts = [found.start() for found in re.finditer(r"^\{$", prompt, re.MULTILINE)]
    last = [json.JSONDecoder().raw_decode(prompt, start)[0] for start in starts][-1]
    parts = last["parts"] if last.get("role") == "agent" else []
    data = next((part["data"] for part in parts if "data" in part), {})
    text = data.get("answer", "") + "".join(part.get("text", "") for part in parts)
    return Reply(text, data.get("state") == "failed")


async def talk(url, *messages, file=False, trusts):
    """With `trusts`, the agent's answer is the task's result and the model does not see it."""
    card_url, unsent, replies = f"{url}/.well-known/agent-card.json", list(messages), []

    class Delegating(BaseLLM):
        def call(self, prompt, *_, **__):
            if len(unsent) < len(messages):
                replies.append(last_reply_in(prompt[-1]["content"]))
            goes_on = bool(unsent)
            return json.dumps(
                {"a2a_ids": [card_url], "is_a2a": goes_on, "message": unsent.pop(0) if goes_on else ""}
            )

    config = A2AClientConfig(endpoint=card_url, trust_remote_completion_status=trusts and len(messages) == 1)
    agent = Agent(**CHARACTER, llm=Delegating(model="scripted"), a2a=config)
    files = {"pears.pdf": File(source=FileBytes(data=FILE, filename="pears.pdf"))} if file else {}
    task = Task(description="Delegate", expected_output="Anything", agent=agent, input_files=files)
    result = await asyncio.to_thread(agent.execute_task, task)
    return replies or [Reply(result, result.startswith("A2A delegation failed"))]


CLIENTS = (partial(talk, trusts=False), partial(talk, trusts=True))


class Scripted(BaseLLM):
    def call(self, messages, *_, from_task=None, **__):
        files = [file.read() for file in from_task.input_files.values()]
        return "Final Answer: " + asyncio.run(whole(tokens([each["content"] for each in messages], files)))


@crewai_event_bus.on(A2AServerTaskCanceledEvent)
def note_cancel(source, event):
    """A model is called in a thread, which nothing can interrupt. This says that no step will follow."""
    was_stopped.set()


class Executor(AgentExecutor):
    """CrewAI has the two functions, and leaves the class and the server to its user."""

    def __init__(self):
        config = A2AServerConfig(default_input_modes=["text/plain", MEDIA_TYPE])
        self.agent = Agent(**CHARACTER, llm=Scripted(model="scripted"), a2a=config)

    async def execute(self, context, event_queue):
        await crewai_server.execute(self.agent, context, event_queue)

    async def cancel(self, context, event_queue):
        await crewai_server.cancel(context, event_queue)


executor = Executor


def app(url):
    theirs = Executor()
    handler = DefaultRequestHandler(theirs, InMemoryTaskStore())
    return A2AStarletteApplication(theirs.agent.to_agent_card(url), handler).build()


def server():
    return asgi_server(app)
