"""The two ways in which `a2a-actors serve` runs: serving agents, or as the parent of workers that do."""

import errno
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import trio

from ...protocol.errors import ConfigError
from ...runtime.embedded import Runtime
from ...server import listener as serving
from ...server.security.options import SiteOptions
from ...server.security.origins import OriginPolicy
from .loader import Served, split_target
from .process import exit_at_the_latest
from .workers import Worker, run_reloading, run_workers

_CLEAN_UP_TIME = 10


def supervise(
    targets: Sequence[str], store: str | None, options: Mapping[str, Any], workers: int, *, reload: bool
) -> None:
    if reload and workers > 1:
        raise ConfigError("Give --reload or --workers, not both.")
    if workers > 1 and options["inspect"]:
        raise ConfigError("--inspect shows the actors of one process. Leave out --workers.")
    if workers > 1 and (store or "").strip().lower() == "memory":
        raise ConfigError(
            "Workers cannot share the memory store, so each would lose the others' tasks. "
            "Leave out --store for a SQLite file, or name a PostgreSQL database."
        )
    if workers > 1 and options["grpc_port"] == 0:
        raise ConfigError("Workers would each pick another port for gRPC. Give --grpc-port a number.")
    site: Any = {name: options[name] for name in options.keys() & SiteOptions.__optional_keys__}
    with _naming_listen_errors(options):
        family, *_, address = socket.getaddrinfo(options["host"], options["port"], type=socket.SOCK_STREAM)[0]
        OriginPolicy(str(address[0]), site)  # refuses unsafe settings before any socket is open
        listener = socket.create_server(address, family=family, backlog=serving.BACKLOG)
    if reload:
        files = [Path(split_target(target)[1].rpartition(".py")[0] or ".") for target in targets]
        trio.run(run_reloading, listener, [file.parent.resolve() for file in files])
    else:
        trio.run(run_workers, listener, workers)


@contextmanager
def _naming_listen_errors(options: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_taken = error.errno == errno.EADDRINUSE
        why = "the port is in use. Stop what listens there, or give --port" if is_taken else error.strerror
        raise ConfigError(f"Cannot listen on {options['host']}:{options['port']}: {why}.") from None


async def serve_agents(
    agents: Sequence[Served],
    opener: Callable[..., AbstractAsyncContextManager[Runtime]],
    options: Mapping[str, Any],
    on_ready: Callable[[str], None],
    worker: Worker | None,
) -> None:
    async with AsyncExitStack() as stack:
        runtimes = {
            each.prefix: await stack.enter_async_context(opener(each.agent, store=each.store))
            for each in agents
        }
        limits = runtimes[agents[0].prefix].limits
        try:
            listener = worker.listener if worker else None
            async with trio.open_nursery() as nursery:
                with _naming_listen_errors(options):
                    url = await nursery.start(partial(serving.serve, runtimes, listener=listener, **options))
                if worker is None or worker.prints_banner:
                    on_ready(url)
                if worker is not None:
                    worker.report_ready()
                    await worker.wait_for_stop()
                    nursery.cancel_scope.cancel()
        finally:
            stages = limits.store_timeout + limits.executor_drain_timeout + limits.push_delivery_timeout
            exit_at_the_latest((limits.shutdown_grace + stages) * len(agents) + _CLEAN_UP_TIME)
