"""`a2a-actors serve`."""

import re
import shlex
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import trio

from ..behaviour.agent import Agent
from ..protocol.card import CARD_PATH, PROTOCOL_VERSION
from ..protocol.errors import ConfigError
from ..runtime.embedded import Runtime
from ..runtime.opening import open_runtime
from ..server import serving
from .limit_options import limit_options, read_limits
from .loading import load_agent
from .process import exit_at_the_latest, tune_process

_HELLO = (
    '{"jsonrpc":"2.0","id":1,"method":"SendMessage",'
    '"params":{"message":{"messageId":"1","role":"ROLE_USER","parts":[{"text":"hello"}]}}}'
)
_CLEAN_UP_TIME = 10


@click.command()
@click.argument("target", metavar="FILE_OR_MODULE:NAME")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", default=8000, show_default=True, type=click.IntRange(0, 65535), help="0 picks a free one."
)
@click.option(
    "--store",
    envvar="A2A_ACTORS_STORE",
    show_envvar=True,
    help="memory, sqlite:///PATH or postgresql://... Default: a SQLite file here, named after the agent.",
)
@click.option("--retention", type=float, metavar="SECONDS", help="Delete finished tasks at this age.")
@click.option(
    "--allow-webhook",
    "allow_webhooks",
    multiple=True,
    metavar="HOST_OR_CIDR",
    help="Admit webhooks here, though it is not public. Repeatable.",
)
@click.option("--public-url", help="The address that the card names, if callers come through a proxy.")
@click.option("--log-level", default="warning", type=click.Choice(["debug", "info", "warning", "error"]))
@click.option(
    "--limits", "limits_file", type=click.Path(path_type=Path), help="A TOML file of the limits below."
)
@limit_options
def serve(
    target: str,
    host: str,
    port: int,
    store: str | None,
    retention: float | None,
    allow_webhooks: tuple[str, ...],
    public_url: str | None,
    log_level: str,
    limits_file: Path | None,
    **limit_values: Any,
) -> None:
    """Serve an Agent until Ctrl-C or SIGTERM."""
    try:
        limits = read_limits(limits_file, limit_values)
        agent = load_agent(target)
        tune_process(log_level)
        store = store or _default_store(agent)
        opening = open_runtime(
            agent, store=store, limits=limits, retention=retention, allow_webhooks=allow_webhooks
        )
        with suppress(KeyboardInterrupt):
            trio.run(partial(_serve, opening, store, host=host, port=port, public_url=public_url))
    except ConfigError as error:
        raise click.ClickException(str(error)) from None


def _default_store(agent: Agent) -> str:
    # Runtimes that share a store act as one agent, so two agents served from one folder need a file each.
    stem = re.sub(r"\W+", "-", agent.card.name.lower()).strip("-")[:50]
    return f"sqlite:///{stem or 'agent'}.a2a.db"


async def _serve(opening: AbstractAsyncContextManager[Runtime], store: str, **address: Any) -> None:
    async with opening as runtime:
        limits = runtime.limits
        try:
            await serving.serve(runtime, task_status=_Announcer(runtime.card.name, store), **address)
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {address['host']}:{address['port']}: {error.strerror}."
            ) from None
        finally:
            stages = limits.store_timeout + limits.executor_drain_timeout + limits.push_delivery_timeout
            exit_at_the_latest(limits.shutdown_grace + stages + _CLEAN_UP_TIME)


class _Announcer(trio.TaskStatus[str]):
    def __init__(self, name: str, store: str) -> None:
        self._name = name
        self._store = (
            "PostgreSQL" if store.lower().startswith("postgres") else store
        )  # its URL may hold a password

    def started(self, url: Any = None) -> None:
        headers = ("-H", "Content-Type: application/json", "-H", f"A2A-Version: {PROTOCOL_VERSION}")
        click.echo(f"{self._name} is serving at {url}")
        click.echo(f"Card:   {url}{CARD_PATH}")
        click.echo(f"Store:  {self._store}")
        click.echo(f"Try:    {shlex.join(('curl', url, *headers, '-d', _HELLO))}")
