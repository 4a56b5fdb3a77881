"""Between the objects of a2a-sdk 0.3 and ours, by way of `protocol.v03`. `sdk_1` has the same names."""

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any, final

import msgspec
from a2a.server.agent_execution import RequestContext
from a2a.server.context import ServerCallContext
from a2a.server.events import EventQueue

from ...protocol import codec, v03
from ...protocol.card import AgentCard
from ...protocol.errors import BehaviourError, InvalidParams
from ...protocol.requests import Operation, SendMessageRequest
from ...protocol.types import Event, JsonObject, Task
from ...protocol.v03.card import card_up

IS_0_3 = True

# Untyped, because the type checker sees 1.x.
sdk: Any = import_module("a2a.types")
sdk_errors: Any = import_module("a2a.utils.errors")


@final
class Queue(EventQueue):
    def __init__(self, receive: Callable[[Any], Awaitable[None]]) -> None:
        super().__init__()  # so that `close` and `is_closed`, which executors call, work
        self._receive = receive

    async def enqueue_event(self, event: Any) -> None:
        await self._receive(event)


def card_of(card: Any) -> AgentCard:
    return card_up(_their_json(card))


def event_of(event: Any) -> Event | None:
    if not isinstance(
        event, sdk.Task | sdk.Message | sdk.TaskStatusUpdateEvent | sdk.TaskArtifactUpdateEvent
    ):
        return None
    # The runtime writes these itself, and executors often give a time with no zone.
    document = _their_json(event, exclude={"history": True, "status": {"timestamp"}})
    try:
        return codec.convert(v03.event_up(document), Event)
    except InvalidParams as error:
        raise BehaviourError(f"The executor enqueued an event that cannot be sent: {error}") from None


def execute_context(
    call: ServerCallContext, request: SendMessageRequest, task: Task | None
) -> RequestContext:
    message = request.message
    params = sdk.MessageSendParams.model_validate(v03.params_down(Operation.SEND, _our_json(request)))
    if task is not None:  # 0.3 has moved the question to the history, and added the answer.
        status = msgspec.structs.replace(task.status, message=None)
        task = msgspec.structs.replace(task, status=status, history=(*task.history, message))
    return _context(call, params, message.task_id, message.context_id, task)


def cancel_context(call: ServerCallContext, task: Task, _metadata: JsonObject | None) -> RequestContext:
    return _context(call, None, task.id, task.context_id, task)


def _context(
    call: ServerCallContext, request: Any, task_id: str, context_id: str, task: Task | None
) -> RequestContext:
    theirs: Any = task and sdk.Task.model_validate(v03.event_down({"task": _our_json(task)}))
    return RequestContext(
        request=request, task_id=task_id, context_id=context_id, task=theirs, call_context=call
    )


def _their_json(model: Any, exclude: JsonObject | None = None) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=exclude)


def _our_json(value: object) -> Any:
    return msgspec.json.decode(codec.encode(value))


def reason_for_caller(error: Exception) -> str | None:
    inner = _inner(error)
    return None if inner is None or isinstance(inner, sdk.InternalError) else str(inner.message)


def means_no_cancel(error: Exception) -> bool:
    return isinstance(_inner(error), sdk.UnsupportedOperationError | sdk.TaskNotCancelableError)


def _inner(error: Exception) -> Any:
    return error.error if isinstance(error, sdk_errors.ServerError) else None
