"""The subscriber actor: one stream's position in a task's log.

It keeps no backlog. While its sink is full it lets batches pass, and afterwards fetches them from the log,
so a slow reader misses nothing, costs no memory and delays nobody.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Protocol, TypeAlias, TypeVar, assert_never, final

from msgspec import Struct

from ..protocol.errors import A2AError, InternalError
from ..protocol.types import FINISHED, PARKED, TaskState
from .actor import Actor
from .messages import Address, Describe, Node
from .supervisor import Supervisor
from .timers import Timer

T = TypeVar("T")


@final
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


@final
class Attach(Struct, frozen=True):
    sink: Sink


@final
class Cut(Struct, frozen=True):
    error: A2AError


@final
class OnEnd(Struct, frozen=True):
    callback: Callable[[A2AError | None], None]


class Flow(Enum):
    DRAINED = auto()
    CLOSE = auto()  # the reader has gone
    IDLE = auto()


SubscriberMessage: TypeAlias = Batch | Attach | Cut | OnEnd | Flow | Describe


@final
class Fetch(Struct, frozen=True):
    """To the task: a subscriber that fell behind can take more."""

    subscriber: Address
    after: int


@final
class Unsubscribe(Struct, frozen=True):
    subscriber: Address


class Subscriber(Actor[SubscriberMessage]):
    """Whoever is handed one must tell it `Attach` to start it, and `Flow.CLOSE` in the end."""

    __slots__ = (
        "_cut",
        "_idle",
        "_is_full",
        "_latest",
        "_on_end",
        "_opening",
        "_position",
        "_sink",
        "_task",
        "_task_id",
        "_until_settled",
    )

    kind = "subscriber"

    @property
    def task_id(self) -> str:
        return self._task_id

    def __init__(
        self,
        supervisor: Supervisor,
        task: Address,
        task_id: str,
        opening: Batch,
        latest: int,
        until_settled: bool,
    ) -> None:
        super().__init__(supervisor)
        self._task = task
        self._task_id = task_id
        self._opening: Batch | None = opening
        self._position = opening.last
        self._latest = latest  # the last event that it knows the log to have
        self._until_settled = until_settled
        self._is_full = True
        self._sink: Sink | None = None
        self._idle: Timer | None = None
        self._cut: A2AError | None = None
        self._on_end: Callable[[A2AError | None], None] | None = None

    def _receive(self, message: SubscriberMessage) -> None:
        if type(message) is Batch:
            if message.first == self._position + 1 and not self._is_full:
                self._write(message)
            elif message.last > self._position:
                self._latest = max(self._latest, message.last)
                self._fetch()
        elif type(message) is Attach:
            opening, self._opening = self._opening, None
            assert opening is not None
            self._sink = message.sink
            self._write(opening)
        elif message is Flow.DRAINED:
            self._is_full = False
            self._fetch()
        elif message is Flow.IDLE and self._is_full:
            self._watch_for_idleness()  # it may have later events to fetch
        elif message is Flow.CLOSE or message is Flow.IDLE:
            self._end(None)
        elif type(message) is Cut:
            self._end(message.error)
        elif type(message) is OnEnd:
            self._on_end = message.callback
        elif type(message) is Describe:
            behind = max(self._latest - self._position, 0)
            idle = self._idle.describe() if self._idle else None
            message.reply.tell(Node(self.kind, "", f"at event {self._position}", behind, idle))
        else:
            assert_never(message)

    def _receive_late(self, message: SubscriberMessage) -> None:
        if type(message) is Attach:
            message.sink.end(self._cut)
        elif type(message) is OnEnd:
            message.callback(self._cut)
        else:
            super()._receive_late(message)

    _receive_after_shutdown = _receive_late

    def _crashed(self, message: SubscriberMessage | None) -> None:
        self._end(InternalError("The stream failed. Subscribe again."))

    def _fetch(self) -> None:
        if self._position < self._latest and not (self._is_full or self._stopped):
            self._task.tell(Fetch(self, self._position))

    def _write(self, batch: Batch) -> None:
        assert self._sink is not None
        self._position = batch.last
        self._is_full = not self._sink.write(batch)
        state = batch.state
        if state is None:
            pass
        elif state in FINISHED or (state in PARKED and self._until_settled):
            self._end(None)
        elif state in PARKED:
            self._watch_for_idleness()
        elif self._idle is not None:
            self._idle.clear()
        self._fetch()

    def _watch_for_idleness(self) -> None:
        supervisor = self._supervisor
        self._idle = self._idle or supervisor.timer(self, Flow.IDLE, "subscribe_max_idle", self._task_id)
        self._idle.set(supervisor.limits.subscribe_max_idle)

    def _end(self, error: A2AError | None) -> None:
        self._stop()
        self._cut = error
        if self._idle is not None:
            self._idle.close()
        self._task.tell(Unsubscribe(self))
        if self._on_end is not None:
            on_end, self._on_end = self._on_end, None
            self._supervisor.contain(on_end, error)
        sink, self._sink = self._sink, None
        if sink is not None:
            sink.end(error)
