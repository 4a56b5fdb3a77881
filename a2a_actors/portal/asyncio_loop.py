"""asyncio as a `Portal`. Import this module only when asyncio is wanted."""

import asyncio
import contextvars
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import AbstractAsyncContextManager, closing, nullcontext, suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar, final

import trio

from .future import CallQueue, Future, logger
from .job import ContextProxy, Job
from .loop import HOST, Portal
from .threads import start_thread
from .waits import asyncio_call_queue, this_thread, wait

T = TypeVar("T")

_NewLoop: TypeAlias = Callable[[], asyncio.AbstractEventLoop]

# How long tasks that are still there get to clean up when their loop closes.
_CLOSING_GRACE = 2
_EXECUTOR_THREADS = 256
_SHARED = trio.lowlevel.RunVar["Future[Portal | Exception] | None"]("shared", default=None)


@final
class AsyncioPortal(Portal):
    """It must be constructed in the loop's own thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(asyncio_call_queue(loop))
        self._loop = loop

    def _begin(self, job: Job[T], work: Callable[[], Awaitable[T]], context: contextvars.Context) -> None:
        task = self._loop.create_task(self._perform(job, work), context=context)
        self._queue.jobs[job.done] = task.cancel
        task.add_done_callback(partial(self._on_done, job))

    async def _perform(self, job: Job[T], work: Callable[[], Awaitable[T]]) -> None:
        try:
            self._finish(job, await work())
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # SystemExit too, which would stop the loop
            self._finish(job, error=error)

    def _on_done(self, job: Job[Any], task: asyncio.Task[None]) -> None:
        """Cancellation is handled here, because the task may be cancelled before its first line."""
        try:
            task.result()
        except asyncio.CancelledError as cancellation:
            error = RuntimeError("The asyncio task was cancelled, and not by its caller.")
            error.__cause__ = cancellation
            self._finish(job, error=None if job.is_cancelled else error)


def open_asyncio_portal(new_loop: _NewLoop = asyncio.new_event_loop) -> AbstractAsyncContextManager[Portal]:
    """On trio: the loop of the asyncio program that opened this trio loop, or else a new one in a thread.

    Leaving closes a new loop, after it has cancelled the tasks that are left there.
    """
    if host := HOST.get():
        return nullcontext(host)
    return ContextProxy(lambda *signals: start_thread(_run_loop, new_loop, *signals), 2 * _CLOSING_GRACE + 1)


async def shared_asyncio_portal() -> Portal:
    """On trio: like `open_asyncio_portal`, but one loop for all who ask, which stays until trio ends.

    It carries gRPC and no user's code, so it can be uvloop, which saves a tenth of a call's cost.
    """
    if (opened := _SHARED.get()) is None:
        _SHARED.set(opened := Future())
        trio.lowlevel.spawn_system_task(_keep_open, opened)
    await wait(opened)
    if isinstance(opened.value, Exception):
        raise opened.value
    return opened.value


async def _keep_open(opened: Future[Portal | Exception]) -> None:
    try:
        if sys.platform == "win32":
            from asyncio import new_event_loop
        else:
            from uvloop import new_event_loop
        async with open_asyncio_portal(new_event_loop) as portal:
            opened.set(portal)
            await trio.sleep_forever()
    except Exception as error:  # an error that left a system task would crash trio
        _SHARED.set(None)
        opened.set(error)


def _run_loop(new_loop: _NewLoop, opened: Future[Portal], leave: Future[None]) -> None:
    this_thread.cancel_token = None  # only `leave` stops a loop
    loop = new_loop()
    queue = asyncio_call_queue(loop)
    with closing(queue), closing(loop):
        loop.set_default_executor(_DaemonExecutor(queue))
        left = loop.create_future()
        leave.add_callback(partial(queue.post, left.set_result, None))
        opened.set(AsyncioPortal(loop))
        while not left.done():
            try:
                loop.run_until_complete(left)
            except (SystemExit, KeyboardInterrupt):  # asyncio lets these out of any task
                logger.exception("An asyncio task tried to exit. The loop goes on for the others.")
        loop.run_until_complete(_clear_loop())


async def _clear_loop() -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CLOSING_GRACE)
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.get_running_loop().shutdown_asyncgens(), _CLOSING_GRACE)


@final
class _DaemonExecutor(futures.ThreadPoolExecutor):
    """For `asyncio.to_thread`. Python joins a stock executor's threads at exit, however long that takes.

    Only the loop's thread uses it. It is a subclass because asyncio accepts no other.
    """

    def __init__(self, queue: CallQueue) -> None:
        super().__init__()
        self._queue = queue
        self._free = _EXECUTOR_THREADS
        self._waiting: deque[tuple[futures.Future[Any], Callable[[], Any]]] = deque()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        self._waiting.append((future, partial(function, *args, **kwargs)))
        self._start_more()
        return future

    def _start_more(self, freed: int = 0) -> None:
        self._free += freed
        while self._free and self._waiting:
            future, call = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                # An empty context, or the call would inherit that of whichever call freed its thread.
                job = contextvars.Context().run(start_thread, call)
                job.done.add_callback(partial(self._deliver, future, job))
                self._free -= 1

    def _deliver(self, future: futures.Future[Any], job: Job[Any]) -> None:
        self._queue.post(self._start_more, 1)
        try:
            future.set_result(job.result())
        except BaseException as error:
            future.set_exception(error)
