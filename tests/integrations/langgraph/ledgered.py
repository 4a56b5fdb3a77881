"""An agent for a process that gets killed. It notes each call in the file `ledger`, outside the store.

It hangs at each point for which there is a file `hang-POINT`.
"""

import time
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware

from tests.integrations.langgraph.helpers import Scripted, agent_of, in_a_row


def note(point):
    with open("ledger", "a") as ledger:
        ledger.write(f"{point}\n")
    deadline = time.monotonic() + 60
    while Path(f"hang-{point}").exists() and time.monotonic() < deadline:
        time.sleep(0.01)


def script(messages):
    number = sum(message.type == "ai" for message in messages)
    yield f"Part {number}"
    note(f"model{number}")
    yield " ends."
    yield from [[("look", {"what": "quick"}), ("look", {"what": "slow"})], [("pay", {})], []][number]


def look(what: str):
    """Looks."""
    note(what)


def pay():
    """Pays."""
    note("pay")


guard = HumanInTheLoopMiddleware({"pay": True})
agent = agent_of(in_a_row(clerk=create_agent(Scripted(script=script), [look, pay], middleware=[guard])))
