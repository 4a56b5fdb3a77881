"""The agent of the chaos runs. A message is `LABEL CHUNKS GAP ENDING`, and its label is unique.

A turn leaves evidence in two places. `turns.log` in the working folder notes that it ran, whatever the store
makes of it. Its artifact, named by the label, holds what was committed: chunks of the form `INDEX:TIME `, on
the monotonic clock that all processes share, and in its name the state and memory that the turn was given.
"""

import os
import time

import trio

from a2a_actors import Agent, Ask, Turn, Wait

TRACE = "turns.log"


def trace(what, label):
    with open(TRACE, "a") as file:
        file.write(f"{what} {label} {os.getpid()}\n")


async def act(turn: Turn):
    label, chunks, gap, ending = turn.text.split()
    trace("started", label)
    earlier_turns = turn.memory.get("turns", 0)
    turn.memory["turns"] = earlier_turns + 1
    try:
        async with turn.artifact(f"{earlier_turns} {turn.state or '-'}", artifact_id=label) as out:
            for index in range(int(chunks)):
                await out.write(f"{index}:{time.monotonic_ns()} ")
                await trio.sleep(float(gap))
        if ending == "hang":
            await trio.sleep_forever()
    except trio.Cancelled:
        trace("stopped", label)
        raise
    return {"ask": Ask("next?", state=label), "wait": Wait(state=label)}.get(ending)


agent = Agent(act, name="Scripted", description="Does what each message says")
