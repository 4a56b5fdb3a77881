"""The agent that the benchmarks drive. The first text part of each message is a command:

echo TEXT                     one artifact with TEXT
stream N [GAP [DELAY [PAD]]]  after DELAY ms, N chunks of one artifact, sleeping GAP ms after each;
                              chunk i is `#{i}@{Unix time in microseconds} ` and PAD times `x`
sleep MS                      works for MS ms
ask                           asks `next?`; the answer is the next command
mirror                        one artifact with all of the message's parts
quit                          reports working and returns nothing
crash                         raises

It uses the public API alone and nothing else of bench/, so any install of a2a_actors can serve it.
"""

import time
from collections.abc import Sequence

import trio

from a2a_actors import Agent, Ask, Part, Turn


async def probe(turn: Turn) -> str | Sequence[Part] | Ask | None:
    line = next((part.text for part in turn.message.parts if part.text is not None), "")
    command, _, argument = line.partition(" ")
    match command:
        case "echo":
            return argument
        case "stream":
            await stream(turn, *argument.split())
        case "sleep":
            await turn.status()
            await trio.sleep(float(argument) / 1000)
        case "ask":
            return Ask("next?")
        case "mirror":
            return turn.message.parts
        case "quit":
            await turn.status()
        case "crash":
            raise RuntimeError("secret-detail")
        case _:
            raise ValueError(f"unknown command {command!r}")
    return None


async def stream(turn: Turn, chunks: str, gap_ms: str = "0", delay_ms: str = "0", pad: str = "0") -> None:
    gap, delay, padding = float(gap_ms) / 1000, float(delay_ms) / 1000, "x" * int(pad)
    await turn.status()
    if delay:
        await trio.sleep(delay)
    async with turn.artifact() as out:
        for index in range(int(chunks)):
            await out.write(f"#{index}@{time.time_ns() // 1000} {padding}")
            if gap:
                await trio.sleep(gap)


agent = Agent(probe, name="Probe", description="Does what each message commands", input_modes=["*/*"])
