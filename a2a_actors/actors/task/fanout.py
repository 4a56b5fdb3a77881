"""Those who watch one task: its subscribers, and requests that wait on it. Owned by the task actor."""

from typing import Any

import trio

from ...protocol.errors import A2AError, UnsupportedOperation
from ...protocol.lifecycle import Phase
from ...protocol.log import StatusEntry, TaskLog, encode_events, encode_task, size_of, state_of
from ...protocol.types import SETTLED
from ..actor import Promise
from ..subscriber import Batch, Cut, Flow, Subscriber
from ..supervisor import Supervisor
from ..timers import Recipient
from .log import Journal
from .messages import Await, Deliver, Fetch, Follow, Signal, Want

# A batch stops growing here, which bounds what a full sink holds.
_BATCH_BYTES = 256 * 1024
# Deliveries made before other tasks get to run.
_STRIDE = 512


class Audience:
    __slots__ = (
        "_is_broadcasting",
        "_journal",
        "_last_page",
        "_last_snapshot",
        "_published",
        "_subscribers",
        "_supervisor",
        "_task",
        "_waiters",
    )

    def __init__(self, supervisor: Supervisor, task: Recipient, journal: Journal) -> None:
        self._supervisor = supervisor
        self._task = task
        self._journal = journal
        self._subscribers: dict[Subscriber, None] = {}
        self._waiters: dict[Promise[Any], Await] = {}
        self._published = len(journal.entries)
        self._is_broadcasting = False
        # A crowd tends to join, and to fall behind, at the same place.
        self._last_snapshot: Batch | None = None
        self._last_page: Batch | None = None

    @property
    def is_empty(self) -> bool:
        return not (self._subscribers or self._waiters)

    def welcome(self, request: Deliver) -> None:
        """Its message is stored."""
        promise, at = request.promise, len(self._journal.entries)
        if promise.abandoned:
            return
        if request.want is Want.SETTLED:
            self._waiters[promise] = Await(promise, None)
        elif request.want is Want.STREAM:
            promise.give(self._join(at, until_settled=True, history_length=request.history_length))
        else:
            promise.give(self._journal.log())

    def follow(self, request: Follow) -> None:
        journal = self._journal
        if journal.phase is Phase.FINISHED and request.after is None and not request.until_settled:
            raise UnsupportedOperation(
                f"Task {journal.task_id} is {journal.state}. Get it instead of subscribing."
            )
        end = len(journal.entries)
        at = end if request.after is None else min(max(request.after, 1), end)
        request.promise.give(self._join(at, until_settled=request.until_settled))

    def wait(self, request: Await) -> None:
        if self._is_met(request):
            request.promise.give(self._journal.log())
        else:
            self._waiters[request.promise] = request

    def forget(self, promise: Promise[Any]) -> None:
        self._waiters.pop(promise, None)

    def _join(self, at: int, *, until_settled: bool, history_length: int | None = None) -> Subscriber:
        """A subscriber whose first event is the task as it stood at event `at`."""
        opening = self._last_snapshot
        if opening is None or opening.last != at or history_length is not None:
            log = self._journal.log(at)
            opening = Batch(at, (b'{"task":%b}' % encode_task(log, history_length),), state_of(log.entries))
            if history_length is None:
                self._last_snapshot = opening
        subscriber = Subscriber(self._supervisor, self._task, opening, until_settled)
        self._subscribers[subscriber] = None
        return subscriber

    def leave(self, subscriber: Subscriber) -> None:
        self._subscribers.pop(subscriber, None)

    def serve(self, fetch: Fetch) -> None:
        """Give a subscriber its next page."""
        if fetch.after < self._published:
            page = self._page(fetch.after, self._published)
            fetch.subscriber.tell(page)
            if page.last < self._published:
                fetch.subscriber.tell(Flow.BEHIND)

    def publish(self) -> None:
        """Show what the journal has stored since the last call."""
        if self._waiters and (
            met := [request for request in self._waiters.values() if self._is_met(request)]
        ):
            log = self._journal.log()
            for request in met:
                del self._waiters[request.promise]
                request.promise.give(log)
        end = len(self._journal.entries)
        if not self._subscribers:
            self._published = end
        while self._published < end and not self._is_broadcasting:
            batch = self._page(self._published, end)
            self._published = batch.last
            self._last_snapshot = None
            if len(self._subscribers) > _STRIDE:
                self._is_broadcasting = True
                self._supervisor.spawn(_broadcast, batch, tuple(self._subscribers), self._task)
            else:
                for subscriber in self._subscribers:
                    subscriber.tell(batch)

    def end_broadcast(self) -> None:
        self._is_broadcasting = False
        self.publish()

    def dismiss(self, error: A2AError) -> None:
        for promise in self._waiters:
            promise.refuse(error)
        for subscriber in self._subscribers:
            subscriber.tell(Cut(error))
        self._waiters.clear()
        self._subscribers.clear()

    def _is_met(self, request: Await) -> bool:
        journal = self._journal
        if request.event:
            return len(journal.entries) >= request.event or journal.phase is Phase.FINISHED
        return journal.phase >= Phase.RESTING if request.rest else journal.state in SETTLED

    def _page(self, after: int, end: int) -> Batch:
        page = self._last_page
        if page is not None and page.first == after + 1:
            return page
        journal = self._journal
        entries = journal.entries[after : min(end, after + self._supervisor.limits.subscribe_replay_limit)]
        size, state = 0, None
        for count, entry in enumerate(entries, 1):
            size += size_of(entry)
            if type(entry) is StatusEntry:
                state = entry.state
            if size > _BATCH_BYTES or (state is not None and state in SETTLED):
                del entries[count:]
                break
        events = encode_events(TaskLog(journal.task_id, journal.context_id, entries))
        page = self._last_page = Batch(after + 1, tuple(events), state)
        return page


async def _broadcast(batch: Batch, subscribers: tuple[Subscriber, ...], task: Recipient) -> None:
    """Events stored meanwhile gather into the next batch, so a large crowd gets fewer, longer writes."""
    for start in range(0, len(subscribers), _STRIDE):
        for subscriber in subscribers[start : start + _STRIDE]:
            subscriber.tell(batch)
        await trio.lowlevel.checkpoint()
    task.tell(Signal.PUBLISH)
