"""A bounded queue from one writer to one reader in another thread.

Neither wakes the other's thread unless that one is waiting, and a cancelled read loses nothing.
"""

from collections import deque
from typing import Generic, Self, TypeVar, final

from .future import Future
from .waits import check_cancelled, wait, wait_blocking

T = TypeVar("T")


@final
class ThreadChannel(Generic[T]):
    """Read it with `async for` on either loop, or with `for` in a thread."""

    def __init__(self, size: int = 64) -> None:
        self._size = size
        self._items: deque[T] = deque()
        self._end: Future[BaseException | None] = Future()
        self._filled: Future[None] | None = None
        self._emptied: Future[None] | None = None

    async def put(self, item: T, *, fills: bool = False) -> None:
        """Add an item, and then wait if the channel is full, or if this item `fills` it by its size."""
        self._items.append(item)
        self._wake_reader()
        if fills or len(self._items) >= self._size:
            emptied = self._emptied = Future()
            if self._items:
                await wait(emptied)

    def close(self, error: BaseException | None = None) -> None:
        """The reader gets what is left, and then the error."""
        self._end.set(error)
        self._wake_reader()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while filled := self._future_if_empty():
            await wait(filled)
        return self._take(StopAsyncIteration)

    async def take_all(self) -> list[T]:
        """Wait for an item, and take all that are there. Empty at the end."""
        try:
            first = await self.__anext__()
        except StopAsyncIteration:
            return []
        return [first, *[self._take(StopIteration) for _ in range(len(self._items))]]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        check_cancelled()
        while filled := self._future_if_empty():
            wait_blocking(filled)
        return self._take(StopIteration)

    def _wake_reader(self) -> None:
        filled = self._filled
        if filled is not None and not filled.is_set:
            filled.set(None)

    def _future_if_empty(self) -> Future[None] | None:
        if self._items:
            return None
        filled = self._filled = Future()
        return None if self._items or self._end.is_set else filled

    def _take(self, stop: type[Exception]) -> T:
        if not self._items:
            raise self._end.value or stop
        item = self._items.popleft()
        if len(self._items) <= self._size // 2:
            emptied = self._emptied
            if emptied is not None and not emptied.is_set:
                emptied.set(None)
        return item
