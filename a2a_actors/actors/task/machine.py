"""Takes a task's turns from their acceptance to their stored outcome, and keeps its one deadline.

It belongs to the task actor, and decides only by writing in the journal what is to be stored. A turn begins
only after the store has marked it as started, so none runs twice. It gives up its context only after the
store has its outcome, so the next turn finds that outcome and its memory there.
"""

from typing import TYPE_CHECKING

from msgspec import structs

from ...behaviour.continuation import decode_note, encode_note
from ...behaviour.ending import Ending, failure
from ...protocol.codec import encode
from ...protocol.lifecycle import Phase, Trigger
from ...protocol.log import StatusEntry
from ...protocol.types import STATE_NAMES
from ...stores.contract import Commit, Start, StoredTask
from ..context import Join, Leave, Queue
from ..timers import Alarm, Recipient
from .admission import admit
from .log import Change, Journal
from .messages import Deliver, Signal, TurnExited
from .runner import TurnRun

if TYPE_CHECKING:
    from ..system import System

_FRONT_OF_THE_QUEUE = 0


class Turns:
    __slots__ = ("_deadline", "_deadline_at", "_journal", "_retry", "_system", "_task", "current")

    def __init__(self, system: "System", task: Recipient, journal: Journal) -> None:
        self._system = system
        self._task = task
        self._journal = journal
        self.current: TurnRun | None = None
        self._deadline: Alarm | None = None
        self._deadline_at: float | None = None
        self._retry: Alarm | None = None

    @property
    def has_deadline(self) -> bool:
        return self._deadline is not None

    def start_wanted(self) -> Start:
        turn = self.current
        if turn is None or turn.has_ended or not turn.has_lock:
            return Start.NO
        return Start.AT_ONCE if turn.context is None else Start.IN_ORDER

    def close(self) -> None:
        self._release()
        self._set_deadline(None)
        if self._retry is not None:
            self._retry.close()

    # What callers ask.

    def accept(self, request: Deliver) -> None:
        """Raises if the message is refused."""
        system, journal = self._system, self._journal
        message = request.message
        received = encode(structs.replace(message, task_id="", context_id=""))
        message = structs.replace(message, task_id=journal.task_id, context_id=journal.context_id)
        stage, note = admit(system, journal, request, len(received))
        journal.pending.append(StatusEntry(stage.state, system.wall_clock(), b"", received))
        lease = system.limits.lease_duration
        journal.change = Change(stage.phase, lease, encode_note(note), None, request.send_key, request.push)
        turn = TurnRun(system, self._task, journal, message, note)
        turn.request = request
        turn.blocked_turns = request.blocked_turns
        turn.is_first_in_context = journal.phase is Phase.NEW and not request.message.context_id
        self._open(turn)

    def cancel(self) -> None:
        runs_elsewhere = self.current is None and self._journal.phase < Phase.RESTING
        self._interrupt()
        self._conclude(Ending(Trigger.CANCEL), revokes=runs_elsewhere)

    # What the context, the behaviour and the clock report.

    def on_granted(self) -> None:
        if self.current is not None and not self.current.has_ended:
            self.current.has_lock = True
            self._advance(self.current)

    def on_retry(self) -> None:
        """The turn that was ahead on another runtime may be over."""
        turn = self.current
        if turn and turn.ticket and not (turn.has_begun or turn.has_ended or self._journal.change):
            self._queue(turn, turn.ticket)

    def on_draining(self) -> None:
        if self.current is not None:
            self.current.is_draining = True
            self._set_deadline(self._system.limits.executor_drain_timeout)

    def on_exited(self, exited: TurnExited) -> None:
        turn = exited.turn
        turn.has_exited = True
        if turn is self.current:
            if not turn.has_ended:
                self._conclude(exited.ending)
            elif self._journal.phase is Phase.FINISHED:
                self._release()

    def on_deadline(self) -> None:
        turn, limits, supervisor = self.current, self._system.limits, self._system.supervisor
        # The signal may have been put aside, and be about a deadline that has since been replaced.
        if self._deadline_at is None or self._deadline_at > supervisor.now():
            return
        if turn is None:
            self._time_out()
        elif turn.has_ended:
            supervisor.count("errors", "executor_drain_timeout")
            self._release()
        elif turn.is_draining:
            supervisor.count("errors", "executor_drain_timeout")
            self._conclude(turn.ending())
        elif turn.has_begun:
            self._fail(f"The turn ran past the limit turn_timeout={limits.turn_timeout:g}.", "turn_timeout")
        else:
            limit = f"context_wait_timeout={limits.context_wait_timeout:g}"
            self._fail(f"The task waited for its context past the limit {limit}.", "context_wait_timeout")

    def on_shutdown(self) -> None:
        turn = self.current
        if turn is None or turn.has_ended:
            return
        if turn.is_draining:
            self._conclude(turn.ending())
        elif turn.has_begun or not self._system.store.shared:
            self._fail("The agent shut down before this turn had finished.", "shutdown")
        else:
            self._release()
            self._journal.change = Change(Phase.QUEUED, 0)  # for the next runtime to run

    # What the store answers.

    def on_stored(self, commit: Commit, ticket: int) -> None:
        turn, phase, system = self.current, self._journal.phase, self._system
        if phase >= Phase.RESTING:
            outcome, supervisor = STATE_NAMES[commit.state], system.supervisor
            supervisor.count("outcomes", outcome)
            if turn is not None:
                supervisor.observe("turn", outcome, supervisor.now() - turn.accepted_at)
            self._come_to_rest(commit.due_in)
        elif turn is None:
            return
        elif turn.has_begun:
            turn.wake_writers()
        elif phase is Phase.RUNNING:
            self._begin(turn)
        elif not turn.ticket:
            turn.ticket = ticket
            self._set_deadline(system.limits.context_wait_timeout)
            self._queue(turn, ticket)
        elif commit.start is Start.NO:
            self._queue(turn, turn.ticket)
        else:  # a turn on another runtime comes first
            system.store.wake_on_change(self._journal.task_id, self._journal.context_id)
            self._retry = self._retry or system.supervisor.alarm(self._task, Signal.RETRY)
            self._retry.set(system.limits.subscribe_reattach_interval)

    def on_not_stored(self) -> Deliver | None:
        """Returns the request, if the commit was to accept one. Only an accepted turn keeps its writes."""
        request = self.current.request if self.current else None
        if request is not None:
            self._release()
        if self.current is None:
            self._journal.roll_back()  # decided again, if need be, after the next read
        return request

    def on_loaded(self, stored: StoredTask) -> None:
        journal, is_ours = self._journal, stored.owner == self._system.owner
        if self.current is not None and not is_ours:
            journal.roll_back()
            self._interrupt()
            if stored.phase is not Phase.FINISHED:
                self._release()
        turn, is_overdue = self.current, stored.due_in is not None and stored.due_in <= 0
        if stored.phase >= Phase.RESTING:
            self._come_to_rest(stored.due_in)
            if is_overdue:
                self._time_out()  # not left to the alarm, as an idle actor may be evicted before that rings
        elif turn is None:
            self._set_deadline(None)
            if is_ours or is_overdue:
                self._recover(is_ours)
        elif turn.has_begun:
            if not journal.pending:
                turn.wake_writers()
        elif not turn.has_ended:
            self._advance(turn)

    def _recover(self, is_ours: bool) -> None:
        """Deal with a turn that no runtime is running."""
        system, journal = self._system, self._journal
        # This runtime lets go of no turn that has begun, short of a crash. So one that the store holds as
        # ours was started by a commit that seemed to fail, and has yet to run.
        if journal.phase is Phase.RUNNING and (
            not is_ours or system.directory.has_lost_turn(journal.task_id)
        ):
            self._fail("The agent's runtime stopped in the middle of this turn.", "interrupted")
            return
        has_room = system.supervisor.turns < system.limits.max_running_turns
        # Turns that wait behind this one would never make room for it.
        is_in_the_way = system.directory.turns_in(journal.scope, journal.context_id) > 0
        if (is_ours or has_room or is_in_the_way) and not system.supervisor.stopping:
            turn = TurnRun(system, self._task, journal, journal.last_received(), decode_note(journal.note))
            self._open(turn)
            self._advance(turn)

    # The steps of a turn, in order.

    def _open(self, turn: TurnRun) -> None:
        system, journal = self._system, self._journal
        self.current = turn
        system.supervisor.turns += 1
        if system.agent.serial_contexts:
            turn.context = system.directory.context(journal.scope, journal.context_id)
            turn.context.tell(Join(self._task))
        else:
            turn.has_lock = True
        self._set_deadline(None)

    def _advance(self, turn: TurnRun) -> None:
        """Ask for what the turn needs next: a lease, a ticket or its start of the store, or else the lock."""
        journal = self._journal
        if turn.has_begun or journal.change is not None:
            return
        if journal.phase is Phase.QUEUED:
            if turn.has_lock or not turn.ticket:
                journal.change = Change(Phase.QUEUED, self._system.limits.lease_duration)
        elif turn.has_lock:
            self._begin(turn)
        else:
            self._queue(turn, _FRONT_OF_THE_QUEUE)

    def _queue(self, turn: TurnRun, ticket: int) -> None:
        if turn.context is None:
            self._advance(turn)
        else:
            turn.has_lock = False
            turn.context.tell(Queue(self._task, ticket))

    def _begin(self, turn: TurnRun) -> None:
        turn.has_begun = True
        self._set_deadline(self._system.limits.turn_timeout)
        self._system.runners.start(turn)

    def _interrupt(self) -> None:
        turn = self.current
        if turn is not None and not turn.has_ended:
            turn.is_draining = False  # its children, too, get their time to clean up
            turn.end()
            self._set_deadline(None)

    def _conclude(self, ending: Ending, *, revokes: bool = False) -> None:
        """Decide the task's next resting or final state."""
        journal = self._journal
        stage = journal.after(ending.trigger)
        assert stage is not None
        journal.pending.append(ending.remark.entry(stage.state, self._system.wall_clock(), ending.is_reply))
        journal.change = Change(stage.phase, ending.timeout, ending.note, ending.memory, None, None, revokes)
        self._set_deadline(None)
        if self.current is not None:
            self.current.end()

    def _fail(self, reason: str, kind: str) -> None:
        self._system.supervisor.count("errors", kind)
        self._conclude(failure(reason))

    def _time_out(self) -> None:
        if self._journal.phase is Phase.RESTING:
            self._fail("The task timed out while it waited to go on.", "parked_timeout")

    def _come_to_rest(self, timeout: float | None) -> None:
        turn = self.current
        is_cleaning_up = turn is not None and turn.has_begun and not (turn.has_exited or turn.is_draining)
        if is_cleaning_up and self._journal.phase is Phase.FINISHED:
            if self._deadline is None:
                self._set_deadline(self._system.limits.executor_drain_timeout)
        else:
            self._release()
            self._set_deadline(timeout)

    def _release(self) -> None:
        turn, self.current = self.current, None
        if turn is None:
            return
        turn.end()
        turn.report()
        self._system.supervisor.turns -= 1
        self._set_deadline(None)
        if turn.context is not None:
            turn.context.tell(Leave(self._task))

    def _set_deadline(self, seconds: float | None) -> None:
        if seconds is not None:
            self._deadline = self._deadline or self._system.supervisor.alarm(self._task, Signal.DEADLINE)
            self._deadline.set(seconds)
            self._deadline_at = self._deadline.due
        elif self._deadline is not None:
            self._deadline.close()
            self._deadline = self._deadline_at = None
