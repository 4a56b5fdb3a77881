"""An agent, its server and its client inside an asyncio program."""

import asyncio

from a2a_actors import Agent, Turn, connect_asyncio, open_asyncio_runtime


async def shout(turn: Turn) -> str:
    await asyncio.sleep(0.01)
    return turn.text.upper()


agent = Agent(shout, name="Shout", description="Says it louder", loop="asyncio")


async def main() -> None:
    async with open_asyncio_runtime(agent) as runtime, runtime.serving(port=0) as url:
        print((await runtime.send("hello")).text)
        async with connect_asyncio(url) as remote, remote.stream("again") as events:
            async for event in events:
                print(event.text, end="")


if __name__ == "__main__":
    asyncio.run(main())
