"""What a task keeps between turns beside its log. It is stored, and never reaches the wire."""

import msgspec

from ..observability.tracing import TraceContext
from ..protocol.codec import encode
from ..protocol.types import JsonObject


class Note(msgspec.Struct, frozen=True, omit_defaults=True):
    # Left by the turn that paused.
    then: str = ""  # the name of the next behaviour; empty for the agent's first
    state: str = ""  # JSON
    # Taken from the request, so that any runtime can run a turn that has not started.
    metadata: JsonObject | None = None
    extensions: tuple[str, ...] = ()
    accepted_output_modes: tuple[str, ...] = ()
    is_resumed: bool = False
    trace: TraceContext = ()


BLANK = Note()

_decode = msgspec.json.Decoder(Note).decode


def encode_note(note: Note) -> bytes:
    return b"" if note == BLANK else encode(note)


def decode_note(stored: bytes) -> Note:
    return _decode(stored) if stored else BLANK
