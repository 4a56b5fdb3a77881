"""What the commands that call an agent share: finding it, their options, and their exit codes."""

import inspect
import os
import signal
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import click
import trio
from msgspec import structs

from ..client import AgentConfig, ClientLimits, ConnectionFailed, RemoteAgent, connect, load_agents
from ..client.address import Address
from ..client.bindings import TRANSPORTS
from ..client.config_file import expanded
from ..protocol.errors import A2AError, ConfigError, InvalidAgentResponse, Unauthenticated, Unavailable
from ..protocol.types import Task, TaskState
from .screen import Screen


class Exit(IntEnum):
    OK = 0
    TASK_FAILED = 1
    USAGE = 2  # as click's own
    UNREACHABLE = 3
    REFUSED = 4
    NEEDS_ANSWER = 5
    STILL_WORKING = 6
    INTERRUPTED = 130

    @classmethod
    def after(cls, task: Task) -> "Exit":
        if task.state.is_finished:
            return cls.OK if task.state is TaskState.COMPLETED else cls.TASK_FAILED
        return cls.NEEDS_ANSWER if task.state.is_parked else cls.STILL_WORKING


class Session(NamedTuple):
    remote: RemoteAgent
    screen: Screen
    agent: str  # as it may be printed in a suggested command


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS = (
    click.option("--json", "as_json", is_flag=True, help="Print the protocol's JSON."),
    click.option(
        "--config",
        "config_file",
        type=click.Path(path_type=Path),
        envvar="A2A_AGENTS",
        show_envvar=True,
        help="The TOML or JSON file of named agents.",
    ),
    click.option(
        "--header",
        "-H",
        "headers",
        multiple=True,
        metavar="'NAME: ${VAR}'",
        help="A header for every request.",
    ),
    click.option("--allow-plaintext-credentials", is_flag=True, help="Send headers over http to any host."),
    click.option("--ca-file", type=_FILE, help="Trust these certificates in place of the system's."),
    click.option("--cert-file", type=_FILE, help="A client certificate with its key, as PEM."),
    click.option(
        "--card-key",
        "card_keys",
        multiple=True,
        metavar="ID=FILE",
        help="A public key, as PEM. One of these must have signed the card.",
    ),
    click.option("--binding", metavar="|".join(TRANSPORTS), help="In place of the card's first."),
    click.option("--tenant", default="", help="In place of the one that the card names."),
    click.option("--extension", "extensions", multiple=True, metavar="URI", help="Ask for an extension."),
    click.option(
        "--limit", "limits", multiple=True, metavar="NAME=VALUE", help="Set a field of ClientLimits."
    ),
)


def agent_command(name: str) -> Callable[[Callable[..., Awaitable[Exit]]], click.Command]:
    """Make a command of `async def (session, **its own parameters)`. Its first argument is the agent."""

    def decorate(function: Callable[..., Awaitable[Exit]]) -> click.Command:
        own = list(inspect.signature(function).parameters)[1:]

        def callback(as_json: bool, **values: Any) -> None:
            arguments = {key: values.pop(key) for key in own}
            screen = Screen(as_json=as_json)
            try:
                code = trio.run(
                    lambda: _run(lambda session: function(session, **arguments), screen, **values)
                )
            except KeyboardInterrupt:
                code = Exit.INTERRUPTED
            except (ConfigError, A2AError) as error:
                code = report(screen, error)
            finally:
                screen.close()
            raise SystemExit(int(code))

        for option in reversed(_OPTIONS):
            option(callback)
        parameters = [click.Argument(["agent"]), *reversed(getattr(function, "__click_params__", ()))]
        epilog = "AGENT is a URL, or a name from the config file. A URL gets A2A_TOKEN as its bearer token."
        return click.command(name, params=parameters, help=function.__doc__, epilog=epilog)(callback)

    return decorate


def report(screen: Screen, error: ConfigError | A2AError) -> Exit:
    said = error.remote_message if isinstance(error, A2AError) else ""
    screen.complain(f"Error: {str(error).replace(' See remote_message.', '')}")
    if said:
        screen.note(said[:500])
    if isinstance(error, ConfigError):
        return Exit.USAGE
    if isinstance(error, Unauthenticated):
        screen.note("Set A2A_TOKEN for a URL, or headers in the config file for a name.")
    is_unreachable = isinstance(error, ConnectionFailed | Unavailable | InvalidAgentResponse)
    return Exit.UNREACHABLE if is_unreachable else Exit.REFUSED


@contextmanager
def until_interrupted() -> Iterator[trio.CancelScope]:
    """Ctrl-C or SIGTERM cancels the block, so that its clean-up can still talk to the agent."""
    token = trio.lowlevel.current_trio_token()
    with trio.CancelScope() as scope:
        handlers = {
            number: signal.signal(number, lambda *_: token.run_sync_soon(scope.cancel))
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield scope
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


async def _run(
    work: Callable[[Session], Awaitable[Exit]],
    screen: Screen,
    *,
    agent: str,
    config_file: Path | None,
    headers: tuple[str, ...],
    allow_plaintext_credentials: bool,
    limits: tuple[str, ...],
    ca_file: Path | None,
    cert_file: Path | None,
    card_keys: tuple[str, ...],
    **options: Any,
) -> Exit:
    config = _config_of(agent, config_file).with_limits(_limits_of(limits))
    for header in headers:
        name, colon, value = header.partition(":")
        if not colon:
            raise ConfigError("--header takes 'NAME: VALUE'.")
        config = config.with_header(name.strip(), expanded(value, "--header"))
    if allow_plaintext_credentials:
        config = config.allowing_plaintext_credentials()
    async with AsyncExitStack() as stack:
        screen.spin("Connecting")
        ssl_context = _ssl_context(ca_file, cert_file)
        remote = await stack.enter_async_context(
            connect(config, ssl_context=ssl_context, card_keys=_keys_of(card_keys), **options)
        )
        screen.spin("Waiting")
        return await work(Session(remote, screen, "AGENT" if "?" in agent else agent))


def _config_of(agent: str, file: Path | None) -> AgentConfig:
    if not any(mark in agent for mark in ":./"):
        # Never the working directory's: a file that came with a download must not pick variables to send.
        file = file or Path(click.get_app_dir("a2a-actors")) / "agents.toml"
        if not file.exists():
            raise ConfigError(f"{agent!r} is not a URL, and there is no file {file} to look it up in.")
        return load_agents(file, agent)[agent]
    if "://" not in agent:
        scheme = "https"
        with suppress(ValueError):
            scheme = "http" if Address.parse(f"http://{agent}").is_loopback else scheme
        agent = f"{scheme}://{agent}"
    config = AgentConfig("agent", agent)
    return config.with_bearer_token(token) if (token := os.environ.get("A2A_TOKEN")) else config


def _limits_of(settings: tuple[str, ...]) -> ClientLimits:
    kinds = {field.name: field.type for field in structs.fields(ClientLimits)}
    del kinds["max_wait"], kinds["max_output_bytes"]  # they bound calls that no command makes
    values = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        name = name.strip().replace("-", "_")
        try:
            values[name] = kinds[name](value)
        except (KeyError, ValueError):
            raise ConfigError(f"--limit takes NAME=NUMBER, with a name from {', '.join(kinds)}.") from None
    return ClientLimits(**values)


def _keys_of(settings: tuple[str, ...]) -> dict[str, bytes] | None:
    try:
        pairs = [setting.rsplit("=", 1) for setting in settings]
        return {key_id: Path(file).expanduser().read_bytes() for key_id, file in pairs} or None
    except ValueError:
        raise ConfigError("--card-key takes ID=FILE.") from None
    except OSError as error:
        raise ConfigError(f"--card-key cannot be read: {error}") from None


def _ssl_context(ca_file: Path | None, cert_file: Path | None) -> ssl.SSLContext | None:
    if not (ca_file or cert_file):
        return None
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            context.load_cert_chain(cert_file)
    except OSError as error:
        raise ConfigError(f"--ca-file or --cert-file cannot be read as PEM: {error}") from None
    return context
