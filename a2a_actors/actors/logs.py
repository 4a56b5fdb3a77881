"""The ids that log records carry, and which turn the present code runs for."""

import logging
from contextvars import ContextVar

from .messages import TurnId

# The running turn, after those that are waiting for it. Waiting on any of their contexts would never end.
CALLING_TURNS: ContextVar[tuple[TurnId, ...]] = ContextVar("calling_turns", default=())


def add_task_ids(record: logging.LogRecord) -> bool:
    """A filter for a handler: `handler.addFilter(add_task_ids)`. It drops no record.

    Each record gets `task_id` and `context_id`: those of the turn that logged it, in whatever task or thread,
    and otherwise "-".
    """
    fields = vars(record)
    if "task_id" not in fields and (turns := CALLING_TURNS.get()):
        fields.update(log_ids(turns[-1].task_id, turns[-1].context_id))
    fields.setdefault("task_id", "-")
    fields.setdefault("context_id", "-")
    return True


def log_ids(task_id: str, context_id: str) -> dict[str, str]:
    """For `extra=`. A caller chooses a context's id, so it is escaped to keep it from forging a log line."""
    if not context_id.isprintable():
        context_id = context_id.encode("unicode_escape").decode()
    return {"task_id": task_id, "context_id": context_id}
