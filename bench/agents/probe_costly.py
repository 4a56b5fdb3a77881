"""An agent whose turns cost something: `wait MS` holds a turn, and `compute MS` the event loop."""

import time

import trio

from a2a_actors import Agent, Turn


async def costly(turn: Turn) -> str:
    command, milliseconds = turn.text.split()
    seconds = float(milliseconds) / 1000
    if command == "wait":
        await trio.sleep(seconds)
    else:
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass
    return "done"


agent = Agent(costly, name="Costly", description="Waits or computes")
