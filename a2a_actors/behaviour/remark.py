"""What a behaviour says with a status, on its way from the behaviour to the log."""

from typing import NamedTuple

from ..limits import HandlerLimits
from ..protocol.content import Content
from ..protocol.log import ENTRY_OVERHEAD, StatusEntry
from ..protocol.types import JsonObject, Message, TaskState
from .encoding import encode_content, encode_header, encode_metadata


class Remark(NamedTuple):
    """The fields of a StatusEntry that the behaviour decides."""

    message: bytes = b""
    header: bytes = b""
    metadata: bytes = b""

    @property
    def size(self) -> int:
        """What it takes of the task's room. Silence is free, so that a full task can still start a turn."""
        size = len(self.message) + len(self.header) + len(self.metadata)
        return size and size + ENTRY_OVERHEAD

    def entry(self, state: TaskState, at: int, is_reply: bool = False) -> StatusEntry:
        return StatusEntry(state, at, self.message, b"", is_reply, self.header, self.metadata)


SILENCE = Remark()


def encode_remark(content: Content | None, metadata: JsonObject | None, limits: HandlerLimits) -> Remark:
    if content is None and metadata is None:
        return SILENCE
    header = b""
    if isinstance(content, Message):
        header = encode_header(
            "A message",
            limits,
            content.metadata,
            {"messageId": content.message_id},
            {"extensions": content.extensions, "referenceTaskIds": content.reference_task_ids},
        )
        content = content.parts
    message = b"" if content is None else encode_content(content, limits)[0]
    return Remark(message, header, b"" if metadata is None else encode_metadata(metadata, limits))
