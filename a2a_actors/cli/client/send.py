"""`a2a-actors send`, `chat` and `watch`."""

import shlex
import sys
from contextlib import AbstractAsyncContextManager, suppress
from math import inf
from pathlib import Path
from typing import Any

import click
import trio

from ...client import Dialogue, TimedOut
from ...client.transports.limits import no_task_named
from ...protocol.errors import A2AError, ConfigError, UnsupportedOperation
from ...protocol.types import Event, Part
from ...runtime.handle import EventStream
from .attachments import data_part, file_part
from .command import Exit, Session, agent_command, report_error, until_interrupted
from .render import Transcript

_CANCEL_TIMEOUT = 5
_CHAT_HELP = "/file PATH attaches a file, /new starts afresh, /quit or Ctrl-D leaves. Ctrl-C stops an answer."

save_option = click.option(
    "--save", "folder", type=click.Path(file_okay=False, path_type=Path), help="Save the agent's files here."
)
_task_option = click.option("--task", "task_id", default="", metavar="ID", help="Answer this task.")
_context_option = click.option(
    "--context", "context_id", default="", metavar="ID", help="Continue this conversation."
)
_max_wait_option = click.option(
    "--max-wait",
    type=click.FloatRange(0, min_open=True),
    default=inf,
    metavar="SECONDS",
    help="Stop waiting after this long, and leave the task running.",
)


@agent_command("send")
@click.argument("words", nargs=-1, metavar="[TEXT]...")
@click.option("--file", "-f", "files", multiple=True, type=click.Path(path_type=Path), help="Attach a file.")
@click.option("--data", metavar="JSON", help="Attach a data part.")
@_task_option
@_context_option
@click.option(
    "--key", "idempotency_key", default="", help="An idempotency key: sends with the same one run once."
)
@click.option("--no-wait", is_flag=True, help="Print the task's id as soon as it is accepted.")
@_max_wait_option
@save_option
async def send(
    session: Session,
    words: tuple[str, ...],
    files: tuple[Path, ...],
    data: str | None,
    no_wait: bool,
    max_wait: float,
    **ids: Any,
) -> Exit:
    """Send a message, and print the answer as it comes.

    With - as TEXT, or with nothing else to send, it reads standard input. Ctrl-C cancels the task.
    """
    remote, terminal = session.remote, session.terminal
    terminal.close()  # stops the spinner, since the text may now be typed
    parts = await _with_files(session, _parts(words, files, data))
    terminal.spin("Waiting")
    if no_wait:
        task = await remote.send(parts, wait=False, **ids)
        terminal.result(task, task.id or task.text)
        return Exit.after(task) if task.state.is_finished else Exit.OK
    stream = remote.stream(parts, detach=True, **ids)  # --max-wait leaves the task running
    transcript = Transcript(session)
    with until_interrupted() as scope:
        with trio.move_on_after(max_wait):
            try:
                await _show_turn(stream, transcript, is_answer=bool(ids["task_id"]))
            except A2AError:
                if stream.has_task:
                    transcript.suggest_next(stream.task)
                raise
    if scope.cancelled_caught:
        await _cancel(session, stream.task_id)
        return Exit.INTERRUPTED
    if not stream.has_task:
        raise no_task_named(max_wait)
    if terminal.as_json:
        terminal.json(stream.task)
    await transcript.save_files(stream.task_id)
    transcript.suggest_next(stream.task)
    return Exit.after(stream.task)


@agent_command("chat")
@_task_option
@_context_option
@save_option
async def chat(session: Session, task_id: str, context_id: str) -> Exit:
    """Talk with an agent, a line at a time."""
    remote, terminal = session.remote, session.terminal
    dialogue = Dialogue(remote, context_id=context_id, task_id=task_id)
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  # gives `input` editing and history
        terminal.note(f"{remote.card.name}: {remote.card.description}")
        terminal.note(_CHAT_HELP)
    code = Exit.OK
    files: list[Part] = []
    while (line := _next_line(session, is_interactive)) not in (None, "/quit", "/exit"):
        try:
            if line == "/new":
                dialogue, files = Dialogue(remote), []
            elif line == "/help":
                terminal.note(_CHAT_HELP)
            elif line and line.partition(" ")[0] == "/file":
                files.append(file_part(Path(line.removeprefix("/file").strip().strip("'\"")).expanduser()))
                terminal.note(f"{files[-1].filename} goes with your next message.")
            elif line:
                code = await _chat_turn(session, dialogue, [Part(text=line), *files])
                files = []
        except (A2AError, ConfigError) as error:
            code = report_error(terminal, error)
        if not is_interactive and code not in (Exit.OK, Exit.NEEDS_ANSWER):
            break  # piped lines assume that the earlier ones were answered
    if dialogue.context_id:
        ids = ["--context", dialogue.context_id, *(["--task", dialogue.task_id] if dialogue.task_id else [])]
        terminal.note(f"To go on: {shlex.join(['a2a-actors', 'chat', session.agent, *ids])}")
    return Exit.OK if is_interactive else code


@agent_command("watch")
@click.argument("task_id")
@click.option("--after", metavar="EVENT_ID", help="Start from the task as it stood at this event.")
@_max_wait_option
@save_option
async def watch(session: Session, task_id: str, after: str | None, max_wait: float) -> Exit:
    """Follow a task, across its turns, until it finishes. Ctrl-C leaves it running."""
    remote, terminal = session.remote, session.terminal
    transcript = Transcript(session)

    def show(event: Event) -> None:
        transcript.show_event(event)
        if terminal.as_json:
            terminal.json(event)

    stream = remote.subscribe(task_id, last_event_id=after)
    with trio.move_on_after(max_wait):
        try:
            async with stream:
                async for event in stream:
                    show(event)
                    if event.status and event.status.state.is_parked:
                        await transcript.save_files(task_id)
                        transcript.suggest_next(stream.task)
                        terminal.spin("Waiting for an answer")
        except UnsupportedOperation:
            if not (task := await remote.get(task_id)).state.is_finished:
                raise
            show(Event(task=task))
            await transcript.save_files(task_id)
            return Exit.after(task)
    if not stream.has_task:
        raise TimedOut.of("The agent sent nothing", "max_wait", max_wait)
    await transcript.save_files(task_id)
    return Exit.after(stream.task)


def _parts(words: tuple[str, ...], files: tuple[Path, ...], data: str | None) -> list[Part]:
    text = " ".join(words)
    if text == "-" or not (words or files or data or sys.stdin.isatty()):
        try:
            text = sys.stdin.buffer.read().decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
        except UnicodeDecodeError:
            raise ConfigError("Standard input is not text in UTF-8. Attach a file with --file.") from None
    parts = [*([Part(text=text)] if text else []), *map(file_part, files)]
    if data is not None:
        parts.append(data_part(data))
    if not parts:
        raise ConfigError("There is nothing to send. Give TEXT, --file or --data.")
    return parts


async def _with_files(session: Session, parts: list[Part]) -> list[Part]:
    """Upload beforehand, with a progress bar, and outside --max-wait."""
    return list(await session.remote._ready_to_send(tuple(parts), session.terminal.transfer))


async def _show_turn(
    opening: AbstractAsyncContextManager[EventStream], transcript: Transcript, *, is_answer: bool
) -> None:
    async with opening as events:
        async for event in events:
            if event.task is not None and is_answer:
                transcript.show_status(event.task.status)  # its artifacts are those of earlier turns
            else:
                transcript.show_event(event)


async def _chat_turn(session: Session, dialogue: Dialogue, parts: list[Part]) -> Exit:
    parts, transcript = await _with_files(session, parts), Transcript(session)
    session.terminal.spin("Waiting")
    stream = session.remote.stream(
        parts, detach=True, task_id=dialogue.task_id, context_id=dialogue.context_id
    )
    with until_interrupted() as scope:
        await _show_turn(dialogue.follow(stream), transcript, is_answer=bool(dialogue.task_id))
    if scope.cancelled_caught:
        await _cancel(session, stream.task_id)
        dialogue.task_id = ""
        return Exit.INTERRUPTED
    if session.terminal.as_json:
        session.terminal.json(stream.task)
    await transcript.save_files(stream.task_id)
    return Exit.after(stream.task)


async def _cancel(session: Session, task_id: str) -> None:
    if not task_id:
        return session.terminal.note("Interrupted before the agent named a task.")
    session.terminal.spin("Canceling")
    with trio.move_on_after(_CANCEL_TIMEOUT), suppress(A2AError):
        task = await session.remote.cancel(task_id)
        return session.terminal.note(f"Task {task.id} is {task.state}.")
    return session.terminal.error(f"Task {task_id} could not be canceled.")


def _next_line(session: Session, is_interactive: bool) -> str | None:
    session.terminal.close()
    try:
        # This blocks trio, which has nothing else to do; only the main thread gets line editing and Ctrl-C.
        return input("> " if is_interactive else "").strip()
    except (EOFError, KeyboardInterrupt):
        if is_interactive:
            click.echo(err=True)
        return None
