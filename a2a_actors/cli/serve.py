"""`a2a-actors serve`."""

import re
import shlex
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import trio

from ..behaviour.agent import Agent
from ..exception_groups import without_lone_groups
from ..protocol.card import CARD_PATH, PROTOCOL_VERSION
from ..protocol.errors import ConfigError
from ..runtime.embedded import Runtime
from ..runtime.opening import open_runtime
from ..server import serving
from ..server.exposure import Exposure
from ..server.identity import ClientCertificates
from ..server.options import SiteOptions
from .limit_options import limit_options, read_limits
from .loading import load_agent
from .process import exit_at_the_latest, tune_process
from .seeing_options import Seeing, seeing_options
from .site_options import site_options, take_site_options
from .workers import Assignment, run_reloading, run_workers, take_assignment

_HELLO = (
    '{"jsonrpc":"2.0","id":1,"method":"SendMessage",'
    '"params":{"message":{"messageId":"1","role":"ROLE_USER","parts":[{"text":"hello"}]}}}'
)
_CLEAN_UP_TIME = 10
_PREFIXED = re.compile(r"(/[^=]*)=(.+)")


class _Served(NamedTuple):
    prefix: str
    agent: Agent
    store: str


@click.command()
@click.argument("targets", metavar="[/PREFIX=]FILE_OR_MODULE:NAME...", nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", default=8000, show_default=True, type=click.IntRange(0, 65535), help="0 picks a free one."
)
@click.option(
    "--store",
    envvar="A2A_ACTORS_STORE",
    show_envvar=True,
    help="memory, sqlite:///PATH or postgresql://..., where {agent} stands for the agent's name. "
    "Default: a SQLite file here, named after the agent.",
)
@click.option("--retention", type=float, metavar="SECONDS", help="Delete finished tasks at this age.")
@click.option(
    "--allow-webhook",
    "allow_webhooks",
    multiple=True,
    metavar="HOST_OR_CIDR",
    help="Admit webhooks here, though it is not public. Repeatable.",
)
@click.option(
    "--workers",
    default=1,
    type=click.IntRange(1),
    metavar="N",
    help="Processes on this port. Needs a SQL store.",
)
@click.option("--reload", is_flag=True, help="Restart when a Python file is saved. For development.")
@site_options
@seeing_options
@click.option("--log-level", default="warning", type=click.Choice(["debug", "info", "warning", "error"]))
@click.option(
    "--limits", "limits_file", type=click.Path(path_type=Path), help="A TOML file of the limits below."
)
@limit_options
def serve(
    targets: tuple[str, ...],
    host: str,
    port: int,
    store: str | None,
    retention: float | None,
    allow_webhooks: tuple[str, ...],
    workers: int,
    reload: bool,
    log_level: str,
    limits_file: Path | None,
    **values: Any,
) -> None:
    """Serve an Agent, or several under path prefixes, until Ctrl-C or SIGTERM."""
    try:
        options = take_site_options(values) | {"host": host, "port": port}
        seeing = Seeing.take(values)
        limits = read_limits(limits_file, values)
        assignment = take_assignment()
        if assignment is None and (reload or workers > 1):
            with seeing.over_workers(workers), without_lone_groups():
                _supervise(targets, store, options, workers, reload=reload)
            return
        options["grpc_shares_port"] = workers > 1
        agents = _load(targets, store or "sqlite:///{agent}.a2a.db")
        tune_process(log_level)
        opener = partial(open_runtime, limits=limits, retention=retention, allow_webhooks=allow_webhooks)
        announce = partial(_announce, agents, options, seeing)
        with (
            seeing.opened(agents[0].agent.card.name, assignment.number if assignment else 0) as extra,
            suppress(KeyboardInterrupt),
            without_lone_groups(),
        ):
            opener = partial(opener, **extra.of_runtime)
            trio.run(_serve, agents, opener, options | extra.of_site, announce, assignment)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None


def _supervise(
    targets: Sequence[str], store: str | None, options: Mapping[str, Any], workers: int, *, reload: bool
) -> None:
    if reload and workers > 1:
        raise ConfigError("Give --reload or --workers, not both.")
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
        Exposure(str(address[0]), site)  # refuses unsafe settings before any socket is open
        listener = socket.create_server(address, family=family, backlog=serving.BACKLOG)
    if reload:
        files = [Path(_split(target)[1].rpartition(".py")[0] or ".") for target in targets]
        trio.run(run_reloading, listener, [file.parent.resolve() for file in files])
    else:
        trio.run(run_workers, listener, workers)


@contextmanager
def _naming_listen_errors(options: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {options['host']}:{options['port']}: {error.strerror}."
        ) from None


def _split(target: str) -> tuple[str, str]:
    """Its path prefix, and where the agent is."""
    prefixed = _PREFIXED.fullmatch(target)
    return (prefixed[1], prefixed[2]) if prefixed and not Path(target).is_file() else ("", target)


def _load(targets: Sequence[str], store: str) -> list[_Served]:
    agents = []
    for target in targets:
        prefix, source = _split(target)
        agent = load_agent(source)
        stem = re.sub(r"\W+", "-", agent.card.name.lower()).strip("-")[:50] or "agent"
        agents.append(_Served(prefix.rstrip("/"), agent, store.replace("{agent}", stem)))
    if len({each.prefix for each in agents}) < len(agents):
        raise ConfigError("Give each agent a path of its own: /PREFIX=FILE_OR_MODULE:NAME")
    if store != "memory" and len({each.store for each in agents}) < len(agents):
        raise ConfigError(
            "Agents that share a store would run each other's tasks. Give them different names, and write "
            "{agent} in --store."
        )
    return agents


async def _serve(
    agents: Sequence[_Served],
    opener: Callable[..., AbstractAsyncContextManager[Runtime]],
    options: Mapping[str, Any],
    announce: Callable[[str], None],
    assignment: Assignment | None,
) -> None:
    async with AsyncExitStack() as stack:
        runtimes = {
            each.prefix: await stack.enter_async_context(opener(each.agent, store=each.store))
            for each in agents
        }
        limits = runtimes[agents[0].prefix].limits
        try:
            listener = assignment.listener if assignment else None
            async with trio.open_nursery() as nursery:
                with _naming_listen_errors(options):
                    url = await nursery.start(partial(serving.serve, runtimes, listener=listener, **options))
                if assignment is None or assignment.announces:
                    announce(url)
                if assignment is not None:
                    assignment.report_ready()
                    await assignment.wait_dismissed()
                    nursery.cancel_scope.cancel()
        finally:
            stages = limits.store_timeout + limits.executor_drain_timeout + limits.push_delivery_timeout
            exit_at_the_latest((limits.shutdown_grace + stages) * len(agents) + _CLEAN_UP_TIME)


def _announce(agents: Sequence[_Served], options: Mapping[str, Any], seeing: Seeing, url: str) -> None:
    credentials = ""
    if isinstance(options["authenticator"], ClientCertificates):
        credentials = ' --cert "$CERT" --key "$KEY"'
    elif options["authenticator"] is not None:
        credentials = ' -H "Authorization: Bearer $TOKEN"'
    headers = ("-H", "Content-Type: application/json", "-H", f"A2A-Version: {PROTOCOL_VERSION}")
    for prefix, agent, store in agents:
        is_postgres = store.lower().startswith("postgres")  # its URL may hold a password
        click.echo(f"{agent.card.name} is serving at {url}{prefix}")
        click.echo(f"Card:   {url}{prefix}{CARD_PATH}")
        click.echo(f"Store:  {'PostgreSQL' if is_postgres else store}")
        click.echo(f"Try:    {shlex.join(('curl', url + prefix, *headers, '-d', _HELLO))}{credentials}")
    for line in seeing.announcements(url):
        click.echo(line)
