"""Follows a task over as many streams and polls as it takes.

A message is sent again only where that cannot run it twice, and never once its task is known. From then on
every break leads to a subscription or a poll, until the task ends or has been out of reach for too long.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self, final

import trio
from msgspec import structs

from ...protocol.errors import (
    A2AError,
    InternalError,
    InvalidAgentResponse,
    LimitExceeded,
    TaskNotFound,
    Unavailable,
)
from ...protocol.requests import GetTaskRequest, Operation, SubscribeToTaskRequest
from ...protocol.types import Event, Task, TaskState, TaskStatus
from ...runtime.handle import EventStream, Outgoing, Sighting
from ..errors import ConnectionFailed, FellBehind, TimedOut
from ..retry import Caller, Exchange, jittered, pause_asked_for, with_retries
from .dedupe import Tracker

_NO_TASK = Task(id="", status=TaskStatus(state=TaskState.UNSPECIFIED))
_FIRST_PAUSE = 0.05
# How long a cancelled send still listens for its task's id, without which the task could not be cancelled.
_GRACE_FOR_ID = 2
# How long to wait for a stream to close after its last event, so that its connection can be used again.
_GRACE_FOR_CLOSE = 0.1
_PASSING = (ConnectionFailed, Unavailable, InternalError)


@final
class RemoteStream(EventStream):
    """Enter it with `async with`. Cancelling a wait for the next event loses nothing."""

    def __init__(
        self,
        caller: Caller,
        sighting: Sighting,
        begin: Callable[["RemoteStream"], Awaitable[None]],
        *,
        can_stream: bool,
        can_subscribe: bool,
        until_settled: bool,
    ) -> None:
        self._caller = caller
        self._limits = caller.limits
        self._begin = begin
        self._can_stream = can_stream
        self._tracker = Tracker(sighting, caller.limits.max_task_bytes, until_settled=until_settled)
        self._tracker.can_join = can_subscribe
        self._ready = self._tracker.ready
        self._exchange: Exchange | None = None
        self._has_heard = False  # on this exchange
        self._must_poll = False
        self._pause = 0.0
        self._next_try = 0.0
        self._lost_at: float | None = None
        self._failure: Exception | None = None

    @property
    def task_id(self) -> str:
        """Empty until the agent has named the task."""
        return self._tracker.sighting.task_id

    @property
    def has_task(self) -> bool:
        return self._tracker.assembly is not None

    @property
    def task(self) -> Task:
        """What the events add up to, with those that have come and are not read yet."""
        assert self._tracker.assembly is not None, "Enter the stream first."
        return self._tracker.assembly.task()

    async def __aenter__(self) -> Self:
        try:
            await self._begin(self)
            while not self.has_task:
                await self._advance()
        except BaseException:
            self._hang_up()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._hang_up()
        self._failure = trio.ClosedResourceError("The stream was read after its block had ended.")

    async def __anext__(self) -> Event:
        while not self._ready:
            if self._tracker.has_ended:
                await self._let_close()
                raise StopAsyncIteration
            await self._advance()
        self.last_event_id, event = self._ready.popleft()
        return event

    async def result(self) -> Task:
        """Skip to the end, and return the task."""
        while not self._tracker.has_ended:
            self._ready.clear()
            await self._advance()
        self._ready.clear()
        await self._let_close()
        return self.task

    # Three ways to begin

    async def begin_sending(self, sending: Outgoing, *, runs_once: bool, shows_events: bool) -> None:
        tracker, request = self._tracker, sending.request
        operation = Operation.STREAM
        if request.configuration.return_immediately or not self._can_stream:
            operation = Operation.SEND
            configuration = structs.replace(request.configuration, return_immediately=True)
            request = structs.replace(request, configuration=configuration)
        if not request.message.task_id:
            tracker.before = _NO_TASK if shows_events else None
        elif shows_events or not runs_once:
            tracker.before = await self._get(request.message.task_id, history_length=0)
            # An agent that honours keys names the task only after it has taken the message.
            if tracker.before.state.is_parked and not runs_once:
                tracker.answered = tracker.before.status
        headers = [("idempotency-key", sending.idempotency_key)] if sending.idempotency_key else []
        is_in_doubt = False

        async def attempt() -> None:
            nonlocal is_in_doubt
            try:
                await self._open(operation, request, headers, sending.extensions)
            except Unavailable as error:
                if not (task_id := error.metadata.get("taskId")):
                    raise
                tracker.sighting.task_id = task_id  # it was accepted
                self._plan_return(pause_asked_for(error))
            except ConnectionFailed as error:
                is_in_doubt = is_in_doubt or error.may_have_run
                raise

        try:
            await with_retries(attempt, self._limits, is_repeatable=runs_once)
        except trio.Cancelled:
            if is_in_doubt and not self.task_id:
                # The lost attempt may have started a task, and only sending its key again tells which.
                with trio.move_on_after(_GRACE_FOR_ID, shield=True), suppress(A2AError):
                    await attempt()
            raise
        except (ConnectionFailed, Unavailable) as error:
            if runs_once:
                error.metadata["idempotencyKey"] = sending.idempotency_key
            if is_in_doubt:
                error.args = (f"{error} The agent may have got the message.",)
                if isinstance(error, ConnectionFailed):
                    error.may_have_run = True  # whatever became of the last attempt
            raise

    async def begin_subscribing(self, last_event_id: str | None) -> None:
        self._tracker.position = last_event_id
        await with_retries(lambda: self._open(*self._way_back()), self._limits, is_repeatable=True)

    async def begin_waiting(self) -> None:
        try:
            await self.begin_subscribing(None)
        except A2AError as error:
            if (isinstance(error, ConnectionFailed) and not error.may_have_run) or self._will_poll:
                raise
            self._tracker.take_poll(await self._get(self.task_id))  # a finished task has no stream

    async def _get(self, task_id: str, history_length: int | None = None) -> Task:
        request = GetTaskRequest(id=task_id, history_length=history_length)
        task: Task = await self._caller.call(Operation.GET, request)
        return task

    async def _open(self, operation: Operation, *arguments: Any) -> None:
        """Make a request, and read until the task is known."""
        self._hang_up()
        self._exchange, self._has_heard = await self._caller.start(operation, *arguments), False
        try:
            await self._read_opening()
        except trio.Cancelled:
            if operation in (Operation.SEND, Operation.STREAM):
                with trio.move_on_after(_GRACE_FOR_ID, shield=True), suppress(A2AError):
                    await self._read_opening()
            raise
        except A2AError:
            self._hang_up()
            raise

    async def _read_opening(self) -> None:
        while not self.has_task:
            if self._exchange is None:
                raise ConnectionFailed("The agent closed the stream before its first event.")
            await self._read(self._exchange)

    # Going on

    async def _advance(self) -> None:
        if self._failure is not None:
            raise self._failure
        will_poll = self._will_poll or self._tracker.unconfirmed is not None
        is_polling = not self._exchange.operation.streams if self._exchange else will_poll
        try:
            if self._exchange is not None:
                await self._read(self._exchange)
                return
            await trio.sleep_until(self._next_try)
            if self._tracker.unconfirmed is not None:
                await self._confirm()
            else:
                self._has_heard = False
                self._exchange = await self._caller.start(*self._way_back())
                self._must_poll = False
        except A2AError as error:
            self._hang_up()
            if not self._survives(error, is_polling):
                error.metadata |= {"taskId": self.task_id, "contextId": self._tracker.sighting.context_id}
                self._failure = error  # raised once the events before it are read

    async def _read(self, exchange: Exchange) -> None:
        items, tracker = await exchange.receive(), self._tracker
        if items is None:
            self._on_clean_end(exchange.operation)
        elif items:
            self._has_heard, self._lost_at = True, None
            if exchange.operation.streams:
                if tracker.take(items) or tracker.has_ended:
                    return
            elif isinstance(response := items[0][1], Task):
                tracker.take_poll(response)
            else:
                tracker.take([(None, Event(task=response.task, message=response.message))])
            self._hang_up()
            self._plan_return()

    def _on_clean_end(self, operation: Operation) -> None:
        self._hang_up()
        tracker = self._tracker
        question = tracker.answered
        if question is not None and not (question.message or question.timestamp):
            tracker.answered = None  # nothing would tell it from the next question
        if self._has_heard and tracker.assembly and tracker.assembly.status.state.is_parked:
            tracker.has_ended = True  # the agent has given up waiting for the next turn
        self._must_poll = operation.streams and not self._has_heard
        self._plan_return()

    def _survives(self, error: A2AError, was_polling: bool) -> bool:
        if isinstance(error, LimitExceeded | InvalidAgentResponse):
            return False
        if isinstance(error, FellBehind):
            return True
        if not isinstance(error, _PASSING):
            # Whatever the reason for refusing a stream, such as a finished task, a poll will tell.
            self._must_poll = True
            return not was_polling
        now, asked = trio.current_time(), pause_asked_for(error)
        self._lost_at = now if self._lost_at is None else self._lost_at
        # A proxy may hold streams back, or an agent fail at them, while plain calls work. So a poll gets its
        # chance, even if waiting on a silent stream has used up the time.
        self._must_poll = (
            not was_polling and not self._has_heard and isinstance(error, TimedOut | InternalError)
        )
        if not self._must_poll and now + asked - self._lost_at >= self._limits.reconnect_timeout:
            limit = f"reconnect_timeout={self._limits.reconnect_timeout:g} s"
            error.args = (f"{error} The task could not be followed within {limit}; it may be going on.",)
            return False
        self._plan_return(asked)
        return True

    def _plan_return(self, at_least: float = 0) -> None:
        """Soon after a stream that brought news. Otherwise ever later, up to `poll_interval`."""
        if self._tracker.has_news and not self._will_poll:
            self._pause = 0
        self._tracker.has_news = False
        self._pause = min(self._pause * 2 or _FIRST_PAUSE, self._limits.poll_interval)
        self._next_try = trio.current_time() + at_least + jittered(self._pause)

    @property
    def _will_poll(self) -> bool:
        return self._must_poll or not self._tracker.can_join

    def _way_back(self) -> tuple[Operation, Any, list[tuple[str, str]]]:
        if self._will_poll:
            return Operation.GET, GetTaskRequest(id=self.task_id), []
        position = self._tracker.join()
        headers = [("last-event-id", position)] if position else []
        return Operation.SUBSCRIBE, SubscribeToTaskRequest(id=self.task_id), headers

    async def _confirm(self) -> None:
        snapshot = None
        # A streamed answer may be larger than any one reply, and an agent need not keep a finished task.
        with suppress(LimitExceeded, TaskNotFound):
            snapshot = await self._get(self.task_id)
        self._tracker.confirm(snapshot)

    async def _let_close(self) -> None:
        if self._exchange is not None:
            with trio.move_on_after(_GRACE_FOR_CLOSE), suppress(A2AError):
                while await self._exchange.receive() is not None:
                    pass
            self._hang_up()

    def _hang_up(self) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            exchange.close()
