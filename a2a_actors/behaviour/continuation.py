"""What one turn leaves for the next, and how a turn ends. Both are plain values; no trio is imported here."""

from typing import final

from msgspec import Struct, json, structs

from ..observability.tracing import TraceContext
from ..protocol.codec import encode
from ..protocol.lifecycle import Trigger
from ..protocol.log import StatusEntry
from ..protocol.types import JsonObject, TaskState

# A status that says nothing. The task sets the state and the time of each status that it is given.
EMPTY_STATUS = StatusEntry(TaskState.WORKING, 0)


@final
class Continuation(Struct, frozen=True, omit_defaults=True):
    """What a turn needs beside its message. It is stored as the task's `note`, and never reaches the wire."""

    # Left by the turn that paused.
    then: str = ""  # the name of the next behaviour; empty for the agent's first
    state: str = ""  # JSON
    # Taken from the request, so that any runtime can run a turn that has not started.
    metadata: JsonObject | None = None
    extensions: tuple[str, ...] = ()
    accepted_output_modes: tuple[str, ...] = ()
    history_length: int | None = None
    is_resumed: bool = False
    trace: TraceContext = ()

    def encode(self) -> bytes:
        return b"" if self == _EMPTY else encode(self)

    @staticmethod
    def decode(note: bytes) -> "Continuation":
        return _decode(note) if note else _EMPTY


_EMPTY = Continuation()
_decode = json.Decoder(Continuation).decode


def continue_with(left: bytes, requested: bytes) -> bytes:
    """The note for a turn, from what the last turn left and what came with the message."""
    if not left:
        return requested
    paused = Continuation.decode(left)
    return structs.replace(Continuation.decode(requested), then=paused.then, state=paused.state).encode()


@final
class Ending(Struct, frozen=True):
    """An outcome, checked and encoded."""

    trigger: Trigger
    status: StatusEntry = EMPTY_STATUS
    note: bytes = b""
    timeout: float | None = None
    memory: bytes | None = None


def failure(reason: str) -> Ending:
    return Ending(Trigger.FAIL, structs.replace(EMPTY_STATUS, message=encode(reason)))
