"""Whether a task takes a message. Each refusal says what to do instead."""

from typing import TYPE_CHECKING

from msgspec import structs

from ...behaviour.continuation import Note, decode_note
from ...protocol.errors import (
    A2AError,
    BehaviourError,
    InvalidParams,
    LimitExceeded,
    Unavailable,
    UnsupportedOperation,
)
from ...protocol.lifecycle import Phase, Stage
from ...stores.contract import Verdict
from ..logs import ids
from ..supervisor import logger
from .log import Journal
from .messages import Deliver, KeyTaken

if TYPE_CHECKING:
    from ..system import System
    from .runner import TurnRun


class TaskIsBusy(UnsupportedOperation):
    """The task has a turn already."""


def admit(system: "System", journal: Journal, request: Deliver, size: int) -> tuple[Stage, Note]:
    """Where the message takes the task, and the note for its turn. Raises if it is refused."""
    limits, task_id = system.limits, journal.task_id
    if request.message.context_id not in ("", journal.context_id):
        raise InvalidParams(
            f"message.contextId is not that of task {task_id}. Leave it out to have it inferred."
        )
    stage = journal.after(request.trigger)
    if stage is None:
        raise _not_asking(journal)
    if system.supervisor.stopping:
        raise Unavailable("The agent is shutting down.")
    if system.supervisor.turns >= limits.max_running_turns:
        raise Unavailable(f"The agent is at its limit max_running_turns={limits.max_running_turns}.")
    if system.agent.serial_contexts:
        check_no_deadlock(system, journal, request.blocked_turns)
        most = limits.max_waiting_turns_per_context
        if system.directory.turns_in(journal.scope, journal.context_id) > most:
            raise Unavailable(f"This context is at its limit max_waiting_turns_per_context={most}.")
    if journal.size() + size > limits.max_task_size:
        raise LimitExceeded.of("With this message, the task", "max_task_size", limits.max_task_size)
    if not journal.note:
        return stage, request.note
    left = decode_note(journal.note)
    try:
        system.agent.repertoire.recall(left)
    except BehaviourError as error:
        logger.error("Task %s cannot go on.", task_id, exc_info=error, extra=ids(task_id, journal.context_id))
        raise UnsupportedOperation(f"{error} Task {task_id} stays as it is.") from None
    return stage, structs.replace(request.note, then=left.then, state=left.state)


def check_no_deadlock(system: "System", journal: Journal, blocked_turns: "tuple[TurnRun, ...]") -> None:
    context = system.directory.busy_context(journal.scope, journal.context_id) if blocked_turns else None
    if context and any(turn.context is context and not turn.has_ended for turn in blocked_turns):
        raise OwnContext(
            "A turn cannot wait for another in its own context, which starts only after it. "
            "Use a new context, send with wait=False, or set Agent(serial_contexts=False)."
        )


class OwnContext(UnsupportedOperation, BehaviourError):
    pass


def _not_asking(journal: Journal) -> A2AError:
    task_id = journal.task_id
    if journal.phase is Phase.FINISHED:
        return UnsupportedOperation(
            f"Task {task_id} is {journal.state} and takes no more messages. "
            "Leave out taskId to start a new task in the same context."
        )
    kind = UnsupportedOperation if journal.phase is Phase.RESTING else TaskIsBusy
    return kind(f"Task {task_id} is {journal.state} and not asking for a message. Wait for it, or cancel it.")


def refusal_by_store(system: "System", verdict: Verdict) -> Exception:
    limits = system.limits
    if verdict is Verdict.KEY_TAKEN:
        return KeyTaken()
    if verdict is Verdict.TASK_PUSH_QUOTA:
        return LimitExceeded.of(
            "One more config", "max_push_configs_per_task", limits.max_push_configs_per_task
        )
    if verdict is Verdict.TENANT_PUSH_QUOTA:
        return LimitExceeded.of("One more config", "max_total_push_configs", limits.max_total_push_configs)
    limit = f"max_memory_unfinished_size={limits.max_memory_unfinished_size}"
    return Unavailable(f"The store is full of unfinished tasks, at its limit {limit}.")


def store_is_down(**metadata: str) -> Unavailable:
    return Unavailable("The agent's store is not answering. Try again shortly.", **metadata)
