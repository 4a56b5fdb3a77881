"""A context's tasks, read as a chat."""

from collections.abc import Iterator
from typing import Any, NamedTuple, final

from msgspec import Struct

from .log import (
    ChunkEntry,
    Entry,
    StatusEntry,
    TaskLog,
    as_part_objects,
    encode_agent_message,
    encode_message,
    encode_parts,
)
from .types import SETTLED, Message, Role, TaskState

# The status message of these is not something that the agent said to its caller.
_SILENT = frozenset({TaskState.FAILED, TaskState.CANCELED})


@final
class Conversation(Struct, frozen=True):
    """Messages, oldest first. All that the agent wrote in one turn is one message."""

    messages: tuple[Message, ...]
    incomplete: bool = False  # more was asked for, and the store has deleted older tasks

    def __iter__(self) -> Iterator[Message]:
        return iter(self.messages)

    def __len__(self) -> int:
        return len(self.messages)

    def as_chat(self) -> list[Any]:
        """The texts as chat models take them: `{"role": "user" | "assistant", "content": ...}`."""
        return [
            {"role": "assistant" if message.role is Role.AGENT else "user", "content": message.text}
            for message in self.messages
            if message.text
        ]


class Exchange(NamedTuple):
    """One turn. Exchanges sort by when their message came."""

    at: int
    messages: tuple[bytes, ...]


def exchanges(log: TaskLog, *, with_last: bool) -> list[Exchange]:
    """The task's turns. Leave out the last while it has not ended."""
    turns: list[tuple[StatusEntry, list[Entry]]] = []
    for entry in log.entries:
        if isinstance(entry, StatusEntry) and entry.received:
            turns.append((entry, []))
        else:
            turns[-1][1].append(entry)
    return [
        Exchange(opening.at, (encode_message(log, opening), *_answer(log, opening.at, output)))
        for opening, output in (turns if with_last else turns[:-1])
    ]


def _answer(log: TaskLog, at: int, output: list[Entry]) -> tuple[bytes, ...]:
    artifacts: dict[bytes, list[ChunkEntry]] = {}
    said: list[bytes] = []
    for entry in output:
        if isinstance(entry, ChunkEntry):
            if not entry.append:
                artifacts.pop(entry.artifact_id, None)
            artifacts.setdefault(entry.artifact_id, []).append(entry)
        elif entry.message and entry.state in SETTLED and entry.state not in _SILENT:
            said.append(as_part_objects(entry.message))
    parts = b",".join(filter(None, [*map(encode_parts, artifacts.values()), *said]))
    return (encode_agent_message(log, at, parts),) if parts else ()
