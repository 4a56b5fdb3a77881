"""The two things that threads share: a value that is set once, and a loop's queue of calls.

Each party writes before it reads what the other wrote, so no wake-up is lost in any interleaving.
"""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar, TypeVarTuple, final

T = TypeVar("T")
Args = TypeVarTuple("Args")

logger = logging.getLogger("a2a_actors")


class PortalClosed(RuntimeError):
    """The event loop that was to do the work has stopped."""

    def __init__(self) -> None:
        super().__init__(
            "The event loop behind this call has stopped. Call it inside the block that opened it."
        )


class Future(Generic[T]):
    """A value that any thread may set and any may wait for. The first value counts."""

    __slots__ = ("_callbacks", "_values")

    def __init__(self) -> None:
        self._values: list[T] = []
        self._callbacks: list[Callable[[], object]] = []

    @property
    def is_set(self) -> bool:
        return bool(self._values)

    @property
    def value(self) -> T:
        return self._values[0]

    def set(self, value: T) -> None:
        self._values.append(value)
        self._wake()

    def add_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, in the setter's thread or in this one."""
        self._callbacks.append(callback)
        if self._values:
            self._wake()

    def _wake(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop()
            except IndexError:  # the other thread took it
                return
            callback()


@final
class CallQueue:
    """Calls for one loop to make, in order. It has no bound, so each poster must limit itself."""

    __slots__ = ("_calls", "_is_woken", "_schedule", "is_closed", "jobs")

    def __init__(self, schedule: Callable[[Callable[[], None]], object]) -> None:
        """`schedule` has the loop make a call, from any thread, or raises RuntimeError if it has stopped."""
        self._schedule = schedule
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_woken = False
        self.is_closed = False
        # The `done` future of each unfinished job, with what cancels the job once it has begun.
        self.jobs: dict[Future[Any], Callable[[], object] | None] = {}

    def post(self, function: Callable[[*Args], object], *args: *Args) -> None:
        """Have the loop call `function`, which must not block. Does nothing once the loop has stopped."""
        self._calls.append((function, args))
        if not self._is_woken:
            self._is_woken = True
            try:
                self._schedule(self._drain)
            except RuntimeError:
                self.close()

    def close(self) -> None:
        """The loop has stopped: fail its jobs, so that nobody waits for ever."""
        self.is_closed, self._is_woken = True, False
        self._calls.clear()
        with suppress(KeyError):
            while True:
                self.jobs.popitem()[0].set((None, PortalClosed()))

    def _drain(self) -> None:
        self._is_woken = False
        calls = self._calls
        for _ in range(len(calls)):  # later ones wait for the next round, so the loop's own work goes on
            function, args = calls.popleft()
            try:
                function(*args)
            except Exception:
                logger.exception("%r raised after it was posted from another thread.", function)
