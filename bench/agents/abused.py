"""The probe, with three more commands for bench.abuse:

block MS               sleeps in a thread, on the agent `blocking`
large MB               writes an artifact of that size, and asks
remember MB [SECONDS]  saves that much in the context's memory, at the next multiple of SECONDS if given
"""

import time
from dataclasses import dataclass

import trio

from a2a_actors import Agent, Ask, BlockingTurn, Turn
from bench.probe import probe

MB = 1_000_000


@dataclass
class Notes:
    text: str = ""


async def abused(turn: Turn) -> object:
    command, _, argument = turn.text[:100].partition(" ")
    if command == "large":
        async with turn.artifact() as out:
            for _ in range(int(argument)):
                await out.write("x" * MB)
        return Ask("next?")
    if command == "remember":
        size, *period = map(int, argument.split())
        for seconds in period:
            await trio.sleep(seconds - time.time() % seconds)
        turn.memory.text = "x" * (size * MB)
        return "kept"
    return await probe(turn)


def block(turn: BlockingTurn) -> str:
    command, _, argument = turn.text.partition(" ")
    if command == "block":
        turn.sleep(float(argument) / 1000)
    return argument


agent = Agent(abused, name="Abused", description="Does as it is told", input_modes=["*/*"], memory=Notes)
blocking = Agent(block, name="Blocking", description="Sleeps in threads")
