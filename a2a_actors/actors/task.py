"""The task actor: the only writer of one task in this runtime.

This module holds its mailbox and its answers to requests. `task_turns` and `task_core` hold the rest.
"""

from typing import assert_never

from msgspec import structs

from ..behaviour.ending import Ending
from ..behaviour.note import encode_note
from ..protocol.codec import encode
from ..protocol.errors import (
    A2AError,
    InternalError,
    TaskNotCancelable,
    TaskNotFound,
    Unavailable,
    UnsupportedOperation,
)
from ..protocol.lifecycle import Phase, Trigger
from ..protocol.log import ChunkEntry, StatusEntry
from ..protocol.types import TaskState
from ..stores.contract import Receipt
from .admission import admit, check_no_deadlock
from .audience import Audience
from .journal import Change, Journal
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
    Want,
)
from .task_turns import TaskTurns
from .turn import TurnRun

# An idle actor keeps its copy of the log only if that is small and spares it a read from a database.
_LARGEST_IDLE_COPY = 64 * 1024


class TaskActor(TaskTurns):
    __slots__ = ("idle_since",)

    idle_since: float  # the directory's to set and read

    def _receive(self, message: TaskMessage) -> None:
        # Exact types, since `isinstance` is slow on structs and every token comes through here.
        if type(message) is ChunkEntry or type(message) is StatusEntry:
            self._journal.pending.append(message)
            self._sync()
            return
        if type(message) is Receipt:
            self._on_receipt(message)
        elif type(message) is TurnExited:
            self._on_exited(message)
        elif isinstance(message, Signal):
            self._on_signal(message)
        elif isinstance(message, Request):
            self._wake()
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
        if not self._stopped:
            self._sync()
            if self._turn is None:
                self._tidy()

    def _on_signal(self, signal: Signal) -> None:
        if signal is Signal.GRANTED:
            self._on_granted()
        elif signal is Signal.DRAINING:
            self._on_draining()
        elif signal is Signal.DEADLINE or signal is Signal.SHUT_DOWN:
            self._wake()
            self._consider(signal)
        elif signal is Signal.CHANGED or signal is Signal.DUE:
            self._wake()
            self._is_stale = True
            self._is_due |= signal is Signal.DUE
        elif signal is Signal.WEBHOOKS_DONE:
            self._courier = None
        elif signal is Signal.HAND_OVER:
            self._tell_courier(signal)
        elif signal is Signal.RETRY:
            if not self._end_backoff():
                self._queue()
        elif signal is Signal.STORE_FAILED:
            self._on_store_failure()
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

    def _decide(self, message: TaskMessage) -> None:
        if message is Signal.DEADLINE:
            self._on_deadline()
        elif message is Signal.SHUT_DOWN:
            self._on_shutdown()
        elif isinstance(message, Request):
            try:
                self._answer(message)
            except A2AError as error:
                message.promise.refuse(error.with_traceback(None))

    def _answer(self, request: Deliver | Cancel | Follow | Await) -> None:
        journal = self._journal
        if request.scope is not None and request.scope != journal.scope:
            raise TaskNotFound.of(self.task_id)
        if isinstance(request, Deliver):
            self._accept(request)
        elif isinstance(request, Cancel):
            self._cancel(request)
        elif isinstance(request, Follow):
            self._follow(request)
        else:
            if journal.phase < Phase.RESTING:
                check_no_deadlock(self._system, journal, request.blocked_turns)
            self._watchers().wait(request)

    def _accept(self, request: Deliver) -> None:
        system, journal = self._system, self._journal
        message = request.message
        received = encode(structs.replace(message, task_id="", context_id=""))
        message = structs.replace(message, task_id=journal.task_id, context_id=journal.context_id)
        stage, note = admit(system, journal, request, len(received))
        journal.pending.append(StatusEntry(stage.state, system.wall_clock(), b"", received))
        lease = system.limits.lease_duration
        journal.change = Change(stage.phase, lease, encode_note(note), None, request.send_key, request.push)
        turn = TurnRun(system, self, journal, message, note)
        turn.request = request
        turn.blocked_turns = request.blocked_turns
        turn.is_first_in_context = journal.phase is Phase.NEW and not request.message.context_id
        self._open_turn(turn)

    def _accepted(self, request: Deliver) -> None:
        promise = request.promise
        if promise.abandoned:
            return
        if request.want is Want.SETTLED:
            self._watchers().wait(Await(promise, None))
        elif request.want is Want.STREAM:
            at = len(self._journal.entries)
            promise.give(self._watchers().join(at, until_settled=True, history_length=request.history_length))
        else:
            promise.give(self._journal.log())

    def _cancel(self, request: Cancel) -> None:
        journal = self._journal
        if journal.state is TaskState.CANCELED:
            request.promise.give(journal.log())
        elif journal.after(Trigger.CANCEL) is None:
            raise TaskNotCancelable(f"Task {self.task_id} is already {journal.state}.", taskId=self.task_id)
        else:
            runs_elsewhere = self._turn is None and journal.phase < Phase.RESTING
            self._end_turn(Ending(Trigger.CANCEL), revokes=runs_elsewhere)
            self._put_aside(request)  # answered from what the store makes of it

    def _follow(self, request: Follow) -> None:
        journal = self._journal
        if journal.phase is Phase.FINISHED and request.after is None and not request.until_settled:
            raise UnsupportedOperation(
                f"Task {self.task_id} is {journal.state}. Get it instead of subscribing."
            )
        end = len(journal.entries)
        at = end if request.after is None else min(max(request.after, 1), end)
        request.promise.give(self._watchers().join(at, until_settled=request.until_settled))

    def _watchers(self) -> Audience:
        if self._audience is None:
            self._audience = Audience(self.supervisor, self, self._journal)
        return self._audience

    def _wake(self) -> None:
        self._system.directory.task_is_busy(self)
        if self._journal.is_shed:
            self._journal, self._is_stale = Journal(self.task_id), True

    def _tidy(self) -> None:
        if self._audience is not None and self._audience.is_empty:
            self._audience = None
        if not self._is_quiet:
            return
        journal, is_shared = self._journal, self._system.store.shared
        if journal.phase is not Phase.RESTING:
            self._exit()
        elif is_shared or self._deadline is None:  # otherwise nothing else would keep its timeout
            if not is_shared or journal.size() > _LARGEST_IDLE_COPY:
                journal.shed()
            self._system.directory.task_is_idle(self)

    def _abort(self, error: A2AError) -> None:
        if self._turn is not None and self._turn.request is not None:
            self._turn.request.promise.refuse(error)
        self._refuse_aside(error)
        if self._audience is not None:
            self._audience.dismiss(error)
        self._close_turn()
        self._journal.roll_back()
        self._exit()

    def _exit(self) -> None:
        self._stop()
        self._set_deadline(None)
        self._tell_courier(Signal.ABORT)
        if self._retry is not None:
            self._retry.close()
        self._audience = None
        self._system.directory.task_has_stopped(self)

    def _receive_late(self, message: TaskMessage) -> None:
        if isinstance(message, Request):
            self._system.directory.send(self.task_id, message)

    def _crashed(self, message: TaskMessage) -> None:
        error = InternalError(
            f"The runtime failed while it handled task {self.task_id}.", taskId=self.task_id
        )
        if isinstance(message, Request):
            message.promise.refuse(error)
        had_turn = self._turn is not None and type(message) is not Loaded
        self._abort(error)
        if had_turn:  # a fresh actor reads the task, finds its turn unowned, and settles it
            self._system.directory.send(self.task_id, Signal.CHANGED)
