"""The task actor: the only writer of one task in this runtime. It decides, stores, and then publishes.

It owns four parts. The journal holds what is stored and what is decided, `Turns` decides, the link says what
is under way with the store, and the audience is shown what is stored.

A request is decided only on what the store is known to hold. So it is put aside while a change of phase is
unstored and, on a shared store, until the task has been read afresh, unless this runtime is running it.
"""

from typing import TYPE_CHECKING, Any, assert_never

from ...protocol.errors import A2AError, InternalError, TaskNotCancelable, TaskNotFound, Unavailable
from ...protocol.lifecycle import Phase, Trigger
from ...protocol.log import ChunkEntry, StatusEntry
from ...protocol.types import TaskState
from ...stores.contract import Commit, Mark, Receipt, Start, StoredTask, Verdict
from ..actor import Actor
from ..push.dispatcher import Courier, CourierMessage, Progress
from .admission import check_no_deadlock, refusal_by_store, store_is_down
from .fanout import Audience
from .log import Journal
from .machine import Turns
from .messages import (
    Await,
    Cancel,
    CloseArtifact,
    Deliver,
    DropWebhook,
    Fetch,
    Follow,
    Forget,
    Loaded,
    Request,
    Signal,
    TaskMessage,
    TurnExited,
    Unsubscribe,
)
from .store_link import LinkState, StoreLink

if TYPE_CHECKING:
    from ..system import System

# In place of the parts of an actor that has stopped, or is idle and needs no copy of its log.
_SHED: Any = None
# A copy of a log in memory shares its entries. From this length, keeping it is cheaper than making it anew.
_LONG_LOG = 200
# Python 3.11 is slow to look a member up in its enum, and every token comes by these.
_FREE, _COMMITTING, _STARTED, _NO_START = LinkState.FREE, LinkState.COMMITTING, Verdict.STARTED, Start.NO


class TaskActor(Actor[TaskMessage]):
    __slots__ = ("_audience", "_courier", "_journal", "_link", "_system", "_turns", "idle_since", "task_id")

    kind = "task"
    idle_since: float  # the directory's to set and read

    def __init__(self, system: "System", journal: Journal, *, is_new: bool) -> None:
        super().__init__(system.supervisor)
        self.task_id = journal.task_id
        self._system = system
        self._audience: Audience | None = None
        self._courier: Courier | None = None
        self._take_up(journal, is_stale=not is_new)

    def _take_up(self, journal: Journal, *, is_stale: bool) -> None:
        self._journal = journal
        self._link = StoreLink(is_stale)
        self._turns = Turns(self._system, self, journal)

    # What others ask of a busy actor, in their own step.

    @property
    def mailbox_depth(self) -> int:
        return self._link.depth

    @property
    def holds_lease(self) -> bool:
        return self._turns.current is not None

    @property
    def is_waiting_to_start(self) -> bool:
        return self._turns.current is not None and not self._turns.current.has_begun

    @property
    def is_saved(self) -> bool:
        return not (self._journal.has_unstored or self._link.depth)

    @property
    def is_stored(self) -> bool:
        return self._journal.phase is not Phase.NEW

    @property
    def has_webhooks_to_call(self) -> bool:
        return self._courier is not None

    @property
    def is_telling_last(self) -> bool:
        """Whether it only lives on for subscribers that have not read to the end."""
        return self._journal.phase is Phase.FINISHED and self._audience is not None

    def is_behind(self, mark: Mark | None) -> bool:
        return mark is None or self._journal.is_behind(mark)

    def take_read(self) -> tuple[str, int]:
        if self._stopped:
            return self.task_id, 0
        self._link.begin_read()
        return self.task_id, len(self._journal.entries)

    def take_commit(self) -> Commit | None:
        if self._stopped:
            return None
        journal = self._journal
        start = _NO_START if journal.change is None else self._turns.start_wanted()
        return journal.take_commit(self._system.limits.lease_duration, start)

    # The mailbox.

    def _receive(self, message: TaskMessage) -> None:
        # Exact types, since `isinstance` is slow on structs and every token comes through here.
        if type(message) is ChunkEntry or type(message) is StatusEntry:
            self._journal.pending.append(message)
            if self._link.state is _FREE:
                self._call_store()
            return
        if self._journal is _SHED:
            if message is Signal.EVICT or message is Signal.ABORT:
                self._exit()
                return
            self._take_up(Journal(self.task_id), is_stale=True)
            self._system.directory.task_is_busy(self)
        if type(message) is Receipt:
            self._on_receipt(message)
        elif type(message) is TurnExited:
            self._turns.on_exited(message)
        elif isinstance(message, Signal):
            self._on_signal(message)
        elif isinstance(message, Request):
            self._system.directory.task_is_busy(self)
            self._consider(message)
        elif type(message) is Loaded:
            self._on_loaded(message.task)
        elif type(message) is CloseArtifact:
            self._journal.close_artifact(message.artifact_id)
        elif type(message) is DropWebhook:
            self._tell_courier(message)
        elif self._audience is None:
            pass
        elif type(message) is Fetch:
            self._audience.serve(message)
        elif type(message) is Unsubscribe:
            self._audience.leave(message.subscriber)
        elif type(message) is Forget:
            self._audience.forget(message.promise)
        else:
            assert_never(message)
        if not self._stopped and self._link.state is _FREE:
            self._call_store()
            if self._turns.current is None:
                self._tidy()

    def _on_signal(self, signal: Signal) -> None:
        if signal is Signal.GRANTED:
            self._turns.on_granted()
        elif signal is Signal.DRAINING:
            self._turns.on_draining()
        elif signal is Signal.RETRY:
            self._turns.on_retry()
        elif signal is Signal.DEADLINE or signal is Signal.SHUT_DOWN:
            self._system.directory.task_is_busy(self)
            turn = self._turns.current
            # A running behaviour is stopped on time, whether or not the store answers.
            self._consider(signal, is_fresh=turn is not None and turn.has_begun)
        elif signal is Signal.CHANGED or signal is Signal.DUE:
            self._system.directory.task_is_busy(self)
            self._link.is_stale = True
            self._link.is_due |= signal is Signal.DUE
        elif signal is Signal.STORE_FAILED:
            self._on_store_failure()
        elif signal is Signal.BACKOFF_OVER:
            self._link.end_backoff()
        elif signal is Signal.WEBHOOKS_DONE:
            self._courier = None
        elif signal is Signal.HAND_OVER:
            self._tell_courier(signal)
        elif signal is Signal.PUBLISH:
            if self._audience is not None:
                self._audience.end_broadcast()
        elif signal is Signal.EVICT:
            if self._is_quiet:
                self._exit()
        elif signal is Signal.ABORT:
            self._abort(Unavailable("The agent has shut down.", taskId=self.task_id))
        else:
            assert_never(signal)

    def _receive_late(self, message: TaskMessage) -> None:
        if isinstance(message, Request):
            self._system.directory.send(self.task_id, message)

    def _crashed(self, message: TaskMessage) -> None:
        error = InternalError(
            f"The runtime failed while it handled task {self.task_id}.", taskId=self.task_id
        )
        if isinstance(message, Request):
            message.promise.refuse(error)
        directory, had_turn = self._system.directory, self.holds_lease
        self._abort(error)
        if had_turn:
            directory.turn_was_lost(self.task_id)
            if type(message) is not Loaded:  # or a fresh actor would crash in the same way
                directory.send(self.task_id, Signal.CHANGED)

    # Decide.

    def _consider(self, message: TaskMessage, *, is_fresh: bool = False) -> None:
        journal, link = self._journal, self._link
        if not is_fresh:
            has_turn = self._turns.current is not None
            if self._system.store.shared and not has_turn:
                link.is_stale |= Phase.NEW < journal.phase < Phase.FINISHED
            is_fresh = not link.is_stale and (has_turn or link.state is _FREE)
        if is_fresh and journal.change is None:
            self._decide(message)
        elif isinstance(message, Request) and link.depth >= self._system.limits.max_connections:
            message.promise.refuse(Unavailable(f"Too many requests are waiting on task {self.task_id}."))
        else:
            link.put_aside(message)

    def _reconsider(self) -> None:
        for message, is_fresh in self._link.take_aside():
            self._consider(message, is_fresh=is_fresh)

    def _decide(self, message: TaskMessage) -> None:
        if isinstance(message, Request):
            try:
                self._answer(message)
            except A2AError as error:
                message.promise.refuse(error.with_traceback(None))
        elif message is Signal.DEADLINE:
            self._turns.on_deadline()
        elif message is Signal.SHUT_DOWN:
            self._turns.on_shutdown()

    def _answer(self, request: Deliver | Cancel | Follow | Await) -> None:
        journal = self._journal
        if request.scope is not None and request.scope != journal.scope:
            raise TaskNotFound.of(self.task_id)
        if isinstance(request, Deliver):
            self._turns.accept(request)
        elif isinstance(request, Follow):
            self._watchers().follow(request)
        elif isinstance(request, Await):
            if journal.phase < Phase.RESTING:
                check_no_deadlock(self._system, journal, request.blocked_turns)
            self._watchers().wait(request)
        elif journal.state is TaskState.CANCELED:
            request.promise.give(journal.log())
        elif journal.after(Trigger.CANCEL) is None:
            raise TaskNotCancelable(f"Task {self.task_id} is already {journal.state}.", taskId=self.task_id)
        else:
            self._turns.cancel()
            self._link.put_aside(request)  # answered from what the store makes of it

    def _watchers(self) -> Audience:
        if self._audience is None:
            self._audience = Audience(self.supervisor, self, self._journal)
        return self._audience

    # Store and publish.

    def _call_store(self, *, has_just_read: bool = False) -> None:
        link, journal = self._link, self._journal
        if (journal.pending or journal.change) and (has_just_read or not link.is_stale):
            link.state = _COMMITTING
            self._system.store.commits.ask(self)
        elif link.is_stale:
            link.state = LinkState.READING
            self._system.store.reads.ask(self)

    def _on_receipt(self, receipt: Receipt) -> None:
        journal, link, verdict = self._journal, self._link, receipt.verdict
        link.state, link.failing_since = _FREE, None
        if verdict > _STARTED or (journal.change is not None and journal.change.revokes):
            self._on_unconfirmed(verdict)
        else:
            commit, turn = journal.confirm(started=verdict is _STARTED), self._turns.current
            if turn is not None and turn.request is not None:
                request, turn.request = turn.request, None
                self._watchers().welcome(request)
            if self._audience is not None:
                self._audience.publish()
            self._turns.on_stored(commit, receipt.ticket)
            if journal.push_revision and commit.entries:
                self._inform_courier(len(commit.entries))
        self._reconsider()

    def _on_unconfirmed(self, verdict: Verdict) -> None:
        """The commit was refused; or it revoked a lease, and only a read can tell where its event went."""
        link, request = self._link, self._turns.on_not_stored()
        # That read also restores the timeout of a parked task whose answer was refused.
        link.is_stale |= self.is_stored or verdict is Verdict.CONFLICT
        link.is_due |= verdict is Verdict.STORED
        if request is not None and verdict is Verdict.CONFLICT:
            link.put_aside(request)
        elif request is not None:
            request.promise.refuse(refusal_by_store(self._system, verdict))

    def _on_loaded(self, stored: StoredTask | None) -> None:
        if stored is None:
            self._abort(TaskNotFound.of(self.task_id))
            return
        journal, link = self._journal, self._link
        link.state = _FREE
        # Merely reading a task is no reason to ask for its push lease.
        serves_webhooks = self._courier or self.holds_lease or link.is_due
        fresh = len(stored.entries) if journal.entries else 0
        journal.absorb(stored)
        if self._audience is not None:
            self._audience.publish()
        self._turns.on_loaded(stored)
        if stored.push_revision and serves_webhooks:
            self._inform_courier(fresh)
        link.is_due &= link.is_stale
        if not journal.has_unstored:
            link.failing_since = None
        self._reconsider()
        self._call_store(has_just_read=True)

    def _on_store_failure(self) -> None:
        self._link.refuse_aside(store_is_down())
        if request := self._turns.on_not_stored():
            request.promise.refuse(store_is_down())
        if self._link.back_off(self) >= self._system.limits.store_timeout:
            error = store_is_down(taskId=self.task_id)
            if self._audience is not None:
                self._audience.dismiss(error)
            # What this actor leaves undone falls due in a shared store. In another, nobody else would do it.
            has_duties = self.is_stored or self._link.is_due
            if not self.holds_lease and (self._system.store.shared or not has_duties):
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

    # Rest and exit.

    @property
    def _is_quiet(self) -> bool:
        link = self._link
        is_in_use = self._turns.current or self._audience or self._courier or link.depth
        return link.state is _FREE and not is_in_use

    def _tidy(self) -> None:
        if self._audience is not None and self._audience.is_empty:
            self._audience = None
        if not self._is_quiet:
            return
        journal, is_shared = self._journal, self._system.store.shared
        if journal.phase is not Phase.RESTING:
            self._exit()
        elif is_shared or not self._turns.has_deadline:  # otherwise nothing else would keep its timeout
            if not is_shared and len(journal.entries) < _LONG_LOG:
                self._shed()
            self._system.directory.task_is_idle(self, journal.size() if is_shared else 0)

    def _abort(self, error: A2AError) -> None:
        if request := self._turns.on_not_stored():
            request.promise.refuse(error)
        self._link.refuse_aside(error)
        if self._audience is not None:
            self._audience.dismiss(error)
        self._tell_courier(Signal.ABORT)
        self._exit()

    def _exit(self) -> None:
        self._stop()
        self._system.directory.task_has_stopped(self)
        if self._journal is not _SHED:
            self._shed()

    def _shed(self) -> None:
        self._turns.close()
        self._link.close()
        self._journal = self._link = self._turns = _SHED
        self._audience = self._courier = None
