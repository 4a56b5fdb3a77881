"""The one actor loop, and the promise by which a request is answered.

A handler never awaits. So an actor needs no trio task to read its mailbox: a message to an idle actor is
handled in the sender's step, and one to a busy actor, which can only come from something that its present
handler set off, waits its turn. Either way messages are handled one at a time, in order, and a resting
actor is plain state. Work that must wait runs in a task from the supervisor and reports back by message.
"""

import copy
from collections import deque
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import trio

if TYPE_CHECKING:
    from .supervisor import Supervisor

M = TypeVar("M")
T = TypeVar("T")

_NOTHING_WAITING: Any = ()
_OPEN: Any = object()


class Actor(Generic[M]):
    """The mailbox here is bounded by the actor's own fan-out: one reply for each message that it sent.

    An actor that puts requests aside states the bound on those, and refuses more.
    """

    __slots__ = ("_mailbox", "_stopped", "supervisor")

    kind: ClassVar[str]

    def __init__(self, supervisor: "Supervisor") -> None:
        self.supervisor = supervisor
        self._mailbox: deque[M] | None = None  # None while no message is being handled
        self._stopped = False
        supervisor.actor_started(self.kind)

    @trio.lowlevel.enable_ki_protection
    def tell(self, message: M) -> None:
        """Never blocks and never raises: a crash in the handler goes to the supervisor."""
        if self._mailbox is not None:
            if self._mailbox is _NOTHING_WAITING:
                self._mailbox = deque()
            self._mailbox.append(message)
            return
        self._mailbox = _NOTHING_WAITING
        while True:
            try:
                if self._stopped:
                    self._receive_late(message)
                else:
                    self._receive(message)
            except Exception as error:
                self.supervisor.report_crash(self.kind, error)
                self.supervisor.contain(self._crashed, message)
            if not self._mailbox:
                break
            message = self._mailbox.popleft()
        self._mailbox = None

    def _stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            self.supervisor.actor_stopped(self.kind)

    def _receive(self, message: M) -> None:
        raise NotImplementedError

    def _receive_late(self, message: M) -> None:
        """A message has raced the actor's exit."""

    def _crashed(self, message: M) -> None:
        """The handler raised. Leave nobody waiting."""


class Promise(Generic[T]):
    """One answer for one waiting task. Whatever comes after the first answer is ignored."""

    __slots__ = ("_error", "_task", "_value", "abandoned")

    def __init__(self) -> None:
        self._value: T = _OPEN
        self._error: Exception | None = None
        self._task: trio.lowlevel.Task | None = None
        self.abandoned = False

    def give(self, value: T) -> None:
        if self._value is _OPEN:
            self._value = value
            if self._task is not None:
                trio.lowlevel.reschedule(self._task)
                self._task = None

    def refuse(self, error: Exception) -> None:
        if self._value is _OPEN:
            self._error = error
            self.give(None)  # type: ignore[arg-type]

    @trio.lowlevel.enable_ki_protection
    async def wait(self) -> T:
        """No checkpoint if the answer is already there."""
        if self._value is _OPEN:
            self._task = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abandon)
        if self._error is not None:
            # One error may refuse many promises, and each waiter needs its own traceback.
            raise copy.copy(self._error)
        return self._value

    def _abandon(self, _: object) -> trio.lowlevel.Abort:
        self._task = None
        self.abandoned = True
        return trio.lowlevel.Abort.SUCCEEDED
