"""What the commands that call an agent share: how they are made and run, and their exit codes."""

import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import click
import trio

from ...client import ConnectionFailed, RemoteAgent
from ...protocol.errors import A2AError, ConfigError, InvalidAgentResponse, Unauthenticated, Unavailable
from ...protocol.types import Task, TaskState
from ..help import SectionedCommand
from .attachments import prepare_folder
from .options import CONNECTION_OPTIONS, open_connection
from .terminal import Terminal

_EPILOG = "AGENT is a URL, or a name from the config file. A URL gets A2A_TOKEN as its bearer token."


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
    """What a command works with."""

    remote: RemoteAgent
    terminal: Terminal
    agent: str  # as it may be printed in a suggested command
    folder: Path | None  # of `--save`


def agent_command(
    name: str, *, lazy: bool = False
) -> Callable[[Callable[..., Awaitable[Exit]]], click.Command]:
    """Make a command of `async def (session, **its own parameters)`. Its first argument is the agent."""

    def decorate(function: Callable[..., Awaitable[Exit]]) -> click.Command:
        async def run(terminal: Terminal, agent: str, values: dict[str, Any]) -> Exit:
            connection = {str(each.name): values.pop(str(each.name)) for each in CONNECTION_OPTIONS}
            terminal.spin("Connecting")
            async with open_connection(agent, lazy=lazy, **connection) as remote:
                terminal.spin("Waiting")
                prepare_folder(folder := values.pop("folder", None))
                # A URL's query may hold a secret, so such a URL is not repeated in hints.
                session = Session(remote, terminal, "AGENT" if "?" in agent else agent, folder)
                return await function(session, **values)

        @click.command(name, SectionedCommand, params=[click.Argument(["agent"])], epilog=_EPILOG)
        @wraps(function)  # which carries its help and its click parameters over
        def command(agent: str, as_json: bool, **values: Any) -> None:
            terminal = Terminal(as_json=as_json)
            try:
                code = trio.run(run, terminal, agent, values)
            except KeyboardInterrupt:
                code = Exit.INTERRUPTED
            except (ConfigError, A2AError) as error:
                code = report_error(terminal, error)
            finally:
                terminal.close()
            raise SystemExit(int(code))

        as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the protocol's JSON.")
        command.params += [as_json, *CONNECTION_OPTIONS]
        return command

    return decorate


def report_error(terminal: Terminal, error: ConfigError | A2AError) -> Exit:
    said = error.remote_message if isinstance(error, A2AError) else ""
    terminal.error(f"Error: {str(error).replace(' See remote_message.', '')}")
    if said:
        terminal.note(said[:500])
    if isinstance(error, ConfigError):
        return Exit.USAGE
    if isinstance(error, Unauthenticated):
        terminal.note("Set A2A_TOKEN for a URL, or headers in the config file for a name.")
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
