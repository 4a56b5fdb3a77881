"""The `echo` and `stream` commands of probe.py, as an asyncio behaviour."""

import asyncio
import time

from a2a_actors import Agent, Turn


async def probe(turn: Turn) -> str | None:
    command, _, argument = turn.text.partition(" ")
    if command == "echo":
        return argument
    if command != "stream":
        raise ValueError(f"unknown command {command!r}")
    await stream(turn, *map(float, argument.split()))
    return None


async def stream(turn: Turn, chunks: float, gap_ms: float = 0, delay_ms: float = 0, pad: float = 0) -> None:
    padding = "x" * int(pad)
    await turn.status()
    if delay_ms:
        await asyncio.sleep(delay_ms / 1000)
    async with turn.artifact() as out:
        for index in range(int(chunks)):
            await out.write(f"#{index}@{time.time_ns() // 1000} {padding}")
            if gap_ms:
                await asyncio.sleep(gap_ms / 1000)


agent = Agent(probe, name="Probe", description="Does what each message commands", loop="asyncio")
