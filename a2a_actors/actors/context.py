"""The context actor: one context's lock.

The store settles the order of turns, by the ticket that it gives each. This actor spares the turns of one
runtime from asking the store again and again, and holds the lock while a cancelled turn cleans up.
"""

from bisect import insort
from operator import itemgetter
from typing import TYPE_CHECKING, TypeAlias, assert_never, final

from msgspec import Struct

from .alarms import Recipient
from .mailbox import Actor
from .messages import Signal

if TYPE_CHECKING:
    from .system import System

ContextKey: TypeAlias = tuple[str, str, str]  # tenant, caller, context id


@final
class Join(Struct, frozen=True):
    """A turn is being accepted. If it is alone it gets the lock now, to be stored and started at once."""

    task: Recipient


@final
class Queue(Struct, frozen=True):
    """A turn has its ticket. If it holds the lock, it gives way to any lower one."""

    task: Recipient
    ticket: int


@final
class Leave(Struct, frozen=True):
    task: Recipient


@final
class Evict(Struct, frozen=True):
    pass


ContextMessage: TypeAlias = Join | Queue | Leave | Evict


class ContextActor(Actor[ContextMessage]):
    __slots__ = ("_holder", "_queue", "_system", "key", "turns")

    kind = "context"

    def __init__(self, system: "System", key: ContextKey) -> None:
        super().__init__(system.supervisor)
        self._system = system
        self.key = key
        self.turns = 0  # that have joined and not left
        self._holder: Recipient | None = None
        self._queue: list[tuple[int, Recipient]] | None = None

    def _receive(self, message: ContextMessage) -> None:
        if type(message) is Join:
            self.turns += 1
            if self.turns == 1:
                self._grant(message.task)
        elif type(message) is Leave:
            self.turns -= 1
            self._withdraw(message.task)
            self._pass_on()
            if not self.turns:
                self._system.directory.context_is_free(self)
        elif type(message) is Queue:
            self._withdraw(message.task)
            self._queue = self._queue or []
            insort(self._queue, (message.ticket, message.task), key=itemgetter(0))
            self._pass_on()
        elif type(message) is Evict:
            self._stop()
        else:
            assert_never(message)

    def _withdraw(self, task: Recipient) -> None:
        if self._holder is task:
            self._holder = None
        elif self._queue:
            self._queue = [waiting for waiting in self._queue if waiting[1] is not task]

    def _pass_on(self) -> None:
        if self._holder is None and self._queue:
            self._grant(self._queue.pop(0)[1])

    def _grant(self, task: Recipient) -> None:
        self._holder = task
        task.tell(Signal.GRANTED)
