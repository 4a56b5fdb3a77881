"""An agent to kill. It notes each call in `ledger.txt`, and hangs where a file has the name of the call."""

import asyncio
import time
from pathlib import Path

from pydantic_ai import Agent

from a2a_actors import agent_from_pydantic_ai
from tests.integrations.pydantic_ai.helpers import Script, call


async def note(place):
    with open("ledger.txt", "a") as ledger:
        print(place, file=ledger)
    if Path(place).exists():
        await asyncio.Event().wait()


def at(place):
    async def passing():
        await note(place)

    return passing


model = Script(
    [at("model-1"), "Looking.", call("look", what="quick"), call("look", what="slow")],
    [at("model-2"), call("pay")],
    ["Hel", at("model-3"), "lo"],
)
assistant = Agent(model, instructions=lambda: f"The time is {time.time()}.")


@assistant.tool_plain
async def look(what: str) -> str:
    await note(what)
    return what


@assistant.tool_plain(requires_approval=True)
async def pay() -> None:
    await note("pay")


agent = agent_from_pydantic_ai(assistant)
