"""The trio tasks that turns run on.

Starting a task and opening its nursery is a large part of a short turn's cost. So a task whose turn has left
no trace on either waits a while for another turn, which gets clean context variables.
"""

from contextvars import Context

import trio

from ..actor import Promise
from ..supervisor import Supervisor
from .runner import TurnRun

_MOST_SPARE = 256
_SPARE_FOR = 5


class Runners:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._spare: list[Promise[TurnRun | None]] = []
        self._alarm = supervisor.alarm(self, None)

    def start(self, turn: TurnRun) -> None:
        if self._spare:
            self._spare.pop().give(turn)
        else:
            self._supervisor.spawn(self._run, [turn])

    def tell(self, _: None) -> None:
        """The alarm."""
        while self._spare:
            self._spare.pop().give(None)

    async def _run(self, first: list[TurnRun]) -> None:
        turn: TurnRun | None = first.pop()  # in a list, so that the task's arguments do not keep it alive
        task = trio.lowlevel.current_task()
        try:
            async with trio.open_nursery() as nursery:
                scope = _innermost_scope(task)
                while turn is not None:
                    is_clean = await turn.perform(nursery) and _innermost_scope(task) is scope
                    if not is_clean or len(self._spare) >= _MOST_SPARE:
                        break
                    turn, task.context = None, Context()
                    turn = await self._next()
        except BaseException as error:  # from a child task; a cancellation is raised again by its scope
            if turn is None:
                raise
            turn.fail(error)
        if turn is not None:
            turn.finish()

    async def _next(self) -> TurnRun | None:
        if not self._spare:
            self._alarm.set(_SPARE_FOR)
        promise: Promise[TurnRun | None] = Promise()
        self._spare.append(promise)
        return await promise.wait()


def _innermost_scope(task: trio.lowlevel.Task) -> object:
    """An abandoned generator can leave a cancel scope open, which must not reach the next turn.

    Trio has no public way to see that. Without its private one, nothing matches and no task is kept.
    """
    return getattr(task, "_cancel_status", None) or object()
