"""Work that runs in another thread, as the one who started it sees it.

A job is finished exactly once, by the thread that runs it. Whoever is cancelled while waiting for it cancels
it and waits for its clean-up, but only for `grace` seconds: no thread or asyncio task can be killed.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, Generic, TypeVar, final

import trio

from .future import Future, PortalClosed, logger
from .waits import check_may_block, wait, wait_blocking, wait_shielded

T = TypeVar("T")

_NOT_ENTERED: Any = object()


@final
class Job(Generic[T]):
    __slots__ = ("done", "is_cancelled", "name", "stop")

    def __init__(self, name: object, stop: Callable[["Job[T]"], object]) -> None:
        """`stop` passes a cancellation on, from any thread."""
        self.name = name
        self.stop = stop
        self.is_cancelled = False
        self.done: Future[tuple[Any, BaseException | None]] = Future()

    def finish(self, value: T | None = None, error: BaseException | None = None) -> None:
        """Called where the work ran. Work that ended by being cancelled has neither value nor error."""
        self.done.set((value, error))

    def cancel(self) -> None:
        if not (self.is_cancelled or self.done.is_set):
            self.is_cancelled = True
            self.stop(self)

    def result(self) -> T:
        """What the work returned or raised, once it is done."""
        value: T
        value, error = self.done.value
        if error is not None:
            raise error
        return value

    async def join(self, grace: float = inf) -> T:
        """Wait for the result, on trio or on asyncio."""
        try:
            await wait(self.done, self.cancel)
        except GeneratorExit:
            raise
        except BaseException:
            self.cancel()
            await wait_shielded(self.done, grace)
            # Trio raises its cancellation again later, so an error in the clean-up may take its place.
            if self.has_ended_within(grace) and trio.lowlevel.in_trio_task():
                self.result()
            raise
        return self.result()

    def join_blocking(self) -> T:
        try:
            wait_blocking(self.done)
        except BaseException:
            self.cancel()
            wait_blocking(self.done, shield=True)
            raise
        return self.result()

    def has_ended_within(self, grace: float) -> bool:
        if not self.done.is_set:
            logger.warning("%r has not stopped within %g s, and is left running.", self.name, grace)
        return self.done.is_set


@final
class ContextProxy(Generic[T]):
    """Something that a job keeps open for the length of a `with` or `async with` block.

    `start(opened, leave)` starts a job that sets `opened` to its value, waits for `leave` and closes. The job
    does not see an exception of the block, and no cancellation of the block cuts its closing short.
    """

    def __init__(self, start: Callable[[Future[T], Future[None]], Job[None]], grace: float = inf) -> None:
        self._start = start
        self._grace = grace
        self._opened: Future[T] = Future()
        self._leave: Future[None] = Future()

    async def __aenter__(self) -> T:
        self._begin()
        try:
            await wait(self._opened)
        except BaseException:
            self._give_up()
            await wait_shielded(self._job.done, self._grace)
            raise
        return self._value()

    async def __aexit__(self, *_: object) -> None:
        self._leave.set(None)
        await wait_shielded(self._job.done, self._grace)
        self._check_closed()

    def __enter__(self) -> T:
        check_may_block()
        self._begin()
        try:
            wait_blocking(self._opened)
        except BaseException:
            self._give_up()
            wait_blocking(self._job.done, self._grace, shield=True)
            raise
        return self._value()

    def __exit__(self, *_: object) -> None:
        self._leave.set(None)
        wait_blocking(self._job.done, self._grace, shield=True)
        self._check_closed()

    def _begin(self) -> None:
        if self._opened.is_set:
            raise RuntimeError("This block can be entered only once.")
        self._job = self._start(self._opened, self._leave)
        self._job.done.add_callback(partial(self._opened.set, _NOT_ENTERED))

    def _give_up(self) -> None:
        if not self._opened.is_set:
            self._job.cancel()
        self._leave.set(None)

    def _value(self) -> T:
        if self._opened.value is _NOT_ENTERED:
            self._job.result()
            raise PortalClosed
        return self._opened.value

    def _check_closed(self) -> None:
        if self._job.has_ended_within(self._grace):
            self._job.result()
