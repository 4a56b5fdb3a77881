"""The half of a task actor that keeps in step with the store: decide, store, publish.

One read or commit is under way at a time. A request is decided only on what the store is known to hold, so
it is put aside while a change of phase is unstored, and, on a shared store, until the task has been read
afresh, unless this runtime is running it. After any conflict or failure the actor reads before it writes.
"""

from enum import Enum, auto
from typing import TYPE_CHECKING

from ..protocol.errors import A2AError, TaskNotFound, Unavailable
from ..protocol.lifecycle import Phase
from ..stores.contract import Commit, Mark, Receipt, Start, StoredTask, Verdict
from .alarms import Alarm
from .audience import Audience
from .courier import Courier, CourierMessage, Progress
from .journal import Journal
from .mailbox import Actor
from .messages import Request, Signal, TaskMessage

if TYPE_CHECKING:
    from .system import System
    from .turn import TurnRun

_RETRY_DELAY = 0.25


class _Link(Enum):
    FREE = auto()
    BUSY = auto()
    BACKING_OFF = auto()


class TaskCore(Actor[TaskMessage]):
    __slots__ = (
        "_aside",
        "_audience",
        "_courier",
        "_covered",
        "_failing_since",
        "_is_due",
        "_is_stale",
        "_journal",
        "_link",
        "_retry",
        "_system",
        "_turn",
    )

    kind = "task"

    def __init__(self, system: "System", journal: Journal, *, is_new: bool) -> None:
        super().__init__(system.supervisor)
        self._system = system
        self._journal = journal
        self._turn: TurnRun | None = None
        self._audience: Audience | None = None
        self._courier: Courier | None = None
        self._aside: list[TaskMessage] | None = None
        self._covered = 0  # how many of those came before the read that is under way
        self._is_stale = not is_new
        self._is_due = False
        self._link = _Link.FREE
        self._failing_since: float | None = None
        self._retry: Alarm | None = None

    # What the store actor and the directory ask, in their own step.

    @property
    def task_id(self) -> str:
        return self._journal.task_id

    @property
    def mailbox_depth(self) -> int:
        return len(self._aside or ())

    @property
    def holds_lease(self) -> bool:
        return self._turn is not None

    @property
    def is_saved(self) -> bool:
        return not (self._journal.pending or self._journal.change or self._aside)

    @property
    def has_webhooks_to_call(self) -> bool:
        return self._courier is not None

    @property
    def is_stored(self) -> bool:
        return self._journal.phase is not Phase.NEW

    @property
    def is_waiting_to_start(self) -> bool:
        return self._turn is not None and not self._turn.has_begun

    @property
    def is_telling_last(self) -> bool:
        """Whether it only lives on for subscribers that have not read to the end."""
        return self._journal.phase is Phase.FINISHED and self._audience is not None

    def is_behind(self, mark: Mark | None) -> bool:
        if mark is None:
            return True
        journal = self._journal
        known = len(journal.entries) + len(journal.pending)
        return mark.last_event > known or mark.push_revision > journal.push_revision

    def take_read(self) -> tuple[str, int]:
        self._is_stale = False
        self._covered = self.mailbox_depth
        return self._journal.task_id, len(self._journal.entries)

    def take_commit(self) -> Commit | None:
        start, turn = Start.NO, self._turn
        if turn is not None and turn.has_lock and not turn.has_ended:
            start = Start.AT_ONCE if turn.context is None else Start.IN_ORDER
        return self._journal.take_commit(self._system.limits.lease_duration, start)

    # Requests and signals that must see the stored task.

    def _consider(self, message: TaskMessage, *, is_fresh: bool = False) -> None:
        journal = self._journal
        if self._system.store.shared and not is_fresh and self._turn is None:
            self._is_stale |= Phase.NEW < journal.phase < Phase.FINISHED
        is_reading = self._link is _Link.BUSY and self._turn is None
        if journal.change is None and not ((self._is_stale or is_reading) and not is_fresh):
            self._decide(message)
        elif isinstance(message, Request) and self.mailbox_depth >= self._system.limits.max_connections:
            message.promise.refuse(Unavailable(f"Too many requests are waiting on task {self.task_id}."))
        else:
            self._put_aside(message)
            if self._link is _Link.BACKING_OFF:
                self._link = _Link.FREE

    def _put_aside(self, message: TaskMessage) -> None:
        if self._aside is None:
            self._aside = []
        self._aside.append(message)

    def _reconsider(self, fresh: int) -> None:
        aside, self._aside = self._aside, None
        for index, message in enumerate(aside or ()):
            if not (isinstance(message, Request) and message.promise.abandoned):
                self._consider(message, is_fresh=index < fresh)

    def _refuse_aside(self, error: A2AError) -> None:
        aside, self._aside = self._aside, None
        for message in aside or ():
            if isinstance(message, Request):
                message.promise.refuse(error)
            else:
                self._put_aside(message)

    # The exchange with the store.

    def _sync(self) -> None:
        if self._link is _Link.FREE:
            if self._is_stale:
                self._link = _Link.BUSY
                self._system.store.reads.ask(self)
            elif self._journal.pending or self._journal.change:
                self._link = _Link.BUSY
                self._system.store.commits.ask(self)

    def _on_receipt(self, receipt: Receipt) -> None:
        self._link = _Link.FREE
        self._failing_since = None
        journal, verdict = self._journal, receipt.verdict
        if verdict > Verdict.STARTED or (journal.change is not None and journal.change.revokes):
            self._is_stale |= verdict <= Verdict.CONFLICT
            self._is_due |= verdict is Verdict.STORED
            self._not_stored(verdict)
        else:
            commit = journal.confirm(started=verdict is Verdict.STARTED)
            self._stored(commit, receipt.ticket)
            if journal.push_revision and commit.entries:
                self._inform_courier(len(commit.entries))
        if self._aside:
            self._reconsider(fresh=0)

    def _on_loaded(self, stored: StoredTask | None) -> None:
        self._link = _Link.FREE
        if stored is None:
            self._abort(TaskNotFound.of(self.task_id))
            return
        had_entries, has_turn = bool(self._journal.entries), self._turn is not None
        self._journal.absorb(stored)
        self._refreshed(stored)
        # Merely reading a task is no reason to ask for its push lease.
        if stored.push_revision and (self._courier or has_turn or self._is_due):
            self._inform_courier(len(stored.entries) if had_entries else 0)
        self._is_due &= self._is_stale
        if not self._journal.pending:
            self._failing_since = None
        self._reconsider(fresh=self._covered)

    def _on_store_failure(self) -> None:
        now = self.supervisor.now()
        if self._failing_since is None:
            self._failing_since = now
        self._link, self._is_stale = _Link.BACKING_OFF, True
        self._refuse_aside(store_is_down())
        self._maybe_stored()
        self._retry_in(_RETRY_DELAY)
        if now - self._failing_since >= self._system.limits.store_timeout:
            error = store_is_down(taskId=self.task_id)
            if self._audience is not None:
                self._audience.dismiss(error)
            # Whatever this actor leaves undone falls due in a shared store.
            if self._turn is None and (self._system.store.shared or not self.is_stored):
                self._abort(error)

    def _inform_courier(self, fresh: int) -> None:
        """Of the last `fresh` entries, which have only now been stored."""
        journal = self._journal
        if self._courier is None:
            self._courier = Courier(self._system, self, journal.log(len(journal.entries) - fresh))
        entries = tuple(journal.entries[self._courier.last_event :])
        self._courier.tell(Progress(entries, journal.phase, journal.updated, journal.push_revision))

    def _tell_courier(self, message: CourierMessage) -> None:
        if self._courier is not None:
            self._courier.tell(message)

    def _retry_in(self, seconds: float) -> None:
        self._retry = self._retry or self.supervisor.alarm(self, Signal.RETRY)
        self._retry.set(seconds)

    def _end_backoff(self) -> bool:
        if self._link is not _Link.BACKING_OFF:
            return False
        self._link = _Link.FREE
        return True

    @property
    def _is_quiet(self) -> bool:
        return self._link is _Link.FREE and not (self._turn or self._audience or self._courier or self._aside)

    # The other half.

    def _decide(self, message: TaskMessage) -> None:
        raise NotImplementedError

    def _stored(self, commit: Commit, ticket: int) -> None:
        raise NotImplementedError

    def _not_stored(self, verdict: Verdict) -> None:
        raise NotImplementedError

    def _maybe_stored(self) -> None:
        raise NotImplementedError

    def _refreshed(self, stored: StoredTask) -> None:
        raise NotImplementedError

    def _abort(self, error: A2AError) -> None:
        raise NotImplementedError


def store_is_down(**metadata: str) -> Unavailable:
    return Unavailable("The agent's store is not answering. Try again shortly.", **metadata)
