"""What the commands that call an agent share: how they are made and run, and their exit codes."""

import inspect
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import click
import trio

from ...client import ConnectionFailed, RemoteAgent
from ...protocol.errors import A2AError, ConfigError, InvalidAgentResponse, Unauthenticated, Unavailable
from ...protocol.types import Task, TaskState
from ..help import SectionedCommand, parameters_of
from .options import reach, reaching_options
from .terminal import Screen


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


class Contact(NamedTuple):
    remote: RemoteAgent
    screen: Screen
    agent: str  # as it may be printed in a suggested command


def agent_command(name: str) -> Callable[[Callable[..., Awaitable[Exit]]], click.Command]:
    """Make a command of `async def (contact, **its own parameters)`. Its first argument is the agent."""

    def decorate(function: Callable[..., Awaitable[Exit]]) -> click.Command:
        own = list(inspect.signature(function).parameters)[1:]

        @click.option("--json", "as_json", is_flag=True, help="Print the protocol's JSON.")
        @reaching_options
        def callback(as_json: bool, **values: Any) -> None:
            arguments = {key: values.pop(key) for key in own}
            screen = Screen(as_json=as_json)
            try:
                code = trio.run(
                    lambda: _run(lambda contact: function(contact, **arguments), screen, **values)
                )
            except KeyboardInterrupt:
                code = Exit.INTERRUPTED
            except (ConfigError, A2AError) as error:
                code = report(screen, error)
            finally:
                screen.close()
            raise SystemExit(int(code))

        parameters = [click.Argument(["agent"]), *reversed(parameters_of(function))]
        epilog = "AGENT is a URL, or a name from the config file. A URL gets A2A_TOKEN as its bearer token."
        return click.command(name, SectionedCommand, params=parameters, help=function.__doc__, epilog=epilog)(
            callback
        )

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
    work: Callable[[Contact], Awaitable[Exit]], screen: Screen, agent: str, **options: Any
) -> Exit:
    screen.spin("Connecting")
    async with reach(agent, **options) as remote:
        screen.spin("Waiting")
        return await work(Contact(remote, screen, "AGENT" if "?" in agent else agent))
