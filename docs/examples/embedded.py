import trio
from countdown import agent

from a2a_actors import open_runtime


async def main() -> None:
    async with open_runtime(agent) as runtime:
        task = await runtime.send("3")
        print(task.state, task.text)

        async with runtime.stream("2") as events:
            async for event in events:
                print(event.text, end="", flush=True)


if __name__ == "__main__":
    trio.run(main)
