"""Makes one sequence of events out of whatever streams and polls bring of a task. No I/O.

The sequence opens with the Task (or is one bare Message), holds each piece of text once, and ends only on a
state that the agent has reported.
"""

from collections import deque
from typing import final

from msgspec import structs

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
from ...runtime.handle import Sighting
from ..errors import invalid_response
from ..transports.base import Item
from .fold import Assembly

_SUBMITTED = TaskStatus(state=TaskState.SUBMITTED)
_WORKING = TaskStatus(state=TaskState.WORKING)
_LONGEST_EVENT_ID = 1024


@final
class Tracker:
    def __init__(self, sighting: Sighting, max_task_bytes: int, *, until_settled: bool) -> None:
        self.sighting = sighting
        self.ready: deque[tuple[str | None, Event]] = deque()
        self.position: str | None = None  # the id of the last event taken
        self.assembly: Assembly | None = None
        self.has_ended = False
        self.has_news = False
        self.can_join = True  # until a subscription opens with no snapshot
        # The task before our message. What the first snapshot has beyond it is shown as chunks.
        self.before: Task | None = None
        # The question being answered. Other servers go on showing it until the next turn reports.
        self.answered: TaskStatus | None = None
        # The last event, held back until a snapshot has confirmed the output before it.
        self.unconfirmed: Item | None = None
        self._max_task_bytes = max_task_bytes
        self._last_states = SETTLED if until_settled else FINISHED
        self._is_joining = False
        self._may_have_gaps = False

    def join(self) -> str | None:
        """A subscription is about to open. Returns its Last-Event-ID."""
        position = self.position or ""
        if not (0 < len(position) <= _LONGEST_EVENT_ID and position.isascii() and position.isprintable()):
            self.position = None
        self._is_joining = True
        return self.position

    def take(self, items: list[Item]) -> bool:
        """Returns whether the stream that they came from is worth reading on."""
        for item in items:
            event_id, event = item
            is_joining, self._is_joining = self._is_joining, False
            if is_joining and event.task is None:
                self.can_join = False  # nothing tells what came between the last event and this one
                return False
            if (chunk := event.artifact_update) is not None:
                assembly = self._assembly_of(chunk.task_id, chunk.context_id)
                assembly.add_chunk(chunk.artifact, append=chunk.append, is_last=chunk.last_chunk)
                self._show(item)
            elif (update := event.status_update) is not None:
                self._assembly_of(update.task_id, update.context_id)
                self.answered = None
                if self._may_have_gaps and update.status.state in self._last_states:
                    self.unconfirmed = item
                    return False
                self._show_status(item)
            elif event.task is not None:
                if not self._take_snapshot(event_id, event.task, is_joining):
                    return False
            elif event.message is not None:
                self._take_message(item, event.message)
            if self.has_ended:
                return False
        return True

    def take_poll(self, task: Task) -> None:
        self._is_joining = False
        self.take([(None, Event(task=task))])

    def confirm(self, snapshot: Task | None) -> None:
        assert self.unconfirmed is not None and self.assembly is not None
        last, self.unconfirmed = self.unconfirmed, None
        if snapshot is not None and snapshot.state is last[1].status.state:
            self.ready += [(None, event) for event in self.assembly.catch_up(snapshot)]
        self._show_status(last)

    def _take_snapshot(self, event_id: str | None, task: Task, is_joining: bool) -> bool:
        if self.answered is not None and _is_same_question(task.status, self.answered):
            task = structs.replace(task, status=_SUBMITTED)
        else:
            self.answered = None
        asked_for = self.position
        if is_joining and (event_id is None or asked_for not in (None, event_id)):
            # Only with numbered events is it certain that the stream goes on where its snapshot ends.
            self._may_have_gaps = True
        if self.assembly is None:
            self._open(event_id, task)
            return True
        self._assembly_of(task.id, task.context_id)
        chunks = self.assembly.catch_up(task)
        self._show_news(event_id, task, chunks)
        if is_joining and chunks and asked_for not in (None, event_id):
            self.position = None  # a replay of what this snapshot already holds may follow, so join afresh
            return False
        return True

    def _open(self, event_id: str | None, task: Task) -> None:
        if not task.id:
            raise invalid_response("The agent sent a task without an id.")
        self._check_id(task.id)
        self.sighting.task_id, self.sighting.context_id = task.id, task.context_id
        if self.before is not None and task.artifacts != self.before.artifacts:
            status = _WORKING if task.state in SETTLED else task.status
            opening = structs.replace(task, status=status, artifacts=self.before.artifacts)
            self.assembly = Assembly(opening, self._max_task_bytes)
            self._show((None, Event(task=opening)))
            self._show_news(event_id, task, self.assembly.catch_up(task))
        else:
            self.assembly = Assembly(task, self._max_task_bytes)
            self._show((event_id, Event(task=task)))
            self.has_ended = task.state in self._last_states

    def _show_news(self, event_id: str | None, task: Task, chunks: list[Event]) -> None:
        assert self.assembly is not None
        for chunk in chunks:
            self._show((None, chunk))
        if task.status != self.assembly.status:
            update = TaskStatusUpdateEvent(
                task_id=task.id, context_id=task.context_id, status=task.status, metadata=task.metadata
            )
            self._show_status((event_id, Event(status_update=update)))
        elif chunks:
            self.ready[-1] = event_id, chunks[-1]
        self.position = event_id

    def _take_message(self, item: Item, message: Message) -> None:
        if self.assembly is None:
            status = TaskStatus(state=TaskState.COMPLETED, message=message)
            task = Task(id=message.task_id, context_id=message.context_id, status=status)
            self.assembly = Assembly(task, self._max_task_bytes)
            self.has_ended = True
        else:
            self.assembly.add_message(message)
        self._show(item)

    def _assembly_of(self, task_id: str, context_id: str) -> Assembly:
        if self.assembly is None:  # the agent left out the Task that a stream opens with
            artifacts = self.before.artifacts if self.before else ()
            self._open(None, Task(id=task_id, context_id=context_id, status=_SUBMITTED, artifacts=artifacts))
            assert self.assembly is not None
        elif task_id != self.sighting.task_id:
            self._check_id(task_id)
        return self.assembly

    def _check_id(self, task_id: str) -> None:
        if task_id and self.sighting.task_id not in ("", task_id):
            raise invalid_response("The agent sent an event of another task.", task_id)

    def _show_status(self, item: Item) -> None:
        update = item[1].status_update
        assert self.assembly is not None and update is not None
        self.assembly.set_status(update.status, update.metadata)
        self.has_ended = update.status.state in self._last_states
        self._show(item)

    def _show(self, item: Item) -> None:
        self.ready.append(item)
        self.position = item[0]
        self.has_news = True


def _is_same_question(status: TaskStatus, question: TaskStatus) -> bool:
    same_message = status.message is None or status.message == question.message
    return status.state is question.state and status.timestamp == question.timestamp and same_message
