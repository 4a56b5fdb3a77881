"""Runs every actor's handlers, on one trio task.

Sending only queues a message. So no handler ever runs on a behaviour's stack, where an exception such as
RecursionError could leave an actor half changed.
"""

from collections import deque
from typing import Protocol

import trio

# Mailboxes that are emptied before other trio tasks get to run.
_SLICE = 512


class Runnable(Protocol):
    @property
    def mailbox_depth(self) -> int: ...

    def run_mailbox(self) -> None: ...


class Scheduler:
    __slots__ = ("_ready", "_sleeper", "is_closed")

    def __init__(self) -> None:
        self._ready: deque[Runnable] = deque()  # each actor is here at most once
        self._sleeper: trio.lowlevel.Task | None = None
        self.is_closed = False

    @property
    def depth(self) -> int:
        return sum(actor.mailbox_depth for actor in self._ready)

    def add(self, actor: Runnable) -> None:
        # Waking comes first, because it is the only step that can raise, and nothing has changed by then.
        if self._sleeper is not None:
            trio.lowlevel.reschedule(self._sleeper)
            self._sleeper = None
        self._ready.append(actor)

    async def run(self) -> None:
        ready = self._ready
        while True:
            for _ in range(_SLICE):
                if not ready:
                    self._sleeper = trio.lowlevel.current_task()
                    await trio.lowlevel.wait_task_rescheduled(self._abort)
                    break
                ready.popleft().run_mailbox()
            else:
                await trio.lowlevel.checkpoint()

    def close(self) -> None:
        """Deliver what is left. From here on the actors have stopped, and refuse requests as they come."""
        while self._ready:
            self._ready.popleft().run_mailbox()
        self.is_closed = True

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self._sleeper = None
        return trio.lowlevel.Abort.SUCCEEDED
