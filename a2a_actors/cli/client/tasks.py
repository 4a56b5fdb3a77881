"""`a2a-actors card`, `get`, `list` and `cancel`."""

import click
from msgspec import structs

from ...net.url import redacted
from ...protocol import codec
from ...protocol.card import AgentCard
from ...protocol.types import Message, Part, Task, TaskState
from .attachments import safe_name
from .command import Exit, Session, agent_command
from .render import Transcript
from .send import save_option
from .terminal import one_line

_STATES = tuple(state for state in TaskState if state is not TaskState.UNSPECIFIED)
_LARGEST_PAGE = 100  # A2A section 3.1.4
_PREVIEW = 40


@agent_command("card", lazy=True)  # so that it shows even a card that cannot be called
@click.option("--extended", is_flag=True, help="The card that only known callers get.")
async def card(session: Session, extended: bool) -> Exit:
    """Show what an agent says of itself."""
    shown = await (session.remote.extended_card() if extended else session.remote.refresh_card())
    if session.terminal.as_json:
        session.terminal.json(shown)
        return Exit.OK
    session.terminal.line(one_line(f"{shown.name} {shown.version}"))
    session.terminal.line(one_line(shown.description) + "\n\n")
    for heading, values in _card_rows(shown).items():
        for position, value in enumerate(filter(None, values)):
            session.terminal.line(f"{'' if position else heading:<12}{one_line(value)}")
    return Exit.OK


@agent_command("get")
@click.argument("task_id")
@click.option("--history", is_flag=True, help="Print its messages too.")
@save_option
async def get(session: Session, task_id: str, history: bool) -> Exit:
    """Show a task as it stands. The exit code tells its state."""
    terminal = session.terminal
    task = await session.remote.get(task_id)
    if terminal.as_json:
        terminal.json(task)
    else:
        terminal.note(f"Task {task.id} of context {task.context_id} is {task.state}.")
        for message in task.history if history else ():
            terminal.line(f"{message.role.name.lower()}: {_summary(message)}")
    transcript = Transcript(session)
    transcript.show_task(task)
    await transcript.save_files(task.id)
    if task.state.is_parked:
        transcript.suggest_next(task)
    return Exit.after(task)


@agent_command("list")
@click.option("--context", "context_id", default="", metavar="ID", help="Only this conversation's.")
@click.option(
    "--state", type=click.Choice([str(state) for state in _STATES]), help="Only those in this state."
)
@click.option(
    "--count", "-n", default=50, show_default=True, type=click.IntRange(1), help="At most this many."
)
async def list_tasks(session: Session, context_id: str, state: str | None, count: int) -> Exit:
    """List tasks, the most recently updated first."""
    terminal = session.terminal
    wanted = next((each for each in _STATES if str(each) == state), None)
    token, shown = "", 0
    while True:
        page = await session.remote.list(
            context_id=context_id, state=wanted, page_size=min(count, _LARGEST_PAGE), page_token=token
        )
        tasks = page.tasks[: count - shown]
        for task in tasks:
            terminal.result(task, _row(task))
        token, shown = page.next_page_token, shown + len(tasks)
        if not (token and tasks and shown < count):
            break
    if page.total_size > shown:
        terminal.note(f"{shown} of {page.total_size} tasks. --count shows more.")
    elif not shown:
        terminal.note("No tasks.")
    return Exit.OK


@agent_command("cancel")
@click.argument("task_id")
async def cancel(session: Session, task_id: str) -> Exit:
    """Cancel a task."""
    task = await session.remote.cancel(task_id)
    session.terminal.result(task, one_line(f"Task {task.id} is {task.state}."))
    return Exit.OK


def _card_rows(card: AgentCard) -> dict[str, list[str]]:
    abilities = [name for name, value in structs.asdict(card.capabilities).items() if value is True]
    required = [name for each in card.security_requirements for name in each.schemes]
    schemes = dict.fromkeys([*card.security_schemes, *required])
    return {
        "Provider": [card.provider.organization if card.provider else ""],
        "Docs": [card.documentation_url or ""],
        "Interfaces": [
            f"{each.protocol_binding} {each.protocol_version} at {redacted(each.url)}"
            for each in card.supported_interfaces
        ],
        "Offers": [", ".join(abilities).replace("_", " ")],
        "Security": [", ".join(name + " (required)" * (name in required) for name in schemes)],
        "Takes": [", ".join(card.default_input_modes)],
        "Gives": [", ".join(card.default_output_modes)],
        "Extensions": [each.uri + " (required)" * each.required for each in card.capabilities.extensions],
        "Skills": [f"{skill.name}: {skill.description}" for skill in card.skills],
    }


def _summary(message: Message) -> str:
    return one_line(" ".join(map(describe_part, message.parts)))


def describe_part(part: Part) -> str:
    if part.text is not None:
        return part.text
    return f"[{part.url or safe_name(part)}]" if part.is_file else codec.encode(part.data).decode()


def _row(task: Task) -> str:
    at = task.status.timestamp
    when = f"{at.astimezone():%Y-%m-%d %H:%M:%S}" if at and 1970 < at.year < 9999 else "-"
    about = _summary(task.history[0]) if task.history else one_line(task.status.text)
    about = about if len(about) <= _PREVIEW else about[: _PREVIEW - 3] + "..."
    return f"{one_line(task.id)}  {task.state!s:<14}  {when}  {about}".rstrip()
