"""Serves an agent on HTTP and gRPC, and calls it over gRPC."""

from functools import partial

import trio

from a2a_actors import Agent, Turn, connect, open_runtime, serve


async def shout(turn: Turn) -> str:
    return turn.text.upper()


async def main() -> None:
    agent = Agent(shout, name="Shout", description="Says it louder")
    async with open_runtime(agent) as runtime, trio.open_nursery() as nursery:
        url = await nursery.start(partial(serve, runtime, port=0, grpc_port=0))
        async with connect(url, binding="grpc") as remote:
            print(remote.interface.protocol_binding, (await remote.send("hello")).text)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(main)
