"""How each operation grows from the usual size to ten times it: `python -m bench.sizes [-s NAME] [-i NAME]`.

Our client and the server share this process, and a figure is its CPU time with the garbage collector off;
that of PostgreSQL itself is left out. `stall` is the longest that one of the server's tasks held the event
loop at the large size. An operation is marked, and the command exits with 1, if in two tries it costs over 20
times as much, or over 3 times where its input and output have not grown.
"""

import gc
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import click
import trio

from a2a_actors import AgentConfig, ClientLimits, HandlerLimits, connect, open_runtime, serve
from a2a_actors.protocol.card import CARD_PATH
from bench.harness import servers
from bench.workloads import replicas
from bench.workloads.sizes import AGENT, SCENARIOS
from tests.server.mounting import serve_mounted

INTERFACES = ("embedded", "jsonrpc", "rest", "jsonrpc-0.3", "websocket", "grpc", "asgi")
STORES = {"memory": servers.memory, "sqlite": servers.sqlite, "postgres": replicas.postgres}
BY_NAME = {scenario.__name__: scenario for scenario in SCENARIOS}
MOST_IF_GROWING, MOST_OTHERWISE = 20, 3

_SERVERS = {"grpc": partial(serve, grpc_port=0), "asgi": serve_mounted}
_ROOMY = ClientLimits(max_response_bytes=2**27, max_event_bytes=2**27)
_IS_CLIENT = ContextVar("is_client", default=False)  # the server's tasks start with no context


class Cost(NamedTuple):
    seconds: float
    stall: float
    grows: bool


class Stalls(trio.abc.Instrument):
    longest = _began = 0.0

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._began = time.thread_time()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        if not task.context.get(_IS_CLIENT):
            self.longest = max(self.longest, time.thread_time() - self._began)


class NoWebhooks:
    async def send(self, request: object) -> int:
        return 200


class Trial:
    def __init__(self, agent: Any, runtime: Any, stalls: Stalls, *, can_list: bool) -> None:
        self.agent, self.runtime, self.can_list, self._stalls = agent, runtime, can_list, stalls
        self.costs: dict[str, Cost] = {}

    async def time(
        self, name: str, operation: Callable[[], Awaitable[Any]], *, grows: bool = True, repeats: int = 3
    ) -> Any:
        costs = []
        for _ in range(repeats):
            await trio.lowlevel.checkpoint()
            self._stalls.longest, started = 0, time.process_time()
            result = await operation()
            seconds = time.process_time() - started
            await trio.lowlevel.checkpoint()
            costs.append(Cost(seconds, self._stalls.longest, grows))
        self.costs[name] = min(costs)
        return result


async def run(scenario: Any, size: int, interface: str, store: str) -> dict[str, Cost]:
    trio.lowlevel.add_instrument(stalls := Stalls())
    limits = HandlerLimits(shutdown_grace=0)
    async with AsyncExitStack() as stack:
        opening = open_runtime(AGENT, store=store, limits=limits, push_sender=NoWebhooks())
        agent = runtime = await stack.enter_async_context(opening)
        if interface != "embedded":
            nursery = await stack.enter_async_context(trio.open_nursery())
            stack.callback(nursery.cancel_scope.cancel)
            url = await nursery.start(partial(_SERVERS.get(interface, serve), runtime, port=0))
            _IS_CLIENT.set(True)
            binding = "jsonrpc" if interface == "asgi" else interface
            config = AgentConfig("sized", url + CARD_PATH, binding=binding, limits=_ROOMY)
            agent = await stack.enter_async_context(connect(config))
        await agent.send("warm up")
        trial = Trial(agent, runtime, stalls, can_list=interface != "jsonrpc-0.3")
        await scenario(trial, size)
    return trial.costs


def measure(scenario: Any, interface: str, store: str) -> dict[str, tuple[Cost, Cost]]:
    found = []
    for size in (SCENARIOS[scenario], 10 * SCENARIOS[scenario]):
        gc.collect()
        with tempfile.TemporaryDirectory() as folder, STORES[store](Path(folder)) as url:
            found.append(trio.run(run, scenario, size, interface, url))
    return {name: (usual, found[1][name]) for name, usual in found[0].items()}


def is_superlinear(usual: Cost, large: Cost) -> bool:
    return large.seconds / usual.seconds > (MOST_IF_GROWING if large.grows else MOST_OTHERWISE)


@click.command(help=__doc__)
@click.option("--scenario", "-s", "names", multiple=True, type=click.Choice(BY_NAME), default=tuple(BY_NAME))
@click.option(
    "--interface", "-i", "interfaces", multiple=True, type=click.Choice(INTERFACES), default=INTERFACES
)
@click.option("--store", "stores", multiple=True, type=click.Choice(STORES), default=tuple(STORES))
def main(names: tuple[str, ...], interfaces: tuple[str, ...], stores: tuple[str, ...]) -> None:
    gc.disable()
    marked = 0
    print(f"{'':52}{'usual ms':>10}{'large ms':>10}{'ratio':>7}{'stall ms':>10}")
    for name, store, interface in product(names, stores, interfaces):
        pairs = measure(BY_NAME[name], interface, store)
        if any(is_superlinear(*pair) for pair in pairs.values()):
            again = measure(BY_NAME[name], interface, store)
            pairs = {key: tuple(map(min, pair, again[key])) for key, pair in pairs.items()}
        for operation, (usual, large) in pairs.items():
            marked += (is_marked := is_superlinear(usual, large))
            print(
                f"{name:15}{store:10}{interface:13}{operation:14}{usual.seconds * 1000:10.2f}"
                f"{large.seconds * 1000:10.2f}{large.seconds / usual.seconds:7.1f}{large.stall * 1000:10.1f}"
                + "  SUPERLINEAR"
                * is_marked,
                flush=True,
            )
    print(f"{marked} operations grow faster than their work.")
    sys.exit(bool(marked))


if __name__ == "__main__":
    main()
