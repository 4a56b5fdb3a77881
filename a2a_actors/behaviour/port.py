"""What a `Turn` needs from the runtime that runs it."""

from collections.abc import Sized
from typing import Protocol

import trio

from ..limits import HandlerLimits
from ..protocol.conversation import Conversation
from ..protocol.errors import LimitExceeded, TurnEnded
from ..protocol.ids import Scope
from ..protocol.log import ChunkEntry, TaskLog
from ..protocol.types import Message
from .continuation import Note
from .remark import Remark

# What an event counts for, beside its bytes, in how far a behaviour has run ahead.
EVENT_WEIGHT = 1000


class TurnPort(Protocol):
    """Writing never blocks. It returns False when the writer should `await pause()` before it goes on."""

    limits: HandlerLimits
    message: Message
    note: Note
    scope: Scope

    @property
    def nursery(self) -> trio.Nursery: ...

    def write_status(self, remark: Remark) -> bool: ...

    def write_chunk(self, chunk: ChunkEntry) -> bool: ...

    def close_artifact(self, artifact_id: bytes) -> None: ...

    async def pause(self) -> None:
        """Let other tasks run and the store catch up. Raises if the turn has ended."""

    def task_log(self) -> TaskLog: ...

    async def conversation(self, last: int) -> Conversation: ...


class TurnSource(TurnPort, Protocol):
    """The runtime's own port, on trio, with what is needed to relay it to another thread."""

    has_ended: bool
    room: int  # bytes that the task may still grow by
    artifact_ids: set[bytes]

    @property
    def blocked_turns(self) -> Sized:
        """The turns that are waiting for this one."""


def check_artifact_count(known: set[bytes], first_chunk: ChunkEntry, limits: HandlerLimits) -> None:
    if len(known) >= limits.max_artifacts_per_task and first_chunk.artifact_id not in known:
        raise LimitExceeded.of("One more artifact", "max_artifacts_per_task", limits.max_artifacts_per_task)


def task_is_full(limits: HandlerLimits) -> LimitExceeded:
    return LimitExceeded.of("The task's content", "max_task_size", limits.max_task_size)


def turn_has_ended(task_id: str) -> TurnEnded:
    return TurnEnded(
        f"This turn of task {task_id} has ended, so its output was refused. "
        "Finish writing before the behaviour returns, or use turn.nursery."
    )
