"""Turns what a behaviour returned into how its turn ends."""

import inspect
import math
from typing import Any

from msgspec import Struct, structs

from ..protocol.codec import encode
from ..protocol.errors import BehaviourError
from ..protocol.lifecycle import Trigger
from .artifact import ArtifactWriter
from .continuation import Note, encode_note
from .encoding import encode_stored
from .outcomes import Outcome, Pause, Reply
from .port import TurnPort
from .registry import Repertoire, Step
from .remark import SILENCE, Remark, encode_remark
from .turn import Turn


class Ending(Struct, frozen=True):
    trigger: Trigger
    remark: Remark = SILENCE
    is_reply: bool = False
    note: bytes = b""
    timeout: float | None = None
    memory: bytes | None = None


_COMPLETED = Ending(Trigger.COMPLETE)


def failure(reason: str) -> Ending:
    return Ending(Trigger.FAIL, Remark(encode(reason)))


def conclude(result: Any, port: TurnPort, step: Step, repertoire: Repertoire) -> Ending:
    """Content is written as an artifact on the way."""
    if not isinstance(result, Outcome):
        if inspect.iscoroutine(result):
            result.close()
            raise BehaviourError("The behaviour returned a coroutine. Write `return await ...`.")
        if isinstance(result, type) and issubclass(result, Outcome):
            raise BehaviourError(f"The behaviour returned a class. Write `return {result.__name__}(...)`.")
        if result is not None:
            ArtifactWriter(port).write_nowait(result, last=True)
        return _COMPLETED
    remark = encode_remark(result.message, result.metadata, port.limits)
    if not isinstance(result, Pause):
        return Ending(result.trigger, remark, isinstance(result, Reply))
    timeout = result.timeout
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise BehaviourError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    then = step if result.then is None else repertoire.find(result.then)
    state = b""
    if result.state is not None:
        hint = f"Annotate the next behaviour's argument as Turn[{type(result.state).__name__}]."
        state = encode_stored(result.state, then.state_type, "The state", hint, port.limits)
    note = encode_note(Note(then.name, state.decode()))
    return Ending(result.trigger, remark, False, note, None if timeout == math.inf else timeout)


def with_memory(ending: Ending, turn: Turn) -> Ending:
    memory = turn._changed_memory()
    return ending if memory is None else structs.replace(ending, memory=memory)
