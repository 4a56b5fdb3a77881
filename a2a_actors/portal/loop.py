"""An event loop as other threads see it, and trio as one. Every method here may be called from any thread."""

import contextvars
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from math import inf
from typing import Any, TypeVar, TypeVarTuple, final

import trio

from .future import CallQueue, Future, PortalClosed
from .job import ContextProxy, Job
from .threads import context_to_carry, start_thread
from .waits import calling_trio_queue, check_cancelled, check_may_block, wait

T = TypeVar("T")
Args = TypeVarTuple("Args")

# The asyncio loop that opened this trio loop, if one did.
HOST = trio.lowlevel.RunVar["Portal | None"]("host", default=None)


class Portal(ABC):
    """`grace` is how many seconds a cancelled caller waits for the work to clean up."""

    def __init__(self, queue: CallQueue) -> None:
        self.post = queue.post
        self._queue = queue

    def start(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> Job[T]:
        """Start a task on this loop, without waiting for it."""
        queue = self._queue
        job: Job[T] = Job(function, lambda job: queue.post(self._stop, job))
        queue.jobs[job.done] = None
        queue.post(self._begin, job, partial(function, *args), context_to_carry())
        if queue.is_closed:
            queue.close()
        return job

    async def run(self, function: Callable[[*Args], Awaitable[T]], *args: *Args, grace: float = inf) -> T:
        """Run an async function on this loop, from another loop."""
        return await self.start(function, *args).join(grace)

    def run_blocking(self, function: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """Run an async function on this loop, from a plain thread."""
        check_may_block()
        check_cancelled()
        return self.start(function, *args).join_blocking()

    def enter(
        self, make: Callable[[], AbstractAsyncContextManager[T]], *, grace: float = inf
    ) -> ContextProxy[T]:
        """Keep an async context manager open on this loop."""

        async def hold(opened: Future[T], leave: Future[None]) -> None:
            async with make() as value:
                opened.set(value)
                await wait(leave)

        return ContextProxy(lambda *signals: self.start(hold, *signals), grace)

    def _stop(self, job: Job[Any]) -> None:
        if cancel := self._queue.jobs.get(job.done):
            cancel()

    def _finish(self, job: Job[Any], value: object = None, error: BaseException | None = None) -> None:
        self._queue.jobs.pop(job.done, None)
        job.finish(value, error)

    @abstractmethod
    def _begin(self, job: Job[T], work: Callable[[], Awaitable[T]], context: contextvars.Context) -> None:
        """On this loop: start the task, and note how to cancel it."""


@final
class TrioPortal(Portal):
    """Its tasks are cancelled when trio's main task ends."""

    def _begin(self, job: Job[T], work: Callable[[], Awaitable[T]], context: contextvars.Context) -> None:
        scope = trio.CancelScope()
        self._queue.jobs[job.done] = scope.cancel
        try:
            trio.lowlevel.spawn_system_task(self._perform, job, work, scope, name=job.name, context=context)
        except RuntimeError:
            self._finish(job, error=PortalClosed())

    async def _perform(self, job: Job[T], work: Callable[[], Awaitable[T]], scope: trio.CancelScope) -> None:
        value = None
        try:
            with scope:
                value = await work()
        except trio.Cancelled:
            self._finish(job, error=None if job.is_cancelled else PortalClosed())
        except BaseException as error:
            self._finish(job, error=error)
        else:
            self._finish(job, value)


def trio_portal() -> TrioPortal:
    """The trio loop that runs this code, or that started it through this package."""
    if (queue := calling_trio_queue()) is None:
        raise RuntimeError("This must be called on trio, or in a behaviour or lifespan that trio started.")
    return TrioPortal(queue)


def use_trio_portal(*, host: Portal | None = None) -> ContextProxy[TrioPortal] | nullcontext[TrioPortal]:
    """`trio_portal` where there is one, and otherwise `open_trio_portal`."""
    return nullcontext(trio_portal()) if calling_trio_queue() else open_trio_portal(host=host)


def open_trio_portal(*, host: Portal | None = None) -> ContextProxy[TrioPortal]:
    """Run trio in a thread of its own. Given the caller's asyncio loop as `host`, asyncio work goes there."""

    async def stay(opened: Future[TrioPortal], leave: Future[None]) -> None:
        HOST.set(host)
        opened.set(trio_portal())
        await wait(leave)

    return ContextProxy(lambda *signals: start_thread(lambda: trio.run(stay, *signals)))
