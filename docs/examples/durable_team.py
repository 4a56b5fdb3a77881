"""Has one agent write a text and another translate it. Their questions go to this agent's caller."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from a2a_actors import Agent, Fail, RemoteAgent, TaskState, Turn, connect


@asynccontextmanager
async def open_team() -> AsyncIterator[tuple[RemoteAgent, RemoteAgent]]:
    async with (
        connect(os.environ["WRITER_URL"], lazy=True) as writer,
        connect(os.environ["TRANSLATOR_URL"], lazy=True) as translator,
    ):
        yield writer, translator


async def edit(turn: Turn) -> Fail | None:
    writer, translator = turn.resources
    task = await turn.delegate(writer, turn.text, relay=True)
    if task.state is TaskState.COMPLETED and (await turn.ask("Translate it?")).text == "yes":
        task = await turn.delegate(translator, task.text, relay=True)
    return None if task.state is TaskState.COMPLETED else Fail(f"A member gave up: {task.text}")


agent = Agent(edit, name="Editor", description="Gets texts written", durable=True, lifespan=open_team)
