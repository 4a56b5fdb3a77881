"""Calls an agent: python docs/examples/calling.py URL MESSAGE..."""

import sys

import trio

from a2a_actors.client import AgentConfig, Dialogue, connect


async def main(url: str, first: str, *others: str) -> None:
    async with connect(AgentConfig("helper", url)) as remote:
        task = await remote.send(first)
        print(task.state, task.text)

        dialogue = Dialogue(remote)
        for message in others:
            async with dialogue.stream(message) as events:
                async for event in events:
                    print(event.text, end="", flush=True)


trio.run(main, *sys.argv[1:])
