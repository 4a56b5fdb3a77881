"""`a2a-actors serve`."""

import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import trio

from ..behaviour.agent import Agent
from ..limits import HandlerLimits
from ..protocol.card import CARD_PATH, PROTOCOL_VERSION
from ..protocol.errors import ConfigError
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
    "--store", default="memory", show_default=True, help="memory, sqlite:///PATH or postgresql://..."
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
    store: str,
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
        with suppress(KeyboardInterrupt):
            trio.run(partial(_serve, agent, store, limits, host=host, port=port, public_url=public_url))
    except ConfigError as error:
        raise click.ClickException(str(error)) from None


async def _serve(agent: Agent, store: str, limits: HandlerLimits, **address: Any) -> None:
    async with open_runtime(agent, store=store, limits=limits) as runtime:
        try:
            await serving.serve(runtime, task_status=_Announcer(agent), **address)
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {address['host']}:{address['port']}: {error.strerror}."
            ) from None
        finally:
            exit_at_the_latest(
                limits.shutdown_grace + limits.store_timeout + limits.executor_drain_timeout + _CLEAN_UP_TIME
            )


class _Announcer(trio.TaskStatus[str]):
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def started(self, url: Any = None) -> None:
        headers = ("-H", "Content-Type: application/json", "-H", f"A2A-Version: {PROTOCOL_VERSION}")
        click.echo(f"{self._agent.card.name} is serving at {url}")
        click.echo(f"Card:   {url}{CARD_PATH}")
        click.echo(f"Try:    {shlex.join(('curl', url, *headers, '-d', _HELLO))}")
