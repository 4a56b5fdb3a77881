"""A turn's port for a behaviour in another thread, be it on asyncio or blocking.

Output is checked and encoded where it is written and then posted to trio, in order, with no answer. The
writer keeps its own count of what the task has room for, so a limit is raised at the write that passes it.
It makes a round trip only once per window, and that is where a slow store holds it back.
"""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, cast, final

import trio

from ...portal import TrioPortal
from ...protocol.conversation import Conversation
from ...protocol.errors import LimitExceeded
from ...protocol.log import ChunkEntry, TaskLog, size_of
from ..port import EVENT_WEIGHT, TurnSource, check_artifact_count, task_is_full, turn_has_ended
from ..remark import Remark

# Runs a function of the behaviour's kind with these arguments, from trio.
Runner: TypeAlias = Callable[..., Awaitable[object]]

_WINDOW = 256 * 1024


@final
class Relay:
    """Made on trio, and from then on used by the behaviour."""

    def __init__(self, source: TurnSource, trio_portal: TrioPortal, run_child: Runner) -> None:
        self.limits = source.limits
        self.message = source.message
        self.note = source.note
        self.scope = source.scope
        self.source = source
        self.trio_portal = trio_portal
        self._run_child = run_child
        self._room = source.room
        self._artifact_ids = set(source.artifact_ids)
        self._unconfirmed = 0

    @property
    def nursery(self) -> trio.Nursery:
        return cast(trio.Nursery, Children(self))

    def write_status(self, remark: Remark) -> bool:
        return self._write(self.source.write_status, remark, remark.size)

    def write_chunk(self, chunk: ChunkEntry) -> bool:
        if not chunk.append:
            check_artifact_count(self._artifact_ids, chunk, self.limits)
        may_go_on = self._write(self.source.write_chunk, chunk, size_of(chunk))
        self._artifact_ids.add(chunk.artifact_id)
        return may_go_on

    def close_artifact(self, artifact_id: bytes) -> None:
        self.trio_portal.post(self.source.close_artifact, artifact_id)

    async def pause(self) -> None:
        self._unconfirmed = 0
        await self.trio_portal.run(self.source.pause)

    def pause_blocking(self) -> None:
        self._unconfirmed = 0
        self.trio_portal.run_blocking(self.source.pause)

    def task_log(self) -> TaskLog:
        return self.source.task_log()  # one atomic copy of a list of frozen entries

    async def conversation(self, last: int) -> Conversation:
        return await self.trio_portal.run(self.source.conversation, last)

    def start_child(self, function: Callable[..., object], args: tuple[object, ...]) -> None:
        if self.source.has_ended:
            raise turn_has_ended(self.message.task_id)
        self.trio_portal.post(contextvars.copy_context().run, self._spawn, self._run_child, function, *args)

    def _write(self, write: Callable[[Any], bool], output: object, size: int) -> bool:
        if self.source.has_ended:
            return False
        if size > self._room and size:
            raise task_is_full(self.limits)
        self._room -= size
        self._unconfirmed += size + EVENT_WEIGHT
        self.trio_portal.post(self._deliver, write, output)
        return self._unconfirmed < _WINDOW

    # On trio.

    def _deliver(self, write: Callable[[Any], bool], output: object) -> None:
        try:
            write(output)
        except LimitExceeded as error:  # two threads of one turn raced for the last of the room
            self._spawn(_raise, error)

    def _spawn(self, function: Runner, *args: object) -> None:
        if not self.source.has_ended:
            self.source.nursery.start_soon(function, *args)


@final
class Children:
    """`turn.nursery` away from trio. Children are of their parent's kind: asyncio tasks, or threads."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    def start_soon(self, function: Callable[..., object], *args: object) -> None:
        self._relay.start_child(function, args)


async def _raise(error: Exception) -> None:
    raise error
