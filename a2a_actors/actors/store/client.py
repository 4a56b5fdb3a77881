"""The store as trio tasks see it: each method asks the store actor, and waits for its answer."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from operator import methodcaller
from typing import Any, TypeVar

import trio

from ...protocol import codec
from ...protocol.conversation import Conversation, Exchange, exchanges
from ...protocol.errors import Unavailable, store_is_down
from ...protocol.ids import Scope
from ...protocol.lifecycle import Phase
from ...protocol.log import TaskLog
from ...protocol.types import Message
from ...stores.contract import Store, StoredTask, TaskQuery
from ..actor import Promise, has_shut_down
from ..messages import Address, Loaded, Query, Read, StoreFailed
from .actor import Failure, never_waits

T = TypeVar("T")

_CONVERSATION_PAGE = 50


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

    async def conversation(self, scope: Scope, context_id: str, last: int) -> Conversation:
        """Reads tasks from the newest back, until no older one can hold any of the last messages."""
        await trio.lowlevel.checkpoint()
        limit = min(last // 2 + 2, _CONVERSATION_PAGE)
        found: list[Exchange] = []
        before = None
        while True:
            query = TaskQuery(
                scope=scope,
                context_id=context_id,
                limit=limit,
                before=before,
                with_chunks=True,
                with_total=False,
            )
            tasks = (await self.read_patiently(methodcaller("list", query))).tasks
            for task in tasks:
                log = TaskLog(task.task_id, context_id, task.entries)
                found += exchanges(log, with_last=task.phase >= Phase.RESTING)
            if len(tasks) < limit:
                break
            before = tasks[-1].updated, tasks[-1].task_id
            if len(_messages([turn for turn in found if turn.at >= before[0]])) >= last:
                break
            limit = _CONVERSATION_PAGE
        messages = _messages(found)
        is_incomplete = (
            len(messages) < last
            and (await self.read_patiently(lambda store: store.context(scope, context_id))).lost_tasks
        )
        kept = messages[max(len(messages) - last, 0) :]
        return Conversation(tuple(codec.decode(message, Message) for message in kept), is_incomplete)


def _messages(found: Sequence[Exchange]) -> list[bytes]:
    return [message for turn in sorted(found, key=lambda turn: turn.at) for message in turn.messages]
