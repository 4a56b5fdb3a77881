"""The trio tasks that turns run on.

Starting a task and opening its nursery is a large part of a short turn's cost. So a task whose turn has left
no trace on either waits a while for another turn, which gets clean context variables.
"""

from contextvars import Context
from typing import TypeAlias, assert_never, final

import trio

from ..actor import Actor, Promise
from ..messages import Address, Request, Stop
from ..supervisor import Supervisor
from .runner import TurnRunner

_MOST_SPARE = 256
_SPARE_FOR = 5


@final
class _Spare(Request, frozen=True):
    """From a trio task that is free. Answered with its next runner, or with None."""


PoolMessage: TypeAlias = TurnRunner | _Spare | Stop


class RunnerPool(Actor[PoolMessage]):
    kind = "runner pool"

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__(supervisor)
        self._spare: list[Address] = []
        self._timer = supervisor.timer(self, Stop.EVICT, "spare runners")

    def _receive(self, message: PoolMessage) -> None:
        if type(message) is TurnRunner:
            if self._spare:
                self._spare.pop().tell(message)
            else:
                self._supervisor.spawn(_run_turns, self, [message])
        elif type(message) is _Spare:
            if not self._spare:
                self._timer.set(_SPARE_FOR)
            if len(self._spare) < _MOST_SPARE:
                self._spare.append(message.reply)
            else:
                message.reply.tell(None)
        elif isinstance(message, Stop):
            while self._spare:
                self._spare.pop().tell(None)
        else:
            assert_never(message)

    def _receive_after_shutdown(self, message: PoolMessage) -> None:
        if type(message) is _Spare:
            message.reply.tell(None)


async def _run_turns(pool: Address, first: list[TurnRunner]) -> None:
    runner: TurnRunner | None = first.pop()  # in a list, so that the task's arguments do not keep it alive
    task = trio.lowlevel.current_task()
    try:
        async with trio.open_nursery() as nursery:
            scope = _innermost_scope(task)
            while runner is not None and await runner.run(nursery) and _innermost_scope(task) is scope:
                runner, task.context = None, Context()
                reply: Promise[TurnRunner | None] = Promise()
                pool.tell(_Spare(reply))
                runner = await reply.wait()
                del reply  # it holds the runner
    except BaseException as error:  # from a child task; a cancellation is raised again by its scope
        if runner is None:
            raise
        runner.fail(error)
    if runner is not None:
        runner.exit()


def _innermost_scope(task: trio.lowlevel.Task) -> object:
    """An abandoned generator can leave a cancel scope open, which must not reach the next turn.

    Trio has no public way to see that. Without its private one, nothing matches and no task is kept.
    """
    return getattr(task, "_cancel_status", None) or object()
