"""Where one task actor stands with the store, and the messages that wait for that to change.

One read or commit is under way at a time. After a conflict or a failure the actor reads before it writes,
and after a read it writes before it reads again, so neither can starve the other.
"""

from enum import Enum, auto
from typing import TYPE_CHECKING

from ...protocol.errors import A2AError
from ..timers import Alarm
from .messages import Request, Signal, TaskMessage

if TYPE_CHECKING:
    from .actor import TaskActor

_BACKOFF = 0.25


class LinkState(Enum):
    FREE = auto()
    READING = auto()
    COMMITTING = auto()
    BACKING_OFF = auto()


class StoreLink:
    __slots__ = ("_aside", "_backoff", "_covered", "failing_since", "is_due", "is_stale", "state")

    def __init__(self, is_stale: bool) -> None:
        self.state = LinkState.FREE
        self.is_stale = is_stale  # the store may know more than the actor does
        self.is_due = False  # and that may be something to act on, such as an event for a webhook
        self.failing_since: float | None = None
        self._aside: list[TaskMessage] | None = None
        self._covered = 0  # how many of those came before the read that is under way
        self._backoff: Alarm | None = None

    @property
    def depth(self) -> int:
        return len(self._aside or ())

    def begin_read(self) -> None:
        self.is_stale = False
        self._covered = self.depth

    def put_aside(self, message: TaskMessage) -> None:
        if self._aside is None:
            self._aside = []
        self._aside.append(message)
        self.end_backoff()  # so that a caller need not wait for it

    def take_aside(self) -> list[tuple[TaskMessage, bool]]:
        """Each message that still matters, and whether the task has been read since it came."""
        aside, covered = self._aside, self._covered
        if aside is None:
            return []
        self._aside, self._covered = None, 0
        return [
            (message, index < covered)
            for index, message in enumerate(aside)
            if not (isinstance(message, Request) and message.promise.abandoned)
        ]

    def refuse_aside(self, error: A2AError) -> None:
        """Signals stay."""
        for message, _ in self.take_aside():
            if isinstance(message, Request):
                message.promise.refuse(error)
            else:
                self.put_aside(message)

    def back_off(self, task: "TaskActor") -> float:
        """A call has failed, and a write may have landed even so. Returns how long that has gone on."""
        now = task.supervisor.now()
        if self.failing_since is None:
            self.failing_since = now
        self.is_due |= self.state is LinkState.COMMITTING
        self.state, self.is_stale = LinkState.BACKING_OFF, True
        self._backoff = self._backoff or task.supervisor.alarm(task, Signal.BACKOFF_OVER)
        self._backoff.set(_BACKOFF)
        return now - self.failing_since

    def end_backoff(self) -> None:
        if self.state is LinkState.BACKING_OFF:
            self.state = LinkState.FREE

    def close(self) -> None:
        if self._backoff is not None:
            self._backoff.close()
