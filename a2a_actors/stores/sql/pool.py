"""Runs blocking database calls on trio's threads, each with a connection of its own.

A cancelled call returns at once. Its thread keeps its connection until it ends, so abandoned work cannot pile
up. If it is still running at its deadline, it is interrupted.
"""

import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar, TypeVarTuple

import trio

from .connection import PATIENCE, Connection

C = TypeVar("C", bound=Connection)
T = TypeVar("T")
Args = TypeVarTuple("Args")

_CLOSE_TIMEOUT = 2


class _Call:
    """Serves as the `limiter` of its thread, which trio releases when the thread ends, even if abandoned."""

    def __init__(self, pool: "Pool[Any]", deadline: float) -> None:
        self.deadline = deadline
        self._pool = pool

    async def acquire_on_behalf_of(self, _: object) -> None:
        await self._pool.lend(self)

    def release_on_behalf_of(self, _: object) -> None:
        self._pool.take_back(self)


class Pool(Generic[C]):
    def __init__(self, connect: Callable[[], C], size: int, timeout: float, nursery: trio.Nursery) -> None:
        self._connect = connect
        self._patience = timeout * PATIENCE
        self._nursery = nursery
        self._limiter = trio.CapacityLimiter(size)
        self._idle: list[C] = []
        self._busy: dict[_Call, C] = {}
        self._is_closed = False

    async def run(self, job: Callable[[C, *Args], T], *args: *Args) -> T:
        call = _Call(self, time.monotonic() + self._patience)

        def work() -> T:
            db = self._busy[call]
            try:
                return job(db, *args)
            except BaseException:
                db.reset()
                raise

        limiter: Any = call
        try:
            return await trio.to_thread.run_sync(
                work, thread_name="a2a_actors", abandon_on_cancel=True, limiter=limiter
            )
        finally:
            if db := self._busy.get(call):  # the call was cancelled, and its thread runs on
                db.deadline = 0  # so a write that has not been sent yet never will be
                if not self._is_closed:
                    self._nursery.start_soon(self._interrupt_if_late, call)

    async def lend(self, call: _Call) -> None:
        try:
            self._limiter.acquire_on_behalf_of_nowait(call)
        except trio.WouldBlock:
            await self._limiter.acquire_on_behalf_of(call)
        try:
            if self._is_closed:
                raise trio.ClosedResourceError("The store is closed.")
            db = self._busy[call] = self._idle.pop() if self._idle else self._connect()
        except BaseException:
            self._limiter.release_on_behalf_of(call)
            raise
        db.deadline = call.deadline

    def take_back(self, call: _Call) -> None:
        self._idle.append(self._busy.pop(call))
        self._limiter.release_on_behalf_of(call)

    async def _interrupt_if_late(self, call: _Call) -> None:
        # An interrupt costs the connection, which is probably healthy if the caller merely went away.
        while db := self._busy.get(call):
            if time.monotonic() >= call.deadline:
                db.interrupt()
            await trio.sleep(0.05)

    async def aclose(self) -> None:
        self._is_closed = True
        for db in self._busy.values():
            db.deadline = 0
            db.interrupt()
        # Shielded, or a cancelled runtime would leave its connections open. A thread that is stuck in
        # the kernel is left behind.
        with trio.move_on_after(_CLOSE_TIMEOUT, shield=True):
            while self._busy:
                await trio.sleep(0.005)
        with trio.CancelScope(shield=True):
            while self._idle:
                await trio.to_thread.run_sync(self._idle.pop().close, limiter=trio.CapacityLimiter(1))
