"""Deadlines of actors that rest without a trio task.

They all share one cancel scope, whose deadline is the earliest of them. Moving an alarm later, which is
what each request on a connection does, costs one assignment.
"""

import heapq
from math import inf
from typing import Any, Protocol

import trio

_SMALL_HEAP = 256


class Recipient(Protocol):
    def tell(self, message: Any, /) -> None: ...


class Alarm:
    """Tells its recipient a message when its time comes."""

    __slots__ = ("_clock", "due", "message", "queued_for", "recipient")

    def __init__(self, clock: "AlarmClock", recipient: Recipient, message: object) -> None:
        self._clock = clock
        self.recipient: Recipient | None = recipient
        self.message = message
        self.due = self.queued_for = inf

    def set(self, seconds: float) -> None:
        self.due = due = self._clock.now() + seconds
        if due < self.queued_for:
            self._clock.enqueue(self)

    def clear(self) -> None:
        self.due = inf

    def close(self) -> None:
        """Also lets go of the recipient, since the alarm itself may stay queued for a while."""
        self.due = inf
        self.recipient = None


class AlarmClock:
    def __init__(self) -> None:
        self.now = trio.lowlevel.current_clock().current_time
        self._heap: list[tuple[float, int, Alarm]] = []
        self._enqueued = 0
        self._compact_at = _SMALL_HEAP
        self._scope = trio.CancelScope()

    def enqueue(self, alarm: Alarm) -> None:
        due = alarm.queued_for = alarm.due
        self._enqueued += 1
        heapq.heappush(self._heap, (due, self._enqueued, alarm))
        if due < self._scope.deadline:
            self._scope.deadline = due
        if len(self._heap) > self._compact_at:
            self._compact()

    def _compact(self) -> None:
        for _, _, alarm in self._heap:
            if alarm.due == inf:
                alarm.queued_for = inf
        self._heap[:] = [entry for entry in self._heap if entry[0] == entry[2].queued_for]
        heapq.heapify(self._heap)
        self._compact_at = 2 * len(self._heap) + _SMALL_HEAP

    async def run(self) -> None:
        heap = self._heap
        while True:
            with trio.CancelScope(deadline=heap[0][0] if heap else inf) as self._scope:
                await trio.sleep_forever()
            now = self.now()
            for _ in range(_SMALL_HEAP):  # then let other tasks run
                if not heap or heap[0][0] > now:
                    break
                queued_for, _, alarm = heapq.heappop(heap)
                if queued_for == alarm.queued_for:
                    self._ring_or_requeue(alarm, now)

    def _ring_or_requeue(self, alarm: Alarm, now: float) -> None:
        alarm.queued_for = inf
        if alarm.recipient is None or alarm.due == inf:
            return
        if alarm.due > now:
            self.enqueue(alarm)
        else:
            alarm.due = inf
            alarm.recipient.tell(alarm.message)
