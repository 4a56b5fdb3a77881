"""Runs behaviours on a clock that jumps ahead whenever everything waits, so that an hour costs nothing."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import trio
import trio.testing

from ..actors.supervisor import logger
from ..behaviour.agent import Agent
from ..behaviour.registry import Behaviour
from ..protocol.content import Content
from ..protocol.ids import Scope
from ..protocol.types import Message, Task, TaskState
from ..runtime.lifespan import open_runtime

T = TypeVar("T")
Args = TypeVarTuple("Args")

_WAITS_FOR_EVER = (
    "The behaviour returned Wait() with no timeout, and converse has nobody to resume it. "
    "Give it a timeout, or test it with open_runtime and runtime.resume."
)


def run_virtual(function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """`trio.run` on virtual time. Sockets and threads look idle to that clock, so keep them out."""
    return trio.run(function, *args, clock=trio.testing.MockClock(autojump_threshold=0))


def converse(agent: Agent | Behaviour, *messages: Content | Message, **runtime_options: Any) -> list[Task]:
    """Send each message in one context, and return the task as each left it.

    A message answers the task before it if that is parked. What the behaviour raises is raised here. Only
    an agent that is all trio runs on virtual time.
    """
    subject = agent if isinstance(agent, Agent) else Agent(agent, name="Test", description="Under test")
    raised = _Raised()

    async def talk() -> list[Task]:
        tasks: list[Task] = []
        task_id = context_id = ""
        async with open_runtime(subject, **runtime_options) as runtime:
            for message in messages:
                task = await runtime.send(message, task_id=task_id, context_id=context_id, wait=False)
                stored = await runtime.service.at_rest(task.id, Scope())
                if stored.state is TaskState.WORKING and stored.due_in is None:
                    raise RuntimeError(_WAITS_FOR_EVER)
                task = await runtime.wait(task.id)
                if task.id in raised.by_task:
                    raise raised.by_task[task.id]
                tasks.append(task)
                task_id, context_id = task.id if task.state.is_parked else "", task.context_id
        return tasks

    logger.addHandler(raised)
    try:
        return trio.run(talk) if subject.registry.needs_host else run_virtual(talk)
    finally:
        logger.removeHandler(raised)


class _Raised(logging.Handler):
    """The runtime gives a behaviour's exception to the log and to nobody else."""

    def __init__(self) -> None:
        super().__init__()
        self.by_task: dict[str, BaseException] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1] is not None:
            self.by_task.setdefault(getattr(record, "task_id", ""), record.exc_info[1])
