"""Calls an agent: python docs/examples/calling.py http://127.0.0.1:8000 MESSAGE..."""

import sys

import trio

from a2a_actors import AgentConfig, Dialogue, connect


async def main(url: str, first: str, *others: str) -> None:
    async with connect(AgentConfig("helper", url)) as remote:
        task = await remote.send(first)
        print(task.state, task.text)

        dialogue = Dialogue(remote)
        for message in others:
            async with dialogue.stream(message) as events:
                async for event in events:
                    print(event.text, end="", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    trio.run(main, *sys.argv[1:])
