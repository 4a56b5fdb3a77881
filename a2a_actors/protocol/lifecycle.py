"""The life of a task as one table, which decides which state follows which.

One move is not here: from QUEUED to RUNNING. It depends on the other turns of the context, on every runtime,
so `stores/rules.py` decides it.
"""

from collections.abc import Mapping
from enum import IntEnum, auto
from types import MappingProxyType
from typing import NamedTuple

from .types import TaskState


class Phase(IntEnum):
    """What the runtime is doing about a task, which its public state does not tell in full."""

    NEW = 0  # not stored yet
    QUEUED = 1  # a turn is accepted and has not started
    RUNNING = 2
    RESTING = 3  # parked for its caller, or waiting for `resume`
    FINISHED = 4


class Trigger(IntEnum):
    MESSAGE = auto()
    RESUME = auto()
    WAKE = auto()  # the runtime's own doing, as when a timeout has a behaviour to run
    REQUEUE = auto()  # the task's next turn is due at once, here or on another runtime
    ASK = auto()
    NEED_AUTH = auto()
    WAIT = auto()
    COMPLETE = auto()
    REJECT = auto()
    FAIL = auto()
    CANCEL = auto()


class Stage(NamedTuple):
    phase: Phase
    state: TaskState


NEW = Stage(Phase.NEW, TaskState.UNSPECIFIED)
SUBMITTED = Stage(Phase.QUEUED, TaskState.SUBMITTED)
WOKEN = Stage(Phase.QUEUED, TaskState.WORKING)
RUNNING = Stage(Phase.RUNNING, TaskState.WORKING)
ASKING = Stage(Phase.RESTING, TaskState.INPUT_REQUIRED)
NEEDING_AUTH = Stage(Phase.RESTING, TaskState.AUTH_REQUIRED)
WAITING = Stage(Phase.RESTING, TaskState.WORKING)
COMPLETED = Stage(Phase.FINISHED, TaskState.COMPLETED)
REJECTED = Stage(Phase.FINISHED, TaskState.REJECTED)
FAILED = Stage(Phase.FINISHED, TaskState.FAILED)
CANCELED = Stage(Phase.FINISHED, TaskState.CANCELED)

# The store has granted the turn, and the event that says so has not followed yet.
STARTING = Stage(Phase.RUNNING, TaskState.SUBMITTED)

_STOPS = ((Trigger.FAIL, FAILED), (Trigger.CANCEL, CANCELED))
_ANSWERS = ((Trigger.MESSAGE, SUBMITTED), (Trigger.WAKE, WOKEN))
_OUTCOMES = (
    (Trigger.REQUEUE, WOKEN),
    (Trigger.ASK, ASKING),
    (Trigger.NEED_AUTH, NEEDING_AUTH),
    (Trigger.WAIT, WAITING),
    (Trigger.COMPLETE, COMPLETED),
    (Trigger.REJECT, REJECTED),
)

MOVES: Mapping[tuple[Stage, Trigger], Stage] = MappingProxyType(
    {
        (stage, trigger): target
        for stage, moves in (
            (NEW, ((Trigger.MESSAGE, SUBMITTED),)),
            (SUBMITTED, _STOPS),
            (WOKEN, _STOPS),
            (STARTING, (*_OUTCOMES, *_STOPS)),
            (RUNNING, (*_OUTCOMES, *_STOPS)),
            (ASKING, (*_ANSWERS, *_STOPS)),
            (NEEDING_AUTH, (*_ANSWERS, (Trigger.RESUME, SUBMITTED), *_STOPS)),
            (WAITING, ((Trigger.RESUME, WOKEN), (Trigger.WAKE, WOKEN), *_STOPS)),
        )
        for trigger, target in moves
    }
)


def next_stage(phase: Phase, state: TaskState, trigger: Trigger) -> Stage | None:
    """Where the trigger leads, or None if it is not allowed here."""
    return MOVES.get(((phase, state), trigger))  # type: ignore[arg-type]  # a plain tuple hashes the same
