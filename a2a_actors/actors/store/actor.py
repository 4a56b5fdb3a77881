"""The store actor: the only code that calls the store.

It gathers the commits of all tasks into batches, and likewise their reads. Each call is bounded by
`store_timeout`, and any failure is passed on as such: nobody is left waiting for a store that is down.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar, TypeVarTuple

import trio

from ...protocol import codec
from ...protocol.conversation import Conversation, Exchange, exchanges
from ...protocol.errors import Unavailable
from ...protocol.ids import Scope
from ...protocol.lifecycle import Phase
from ...protocol.log import TaskLog, size_of
from ...protocol.types import Message
from ...stores.contract import Commit, PushLease, Store, StoredTask, TaskQuery
from ...stores.memory import MemoryStore
from ..actor import Promise
from ..supervisor import Supervisor, logger
from ..task.actor import TaskActor
from ..task.admission import store_is_down
from ..task.messages import Loaded, Signal
from ..timers import Recipient

if TYPE_CHECKING:
    from .leases import Replication

T = TypeVar("T")
Q = TypeVar("Q")
A = TypeVar("A", bound=Recipient)
Args = TypeVarTuple("Args")

# One call to the store takes no more, so that it ends well within its timeout.
_BATCH_TASKS = 256
_BATCH_BYTES = 16 * 1024 * 1024
_QUIET_BETWEEN_LOGS = 10
_CONVERSATION_PAGE = 50


class Lane(Generic[A]):
    """Actors waiting for one kind of call. Each is here at most once, which bounds the queue."""

    def __init__(self, supervisor: Supervisor, serve: Callable[[list[A]], Awaitable[None]]) -> None:
        self._supervisor = supervisor
        self._serve = serve
        self._waiting: list[A] = []
        self._asleep: Promise[None] | None = None
        supervisor.spawn(self._run)

    @property
    def depth(self) -> int:
        return len(self._waiting)

    def ask(self, task: A) -> None:
        self._waiting.append(task)
        if self._asleep is not None:
            self._asleep.give(None)
            self._asleep = None

    def put_back(self, tasks: list[A]) -> None:
        self._waiting[:0] = tasks

    async def _run(self) -> None:
        while True:
            if self._waiting:
                await trio.lowlevel.checkpoint()
            else:
                self._asleep = Promise()
                await self._asleep.wait()
            batch = self._waiting[:_BATCH_TASKS]
            del self._waiting[:_BATCH_TASKS]
            try:
                await self._serve(batch)
            except Exception as error:
                if not isinstance(error, Unavailable):
                    self._supervisor.report_crash("store", error)
                # Those behind would only wait out a second timeout.
                failed, self._waiting = batch + self._waiting, []
                for task in failed:
                    task.tell(Signal.STORE_FAILED)


class _Question(Generic[Q, T]):
    """One item of a call that takes many."""

    def __init__(self, item: Q) -> None:
        self.item = item
        self.answer: Promise[T] = Promise()

    def tell(self, _: Signal) -> None:
        """The store has failed."""
        self.answer.refuse(store_is_down())


class StoreActor:
    def __init__(self, supervisor: Supervisor, store: Store, owner: str) -> None:
        self.shared = store.shared
        self.backend = store  # its methods are for passing to `call`
        self.commits = Lane(supervisor, self._commit)
        self.reads = Lane(supervisor, self._read)
        self._push_leases = Lane(supervisor, self._lease_pushes)
        self._loads = Lane(supervisor, self._load)
        self.replication: Replication | None = None
        self._supervisor = supervisor
        self._owner = owner
        self._never_waits = isinstance(store, MemoryStore)  # so it can be spared a cancel scope for each call
        self._quiet_until = 0.0

    async def call(self, method: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """Call a method of `backend`. Raises Unavailable if it fails or is too slow."""
        if self._supervisor.has_stopped:
            raise Unavailable("The agent has shut down.")
        timeout = self._supervisor.limits.store_timeout
        try:
            if self._never_waits:
                return await method(*args)
            with self._supervisor.deadline(timeout):
                return await method(*args)
        except Exception as error:
            self.report(error)
        else:
            self.report(TimeoutError(f"No answer within store_timeout={timeout:g}."))
        raise store_is_down()

    def report(self, error: Exception) -> None:
        self._supervisor.count("errors", "store")
        if self._supervisor.now() >= self._quiet_until:
            self._quiet_until = self._supervisor.now() + _QUIET_BETWEEN_LOGS
            logger.error("The store failed.", exc_info=error)

    async def _commit(self, batch: list[TaskActor]) -> None:
        writers: list[TaskActor] = []
        commits: list[Commit] = []
        size = 0
        for index, task in enumerate(batch):
            if size > _BATCH_BYTES:
                self.commits.put_back(batch[index:])
                del batch[index:]
                break
            if (commit := task.take_commit()) is not None:
                writers.append(task)
                commits.append(commit)
                if self.shared:
                    size += sum(map(size_of, commit.entries))
        receipts = await self.call(self.backend.commit, self._owner, commits)
        # As a list, so that a miscount fails the whole batch before any task has an answer.
        for task, receipt in list(zip(writers, receipts, strict=True)):
            task.tell(receipt)

    async def _read(self, batch: list[TaskActor]) -> None:
        loaded = await self.call(self.backend.load, [task.take_read() for task in batch])
        for task, stored in list(zip(batch, loaded, strict=True)):
            task.tell(Loaded(stored))

    async def load(self, task_id: str, after: int) -> StoredTask | None:
        """For a request. In batches, or a busy loop would serve only a few with each of its long rounds."""
        if self._never_waits or self._supervisor.has_stopped:
            return (await self.call(self.backend.load, ((task_id, after),)))[0]
        question: _Question[tuple[str, int], StoredTask | None] = _Question((task_id, after))
        self._loads.ask(question)
        return await question.answer.wait()

    async def _load(self, batch: list[_Question[tuple[str, int], StoredTask | None]]) -> None:
        _answer(batch, await self.call(self.backend.load, [question.item for question in batch]))

    async def lease_push(self, lease: PushLease) -> bool:
        question: _Question[PushLease, bool] = _Question(lease)
        self._push_leases.ask(question)
        return await question.answer.wait()

    async def _lease_pushes(self, batch: list[_Question[PushLease, bool]]) -> None:
        leases = [question.item for question in batch]
        _answer(batch, await self.call(self.backend.lease_push, self._owner, leases))

    def wake_on_change(self, task_id: str, context_id: str) -> None:
        if self.replication is not None:
            self.replication.wake_on_change(task_id, context_id)

    async def _patiently(self, method: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """For a running turn, which outlasts an outage as its writes do. Its own timeout bounds this."""
        while True:
            try:
                return await self.call(method, *args)
            except Unavailable as error:
                await trio.sleep(error.retry_after)

    async def memory(self, scope: Scope, context_id: str) -> bytes:
        return (await self._patiently(self.backend.context, scope, context_id)).memory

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
            tasks = (await self._patiently(self.backend.list, query)).tasks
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
        lost = (
            len(messages) < last
            and (await self._patiently(self.backend.context, scope, context_id)).lost_tasks
        )
        return Conversation(
            tuple(codec.decode(m, Message) for m in messages[max(len(messages) - last, 0) :]), lost
        )


def _answer(batch: list[_Question[Q, T]], answers: Sequence[T]) -> None:
    for question, answer in list(zip(batch, answers, strict=True)):
        question.answer.give(answer)


def _messages(found: Sequence[Exchange]) -> list[bytes]:
    return [message for turn in sorted(found, key=lambda turn: turn.at) for message in turn.messages]
