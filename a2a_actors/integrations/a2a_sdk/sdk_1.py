"""Between the protobuf objects of a2a-sdk 1.x and ours. `sdk_0_3` has the same names."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, final

from a2a import types as sdk
from a2a.server.agent_execution import RequestContext
from a2a.server.context import ServerCallContext
from a2a.server.events import EventQueue
from a2a.utils import errors as sdk_errors
from google.protobuf import json_format

from ...protocol import codec
from ...protocol.card import AgentCard
from ...protocol.requests import SendMessageRequest
from ...protocol.types import (
    Artifact,
    Event,
    JsonObject,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)

IS_0_3 = False

_STATES = tuple(TaskState)  # by their protobuf numbers


@final
class Queue(EventQueue):
    def __init__(self, receive: Callable[[Any], Awaitable[None]]) -> None:
        self._receive = receive

    async def enqueue_event(self, event: Any) -> None:
        await self._receive(event)


def card_of(card: Any) -> AgentCard:
    # Protobuf leaves out an empty field, even a required one.
    filled: JsonObject = json_format.MessageToDict(card, always_print_fields_with_no_presence=True)
    return codec.convert({"capabilities": {}} | filled, AgentCard)


def event_of(event: Any) -> Event | None:
    """Field by field, because protobuf's JSON is slow and every token comes by here."""
    if isinstance(event, sdk.TaskArtifactUpdateEvent):
        chunk = TaskArtifactUpdateEvent(
            task_id=event.task_id,
            context_id="",
            artifact=_artifact(event.artifact),
            append=event.append,
            last_chunk=event.last_chunk,
            metadata=_metadata(event),
        )
        return Event(artifact_update=chunk)
    if isinstance(event, sdk.TaskStatusUpdateEvent):
        update = TaskStatusUpdateEvent(
            task_id=event.task_id, context_id="", status=_status(event.status), metadata=_metadata(event)
        )
        return Event(status_update=update)
    if isinstance(event, sdk.Task):
        artifacts = tuple(map(_artifact, event.artifacts))
        return Event(
            task=Task(
                id=event.id, status=_status(event.status), artifacts=artifacts, metadata=_metadata(event)
            )
        )
    return Event(message=_message(event)) if isinstance(event, sdk.Message) else None


def _status(status: sdk.TaskStatus) -> TaskStatus:
    message = _message(status.message) if status.HasField("message") else None
    return TaskStatus(state=_STATES[status.state], message=message)


def _message(message: sdk.Message) -> Message:
    return Message(
        message_id=message.message_id,
        role=Role.AGENT,
        parts=_parts(message.parts),
        metadata=_metadata(message),
        extensions=tuple(message.extensions),
        reference_task_ids=tuple(message.reference_task_ids),
    )


def _artifact(artifact: sdk.Artifact) -> Artifact:
    return Artifact(
        artifact_id=artifact.artifact_id,
        name=artifact.name,
        description=artifact.description,
        parts=_parts(artifact.parts),
        metadata=_metadata(artifact),
        extensions=tuple(artifact.extensions),
    )


def _parts(parts: Sequence[sdk.Part]) -> tuple[Part, ...]:
    if len(parts) == 1 and parts[0].HasField("text") and len(parts[0].ListFields()) == 1:
        return (Part(text=parts[0].text),)
    return tuple(codec.convert(json_format.MessageToDict(part), Part) for part in parts)


def _metadata(holder: Any) -> JsonObject | None:
    has_any = holder.HasField("metadata") and holder.metadata
    return json_format.MessageToDict(holder.metadata) if has_any else None


def execute_context(
    call: ServerCallContext, request: SendMessageRequest, task: Task | None
) -> RequestContext:
    theirs = json_format.Parse(codec.encode(request), sdk.SendMessageRequest())
    message = request.message
    return RequestContext(
        call, theirs, message.task_id, message.context_id, _their_task(task) if task else None
    )


def cancel_context(call: ServerCallContext, task: Task, metadata: JsonObject | None) -> RequestContext:
    context = RequestContext(call, None, task.id, task.context_id, _their_task(task))
    # Set afterwards, because the constructor of early 1.x releases fails on a cancel request.
    context._request = sdk.CancelTaskRequest(id=task.id, metadata=metadata)
    return context


def _their_task(task: Task) -> sdk.Task:
    return json_format.Parse(codec.encode(task), sdk.Task())


def reason_for_caller(error: Exception) -> str | None:
    is_for_caller = not isinstance(error, sdk_errors.InternalError)
    return error.message if isinstance(error, sdk_errors.A2AError) and is_for_caller else None


def means_no_cancel(error: Exception) -> bool:
    return isinstance(error, sdk_errors.UnsupportedOperationError | sdk_errors.TaskNotCancelableError)
