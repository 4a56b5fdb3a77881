"""Why a task does not take a message. Each refusal says what to do instead."""

from ...limits import HandlerLimits
from ...protocol.errors import A2AError, LimitExceeded, Unavailable, UnsupportedOperation
from ...protocol.lifecycle import Phase
from ...stores.contract import Verdict
from ..messages import KeyTaken
from .log import BufferedLog


class TaskIsBusy(UnsupportedOperation):
    """The task has a turn already."""


def not_asking(log: BufferedLog) -> A2AError:
    if log.phase is Phase.FINISHED:
        return UnsupportedOperation(
            f"Task {log.task_id} is {log.state} and takes no more messages. "
            "Leave out taskId to start a new task in the same context."
        )
    kind = UnsupportedOperation if log.phase is Phase.RESTING else TaskIsBusy
    return kind(f"Task {log.task_id} is {log.state} and not asking for a message. Wait for it, or cancel it.")


def refused_by_store(verdict: Verdict, limits: HandlerLimits) -> Exception:
    if verdict is Verdict.KEY_TAKEN:
        return KeyTaken()
    if verdict is Verdict.FULL:
        limit = f"max_memory_unfinished_size={limits.max_memory_unfinished_size}"
        return Unavailable(f"The store is full of unfinished tasks, at its limit {limit}.")
    quota = {
        Verdict.TASK_PUSH_QUOTA: "max_push_configs_per_task",
        Verdict.TENANT_PUSH_QUOTA: "max_total_push_configs",
    }[verdict]
    return LimitExceeded.of("One more config", quota, getattr(limits, quota))
