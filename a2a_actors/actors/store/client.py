"""The store as trio tasks see it: each method asks the store actor, and waits for its answer."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar

import trio

from ...protocol.errors import Unavailable, store_is_down
from ...stores.contract import Store, StoredTask
from ..actor import Promise, has_shut_down
from ..messages import SMALL_READ, Address, Loaded, Query, Read, ReadIfSmall, StoreFailed
from .actor import Failure, never_waits

T = TypeVar("T")

NO_ENTRIES = 2**31 - 1  # an event number past the end of any log


class StoreClient:
    """Each method raises Unavailable if the store fails or is too slow."""

    def __init__(self, actor: Address, store: Store) -> None:
        self.is_shared = store.shared
        self._actor = actor
        self._store = store
        self._never_waits = never_waits(store)
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True

    async def write(self, run: Callable[[Store], Awaitable[T]]) -> T:
        reply: Promise[Any] = Promise()
        answer: T = await self._ask(Query(reply, run), reply)
        return answer

    def write_and_tell(
        self, run: Callable[[Store], Awaitable[T]], whom: Address, news: object
    ) -> Awaitable[T]:
        """The news follows the write even if the caller has left, or the write fails and may have landed."""

        async def run_and_tell(store: Store) -> T:
            try:
                return await run(store)
            finally:
                whom.tell(news)

        return self.write(run_and_tell)

    def read(self, run: Callable[[Store], Awaitable[T]]) -> Awaitable[T]:
        # A read of the memory store changes nothing, so it is safe on any stack, and need not queue.
        return run(self._store) if self._never_waits and not self._is_closed else self.write(run)

    async def load(self, task_id: str, after: int) -> StoredTask | None:
        """In batches. Otherwise a busy loop would serve only a few reads in each of its long rounds."""
        if self._never_waits and not self._is_closed:
            return (await self._store.load(((task_id, after),)))[0]
        reply: Promise[Any] = Promise()
        loaded: Loaded = await self._ask(Read(reply, task_id, after), reply)
        return loaded.task

    async def load_if_small(self, task_id: str, after: int) -> StoredTask | None:
        """The store withholds entries that are over `SMALL_READ`."""
        if self._never_waits and not self._is_closed:
            return (await self._store.load(((task_id, after),), SMALL_READ))[0]
        reply: Promise[Any] = Promise()
        loaded: Loaded = await self._ask(ReadIfSmall(reply, task_id, after), reply)
        return loaded.task

    async def load_large(self, task_id: str, after: int) -> StoredTask | None:
        """By itself, so that no batch of small reads waits for it."""
        return (await self.read(lambda store: store.load(((task_id, after),))))[0]

    async def _ask(self, message: object, reply: Promise[Any]) -> Any:
        if self._is_closed:
            raise has_shut_down()
        self._actor.tell(message)
        if type(answer := await reply.wait()) is StoreFailed:
            raise store_is_down()
        return answer

    async def wait_changed(self) -> Collection[str]:
        """This may wait for ever, so it has no timeout and does not go through the actor."""
        try:
            return await self._store.wait_changed()
        except Exception as error:
            self._actor.tell(Failure(error))
            raise store_is_down() from None

    async def read_patiently(self, run: Callable[[Store], Awaitable[T]]) -> T:
        """For a running turn, which outlasts an outage as its writes do. Its own timeout bounds this."""
        while True:
            try:
                return await self.read(run)
            except Unavailable as error:
                await trio.sleep(error.retry_after)
