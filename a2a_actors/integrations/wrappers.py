"""Makes a trio method into one for asyncio or for blocking code, with the same signature and documentation.

The method runs on its object's own trio loop. Cancelling the caller cancels it, so a cancelled `send` cancels
its task.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeAlias, final

import trio
from typing_extensions import TypeVar

from ..exception_groups import without_lone_groups
from ..portal import ContextProxy, Future, Job, ThreadChannel, TrioPortal, trio_portal
from ..protocol.types import Event
from ..runtime.handle import EventStream

P = ParamSpec("P")
T = TypeVar("T")
Handle = TypeVar("Handle", default=Any, covariant=True)

_Numbered: TypeAlias = tuple[Event, str | None]
_Method: TypeAlias = Callable[Concatenate[Any, P], T]


class Proxy(Generic[Handle]):
    def __init__(self, handle: Handle, portal: TrioPortal | None = None) -> None:
        """Wrap a trio handle, on its trio loop or in a behaviour or lifespan that this loop has started."""
        self.handle = handle  # not thread-safe, so every call goes through `portal`
        self.portal = portal or trio_portal()

    def _bind(self, method: Callable[..., T], args: Any, kwargs: Any) -> Callable[[], T]:
        # Look the method up by name, so that a subclass's override runs.
        bound: Callable[..., T] = getattr(self.handle, method.__name__)
        return partial(bound, *args, **kwargs)


@final
class Events:
    """The events of one task. Read them with `async for`, or with `for` in blocking code."""

    def __init__(self, channel: ThreadChannel[_Numbered], last_event_id: str | None) -> None:
        self._channel = channel
        self.last_event_id = last_event_id  # pass it to `subscribe` to go on after the last event read

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        event, self.last_event_id = await anext(self._channel)
        return event

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        event, self.last_event_id = next(self._channel)
        return event


def follow(
    portal: TrioPortal, make: Callable[[], AbstractAsyncContextManager[EventStream]], ahead: int = 64
) -> ContextProxy[ThreadChannel[_Numbered]]:
    """Read a stream on trio, up to `ahead` events before its reader. Leaving cancels the reading.

    Each event travels with its id, because the stream's own has moved on by the time that it is read.
    """
    channel: ThreadChannel[_Numbered] = ThreadChannel(ahead)

    async def pump(opened: Future[ThreadChannel[_Numbered]]) -> None:
        try:
            async with make() as events:
                opened.set(channel)
                async for event in events:
                    await channel.put((event, events.last_event_id))
        except Exception as error:
            if not opened.is_set:
                raise
            channel.close(error)

    def start(opened: Future[ThreadChannel[_Numbered]], leave: Future[None]) -> Job[None]:
        job = portal.start(pump, opened)
        leave.add_callback(job.cancel)
        job.done.add_callback(lambda: channel.close(job.done.value[1]))
        return job

    return ContextProxy(start)


def awaited(method: _Method[P, Awaitable[T]]) -> _Method[P, Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: Proxy, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.portal.run(self._bind(method, args, kwargs))

    return call


def blocking(method: _Method[P, Awaitable[T]]) -> _Method[P, T]:
    @wraps(method)
    def call(self: Proxy, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.portal.run_blocking(self._bind(method, args, kwargs))

    return call


def awaited_stream(
    method: _Method[P, AbstractAsyncContextManager[EventStream]],
) -> _Method[P, AbstractAsyncContextManager[Events]]:
    @wraps(method, updated=())  # or `__isabstractmethod__` would be copied too
    async def call(self: Proxy, /, *args: Any, **kwargs: Any) -> AsyncIterator[Events]:
        async with follow(self.portal, self._bind(method, args, kwargs)) as channel:
            yield Events(channel, kwargs.get("last_event_id"))

    return asynccontextmanager(call)


def blocking_stream(
    method: _Method[P, AbstractAsyncContextManager[EventStream]],
) -> _Method[P, AbstractContextManager[Events]]:
    @wraps(method, updated=())
    def call(self: Proxy, /, *args: Any, **kwargs: Any) -> Iterator[Events]:
        with follow(self.portal, self._bind(method, args, kwargs)) as channel:
            yield Events(channel, kwargs.get("last_event_id"))

    return contextmanager(call)


def served(serve: _Method[P, Awaitable[None]]) -> _Method[P, ContextProxy[str]]:
    @asynccontextmanager
    async def running(start: Callable[..., Awaitable[None]]) -> AsyncIterator[str]:
        with without_lone_groups():
            async with trio.open_nursery() as nursery:
                yield str(await nursery.start(start))
                nursery.cancel_scope.cancel()

    def serving(self: Proxy, /, *args: P.args, **kwargs: P.kwargs) -> ContextProxy[str]:
        """Serve for the length of a block, which gets the URL. It takes the options of `serve`."""
        return self.portal.enter(partial(running, partial(serve, self.handle, *args, **kwargs)))

    return serving
