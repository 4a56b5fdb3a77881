"""An event loop as other threads see it, and trio as one. Every method here may be called from any thread."""

import contextvars
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from math import inf
from typing import Any, TypeVar, TypeVarTuple, final

import trio

from .channel import Feed
from .future import Handoff, Inbox, SideClosed
from .job import Held, Job
from .threads import context_to_carry, start_thread
from .waits import CALLING_TRIO, check_cancelled, check_may_block, trio_inbox, wait

T = TypeVar("T")
Args = TypeVarTuple("Args")

# The asyncio loop that opened this trio loop, if one did.
HOST = trio.lowlevel.RunVar["Side | None"]("host", default=None)


class Side(ABC):
    """`patience` is how many seconds a caller waits for the far side to clean up."""

    def __init__(self, inbox: Inbox) -> None:
        self.post = inbox.post
        self._inbox = inbox

    def start(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> Job[T]:
        """Start a task on this side, without waiting for it."""
        inbox = self._inbox
        job: Job[T] = Job(function, self._post_stop)
        inbox.jobs[job] = None
        inbox.post(self._begin, job, partial(function, *args), context_to_carry())
        if inbox.is_closed:
            inbox.close()
        return job

    async def run(self, function: Callable[[*Args], Awaitable[T]], *args: *Args, patience: float = inf) -> T:
        """Run an async function on this side, from another loop."""
        return await self.start(function, *args).join(patience)

    def run_blocking(
        self, function: Callable[[*Args], Awaitable[T]], *args: *Args, patience: float = inf
    ) -> T:
        """Run an async function on this side, from a plain thread."""
        check_may_block()
        check_cancelled()
        return self.start(function, *args).join_blocking(patience)

    def enter(self, make: Callable[[], AbstractAsyncContextManager[T]], *, patience: float = inf) -> Held[T]:
        """Keep an async context manager open on this side."""

        async def hold(opened: Handoff[T], leave: Handoff[None]) -> None:
            async with make() as value:
                opened.give(value)
                await wait(leave)

        return Held(lambda *signals: self.start(hold, *signals), patience)

    def follow(
        self, make: Callable[[], AbstractAsyncContextManager[AsyncIterable[T]]], *, ahead: int = 64
    ) -> Held[Feed[T]]:
        """Read a stream on this side, up to `ahead` items before its reader. Leaving cancels the reading."""
        feed: Feed[T] = Feed(ahead)

        async def pump(opened: Handoff[Feed[T]]) -> None:
            try:
                async with make() as items:
                    opened.give(feed)
                    async for item in items:
                        await feed.put(item)
            except Exception as error:
                if not opened.is_given:
                    raise
                feed.close(error)
            else:
                feed.close()

        def start(opened: Handoff[Feed[T]], leave: Handoff[None]) -> Job[None]:
            job = self.start(pump, opened)
            leave.when_given(job.cancel)
            job.done.when_given(lambda: feed.close(job.done.value[1]))
            return job

        return Held(start)

    def _post_stop(self, job: Job[Any]) -> None:
        self.post(self._stop, job)

    def _stop(self, job: Job[Any]) -> None:
        if cancel := self._inbox.jobs.get(job):
            cancel()

    def _finish(self, job: Job[Any], value: object = None, error: BaseException | None = None) -> None:
        self._inbox.jobs.pop(job, None)
        job.finish(value, error)

    @abstractmethod
    def _begin(self, job: Job[T], work: Callable[[], Awaitable[T]], context: contextvars.Context) -> None:
        """On this side: start the task, and note how to cancel it."""


@final
class TrioSide(Side):
    """Its tasks are cancelled when trio's main task ends."""

    def _begin(self, job: Job[T], work: Callable[[], Awaitable[T]], context: contextvars.Context) -> None:
        scope = trio.CancelScope()
        self._inbox.jobs[job] = scope.cancel
        try:
            trio.lowlevel.spawn_system_task(self._perform, job, work, scope, name=job.name, context=context)
        except RuntimeError:
            self._finish(job, error=SideClosed())

    async def _perform(self, job: Job[T], work: Callable[[], Awaitable[T]], scope: trio.CancelScope) -> None:
        value = None
        try:
            with scope:
                value = await work()
        except trio.Cancelled:
            self._finish(job, error=None if job.is_cancelled else SideClosed())
        except BaseException as error:
            self._finish(job, error=error)
        else:
            self._finish(job, value)


def calling_trio_side() -> TrioSide | None:
    """The trio loop that runs this code, or that started it through this package."""
    inbox = trio_inbox() if trio.lowlevel.in_trio_run() else CALLING_TRIO.get()
    return inbox and TrioSide(inbox)


def trio_side() -> TrioSide:
    side = calling_trio_side()
    if side is None:
        raise RuntimeError("This must be called on trio, or in a behaviour or lifespan that trio started.")
    return side


def open_trio_side(*, host: Side | None = None) -> Held[TrioSide]:
    """Run trio in a thread of its own. Given the caller's asyncio loop as `host`, asyncio work goes there."""

    async def stay(opened: Handoff[TrioSide], leave: Handoff[None]) -> None:
        HOST.set(host)
        opened.give(trio_side())
        await wait(leave)

    return Held(lambda *signals: start_thread(lambda: trio.run(stay, *signals)))
