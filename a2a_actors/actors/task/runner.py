"""Runs one turn's behaviour, and queues its output for the task.

This is all of the runtime that ever runs on a behaviour's stack, and it changes no actor. The task holds it
as it would a cancel scope: once `cancel` is called no output passes, whatever the behaviour is still doing.
"""

import secrets
from typing import TYPE_CHECKING, Any, final

import trio
from msgspec import Struct, structs

from ...behaviour.agent import Agent
from ...behaviour.continuation import EMPTY_STATUS, Continuation, Ending, failure
from ...behaviour.hosts.host import wrong_loop_advice
from ...behaviour.memory import TurnMemory
from ...behaviour.outcomes import encode_outcome
from ...behaviour.output import Output
from ...behaviour.turn import Turn
from ...protocol import codec
from ...protocol.conversation import Conversation
from ...protocol.errors import BehaviourError, InputMismatch, LimitExceeded, TurnEnded, turn_has_ended
from ...protocol.ids import Scope
from ...protocol.lifecycle import Trigger
from ...protocol.log import Entry, StatusEntry, TaskLog, encode_message
from ...protocol.types import Message
from ...stores.contract import Record
from ..actor import Actor, Promise
from ..logs import CALLING_TURNS, log_ids
from ..messages import CloseArtifact, Exited, Returned, Save
from ..store.client import StoreClient
from ..store.conversation import read_conversation
from ..supervisor import Supervisor, logger
from .effects import StartTurn

if TYPE_CHECKING:
    from ...observability.otel import Tracer, TurnSpan

# How long a behaviour that awaits nothing else may keep its output from being sent.
_TIME_SLICE = 0.002


class TurnEnvironment(Struct, frozen=True):
    supervisor: Supervisor
    agent: Agent
    resources: object
    store: StoreClient
    tracer: "Tracer | None"


@final
class TurnRunner:
    """The `TurnInfo` and the `TurnPort` of its turn."""

    message: Message
    continuation: Continuation

    def __init__(
        self,
        environment: TurnEnvironment,
        task: Actor[Any],
        scope: Scope,
        start: StartTurn,
        waited: float,
        holder: str,
    ) -> None:
        self.limits = environment.supervisor.limits
        self.scope = scope
        self.holder = holder
        self.log = start.log
        self.is_nested = bool(start.ancestors)
        self.has_ended = False
        self.cancel_metadata = b""
        self.check_cancelled = trio.lowlevel.checkpoint_if_cancelled
        self._environment = environment
        self._task = task
        self._start = start
        self._waited = waited
        self._now = environment.supervisor.now
        self._slice_began = 0.0
        self._nursery: trio.Nursery | None = None
        self._has_lent_nursery = self._has_exited = False
        self._turn: Turn | None = None
        self._span: TurnSpan | None = None
        self._ending: Ending | None = None

    # For the task actor.

    def cancel(self) -> None:
        self.has_ended = True
        if self._nursery is not None:
            self._nursery.cancel_scope.cancel()

    def exit(self) -> None:
        """Report the outcome, as far as the behaviour has got, and cancel whatever is left of it."""
        if not self._has_exited:
            self._has_exited = True
            self._task.tell(Exited(self._outcome()))
            self._turn = None
            self.cancel()

    def release(self, outcome: str) -> None:
        """The task has let go of the turn. A behaviour that shields itself is left to the supervisor."""
        self._has_exited = True
        self.cancel()
        if self._span is not None:
            self._environment.supervisor.contain(self._span.end, outcome)

    # For the pool.

    async def run(self, nursery: trio.Nursery) -> bool:
        """Returns whether the turn is over and nobody else has seen the nursery, so another may have it."""
        if self.has_ended:
            return False
        self._nursery = nursery
        try:
            await self._run_behaviour()
        except BaseException as error:  # even SystemExit stops only its own turn
            self.fail(error)
            nursery.cancel_scope.cancel()
        if not (nursery.cancel_scope.cancel_called or (self._has_lent_nursery and nursery.child_tasks)):
            self._nursery = None
            self.exit()  # before the nursery's checkpoint, so that output and outcome share a commit
            return not self._has_lent_nursery
        if not self.has_ended:
            self._task.tell(Returned())
        return False

    async def _run_behaviour(self) -> None:
        environment, start = self._environment, self._start
        agent, turn_id, scope = environment.agent, start.turn, self.scope
        environment.supervisor.turn_began()
        CALLING_TURNS.set((*start.ancestors, turn_id))
        received = next(e for e in reversed(start.log.entries) if type(e) is StatusEntry and e.received)
        self.message = codec.decode(encode_message(start.log, received), Message)
        self.continuation = Continuation.decode(start.note)
        if environment.tracer is not None:
            self._span = environment.tracer.begin_turn(
                self.continuation.trace, turn_id.task_id, turn_id.context_id, self._waited
            )
        output = Output(self, self, start.size)
        output.write_status(EMPTY_STATUS)
        behaviour, state = agent.registry.load(self.continuation)
        memory = b""
        if not start.is_new_context:
            context = await environment.store.read_patiently(
                lambda store: store.context(scope, turn_id.context_id)
            )
            memory = context.memory
        self._turn = turn = Turn(output, state, TurnMemory(agent.memory, memory), environment.resources)
        self._ending = encode_outcome(await behaviour.run(turn), turn, behaviour, agent.registry)

    def _outcome(self) -> Ending:
        if self._ending is None:
            return failure("The agent cancelled its own turn.")
        if self._turn is not None and not self.has_ended:
            try:
                if (memory := self._turn._memory.changed(self.limits)) is not None:
                    return structs.replace(self._ending, memory=memory)
            except Exception as error:
                self.fail(error)
        return self._ending

    def fail(self, error: BaseException) -> None:
        cause, environment = _first_cause(error), self._environment
        if cause is None or (self.has_ended and isinstance(cause, TurnEnded)):
            return
        self._turn = None  # its memory is not saved
        if isinstance(cause, InputMismatch):  # the caller's mistake, and so no error of the agent's
            self._ending = structs.replace(failure(str(cause)), trigger=Trigger.REJECT)
            return
        if advice := wrong_loop_advice(cause, environment.agent.loop):
            error.add_note(advice)
            cause = BehaviourError(advice)
        reference, ids = secrets.token_hex(6), log_ids(self.log.task_id, self.log.context_id)
        logger.error("Task %s raised (reference %s).", ids["task_id"], reference, exc_info=error, extra=ids)
        if self._span is not None:
            self._span.raised(cause, reference)
        environment.supervisor.count("errors", "behaviour")
        # Any other exception's text may hold a secret.
        reason = str(cause) if isinstance(cause, BehaviourError | LimitExceeded) else "The agent failed."
        self._ending = failure(f"{reason.encode(errors='replace').decode()} Reference: {reference}")

    # For the behaviour.

    @property
    def nursery(self) -> trio.Nursery:
        if self._nursery is None or self._has_exited:
            raise TurnEnded(f"This turn of task {self.log.task_id} has ended, and its nursery with it.")
        self._has_lent_nursery = True
        return self._nursery

    def write(self, entry: Entry) -> bool:
        if self.has_ended:
            return False
        now = self._now()
        if not self._task.mailbox_depth:  # the task has had its turn since the last write
            self._slice_began = now
        self._task.tell(entry)
        return now - self._slice_began < _TIME_SLICE

    def close_artifact(self, artifact_id: bytes) -> None:
        if not self.has_ended:
            self._task.tell(CloseArtifact(artifact_id))

    async def save(self, records: tuple[Record, ...] = ()) -> None:
        """Returns once these private records, and all earlier output, are stored."""
        if self.has_ended:
            await trio.lowlevel.checkpoint()
            raise turn_has_ended(self.log.task_id)
        stored: Promise[None] = Promise()
        self._task.tell(Save(stored, records))
        await stored.wait()

    async def pause(self, until_stored: bool) -> None:
        await (self.save() if until_stored else trio.lowlevel.checkpoint())
        self._slice_began = self._now()
        if self.has_ended:
            raise turn_has_ended(self.log.task_id)

    async def conversation(self, last: int) -> Conversation:
        return await read_conversation(self._environment.store, self.scope, self._start.turn, last)

    async def stored_log(self) -> TaskLog:
        stored = await self._environment.store.load(self.log.task_id, 0)
        return structs.replace(self.log, entries=stored.entries) if stored else self.log


def _first_cause(error: BaseException) -> BaseException | None:
    """The first exception in it that is no cancellation."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_first_cause, error.exceptions)), None)
    return None if isinstance(error, trio.Cancelled) else error
