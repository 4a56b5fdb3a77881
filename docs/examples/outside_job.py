from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from a2a_actors import Agent, Turn, Wait, open_runtime

submit, jobs = trio.open_memory_channel[str](100)  # stands for a render farm


@asynccontextmanager
async def farm() -> AsyncIterator[trio.MemorySendChannel[str]]:
    async with submit:
        yield submit


async def start(turn: Turn) -> Wait:
    await turn.resources.send(turn.task_id)
    return Wait("Rendering", state=turn.text, then=finish, timeout=24 * 3600)


async def finish(turn: Turn[str]) -> str:
    return f"{turn.state} is at {turn.text}"


agent = Agent(start, name="Render", description="Renders scenes", behaviours=[finish], lifespan=farm)


async def main() -> None:
    async with open_runtime(agent) as runtime:
        task = await runtime.send("Scene 4", wait=False)
        await runtime.resume(await jobs.receive(), "renders/4.mp4", key="job 4")
        print((await runtime.wait(task.id)).text)


if __name__ == "__main__":
    trio.run(main)
