"""Makes one sequence of events out of whatever streams and polls bring of a task. No I/O.

The sequence opens with the Task (or is one bare Message), holds each piece of text once, and ends only on a
state that the agent has reported.
"""

from collections import deque
from typing import final

from msgspec import structs

from ...net.errors import invalid_response
from ...protocol.types import (
    FINISHED,
    SETTLED,
    Event,
    Message,
    Task,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)
from ...runtime.handle import TaskRef
from ..transports.base import Result
from .fold import TaskBuilder

_SUBMITTED = TaskStatus(state=TaskState.SUBMITTED)
_WORKING = TaskStatus(state=TaskState.WORKING)
_LONGEST_EVENT_ID = 1024


@final
class Deduplicator:
    def __init__(self, task_ref: TaskRef, max_task_bytes: int, *, until_settled: bool) -> None:
        self.task_ref = task_ref
        self.ready: deque[tuple[str | None, Event]] = deque()
        self.position: str | None = None  # the id of the last event taken
        self.builder: TaskBuilder | None = None
        self.has_ended = False
        self.has_progressed = False
        self.can_subscribe = True  # False once a subscription has opened without a snapshot
        # The task before our message. What the first snapshot has beyond it is emitted as chunks.
        self.before: Task | None = None
        # The question being answered. Other servers go on showing it until the next turn reports.
        self.answered: TaskStatus | None = None
        # The last event, held back until a snapshot has confirmed the output before it.
        self.unconfirmed: Result | None = None
        self._max_task_bytes = max_task_bytes
        self._last_states = SETTLED if until_settled else FINISHED
        self._expects_snapshot = False
        self._may_have_gaps = False

    def begin_subscription(self) -> str | None:
        """A subscription is about to open. Returns its Last-Event-ID."""
        position = self.position or ""
        if not (0 < len(position) <= _LONGEST_EVENT_ID and position.isascii() and position.isprintable()):
            self.position = None
        self._expects_snapshot = True
        return self.position

    def take(self, results: list[Result]) -> bool:
        """Returns whether the stream that they came from is worth reading on."""
        for result in results:
            event_id, event = result
            opens_subscription, self._expects_snapshot = self._expects_snapshot, False
            if opens_subscription and event.task is None:
                self.can_subscribe = False  # Without a snapshot, missed events cannot be recovered.
                return False
            if (chunk := event.artifact_update) is not None:
                builder = self._builder_for(chunk.task_id, chunk.context_id)
                builder.add_chunk(chunk.artifact, append=chunk.append, is_last=chunk.last_chunk)
                self._emit(result)
            elif (update := event.status_update) is not None:
                self._builder_for(update.task_id, update.context_id)
                self.answered = None
                if self._may_have_gaps and update.status.state in self._last_states:
                    self.unconfirmed = result
                    return False
                self._emit_status(result)
            elif event.task is not None:
                if not self._take_snapshot(event_id, event.task, opens_subscription):
                    return False
            elif event.message is not None:
                self._take_message(result, event.message)
            if self.has_ended:
                return False
        return True

    def take_poll(self, task: Task) -> None:
        self._expects_snapshot = False
        self.take([(None, Event(task=task))])

    def confirm(self, snapshot: Task | None) -> None:
        assert self.unconfirmed is not None and self.builder is not None
        last, self.unconfirmed = self.unconfirmed, None
        if snapshot is not None and snapshot.state is last[1].status.state:
            self.ready += [(None, event) for event in self.builder.catch_up(snapshot)]
        self._emit_status(last)

    def _take_snapshot(self, event_id: str | None, task: Task, opens_subscription: bool) -> bool:
        if self.answered is not None and _is_same_question(task.status, self.answered):
            task = structs.replace(task, status=_SUBMITTED)
        else:
            self.answered = None
        asked_for = self.position
        if opens_subscription and (event_id is None or asked_for not in (None, event_id)):
            # Only with numbered events is it certain that the stream goes on where its snapshot ends.
            self._may_have_gaps = True
        if self.builder is None:
            self._open(event_id, task)
            return True
        self._builder_for(task.id, task.context_id)
        chunks = self.builder.catch_up(task)
        self._emit_changes(event_id, task, chunks)
        if opens_subscription and chunks and asked_for not in (None, event_id):
            self.position = None  # The agent may replay what this snapshot holds, so subscribe afresh.
            return False
        return True

    def _open(self, event_id: str | None, task: Task) -> None:
        if not task.id:
            raise invalid_response("The agent sent a task without an id.")
        self._check_id(task.id)
        self.task_ref.task_id, self.task_ref.context_id = task.id, task.context_id
        if self.before is not None and task.artifacts != self.before.artifacts:
            status = _WORKING if task.state in SETTLED else task.status
            opening = structs.replace(task, status=status, artifacts=self.before.artifacts)
            self.builder = TaskBuilder(opening, self._max_task_bytes)
            self._emit((None, Event(task=opening)))
            self._emit_changes(event_id, task, self.builder.catch_up(task))
        else:
            self.builder = TaskBuilder(task, self._max_task_bytes)
            self._emit((event_id, Event(task=task)))
            self.has_ended = task.state in self._last_states

    def _emit_changes(self, event_id: str | None, task: Task, chunks: list[Event]) -> None:
        assert self.builder is not None
        for chunk in chunks:
            self._emit((None, chunk))
        if task.status != self.builder.status:
            update = TaskStatusUpdateEvent(
                task_id=task.id, context_id=task.context_id, status=task.status, metadata=task.metadata
            )
            self._emit_status((event_id, Event(status_update=update)))
        elif chunks:
            self.ready[-1] = event_id, chunks[-1]
        self.position = event_id

    def _take_message(self, result: Result, message: Message) -> None:
        if self.builder is None:
            status = TaskStatus(state=TaskState.COMPLETED, message=message)
            task = Task(id=message.task_id, context_id=message.context_id, status=status)
            self.builder = TaskBuilder(task, self._max_task_bytes)
            self.has_ended = True
        else:
            self.builder.add_message(message)
        self._emit(result)

    def _builder_for(self, task_id: str, context_id: str) -> TaskBuilder:
        if self.builder is None:  # the agent left out the Task that a stream opens with
            artifacts = self.before.artifacts if self.before else ()
            self._open(None, Task(id=task_id, context_id=context_id, status=_SUBMITTED, artifacts=artifacts))
            assert self.builder is not None
        elif task_id != self.task_ref.task_id:
            self._check_id(task_id)
        return self.builder

    def _check_id(self, task_id: str) -> None:
        if task_id and self.task_ref.task_id not in ("", task_id):
            raise invalid_response("The agent sent an event of another task.", task_id)

    def _emit_status(self, result: Result) -> None:
        update = result[1].status_update
        assert self.builder is not None and update is not None
        self.builder.set_status(update.status, update.metadata)
        self.has_ended = update.status.state in self._last_states
        self._emit(result)

    def _emit(self, result: Result) -> None:
        self.ready.append(result)
        self.position = result[0]
        self.has_progressed = True


def _is_same_question(status: TaskStatus, question: TaskStatus) -> bool:
    same_message = status.message is None or status.message == question.message
    return status.state is question.state and status.timestamp == question.timestamp and same_message
