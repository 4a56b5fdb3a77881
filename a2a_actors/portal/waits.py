"""Waits for a `Future` on trio, on asyncio or in a plain thread, and is cancelled as each of those is."""

import contextvars
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, final

import trio

from .future import CallQueue, Future

if TYPE_CHECKING:
    import asyncio


class ThreadCancelled(BaseException):
    """Raised once in a thread whose work was cancelled. Clean up in `finally`, and let it pass."""


@final
class CancelToken:
    """The cancellation of one thread's work."""

    def __init__(self) -> None:
        self.is_pending = False
        self.wake: Callable[[], object] = _nothing

    def request(self) -> None:
        self.is_pending = True
        self.wake()


class _ThisThread(threading.local):
    cancel_token: CancelToken | None = None
    loop: "asyncio.AbstractEventLoop | None" = None
    queue: CallQueue  # of `loop`


this_thread = _ThisThread()
_TRIO_CALLS = trio.lowlevel.RunVar[CallQueue]("queue")
# The queue of the trio loop that started the present work.
CALLING_TRIO: contextvars.ContextVar[CallQueue | None] = contextvars.ContextVar("calling_trio", default=None)


def trio_call_queue() -> CallQueue:
    try:
        return _TRIO_CALLS.get()
    except LookupError:
        _TRIO_CALLS.set(CallQueue(trio.lowlevel.current_trio_token().run_sync_soon))
        return _TRIO_CALLS.get()


def calling_trio_queue() -> CallQueue | None:
    return trio_call_queue() if trio.lowlevel.in_trio_run() else CALLING_TRIO.get()


def asyncio_call_queue(loop: "asyncio.AbstractEventLoop") -> CallQueue:
    """The queue of the loop that runs in this thread."""
    if this_thread.loop is not loop:
        this_thread.loop = loop
        this_thread.queue = CallQueue(partial(loop.call_soon_threadsafe, context=contextvars.Context()))
    return this_thread.queue


def _nothing() -> None:
    pass


async def wait(future: Future[Any], when_cancelled: Callable[[], object] = _nothing) -> None:
    """Wait on trio or on asyncio. On trio, `when_cancelled` is called in the very step that cancels.

    Even a value that is already there comes through the loop's queue, behind all that its setter posted.
    """
    if not trio.lowlevel.in_trio_task():
        await _as_asyncio_future(future)
        return
    waiting = [trio.lowlevel.current_task()]

    def abort(_: object) -> trio.lowlevel.Abort:
        waiting.clear()
        when_cancelled()
        return trio.lowlevel.Abort.SUCCEEDED

    future.add_callback(partial(trio_call_queue().post, _reschedule, waiting))
    await trio.lowlevel.wait_task_rescheduled(abort)


async def wait_shielded(future: Future[Any], seconds: float) -> None:
    """Wait up to `seconds`, whatever is cancelled meanwhile. That cancellation is put off, not lost."""
    if trio.lowlevel.in_trio_task():
        with trio.move_on_after(seconds, shield=True):
            await wait(future)
        return
    import asyncio

    now = asyncio.get_running_loop().time
    deadline, ready = now() + seconds, _as_asyncio_future(future)
    cancellation = None
    while not future.is_set and now() < deadline:
        try:
            await asyncio.wait([ready], timeout=None if seconds == inf else deadline - now())
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation


def wait_blocking(future: Future[Any], seconds: float = inf, *, shield: bool = False) -> None:
    """Wait in a plain thread, up to `seconds`. Ctrl-C gets through even a shield."""
    woken: SimpleQueue[None] = SimpleQueue()
    wake = partial(woken.put, None)
    future.add_callback(wake)
    if not shield and this_thread.cancel_token is not None:
        this_thread.cancel_token.wake = wake
        check_cancelled()
    with suppress(Empty):
        woken.get(timeout=None if seconds == inf else seconds)
    if not shield:
        check_cancelled()


def check_cancelled() -> None:
    """Raise `ThreadCancelled` if this thread's work is cancelled and it has not been told yet."""
    cancel_token = this_thread.cancel_token
    if cancel_token is not None and cancel_token.is_pending:
        cancel_token.is_pending = False
        raise ThreadCancelled


def check_may_block() -> None:
    """Refuse to block a loop that the awaited work may need. A program's own loop is not checked."""
    asyncio = sys.modules.get("asyncio")
    is_on_our_asyncio = asyncio and CALLING_TRIO.get() and asyncio._get_running_loop()
    if is_on_our_asyncio or trio.lowlevel.in_trio_run():
        raise RuntimeError("A blocking call would stop this event loop. Use the async form and await it.")


def _reschedule(waiting: list[trio.lowlevel.Task]) -> None:
    if waiting:
        trio.lowlevel.reschedule(waiting.pop())


def _as_asyncio_future(future: Future[Any]) -> "asyncio.Future[None]":
    import asyncio  # here, so that a program on trio alone never pays for it

    loop = asyncio.get_running_loop()
    resolved: asyncio.Future[None] = loop.create_future()
    future.add_callback(partial(asyncio_call_queue(loop).post, _resolve, resolved))
    return resolved


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
