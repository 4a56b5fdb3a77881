"""An a2a-sdk executor as an asyncio behaviour.

The events that it enqueues become the turn's output at once. A state that settles the task becomes the turn's
outcome when `execute` returns, which it has `executor_drain_timeout` to do.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, TypeAlias, final

from a2a import types as sdk
from a2a.server.agent_execution import AgentExecutor
from a2a.server.events import EventQueue
from a2a.utils import errors as sdk_errors

from ...behaviour.outcomes import Ask, Done, Fail, NeedAuth, Outcome, Pause, Reject, Reply
from ...behaviour.output import ArtifactWriter
from ...behaviour.turn import Turn
from ...protocol.errors import BehaviourError, TurnEnded
from ...protocol.lifecycle import Trigger
from ...protocol.types import JsonObject, Message
from .convert import (
    content_of,
    message_of,
    metadata_of,
    parts_of,
    request_context,
    send_request,
    stored_task,
    task_before,
)

logger = logging.getLogger("a2a_actors")

_HAS_PARKED = True  # the state that a turn leaves for the next


@final
class _Canceled(Outcome):
    trigger = Trigger.CANCEL


_Settled: TypeAlias = tuple[type[Outcome], Message | str | None]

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

    async def __call__(self, turn: Turn) -> Outcome | None:
        task = task_before(turn) if turn.state is _HAS_PARKED else None
        queue = _TurnQueue(turn, task)
        execution = asyncio.ensure_future(self._execute(turn, task, queue))
        try:
            await asyncio.shield(execution)
        except asyncio.CancelledError:
            if not execution.done():
                queue.is_closed = True
                await self._cancel(turn, queue, execution)
            raise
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
                queue.settled = Fail, error.message  # written for the caller
            else:
                raise
        finally:
            queue.is_closed = True

    async def _cancel(self, turn: Turn, queue: "_TurnQueue", execution: asyncio.Future[None]) -> None:
        """In the SDK's order: `cancel` finds the work still running. Each gets half of the time."""
        task = await stored_task(turn)
        context = request_context(turn, sdk.CancelTaskRequest(id=turn.task_id), task)
        try:
            async with asyncio.timeout(turn._info.limits.executor_drain_timeout / 2):
                await self._executor.cancel(context, queue)
        except (NotImplementedError, sdk_errors.UnsupportedOperationError, sdk_errors.TaskNotCancelableError):
            pass  # it has no cancel logic, and needs none
        except Exception:
            logger.exception("The executor's cancel failed for task %s.", turn.task_id)
        execution.cancel()
        await execution


@final
class _TurnQueue(EventQueue):
    def __init__(self, turn: Turn, task: sdk.Task | None) -> None:
        self.deadline = asyncio.timeout(None)
        self.settled: _Settled | None = None
        self.is_closed = False
        self._turn = turn
        self._has_task = task is not None
        self._unsent: JsonObject = {}  # the metadata of a settling event, which waits for the outcome
        self._stored = {artifact.artifact_id: artifact for artifact in task.artifacts} if task else {}
        self._writers: dict[str, ArtifactWriter] = {}

    @property
    def is_finished(self) -> bool:
        return self.settled is not None and not issubclass(self.settled[0], Pause)

    def outcome(self) -> Outcome | None:
        if self.settled is None:
            return None
        kind, message = self.settled
        if issubclass(kind, Pause):
            return kind(message, metadata=self._unsent or None, state=_HAS_PARKED)
        return kind(message, metadata=self._unsent or None)

    async def enqueue_event(self, event: Any) -> None:
        if self.is_closed or self.is_finished:  # the SDK drops these too
            await asyncio.sleep(0)
            return
        with suppress(TurnEnded):  # its cancellation is on the way
            await self._apply(event)

    async def _apply(self, event: Any) -> None:
        if isinstance(event, sdk.TaskArtifactUpdateEvent):
            self._check(event.task_id)
            await self._write(event.artifact, metadata_of(event), append=event.append, last=event.last_chunk)
        elif isinstance(event, sdk.TaskStatusUpdateEvent):
            self._check(event.task_id)
            await self._set_status(event.status, metadata_of(event))
        elif isinstance(event, sdk.Message):
            self._settle((Reply, message_of(event)))
        elif not isinstance(event, sdk.Task):
            raise BehaviourError(f"The executor enqueued a {type(event).__name__}, which is no A2A event.")
        elif not self._has_task:  # as in the SDK, a task is never replaced
            self._check(event.id)
            for artifact in event.artifacts:
                await self._write(artifact, None, append=False, last=False)
            await self._set_status(event.status, metadata_of(event))

    def _check(self, task_id: str) -> None:
        if task_id != self._turn.task_id:
            raise BehaviourError("The executor enqueued an event of another task. Use context.task_id.")
        self._has_task = True

    async def _set_status(self, status: sdk.TaskStatus, metadata: JsonObject | None) -> None:
        message = message_of(status.message) if status.HasField("message") else None
        self._unsent |= metadata or {}
        if kind := _OUTCOMES.get(status.state):
            self._settle((kind, message))
            return
        if self.settled is not None:
            self._settle(None)
        unsent, self._unsent = self._unsent, {}
        await self._turn.status(message, metadata=unsent or None)

    def _settle(self, settled: _Settled | None) -> None:
        self.settled = settled
        due = asyncio.get_running_loop().time() + self._turn._info.limits.executor_drain_timeout
        if not self.deadline.expired():
            self.deadline.reschedule(due if settled else None)

    async def _write(
        self, artifact: sdk.Artifact, of_event: JsonObject | None, *, append: bool, last: bool
    ) -> None:
        key = artifact.artifact_id
        if not append:
            self._open(artifact)
        elif key in self._writers:
            self._writers[key]._reopen()
        elif key in self._stored:
            self._open(self._stored[key])._reopen(parts_of(self._stored[key].parts))
        else:
            raise BehaviourError("The executor appended to an artifact that it had not started.")
        writer = self._writers[key]
        if append and (amended := metadata_of(artifact)):
            writer._amend(amended)
        await writer.write(content_of(artifact.parts), last=last, metadata=of_event)

    def _open(self, artifact: sdk.Artifact) -> ArtifactWriter:
        writer = self._turn.artifact(
            artifact.name,
            description=artifact.description,
            artifact_id=artifact.artifact_id,
            metadata=metadata_of(artifact),
            extensions=artifact.extensions,
        )
        self._writers[artifact.artifact_id] = writer
        return writer
