"""Adds events up to a task, and works out which events a snapshot stands for. No I/O.

Work per chunk is constant: text is joined only when the task is asked for.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, final

from msgspec import structs

from ...protocol.codec import encode
from ...protocol.errors import LimitExceeded
from ...protocol.types import (
    SETTLED,
    Artifact,
    Event,
    JsonObject,
    Message,
    Part,
    Task,
    TaskArtifactUpdateEvent,
    TaskStatus,
)

# Counted for each piece beside its content, so that a flood of empty ones meets the limit too.
_OVERHEAD = 64


@final
class _ArtifactBuilder:
    """One artifact. A `str` among its pieces is plain text that joins the plain text next to it.

    None keeps two parts of one chunk apart.
    """

    def __init__(self, first: Artifact) -> None:
        self.first = first
        self.pieces: list[str | Part | None] = []
        self.size = 0

    def parts(self) -> tuple[Part, ...]:
        parts: list[Part] = []
        for is_text, run in groupby(self.pieces, lambda piece: isinstance(piece, str)):
            pieces: list[Any] = list(run)
            parts += [Part(text="".join(pieces))] if is_text else filter(None, pieces)
        return tuple(parts)


@final
class TaskBuilder:
    def __init__(self, task: Task, max_task_bytes: int) -> None:
        self.status = task.status
        self._base = task
        self._history = list(task.history)
        self._metadata = dict(task.metadata or {})
        self._max_task_bytes = max_task_bytes
        self._artifacts: dict[str, _ArtifactBuilder] = {}
        self._size = 0
        for artifact in task.artifacts:
            # Some agents list each chunk as an artifact of its own, under the same id.
            self.add_chunk(artifact, append=True)

    def task(self) -> Task:
        artifacts = tuple(
            structs.replace(each.first, parts=each.parts()) for each in self._artifacts.values()
        )
        history, metadata = tuple(self._history), dict(self._metadata) or self._base.metadata
        return structs.replace(
            self._base, status=self.status, artifacts=artifacts, history=history, metadata=metadata
        )

    def add_chunk(self, chunk: Artifact, *, append: bool, is_last: bool = False) -> None:
        builder = self._artifacts.get(chunk.artifact_id)
        size, parts = _OVERHEAD, chunk.parts
        if builder is None or not append:
            self._size -= builder.size if builder else 0
            builder = self._artifacts[chunk.artifact_id] = _ArtifactBuilder(chunk)
            size += len(chunk.artifact_id) + len(chunk.name) + len(chunk.description)
        elif chunk.metadata:
            merged = {**(builder.first.metadata or {}), **chunk.metadata}
            builder.first = structs.replace(builder.first, metadata=merged)
        if chunk.metadata:
            size += len(encode(chunk.metadata))
        only = parts[0] if len(parts) == 1 else None
        if only and only.text is not None and not (only.metadata or only.media_type or only.filename):
            if only.text or not (append and is_last):  # An empty last chunk only marks the end.
                builder.pieces.append(only.text)
            size += len(only.text)
        else:
            for position, part in enumerate(parts):
                builder.pieces += [None] * bool(position) + [part.text if part.is_plain_text else part]
            size += len(encode(parts)) + _OVERHEAD * len(parts)
        builder.size += size
        self._count(size)

    def is_whole_again(self, chunk: Artifact) -> bool:
        """Whether a chunk holds exactly the text of the several chunks before it."""
        builder = self._artifacts.get(chunk.artifact_id)
        if builder is None or len(builder.pieces) < 2 or len(set(map(str, builder.pieces[:8]))) < 2:
            return False
        return builder.parts() == chunk.parts

    def set_status(self, status: TaskStatus, metadata: JsonObject | None) -> None:
        self.status = status
        if metadata:  # merged into the task's, as a2a-sdk does
            self._metadata |= metadata
            self._count(len(encode(metadata)))
        if status.message is not None and status.state in SETTLED:
            self._add_message(status.message)

    def _add_message(self, message: Message) -> None:
        if not self._history or self._history[-1].message_id != message.message_id:
            self._history.append(message)
            self._count(len(encode(message)))

    def count_note(self, message: Message) -> None:
        """For a message that is kept elsewhere."""
        self._count(len(encode(message)))

    def catch_up(self, snapshot: Task) -> list[Event]:
        """Merge a snapshot, except for its status, and return the chunks that were missing."""
        self._base, self._metadata = snapshot, dict(snapshot.metadata or self._metadata)
        self._history = list(snapshot.history or self._history)
        events = []
        for artifact, append in list(self._missing_chunks(snapshot)):
            self.add_chunk(artifact, append=append)
            update = TaskArtifactUpdateEvent(
                task_id=snapshot.id, context_id=snapshot.context_id, artifact=artifact, append=append
            )
            events.append(Event(artifact_update=update))
        return events

    def _missing_chunks(self, snapshot: Task) -> Iterator[tuple[Artifact, bool]]:
        for artifact in TaskBuilder(snapshot, self._max_task_bytes).task().artifacts:
            builder = self._artifacts.get(artifact.artifact_id)
            had = builder.parts() if builder else ()
            if builder and (rest := _suffix_after(had, artifact.parts)) is not None:
                if rest:
                    yield structs.replace(artifact, parts=rest), True
            # A store may lag behind its stream. Once the task has settled, though, the snapshot is right.
            elif not builder or snapshot.state in SETTLED or _suffix_after(artifact.parts, had) is None:
                yield artifact, False

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._max_task_bytes:
            raise LimitExceeded.of("The task's content", "max_task_bytes", self._max_task_bytes)


def _suffix_after(start: Sequence[Part], whole: Sequence[Part]) -> tuple[Part, ...] | None:
    """What follows `start` in `whole`, however each has cut its text into parts. None if it is no prefix."""
    rest = deque(whole)
    used = 0  # of the text of rest[0]
    for part in start:
        if part.text is None:
            while rest and rest[0].text == "":
                rest.popleft()
            if used or not rest or rest.popleft() != part:
                return None
            continue
        matched = 0
        while matched < len(part.text):
            if not rest or (text := rest[0].text) is None:
                return None
            length = min(len(text) - used, len(part.text) - matched)
            if not text.startswith(part.text[matched : matched + length], used):
                return None
            matched, used = matched + length, used + length
            if used == len(text):
                rest.popleft()
                used = 0
    if used:
        rest[0] = structs.replace(rest[0], text=(rest[0].text or "")[used:])
    return tuple(rest) if any(part.text != "" for part in rest) else ()
