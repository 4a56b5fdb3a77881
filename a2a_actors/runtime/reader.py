"""Reads a subscriber by pulling, for consumers that have a task of their own."""

import copy
from collections.abc import Iterator
from typing import final

import trio
from msgspec import Struct

from ..actors.actor import Promise
from ..actors.in_flight import SMALL
from ..actors.subscriber import Attach, Batch, Flow, Subscriber
from ..protocol import codec
from ..protocol.answer import AnswerReader
from ..protocol.errors import A2AError
from ..protocol.types import SETTLED, Event
from .handle import EventStream


@final
class BatchReader:
    """A sink that holds one batch at a time. Call `close` in the end."""

    __slots__ = ("_batch", "_error", "_has_ended", "_holds_room", "_subscriber", "_waiting")

    def __init__(self, subscriber: Subscriber) -> None:
        self._subscriber = subscriber
        self._batch: Batch | None = None
        self._error: A2AError | None = None
        self._has_ended = self._holds_room = False
        self._waiting: Promise[None] | None = None
        subscriber.tell(Attach(self))

    def write(self, batch: Batch) -> bool:
        self._batch = batch
        self._wake()
        return False

    def end(self, error: A2AError | None) -> None:
        self._has_ended, self._error = True, error
        self._wake()

    def _wake(self) -> None:
        if self._waiting is not None:
            self._waiting.tell(None)

    async def receive(self) -> Batch | None:
        """The next batch, or None at the end. Raises if the stream was cut. Cancelling it loses nothing."""
        if self._holds_room:
            self._holds_room = False
            self._subscriber.tell(Flow.DRAINED)
        if self._batch is None and not self._has_ended:
            self._waiting = Promise()
            await self._waiting.wait()
        else:
            await trio.lowlevel.checkpoint()
        batch, self._batch = self._batch, None
        if batch is None and self._error is not None:
            raise copy.copy(self._error)
        # A large batch counts as in flight until its reader comes back for more.
        self._holds_room = batch is not None and batch.size > SMALL
        if not (self._has_ended or self._holds_room):
            self._subscriber.tell(Flow.DRAINED)
        return batch

    def close(self) -> None:
        self._subscriber.tell(Flow.CLOSE)


class _Run(Struct, frozen=True):
    """An event, and the tokens that follow it. Those hold nothing mutable, so all readers share them."""

    first: bytes
    tokens: tuple[Event, ...] = ()
    text: str = ""  # of the tokens


def _runs(batch: Batch) -> tuple[_Run, ...]:
    if len(batch.events) == 1:
        return (_Run(batch.events[0]),)
    runs: list[tuple[bytes, list[Event]]] = []
    last_id = None
    for encoded in batch.events:
        event = None if b'"metadata"' in encoded else codec.decode(encoded, Event)
        update = event and event.artifact_update
        parts = update.artifact.parts if update else ()
        is_token = len(parts) == 1 and parts[0].text and parts[0].is_plain_text
        if event and update and is_token and update.append and update.artifact.artifact_id == last_id:
            event.set_text(parts[0].text or "")
            runs[-1][1].append(event)
        else:
            runs.append((encoded, []))
            last_id = update.artifact.artifact_id if update and is_token and update.append else None
    return tuple([_Run(first, tuple(tokens), "".join([t.text for t in tokens])) for first, tokens in runs])


@final
class LocalStream(EventStream):
    def __init__(self, reader: BatchReader) -> None:
        self._reader = reader
        self._batch = Batch(1, (), None)
        self._runs: Iterator[_Run] = iter(())
        self._tokens: Iterator[Event] = iter(())
        self._number = 0  # of the last event read
        self._answer = AnswerReader()

    @property
    def last_event_id(self) -> str | None:  # type: ignore[override]
        return str(self._number) if self._number else None

    @property
    def has_settled(self) -> bool:
        """Whether the last event that has come ends the turn."""
        if not self._batch.events:
            return False
        last = codec.decode(self._batch.events[-1], Event)
        return last.message is not None or (last.status is not None and last.status.state in SETTLED)

    async def __anext__(self) -> Event:
        for token in self._tokens:
            self._number += 1
            return token
        if (run := next(self._runs, None)) is None:
            if (batch := await self._reader.receive()) is None:
                raise StopAsyncIteration
            self._batch, self._runs, self._number = batch, iter(batch.rendered(_runs)), batch.first - 1
            run = next(self._runs)
        self._number += 1
        event = codec.decode(run.first, Event)
        self._answer.read(event)
        if run.tokens:
            self._answer.skip(run.text)
            self._tokens = iter(run.tokens)
        return event
