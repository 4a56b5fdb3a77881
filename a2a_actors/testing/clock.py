"""A clock that skips the time in which nothing happens, and no other.

To trio, a task that waits for a thread, for asyncio or for a socket looks idle. While there is one, this
clock runs at the real speed, so that no time limit cuts real work short.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from types import FrameType
from typing import final

import trio
import trio.testing

from ..portal.waits import wait

_WAITS_FOR_A_THREAD = (wait.__code__, trio.to_thread.run_sync.__code__)
_REAL_TICK = 0.001


@final
class SkippingClock:
    """Pass `trio_clock` to `trio.run`, and `wall_clock` to the runtime."""

    def __init__(self) -> None:
        self.trio_clock = trio.testing.MockClock()
        self._began = time.time_ns()

    def wall_clock(self) -> int:
        return self._began + int(self.trio_clock.current_time() * 1e9)

    async def advance(self) -> None:
        """Once all tasks are blocked: go on to the next deadline, or let a little real time pass."""
        seconds = trio.lowlevel.current_statistics().seconds_to_next_deadline
        if seconds < inf and not _has_outside_work():
            self.trio_clock.jump(max(seconds, 1e-6))
            return
        self.trio_clock.rate = 1
        try:
            await trio.sleep(_REAL_TICK)
        finally:
            self.trio_clock.rate = 0

    @contextmanager
    def advancing(self, nursery: trio.Nursery) -> Iterator[None]:
        """Time passes by itself for the length of the block."""
        is_wanted = True

        async def keep_advancing() -> None:
            with scope:
                while is_wanted:
                    await trio.testing.wait_all_tasks_blocked()
                    if is_wanted:
                        await self.advance()

        scope = trio.CancelScope()
        nursery.start_soon(keep_advancing)
        try:
            yield
        finally:
            is_wanted = False
            scope.cancel()


def awaited_calls() -> Iterator[tuple[trio.lowlevel.Task, FrameType]]:
    """Every call that a trio task is waiting in."""
    root = trio.lowlevel.current_root_task()
    tasks = [root] if root else []
    while tasks:
        task = tasks.pop()
        tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
        yield from ((task, frame) for frame, _ in task.iter_await_frames())


def _has_outside_work() -> bool:
    sockets = 0
    for code in (frame.f_code for _, frame in awaited_calls()):
        if code in _WAITS_FOR_A_THREAD:
            return True
        sockets += code in (trio.lowlevel.wait_readable.__code__, trio.lowlevel.wait_writable.__code__)
    return sockets > 1  # Trio itself always waits for one, by which other threads wake it.
