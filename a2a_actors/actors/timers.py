"""Deadline scopes for actors, which rest without a trio task.

One trio cancel scope stands behind them all, set to the earliest deadline. Moving a timer later, which each
request on a connection does, costs one assignment.
"""

import heapq
from math import inf

import trio

from .messages import Address

_SMALL_HEAP = 256


class Timer:
    """Like a cancel scope, it has a `deadline` that can be moved. Expiry sends `message` to the recipient."""

    __slots__ = ("_deadline", "_heap", "_queued_for", "_recipient", "limit", "message", "subject")

    def __init__(
        self, heap: "TimerHeap", recipient: Address, message: object, limit: str, subject: str
    ) -> None:
        self._heap = heap
        self._recipient: Address | None = recipient
        self._deadline = self._queued_for = inf
        self.message = message
        self.limit = limit
        self.subject = subject

    @property
    def deadline(self) -> float:
        return self._deadline

    @deadline.setter
    def deadline(self, deadline: float) -> None:
        self.set(deadline - self._heap.now())

    def set(self, seconds: float) -> None:
        self._deadline = deadline = self._heap.now() + seconds
        if deadline < self._queued_for:
            self._heap.add(self)

    def clear(self) -> None:
        self._deadline = inf

    def close(self) -> None:
        """Also lets go of the recipient, since the timer itself may stay in the heap for a while."""
        self._deadline = inf
        self._recipient = self.message = None

    def describe(self) -> tuple[str, float] | None:
        """Its limit and the seconds that are left, if it is set."""
        left = self._deadline - self._heap.now()
        return None if left == inf else (self.limit, round(max(left, 0), 1))


class TimerHeap:
    def __init__(self) -> None:
        self.now = trio.lowlevel.current_clock().current_time
        self._heap: list[tuple[float, int, Timer]] = []
        self._added = 0
        self._compact_at = _SMALL_HEAP
        self._scope = trio.CancelScope()

    def pending(self) -> list[Timer]:
        return [*{timer: None for _, _, timer in self._heap if timer._deadline < inf}]

    def add(self, timer: Timer) -> None:
        deadline = timer._queued_for = timer._deadline
        self._added += 1
        heapq.heappush(self._heap, (deadline, self._added, timer))
        if deadline < self._scope.deadline:
            self._scope.deadline = deadline
        if len(self._heap) > self._compact_at:
            self._compact()

    def _compact(self) -> None:
        for _, _, timer in self._heap:
            if timer._deadline == inf:
                timer._queued_for = inf
        self._heap[:] = [entry for entry in self._heap if entry[0] == entry[2]._queued_for]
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
                queued_for, _, timer = heapq.heappop(heap)
                if queued_for == timer._queued_for:
                    self._expire_or_requeue(timer, now)

    def _expire_or_requeue(self, timer: Timer, now: float) -> None:
        timer._queued_for = inf
        if timer._recipient is None or timer._deadline == inf:
            return
        if timer._deadline > now:
            self.add(timer)
        else:
            timer._deadline = inf
            timer._recipient.tell(timer.message)
