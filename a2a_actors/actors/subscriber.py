"""The subscriber actor: one stream's position in a task's log.

It keeps no backlog. While its sink is full it lets batches pass, and afterwards fetches them from the log,
so a slow reader misses nothing, costs no memory and delays nobody.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Protocol, TypeAlias, TypeVar, assert_never

from msgspec import Struct

from ..protocol.errors import A2AError, InternalError
from ..protocol.types import FINISHED, PARKED, TaskState
from .actor import Actor
from .supervisor import Supervisor
from .task.messages import Fetch, Unsubscribe
from .timers import Alarm, Recipient

T = TypeVar("T")


class Batch:
    """Consecutive events, each an encoded StreamResponse. Only the last may settle the task."""

    __slots__ = ("_rendered", "events", "first", "last", "state")

    def __init__(self, first: int, events: tuple[bytes, ...], state: TaskState | None) -> None:
        self.first = first
        self.last = first + len(events) - 1
        self.events = events
        self.state = state  # after the last event, if the batch tells
        self._rendered: tuple[tuple[object, Any], ...] = ()

    def rendered(self, render: "Callable[[Batch], T]") -> T:
        """`render(self)`, worked out once for all the subscribers of one binding. It must be immutable."""
        for known, result in self._rendered:
            if known is render:
                return result  # type: ignore[no-any-return]
        result = render(self)
        self._rendered += ((render, result),)
        return result


class Sink(Protocol):
    """Where a binding takes a stream's events. Neither method blocks."""

    def write(self, batch: Batch) -> bool:
        """Take the whole batch. After returning False, tell the subscriber `Flow.DRAINED` to get more."""

    def end(self, error: A2AError | None) -> None:
        """Nothing more will come."""


class Attach(Struct, frozen=True):
    sink: Sink


class Cut(Struct, frozen=True):
    error: A2AError


class Flow(Enum):
    DRAINED = auto()
    CLOSE = auto()  # the reader has gone
    BEHIND = auto()  # the log goes on past the page that was fetched
    IDLE = auto()


SubscriberMessage: TypeAlias = Batch | Attach | Cut | Flow


class Subscriber(Actor[SubscriberMessage]):
    """Whoever is handed one must tell it `Attach` to start it, and `Flow.CLOSE` in the end."""

    __slots__ = (
        "_cut",
        "_idle",
        "_is_full",
        "_on_end",
        "_opening",
        "_sink",
        "_task",
        "_until_settled",
        "position",
    )

    kind = "subscriber"

    def __init__(self, supervisor: Supervisor, task: Recipient, opening: Batch, until_settled: bool) -> None:
        super().__init__(supervisor)
        self._task = task
        self._opening: Batch | None = opening
        self.position = opening.last
        self._until_settled = until_settled
        self._is_full = True
        self._sink: Sink | None = None
        self._idle: Alarm | None = None
        self._cut: A2AError | None = None
        self._on_end: Callable[[A2AError | None], None] | None = None

    def when_ended(self, callback: Callable[[A2AError | None], None]) -> None:
        if self._stopped:
            callback(self._cut)
        else:
            self._on_end = callback

    def _receive(self, message: SubscriberMessage) -> None:
        if isinstance(message, Batch):
            if self._is_full or message.last <= self.position:
                return
            if message.first == self.position + 1:
                self._write(message)
            else:
                self._fetch()
        elif isinstance(message, Attach):
            opening, self._opening = self._opening, None
            assert opening is not None
            self._sink = message.sink
            self._write(opening)
            self._fetch()
        elif isinstance(message, Cut):
            self._end(message.error)
        elif message is Flow.DRAINED:
            self._is_full = False
            self._fetch()
        elif message is Flow.BEHIND:
            self._fetch()
        elif message is Flow.IDLE and self._is_full:
            self._watch_for_idleness()  # it may have later events to fetch
        elif message is Flow.CLOSE or message is Flow.IDLE:
            self._end(None)
        else:
            assert_never(message)

    def _receive_late(self, message: SubscriberMessage) -> None:
        if isinstance(message, Attach):
            message.sink.end(self._cut)

    def _crashed(self, message: SubscriberMessage) -> None:
        self._end(InternalError("The stream failed. Subscribe again."))

    def _fetch(self) -> None:
        if not (self._is_full or self._stopped):
            self._task.tell(Fetch(self, self.position))

    def _write(self, batch: Batch) -> None:
        assert self._sink is not None
        self.position = batch.last
        self._is_full = not self._sink.write(batch)
        state = batch.state
        if state is None:
            return
        if state in FINISHED or (state in PARKED and self._until_settled):
            self._end(None)
        elif state in PARKED:
            self._watch_for_idleness()
        elif self._idle is not None:
            self._idle.clear()

    def _watch_for_idleness(self) -> None:
        self._idle = self._idle or self.supervisor.alarm(self, Flow.IDLE)
        self._idle.set(self.supervisor.limits.subscribe_max_idle)

    def _end(self, error: A2AError | None) -> None:
        self._stop()
        self._cut = error
        if self._idle is not None:
            self._idle.close()
        self._task.tell(Unsubscribe(self))
        if self._on_end is not None:
            on_end, self._on_end = self._on_end, None
            self.supervisor.contain(on_end, error)
        sink, self._sink = self._sink, None
        if sink is not None:
            sink.end(error)
