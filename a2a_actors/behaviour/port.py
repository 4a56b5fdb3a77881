"""What a `Turn` needs from the runtime that runs it."""

from typing import Protocol

import trio

from ..limits import HandlerLimits
from ..protocol.conversation import Conversation
from ..protocol.ids import Scope
from ..protocol.log import ChunkEntry, TaskLog
from ..protocol.types import Message
from .note import Note


class TurnPort(Protocol):
    """Writing never blocks. It returns False when the writer should `await pause()` before it goes on."""

    limits: HandlerLimits
    message: Message
    note: Note
    scope: Scope
    nursery: trio.Nursery

    def write_status(self, message: bytes) -> bool: ...

    def write_chunk(self, chunk: ChunkEntry) -> bool: ...

    def close_artifact(self, artifact_id: bytes) -> None: ...

    async def pause(self) -> None:
        """Let other tasks run and the store catch up. Raises if the turn has ended."""

    def task_log(self) -> TaskLog: ...

    async def conversation(self, last: int) -> Conversation: ...
