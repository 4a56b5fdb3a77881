"""Reads a subscriber by pulling, for consumers that have a task of their own."""

import copy
from typing import final

import trio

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


@final
class LocalStream(EventStream):
    def __init__(self, reader: BatchReader) -> None:
        self._reader = reader
        self._batch = Batch(1, (), None)
        self._read = 0
        self._answer = AnswerReader()

    @property
    def has_settled(self) -> bool:
        """Whether the last event that has come ends the turn."""
        if not self._batch.events:
            return False
        last = codec.decode(self._batch.events[-1], Event)
        return last.message is not None or (last.status is not None and last.status.state in SETTLED)

    async def __anext__(self) -> Event:
        if self._read == len(self._batch.events):
            batch = await self._reader.receive()
            if batch is None:
                raise StopAsyncIteration
            self._batch, self._read = batch, 0
        self.last_event_id = str(self._batch.first + self._read)
        self._read += 1
        event = codec.decode(self._batch.events[self._read - 1], Event)
        self._answer.read(event)
        return event
