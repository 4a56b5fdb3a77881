"""Prints the process's megabytes once 100,000 durable turns are asleep."""

import psutil
import trio

from a2a_actors import Agent, Runtime, TaskState, Turn, open_runtime
from bench.engines.trial import store_url

TURNS, CALLERS = 100_000, 100


async def remind(turn: Turn) -> str:
    await turn.sleep(86400)
    return turn.text


async def call(runtime: Runtime) -> None:
    for _ in range(TURNS // CALLERS):
        await runtime.send("Water the plants", wait=False)


async def main() -> None:
    agent = Agent(remind, name="Remind", description="Reminds tomorrow", durable=True)
    async with open_runtime(agent, store=store_url()) as runtime:
        async with trio.open_nursery() as nursery:
            for _ in range(CALLERS):
                nursery.start_soon(call, runtime)
        while runtime.statistics().turns:
            await trio.sleep(0.1)
        assert (await runtime.list(state=TaskState.WORKING)).total_size == TURNS
        print(psutil.Process().memory_info().rss / 1e6)


if __name__ == "__main__":
    trio.run(main)
