"""An a2a-sdk executor as an asyncio behaviour.

The events that it enqueues become the turn's output at once. A state that settles the task becomes the turn's
outcome when `execute` returns, which it has `executor_drain_timeout` to do.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, final

from a2a import types as sdk
from a2a.server.agent_execution import AgentExecutor
from a2a.server.events import EventQueue
from a2a.utils import errors as sdk_errors

from ..behaviour.artifact import ArtifactWriter
from ..behaviour.outcomes import Ask, Done, Fail, NeedAuth, Outcome, Pause, Reject, Reply
from ..behaviour.turn import Turn
from ..protocol.errors import BehaviourError, TurnEnded
from ..protocol.lifecycle import Trigger
from .sdk_metadata import Losses, carried, carried_of, content_carrying
from .sdk_types import as_json, parts_of, request_context, send_request, task_so_far

logger = logging.getLogger("a2a_actors")


@final
class _Canceled(Outcome):
    trigger = Trigger.CANCEL


_OUTCOMES: Mapping[int, type[Outcome]] = MappingProxyType(
    {
        sdk.TaskState.TASK_STATE_COMPLETED: Done,
        sdk.TaskState.TASK_STATE_FAILED: Fail,
        sdk.TaskState.TASK_STATE_REJECTED: Reject,
        sdk.TaskState.TASK_STATE_CANCELED: _Canceled,
        sdk.TaskState.TASK_STATE_INPUT_REQUIRED: Ask,
        sdk.TaskState.TASK_STATE_AUTH_REQUIRED: NeedAuth,
    }
)


@final
class ExecutorBehaviour:
    def __init__(self, executor: AgentExecutor) -> None:
        self._executor = executor
        self._losses = Losses(type(executor).__name__)

    async def __call__(self, turn: Turn) -> Outcome | None:
        task = None
        if turn.state is not None:  # the task's metadata, which every parked turn leaves
            task = task_so_far(turn, before_this_turn=True)
            task.metadata.update(turn.state)
        queue = _TurnQueue(turn, task, self._losses)
        execution = asyncio.ensure_future(self._execute(turn, task, queue))
        try:
            await asyncio.shield(execution)
        except asyncio.CancelledError:
            if not execution.done():
                queue.is_closed = True
                await self._cancel(turn, queue, execution)
            raise
        finally:
            queue.report_unsent_metadata()
        return queue.outcome()

    async def _execute(self, turn: Turn, task: sdk.Task | None, queue: "_TurnQueue") -> None:
        deadline = queue.deadline
        try:
            async with deadline:
                await self._executor.execute(request_context(turn, send_request(turn), task), queue)
        except Exception as error:
            if deadline.expired() or queue.is_finished:
                how = "ran past executor_drain_timeout" if deadline.expired() else "raised"
                logger.exception("The executor %s after it had settled task %s.", how, turn.task_id)
            elif isinstance(error, sdk_errors.A2AError) and not isinstance(error, sdk_errors.InternalError):
                queue.fail(error.message)  # written for the caller
            else:
                raise
        finally:
            queue.is_closed = True

    async def _cancel(self, turn: Turn, queue: "_TurnQueue", execution: asyncio.Future[None]) -> None:
        """In the SDK's order: `cancel` finds the work still running. Each gets half of the time."""
        task = task_so_far(turn, before_this_turn=False)
        context = request_context(turn, sdk.CancelTaskRequest(id=turn.task_id), task)
        try:
            async with asyncio.timeout(turn._port.limits.executor_drain_timeout / 2):
                await self._executor.cancel(context, queue)
        except (NotImplementedError, sdk_errors.UnsupportedOperationError, sdk_errors.TaskNotCancelableError):
            pass  # it has no cancel logic, and needs none
        except Exception:
            logger.exception("The executor's cancel failed for task %s.", turn.task_id)
        execution.cancel()
        await execution


@final
class _TurnQueue(EventQueue):
    def __init__(self, turn: Turn, task: sdk.Task | None, losses: Losses) -> None:
        self.deadline = asyncio.timeout(None)
        self.settled: tuple[type[Outcome], Any] | None = None
        self.is_closed = False
        self._turn = turn
        self._losses = losses
        self._has_task = task is not None
        self._metadata = dict(turn.state or {})
        self._stored = {artifact.artifact_id: artifact for artifact in task.artifacts} if task else {}
        self._writers: dict[str, tuple[ArtifactWriter, Any]] = {}

    @property
    def is_finished(self) -> bool:
        return self.settled is not None and not issubclass(self.settled[0], Pause)

    def outcome(self) -> Outcome | None:
        if self.settled is None:
            return None
        kind, message = self.settled
        return kind(message, state=self._metadata) if issubclass(kind, Pause) else kind(message)

    def report_unsent_metadata(self) -> None:
        if self.settled is None or self.settled[1] is None:
            self._losses.report("metadata on a task and ends its turn without a message", self._metadata)

    def fail(self, reason: str) -> None:
        self.settled = Fail, self._last_words(sdk.Message(parts=[sdk.Part(text=reason)]))

    async def enqueue_event(self, event: Any) -> None:
        if self.is_closed or self.is_finished:  # the SDK drops these too
            await asyncio.sleep(0)
            return
        with suppress(TurnEnded):  # its cancellation is on the way
            await self._apply(event)

    async def _apply(self, event: Any) -> None:
        if isinstance(event, sdk.TaskArtifactUpdateEvent):
            self._check(event.task_id)
            await self._write(event.artifact, event.metadata, append=event.append, last=event.last_chunk)
        elif isinstance(event, sdk.TaskStatusUpdateEvent):
            self._check(event.task_id)
            await self._set_status(event.status, event.metadata)
        elif isinstance(event, sdk.Message):
            self._settle((Reply, self._last_words(event)))
        elif not isinstance(event, sdk.Task):
            raise BehaviourError(f"The executor enqueued a {type(event).__name__}, which is no A2A event.")
        elif not self._has_task:  # as in the SDK, a task is never replaced
            self._check(event.id)
            for artifact in event.artifacts:
                await self._write(artifact, None, append=False, last=False)
            await self._set_status(event.status, event.metadata)

    def _check(self, task_id: str) -> None:
        if task_id != self._turn.task_id:
            raise BehaviourError("The executor enqueued an event of another task. Use context.task_id.")
        self._has_task = True

    def _content(self, message: sdk.Message, extra: Mapping[str, Any]) -> Any:
        if not message.parts:
            self._losses.report("metadata on a message without parts", message.metadata)
            return None
        return content_carrying(message.parts, {**extra, **carried_of(message)})

    def _last_words(self, message: sdk.Message) -> Any:
        """The status that ends a turn stays in snapshots, so it takes all of the task's metadata."""
        return self._content(message, {"task": dict(self._metadata)} if self._metadata else {})

    async def _set_status(self, status: sdk.TaskStatus, of_event: Any) -> None:
        extra = carried(event=of_event)
        self._metadata |= extra.get("event", {})  # as the SDK does
        if kind := _OUTCOMES.get(status.state):
            self._settle((kind, self._last_words(status.message)))
            return
        if self.settled is not None:
            self._settle(None)
        await self._turn.status(self._content(status.message, extra))

    def _settle(self, settled: tuple[type[Outcome], Any] | None) -> None:
        self.settled = settled
        due = asyncio.get_running_loop().time() + self._turn._port.limits.executor_drain_timeout
        if not self.deadline.expired():
            self.deadline.reschedule(due if settled else None)

    async def _write(self, artifact: sdk.Artifact, of_event: Any, *, append: bool, last: bool) -> None:
        key = artifact.artifact_id
        if not append:
            self._open(artifact)
        elif key in self._writers:
            self._writers[key][0]._reopen()
        elif key in self._stored:
            self._open(self._stored[key])._reopen(parts_of(self._stored[key].parts))
        else:
            raise BehaviourError("The executor appended to an artifact that it had not started.")
        writer, at_start = self._writers[key]
        changed = artifact.metadata if artifact.metadata and artifact.metadata != at_start else None
        extra = {}
        if last or not append:
            extra = carried(event=of_event, artifact=changed)
        elif of_event or changed:
            # Text with metadata is a part of its own, so a long answer would pass max_parts_per_artifact.
            place = "metadata on a chunk that is neither the first nor the last of its artifact"
            self._losses.report(place, {*(of_event or ()), *(changed or ())})
        await writer.write(content_carrying(artifact.parts, extra), last=last)

    def _open(self, artifact: sdk.Artifact) -> ArtifactWriter:
        writer = self._turn.artifact(
            artifact.name,
            description=artifact.description,
            artifact_id=artifact.artifact_id,
            metadata=as_json(artifact.metadata) if artifact.metadata else None,
            extensions=artifact.extensions,
        )
        self._writers[artifact.artifact_id] = writer, artifact.metadata
        return writer
