"""Serves the probe agent as `a2a-actors serve` does, and beside it one that reports its statistics."""

from functools import partial

import click
import msgspec
import trio

from a2a_actors import Agent, Turn, open_runtime, serve
from a2a_actors.cli.serve.process import tune_process
from bench.probe import agent as probe

PREFIX = "/statistics"


async def run(port: int, store: str, retention: float | None, allow_webhook: tuple[str, ...]) -> None:
    async with open_runtime(probe, store=store, retention=retention, allow_webhooks=allow_webhook) as runtime:

        async def report(turn: Turn) -> str:
            return msgspec.json.encode(runtime.statistics()).decode()

        async with open_runtime(Agent(report, name="Statistics", description="Of the probe")) as reporter:
            await serve({"": runtime, PREFIX: reporter}, port=port)


@click.command()
@click.option("--port", type=int, required=True)
@click.option("--store", required=True)
@click.option("--retention", type=float)
@click.option("--allow-webhook", multiple=True)
def main(**options: object) -> None:
    tune_process("error")
    trio.run(partial(run, **options))


if __name__ == "__main__":
    main()
