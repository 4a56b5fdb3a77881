"""Opens a runtime or a connection from asyncio or from blocking code, with the arguments of the trio form.

The work happens on trio in a thread that lasts as long as the block. Inside a behaviour or a lifespan, the
trio loop that started it is used instead.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from functools import partial
from typing import ParamSpec, TypeVar

from ..client import connect
from ..portal import ContextProxy, TrioPortal, calling_trio_portal, open_trio_portal
from ..runtime.lifespan import open_runtime
from .handles import AsyncioRemote, AsyncioRuntime, BlockingRemote, BlockingRuntime

P = ParamSpec("P")
T = TypeVar("T")
Wrapped = TypeVar("Wrapped")


def _on_asyncio(
    opener: Callable[P, AbstractAsyncContextManager[T]], wrap: Callable[[T, TrioPortal], Wrapped]
) -> Callable[P, AbstractAsyncContextManager[Wrapped]]:
    @asynccontextmanager
    async def open_on_asyncio(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[Wrapped]:
        import asyncio

        from ..portal.asyncio_loop import AsyncioPortal

        host = AsyncioPortal(asyncio.get_running_loop())
        async with (
            _trio(open_trio_portal(host=host)) as portal,
            portal.enter(partial(opener, *args, **kwargs)) as value,
        ):
            yield wrap(value, portal)

    return open_on_asyncio


def _in_blocking_code(
    opener: Callable[P, AbstractAsyncContextManager[T]], wrap: Callable[[T, TrioPortal], Wrapped]
) -> Callable[P, AbstractContextManager[Wrapped]]:
    @contextmanager
    def open_blocking(*args: P.args, **kwargs: P.kwargs) -> Iterator[Wrapped]:
        with _trio(open_trio_portal()) as portal, portal.enter(partial(opener, *args, **kwargs)) as value:
            yield wrap(value, portal)

    return open_blocking


def _trio(fresh: ContextProxy[TrioPortal]) -> ContextProxy[TrioPortal] | nullcontext[TrioPortal]:
    portal = calling_trio_portal()
    return nullcontext(portal) if portal else fresh


open_asyncio_runtime = _on_asyncio(open_runtime, AsyncioRuntime)
"""`open_runtime` for an asyncio program. Behaviours under `loop="asyncio"` run on the program's own loop."""

open_blocking_runtime = _in_blocking_code(open_runtime, BlockingRuntime)
"""`open_runtime` for blocking code."""

connect_asyncio = _on_asyncio(connect, AsyncioRemote)
"""`connect` for asyncio code."""

connect_blocking = _in_blocking_code(connect, BlockingRemote)
"""`connect` for blocking code."""
