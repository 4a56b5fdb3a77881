"""A workflow is a task: each one also stores its message, its statuses and its answer."""

import trio

from a2a_actors import Agent, Runtime, Turn, open_runtime
from bench.engines.trial import Batch, batches, store_url


async def add_one(number: int) -> int:
    return number + 1


async def count(turn: Turn) -> str:
    number = 0
    for _ in range(int(turn.text)):
        number = await turn.step("add one", add_one, number)
    return str(number)


async def call(runtime: Runtime, batch: Batch) -> None:
    for _ in range(batch.workflows // batch.at_once):
        task = await runtime.send(str(batch.steps))
        assert task.text == str(batch.steps), task


async def main() -> None:
    agent = Agent(count, name="Count", description="Counts in steps", durable=True)
    async with open_runtime(agent, store=store_url()) as runtime:
        for batch in batches():
            async with trio.open_nursery() as nursery:
                for _ in range(batch.at_once):
                    nursery.start_soon(call, runtime, batch)


if __name__ == "__main__":
    trio.run(main)
