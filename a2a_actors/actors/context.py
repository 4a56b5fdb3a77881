"""The context actor: one context's lock.

The store settles the order of turns, by the ticket that it gives each. This actor spares the turns of one
runtime from asking the store again and again, and holds the lock while a cancelled turn cleans up.
"""

from bisect import bisect_left, insort
from typing import TYPE_CHECKING, TypeAlias, assert_never, final

from msgspec import Struct

from .actor import Actor
from .task.messages import Signal
from .timers import Recipient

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


class _Line:
    """Waiting turns, by ticket."""

    def __init__(self) -> None:
        self._tickets: dict[Recipient, int] = {}
        self._order: list[Recipient] = []

    def add(self, task: Recipient, ticket: int) -> None:
        self._tickets[task] = ticket
        insort(self._order, task, key=self._tickets.__getitem__)

    def remove(self, task: Recipient) -> None:
        if task in self._tickets:
            start = bisect_left(self._order, self._tickets[task], key=self._tickets.__getitem__)
            del self._order[self._order.index(task, start)], self._tickets[task]

    def pop(self) -> Recipient | None:
        if not self._order:
            return None
        del self._tickets[self._order[0]]
        return self._order.pop(0)


class ContextActor(Actor[ContextMessage]):
    __slots__ = ("_holder", "_line", "_system", "key", "turns")

    kind = "context"

    def __init__(self, system: "System", key: ContextKey) -> None:
        super().__init__(system.supervisor)
        self._system = system
        self.key = key
        self.turns = 0  # that have joined and not left
        self._holder: Recipient | None = None
        self._line: _Line | None = None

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
                self._line = None
                self._system.directory.context_is_free(self)
        elif type(message) is Queue:
            self._withdraw(message.task)
            self._line = self._line or _Line()
            self._line.add(message.task, message.ticket)
            self._pass_on()
        elif type(message) is Evict:
            self._stop()
        else:
            assert_never(message)

    def _withdraw(self, task: Recipient) -> None:
        if self._holder is task:
            self._holder = None
        elif self._line is not None:
            self._line.remove(task)

    def _pass_on(self) -> None:
        if self._holder is None and self._line is not None and (task := self._line.pop()):
            self._grant(task)

    def _grant(self, task: Recipient) -> None:
        self._holder = task
        task.tell(Signal.GRANTED)
