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
from ..portal import Held, TrioSide, calling_trio_side, open_trio_side
from ..runtime.lifespan import open_runtime
from .handles import AsyncioRemote, AsyncioRuntime, BlockingRemote, BlockingRuntime

P = ParamSpec("P")
T = TypeVar("T")
Wrapped = TypeVar("Wrapped")


def _on_asyncio(
    opener: Callable[P, AbstractAsyncContextManager[T]], wrap: Callable[[T, TrioSide], Wrapped]
) -> Callable[P, AbstractAsyncContextManager[Wrapped]]:
    @asynccontextmanager
    async def open_on_asyncio(*args: P.args, **kwargs: P.kwargs) -> AsyncIterator[Wrapped]:
        import asyncio

        from ..portal.asyncio_loop import AsyncioSide

        host = AsyncioSide(asyncio.get_running_loop())
        async with (
            _trio(open_trio_side(host=host)) as side,
            side.enter(partial(opener, *args, **kwargs)) as value,
        ):
            yield wrap(value, side)

    return open_on_asyncio


def _in_blocking_code(
    opener: Callable[P, AbstractAsyncContextManager[T]], wrap: Callable[[T, TrioSide], Wrapped]
) -> Callable[P, AbstractContextManager[Wrapped]]:
    @contextmanager
    def open_blocking(*args: P.args, **kwargs: P.kwargs) -> Iterator[Wrapped]:
        with _trio(open_trio_side()) as side, side.enter(partial(opener, *args, **kwargs)) as value:
            yield wrap(value, side)

    return open_blocking


def _trio(fresh: Held[TrioSide]) -> Held[TrioSide] | nullcontext[TrioSide]:
    side = calling_trio_side()
    return nullcontext(side) if side else fresh


open_asyncio_runtime = _on_asyncio(open_runtime, AsyncioRuntime)
"""`open_runtime` for an asyncio program. Behaviours under `loop="asyncio"` run on the program's own loop."""

open_blocking_runtime = _in_blocking_code(open_runtime, BlockingRuntime)
"""`open_runtime` for blocking code."""

connect_asyncio = _on_asyncio(connect, AsyncioRemote)
"""`connect` for asyncio code."""

connect_blocking = _in_blocking_code(connect, BlockingRemote)
"""`connect` for blocking code."""
