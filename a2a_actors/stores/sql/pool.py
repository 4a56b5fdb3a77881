"""Runs blocking database calls on threads, each with a connection of its own.

A cancelled call returns at once. Its thread keeps its connection, and its place in the pool, until it ends,
so abandoned work cannot pile up; if it is still going at its deadline, it is interrupted.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import trio

from .connection import Link

L = TypeVar("L", bound=Link)
P = ParamSpec("P")
T = TypeVar("T")

# A call gives up with its own error a little before its caller would give up on it.
PATIENCE = 0.9
_CLOSE_TIMEOUT = 2


class _Call:
    __slots__ = ("is_done", "waiter")

    def __init__(self) -> None:
        self.is_done = False
        self.waiter: trio.lowlevel.Task | None = trio.lowlevel.current_task()


class Pool(Generic[L]):
    def __init__(self, new_link: Callable[[], L], size: int, timeout: float, nursery: trio.Nursery) -> None:
        self._new_link = new_link
        self._patience = timeout * PATIENCE
        self._nursery = nursery
        self._places = trio.CapacityLimiter(size)
        self._idle: list[L] = []
        self._busy: set[L] = set()
        self._is_closed = False

    async def run(self, job: Callable[Concatenate[L, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        deadline = time.monotonic() + self._patience
        await trio.lowlevel.checkpoint_if_cancelled()
        call = _Call()
        try:
            self._places.acquire_on_behalf_of_nowait(call)
        except trio.WouldBlock:
            await self._places.acquire_on_behalf_of(call)
        try:
            if self._is_closed:
                raise trio.ClosedResourceError("The store is closed.")
            link = self._idle.pop() if self._idle else self._new_link()
            link.deadline = deadline
            # Not `trio.to_thread.run_sync`, which tells nobody when an abandoned thread has ended.
            trio.lowlevel.start_thread_soon(
                partial(_attempt, link, partial(job, link, *args, **kwargs)),
                partial(self._deliver, trio.lowlevel.current_trio_token(), call, link),
            )
        except BaseException:
            self._places.release_on_behalf_of(call)
            raise
        self._busy.add(link)

        def abandon(_: object) -> trio.lowlevel.Abort:
            call.waiter = None
            link.deadline = 0  # a write that has not been sent yet never will be
            if not self._is_closed:
                self._nursery.start_soon(_interrupt_if_late, call, link, deadline)
            return trio.lowlevel.Abort.SUCCEEDED

        result: T = await trio.lowlevel.wait_task_rescheduled(abandon)
        return result

    def _deliver(self, token: trio.lowlevel.TrioToken, call: _Call, link: L, outcome: Any) -> None:
        try:
            token.run_sync_soon(self._finish, call, link, outcome)
        except trio.RunFinishedError:
            link.close()

    def _finish(self, call: _Call, link: L, outcome: Any) -> None:
        call.is_done = True
        self._busy.remove(link)
        self._idle.append(link)
        self._places.release_on_behalf_of(call)
        if call.waiter:
            trio.lowlevel.reschedule(call.waiter, outcome)

    async def aclose(self) -> None:
        self._is_closed = True
        for link in self._busy:
            link.deadline = 0
            link.interrupt()
        # Shielded, or a cancelled runtime would leave its connections open. A thread that is stuck in
        # the kernel is left behind.
        with trio.move_on_after(_CLOSE_TIMEOUT, shield=True):
            while self._busy:
                await trio.sleep(0.005)
        with trio.CancelScope(shield=True):
            while self._idle:
                await trio.to_thread.run_sync(self._idle.pop().close, limiter=trio.CapacityLimiter(1))


def _attempt(link: Link, job: Callable[[], T]) -> T:
    try:
        return job()
    except BaseException:
        link.reset()
        raise


async def _interrupt_if_late(call: _Call, link: Link, deadline: float) -> None:
    # Not at once: a caller that merely went away should not cost a healthy connection.
    while not call.is_done:
        if time.monotonic() >= deadline:
            link.interrupt()
        await trio.sleep(0.05)
