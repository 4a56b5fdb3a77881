"""The part of a task actor that takes a turn from its acceptance to its stored outcome.

A turn starts only after the store has marked it as started, so none runs twice. It gives up its context
only after the store has its outcome, so the next turn finds that outcome and its memory there.
"""

from typing import TYPE_CHECKING

from ..behaviour.ending import Ending, failure
from ..behaviour.note import decode_note
from ..protocol.lifecycle import Phase
from ..protocol.log import StatusEntry
from ..protocol.types import STATE_NAMES
from ..stores.contract import Commit, Start, StoredTask, Verdict
from .admission import refusal_by_store
from .alarms import Alarm
from .context import Join, Leave, Queue
from .journal import Change, Journal
from .messages import Deliver, Signal, TurnExited
from .task_core import TaskCore, store_is_down
from .turn import TurnRun

if TYPE_CHECKING:
    from .system import System


class TaskTurns(TaskCore):
    __slots__ = ("_deadline", "_deadline_at", "_may_have_started")

    def __init__(self, system: "System", journal: Journal, *, is_new: bool) -> None:
        super().__init__(system, journal, is_new=is_new)
        self._deadline: Alarm | None = None
        self._deadline_at: float | None = None
        self._may_have_started = False  # by a commit of ours that seemed to fail

    def _accepted(self, request: Deliver) -> None:
        raise NotImplementedError

    def _open_turn(self, turn: TurnRun) -> None:
        system, journal = self._system, self._journal
        self._turn = turn
        self.supervisor.turns += 1
        if system.agent.serial_contexts:
            turn.context = system.directory.context(journal.scope, journal.context_id)
            turn.context.tell(Join(self))
        else:
            turn.has_lock = True
        self._set_deadline(None)

    def _close_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn is None:
            return
        turn.end()
        self.supervisor.turns -= 1
        self._set_deadline(None)
        if turn.context is not None:
            turn.context.tell(Leave(self))

    def _end_turn(self, ending: Ending, *, revokes: bool = False) -> None:
        """Decide the task's next resting or final state."""
        journal = self._journal
        stage = journal.after(ending.trigger)
        assert stage is not None
        journal.pending.append(
            StatusEntry(stage.state, self._system.wall_clock(), ending.message, b"", ending.is_reply)
        )
        journal.change = Change(stage.phase, ending.timeout, ending.note, ending.memory, None, None, revokes)
        self._set_deadline(None)
        if self._turn is not None:
            self._turn.end()

    def _fail(self, reason: str, kind: str) -> None:
        self.supervisor.count("errors", kind)
        self._end_turn(failure(reason))

    def _claim(self) -> None:
        """Ask the store for the lease and, if the lock is held, for the start of the turn."""
        if self._journal.change is None and self._journal.phase is Phase.QUEUED:
            self._journal.change = Change(Phase.QUEUED, self._system.limits.lease_duration)

    def _on_granted(self) -> None:
        if self._turn is not None and not self._turn.has_ended:
            self._turn.has_lock = True
            self._claim()

    def _queue(self) -> None:
        turn = self._turn
        if turn and turn.ticket and not (turn.has_begun or turn.has_ended or self._journal.change):
            if turn.context is None:
                self._claim()
            else:
                turn.has_lock = False
                turn.context.tell(Queue(self, turn.ticket))

    def _on_draining(self) -> None:
        if self._turn is not None:
            self._turn.is_draining = True
            self._set_deadline(self._system.limits.executor_drain_timeout)

    def _on_exited(self, exited: TurnExited) -> None:
        turn = exited.turn
        turn.has_exited = True
        if turn is self._turn:
            if not turn.has_ended:
                self._end_turn(exited.ending)
            elif self._journal.phase is Phase.FINISHED:
                self._close_turn()

    def _set_deadline(self, seconds: float | None) -> None:
        if seconds is not None:
            self._deadline = self._deadline or self.supervisor.alarm(self, Signal.DEADLINE)
            self._deadline.set(seconds)
            self._deadline_at = self._deadline.due
        elif self._deadline is not None:
            self._deadline.close()
            self._deadline = self._deadline_at = None

    def _on_deadline(self) -> None:
        # The signal may have been put aside, and be about a deadline that has since been replaced.
        if self._deadline_at is None or self._deadline_at > self.supervisor.now():
            return
        turn, limits = self._turn, self._system.limits
        if turn is None:
            if self._journal.phase is Phase.RESTING:
                self._fail("The task timed out while it waited to go on.", "parked_timeout")
        elif turn.has_ended:
            self.supervisor.count("errors", "executor_drain_timeout")
            self._close_turn()
        elif turn.is_draining:
            self.supervisor.count("errors", "executor_drain_timeout")
            self._end_turn(turn.ending())
        elif turn.has_begun:
            self._fail(f"The turn ran past the limit turn_timeout={limits.turn_timeout:g}.", "turn_timeout")
        else:
            limit = f"context_wait_timeout={limits.context_wait_timeout:g}"
            self._fail(f"The task waited for its context past the limit {limit}.", "context_wait_timeout")

    def _on_shutdown(self) -> None:
        turn = self._turn
        if turn is None or turn.has_ended:
            return
        if turn.is_draining:
            self._end_turn(turn.ending())
        elif turn.has_begun or not self._system.store.shared:
            self._fail("The agent shut down before this turn had finished.", "shutdown")
        else:
            self._close_turn()
            self._journal.change = Change(Phase.QUEUED, 0)  # for the next runtime to run

    def _stored(self, commit: Commit, ticket: int) -> None:
        turn, phase = self._turn, self._journal.phase
        if turn is not None and turn.request is not None:
            request, turn.request = turn.request, None
            self._accepted(request)
        if self._audience is not None:
            self._audience.publish()
        if phase >= Phase.RESTING:
            outcome = STATE_NAMES[commit.state]
            self.supervisor.count("outcomes", outcome)
            if turn is not None:
                self.supervisor.observe("turn", outcome, self.supervisor.now() - turn.accepted_at)
            self._come_to_rest(commit.due_in)
        elif turn is None:
            return
        elif turn.has_begun:
            turn.wake_writers()
        elif phase is Phase.RUNNING:
            self._begin(turn)
        elif not turn.ticket:
            turn.ticket = ticket
            self._set_deadline(self._system.limits.context_wait_timeout)
            self._queue()
        elif commit.start is Start.NO:
            self._queue()
        else:  # a turn on another runtime comes first
            self._system.store.wake_on_change(self._journal.context_id, self)
            self._retry_in(self._system.limits.subscribe_reattach_interval)

    def _begin(self, turn: TurnRun) -> None:
        turn.has_begun = True
        self._set_deadline(self._system.limits.turn_timeout)
        self.supervisor.spawn(turn.run)

    def _come_to_rest(self, timeout: float | None) -> None:
        turn = self._turn
        is_cleaning_up = turn is not None and turn.has_begun and not (turn.has_exited or turn.is_draining)
        if is_cleaning_up and self._journal.phase is Phase.FINISHED:
            if self._deadline is None:
                self._set_deadline(self._system.limits.executor_drain_timeout)
        else:
            self._close_turn()
            self._set_deadline(timeout)

    def _not_stored(self, verdict: Verdict) -> None:
        turn = self._turn
        if turn is not None and turn.request is not None:
            if verdict is Verdict.CONFLICT:
                self._put_aside(turn.request)
            else:
                turn.request.promise.refuse(refusal_by_store(self._system, verdict))
            self._close_turn()
        if self._turn is None:
            self._journal.roll_back()  # decided again, if need be, after the next read

    def _maybe_stored(self) -> None:
        turn = self._turn
        if turn is not None and turn.request is not None:
            turn.request.promise.refuse(store_is_down())
            self._may_have_started = True
            self._close_turn()
        if self._turn is None:
            self._journal.roll_back()

    def _refreshed(self, stored: StoredTask) -> None:
        journal, turn = self._journal, self._turn
        is_ours = stored.owner == self._system.owner
        if turn is not None and not is_ours:
            if turn.request is not None:
                self._put_aside(turn.request)
            journal.roll_back()
            if not turn.has_ended:
                turn.end()
                self._set_deadline(None)
            if stored.phase is not Phase.FINISHED:
                self._close_turn()
        if self._audience is not None:
            self._audience.publish()
        if stored.phase >= Phase.RESTING:
            if journal.change is None:
                self._come_to_rest(None if stored.due_in is None else max(stored.due_in, 0))
        elif self._turn is None:
            self._set_deadline(None)
            if journal.change is None and (is_ours or (stored.due_in or 0) <= 0):
                self._recover(is_ours)
        elif self._turn.has_begun:
            if not journal.pending:
                self._turn.wake_writers()
        elif not self._turn.has_ended:
            if stored.phase is Phase.RUNNING:
                self._begin(self._turn)
            elif self._turn.has_lock or not self._turn.ticket:
                self._claim()
        self._may_have_started = False

    def _recover(self, is_ours: bool) -> None:
        """Deal with a turn that no runtime is running."""
        journal, supervisor = self._journal, self.supervisor
        if journal.phase is Phase.RUNNING and not (is_ours and self._may_have_started):
            self._fail("The agent's runtime stopped in the middle of this turn.", "interrupted")
        elif not supervisor.stopping and (is_ours or supervisor.turns < supervisor.limits.max_running_turns):
            turn = TurnRun(self._system, self, journal, journal.last_received(), decode_note(journal.note))
            self._open_turn(turn)
            if journal.phase is Phase.RUNNING:
                self._begin(turn)
            else:
                self._claim()
