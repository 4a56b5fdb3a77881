"""One turn: runs the behaviour beside its task actor, and carries its output there.

The task actor owns this object and ends it. Once it is ended no output passes, whatever the behaviour is
still doing; a behaviour that shields itself is left to the supervisor.
"""

import logging
import secrets
from typing import TYPE_CHECKING

import trio

from ...behaviour.continuation import Note
from ...behaviour.ending import Ending, conclude, failure, with_memory
from ...behaviour.hosts.host import wrong_loop_advice
from ...behaviour.port import EVENT_WEIGHT, check_artifact_count, task_is_full, turn_has_ended
from ...behaviour.remark import SILENCE, Remark
from ...behaviour.turn import Turn
from ...protocol.conversation import Conversation
from ...protocol.errors import BehaviourError, LimitExceeded, TurnEnded
from ...protocol.lifecycle import Phase
from ...protocol.log import ChunkEntry, Entry, TaskLog, size_of
from ...protocol.types import STATE_NAMES, Message, TaskState
from ..actor import Promise
from ..context import ContextActor
from ..logs import CALLING_TURNS, ids
from ..supervisor import logger
from ..timers import Recipient
from .log import Journal
from .messages import CloseArtifact, Deliver, Signal, TurnExited

if TYPE_CHECKING:
    from ...observability.otel import TurnSpan
    from ..system import System

# How far a behaviour may run ahead of the store: a mebibyte, or a thousand small events.
_RUN_AHEAD = 1024 * 1024
# How long a behaviour that never awaits anything else may keep its output from being sent.
_TIME_SLICE = 0.002


class TurnRun:
    def __init__(
        self, system: "System", task: Recipient, journal: Journal, message: Message, note: Note
    ) -> None:
        self.limits = system.limits
        self.scope = journal.scope
        self.message = message
        self.note = note
        # The task actor's own record of the turn.
        self.request: Deliver | None = None  # until its acceptance is stored
        self.blocked_turns: tuple[TurnRun, ...] = ()
        self.context: ContextActor | None = None
        self.ticket = 0
        self.has_lock = self.has_begun = self.is_draining = self.has_ended = self.has_exited = False
        self.is_first_in_context = False
        self.accepted_at = system.supervisor.now()

        self._system = system
        self._task = task
        self._journal = journal
        self._now = system.supervisor.now
        self._nursery: trio.Nursery | None = None
        self._has_lent_nursery = False
        self._cancel_scope: trio.CancelScope | None = None
        self._turn: Turn | None = None
        self._span: TurnSpan | None = None
        self._ending: Ending | None = None
        self._last_remark: Remark | None = None
        self.artifact_ids: set[bytes] = set()
        self.room = self._ahead = 0
        self._unsent_since = 0.0
        self._paused: list[Promise[None]] = []

    def end(self) -> None:
        self.has_ended = True
        if self._cancel_scope is not None:
            self._cancel_scope.cancel()
        self.wake_writers()

    def report(self) -> None:
        """The task actor has let go of this turn. Unless its outcome is stored, it is left to another."""
        if self.request is None and (self._span is not None or logger.isEnabledFor(logging.INFO)):
            journal, took = self._journal, self._now() - self.accepted_at
            outcome = STATE_NAMES[journal.state] if journal.phase >= Phase.RESTING else "abandoned"
            own = ids(journal.task_id, journal.context_id)
            logger.info(
                "A turn of %r for caller %r ended as %s after %.3f s.",
                self._system.agent.card.name,
                self.scope.caller,
                outcome,
                took,
                extra={**own, "outcome": outcome, "seconds": took},
            )
            if self._span is not None:
                self._system.supervisor.contain(self._span.end, outcome)

    def wake_writers(self) -> None:
        """The store has taken a commit."""
        self._ahead = 0
        while self._paused:
            self._paused.pop().give(None)

    @property
    def nursery(self) -> trio.Nursery:
        if self._nursery is None:
            raise TurnEnded(f"This turn of task {self.message.task_id} has ended, and its nursery with it.")
        self._has_lent_nursery = True
        return self._nursery

    def finish(self) -> None:
        """Its nursery has closed."""
        if not self.has_exited:
            self._exit()

    def _exit(self) -> None:
        self._cancel_scope = self._nursery = None
        self._task.tell(TurnExited(self, self.ending()))
        self._turn = None

    async def perform(self, nursery: trio.Nursery) -> bool:
        """Returns whether the turn is over and nobody else has seen the nursery, so another may have it."""
        if self.has_ended:
            return False
        self._nursery, self._cancel_scope = nursery, nursery.cancel_scope
        system = self._system
        agent = system.agent
        system.supervisor.turns_begun += 1
        try:
            CALLING_TURNS.set((*self.blocked_turns, self))
            if system.tracer is not None:
                message, waited = self.message, self._now() - self.accepted_at
                self._span = system.tracer.begin_turn(
                    self.note.trace, message.task_id, message.context_id, waited
                )
            entries = self._journal.entries
            self.room = self.limits.max_task_size - self._journal.size()
            self.artifact_ids.update([e.artifact_id for e in entries if type(e) is ChunkEntry])
            self.write_status(SILENCE)
            step, state = agent.repertoire.recall(self.note)
            memory = b""
            if not self.is_first_in_context:
                memory = await system.store.memory(self.scope, self.message.context_id)
            self._turn = Turn(self, state, agent.memory, memory, system.resources)
            self._ending = conclude(await step.run(self._turn), self, step, agent.repertoire)
        except BaseException as error:  # even SystemExit stops only its own turn
            self.fail(error)
            nursery.cancel_scope.cancel()
        if not (nursery.cancel_scope.cancel_called or (self._has_lent_nursery and nursery.child_tasks)):
            self._exit()  # before the nursery's checkpoint, so that output and outcome share a commit
            return not self._has_lent_nursery
        if not self.has_ended:
            self._task.tell(Signal.DRAINING)
        return False

    def ending(self) -> Ending:
        """How the turn ends, as far as the behaviour has got."""
        if self._ending is None:
            return failure("The agent cancelled its own turn.")
        if self._turn is not None and not self.has_ended:
            try:
                return with_memory(self._ending, self._turn)
            except Exception as error:
                self.fail(error)
        return self._ending

    def fail(self, error: BaseException) -> None:
        cause = _first_cause(error)
        if cause is None or (self.has_ended and isinstance(cause, TurnEnded)):
            return
        if advice := wrong_loop_advice(cause, self._system.agent.loop):
            error.add_note(advice)
            cause = BehaviourError(advice)
        reference = secrets.token_hex(6)
        own = ids(self.message.task_id, self.message.context_id)
        logger.error("Task %s raised (reference %s).", own["task_id"], reference, exc_info=error, extra=own)
        if self._span is not None:
            self._span.raised(cause, reference)
        self._system.supervisor.count("errors", "behaviour")
        # Any other exception's text may hold a secret.
        reason = str(cause) if isinstance(cause, BehaviourError | LimitExceeded) else "The agent failed."
        self._ending = failure(f"{reason.encode(errors='replace').decode()} Reference: {reference}")
        self._turn = None  # its memory is not saved

    def write_status(self, remark: Remark) -> bool:
        if remark is SILENCE and self._last_remark is SILENCE:
            return not self.has_ended
        self._last_remark = remark
        return self._write(remark.entry(TaskState.WORKING, self._system.wall_clock()), remark.size)

    def write_chunk(self, chunk: ChunkEntry) -> bool:
        if chunk.append:
            return self._write(chunk, size_of(chunk))
        known = self.artifact_ids
        if known:
            check_artifact_count(known, chunk, self.limits)
        may_go_on = self._write(chunk, size_of(chunk))
        known.add(chunk.artifact_id)
        return may_go_on

    def _write(self, entry: Entry, size: int) -> bool:
        if self.has_ended:
            return False
        if size > self.room and size:
            raise task_is_full(self.limits)
        self.room -= size
        self._ahead += size + EVENT_WEIGHT
        now = self._now()
        if not self._journal.pending:
            self._unsent_since = now
        self._task.tell(entry)
        return self._ahead < _RUN_AHEAD and now - self._unsent_since < _TIME_SLICE

    def close_artifact(self, artifact_id: bytes) -> None:
        if not self.has_ended:
            self._task.tell(CloseArtifact(artifact_id))

    async def pause(self) -> None:
        if self._ahead >= _RUN_AHEAD and not self.has_ended:
            stored: Promise[None] = Promise()
            self._paused.append(stored)
            await stored.wait()
        await trio.lowlevel.checkpoint()
        self._unsent_since = self._now()
        if self.has_ended:
            raise turn_has_ended(self.message.task_id)

    def task_log(self) -> TaskLog:
        return self._journal.log()

    async def conversation(self, last: int) -> Conversation:
        return await self._system.store.conversation(self.scope, self.message.context_id, last)


def _first_cause(error: BaseException) -> BaseException | None:
    """The first exception in it that is no cancellation."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_first_cause, error.exceptions)), None)
    return None if isinstance(error, trio.Cancelled) else error
