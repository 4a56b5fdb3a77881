"""The methods that an embedded runtime and a remote agent have in common.

Everything that does not depend on where the agent is stands here, once: building requests, `max_wait`,
and cancelling the task of a cancelled send or stream.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import trio
from msgspec import Struct, structs

from ..net.transfers import (
    InlineRoom,
    PartialFile,
    Progress,
    no_progress,
    open_partial,
    upload_what_does_not_fit,
)
from ..protocol import requests
from ..protocol.card import AgentCard
from ..protocol.content import Content, as_parts
from ..protocol.errors import A2AError, InvalidParams, StillWorking
from ..protocol.files import LocalFile, file_id_in, has_bytes
from ..protocol.ids import new_id
from ..protocol.requests import Operation, SendMessageRequest, TaskPushNotificationConfig
from ..protocol.types import Event, JsonObject, Message, Part, Role, Task, TaskState

_CANCEL_TIMEOUT = 5


class MessageOptions(TypedDict, total=False):
    """What `send` and `stream` take beside the content."""

    task_id: str  # answers a parked task
    context_id: str  # continues a conversation
    metadata: JsonObject
    extensions: Sequence[str]
    accepted_output_modes: Sequence[str]
    history_length: int
    push: TaskPushNotificationConfig
    idempotency_key: str  # sends with the same key run once


class Outgoing(Struct, frozen=True):
    """A send, with what travels beside its request."""

    request: SendMessageRequest
    extensions: tuple[str, ...]
    idempotency_key: str


class TaskRef(Struct):
    """The ids of the task that is being waited for, filled in as soon as they are known."""

    task_id: str = ""
    context_id: str = ""


class EventStream(AsyncIterator[Event]):
    """The events of one task, in order, starting with the Task itself."""

    last_event_id: str | None = None  # pass it to `subscribe` to go on after the last event read

    def __aiter__(self) -> Self:
        return self


class AgentHandle(ABC):
    """An agent that can be called, in this process or another."""

    @property
    @abstractmethod
    def card(self) -> AgentCard: ...

    async def send(
        self,
        content: Content | Message,
        *,
        wait: bool = True,
        max_wait: float | None = None,
        detach: bool = False,
        **options: Unpack[MessageOptions],
    ) -> Task:
        """Send a message, and return its task once that is finished or parked.

        With `wait=False`, return it as soon as it is accepted. Past `max_wait`, raise `StillWorking`.
        Cancelling this call cancels the task, unless `detach` is set.
        """
        sending = await self._with_files(outgoing(content, options, return_immediately=not wait))
        task_ref = TaskRef()
        try:
            return await self._within(max_wait, task_ref, lambda: self._send(sending, task_ref))
        except trio.Cancelled:
            if not detach:
                await self._cancel_quietly(task_ref.task_id)
            raise

    async def wait(self, task_id: str, *, max_wait: float | None = None) -> Task:
        """Return the task once it is finished or parked. Cancelling this call leaves the task alone."""
        task_ref = TaskRef(task_id)
        return await self._within(max_wait, task_ref, lambda: self._wait(task_ref))

    def stream(
        self, content: Content | Message, *, detach: bool = False, **options: Unpack[MessageOptions]
    ) -> AbstractAsyncContextManager[EventStream]:
        """Send a message, and follow its task until it is finished or parked.

        Cancelling the block cancels the task, unless `detach` is set. Leaving it otherwise stops nothing.
        """
        return self._stream(outgoing(content, options, return_immediately=False), detach=detach)

    @abstractmethod
    def subscribe(
        self, task_id: str, *, last_event_id: str | None = None
    ) -> AbstractAsyncContextManager[EventStream]:
        """Follow a task across its turns, from now or from an earlier event."""

    async def get(self, task_id: str, *, history_length: int | None = None) -> Task:
        request = requests.GetTaskRequest(id=task_id, history_length=history_length)
        task: Task = await self._call(Operation.GET, request)
        return task

    async def list(
        self,
        *,
        context_id: str = "",
        state: TaskState | None = None,
        updated_since: datetime | None = None,
        page_size: int | None = None,
        page_token: str = "",
        history_length: int | None = None,
        include_artifacts: bool = False,
    ) -> requests.ListTasksResponse:
        """One page of tasks, the most recently updated first."""
        if isinstance(updated_since, datetime) and updated_since.tzinfo is not None:
            updated_since = updated_since.astimezone(UTC)  # A2A allows no offset but Z.
        request = requests.ListTasksRequest(
            context_id=context_id,
            status=state or TaskState.UNSPECIFIED,
            status_timestamp_after=updated_since,
            page_size=page_size,
            page_token=page_token,
            history_length=history_length,
            include_artifacts=include_artifacts or None,
        )
        page: requests.ListTasksResponse = await self._call(Operation.LIST, request)
        return page

    async def cancel(self, task_id: str) -> Task:
        task: Task = await self._call(Operation.CANCEL, requests.CancelTaskRequest(id=task_id))
        return task

    async def upload(
        self, path: Path | str, *, media_type: str = "", progress: Progress = no_progress
    ) -> Part:
        """Store a file with the agent, whatever its size, and return a part to send in a message.

        `send` does this by itself for a `Path` that is too large to go inline. `progress(name, done, size)`
        is called as bytes move, and must not block.
        """
        file = LocalFile.at(Path(path))
        return await self._upload(structs.replace(file, media_type=media_type or file.media_type), progress)

    async def download(
        self, part: Part, path: Path | str, *, progress: Progress = no_progress, allow_foreign: bool = False
    ) -> Path:
        """Write a file part to `path`, which appears only once it is whole, and replaces any file there.

        A download that breaks goes on where it stopped, also in a later call. A URL that is not at the
        agent's address is fetched only with `allow_foreign`, and then without credentials.
        """
        if not (isinstance(part, Part) and part.is_file):
            raise InvalidParams("download takes a part with `raw` or `url`, such as one of task.files.")
        if await trio.Path(path).is_dir():
            raise InvalidParams(f"{path} is a folder. download takes the path of the file to write.")
        async with open_partial(Path(path), file_id_in(part.url), progress) as target:
            if part.url is None:
                target.size = len(part.raw or b"")
                await target.write(part.raw or b"")
            else:
                await self._download(part.url, target, allow_foreign=allow_foreign)
        return Path(path)

    async def _with_files(self, sending: Outgoing) -> Outgoing:
        request = sending.request
        if (parts := await self._ready_to_send(request.message.parts)) is request.message.parts:
            return sending
        message = structs.replace(request.message, parts=parts)
        return structs.replace(sending, request=structs.replace(request, message=message))

    async def _ready_to_send(
        self, parts: tuple[Part, ...], progress: Progress = no_progress
    ) -> tuple[Part, ...]:
        """With each `Path` read or uploaded, and likewise bytes that are too large to go inline."""
        # Anything that is no part is refused later, with a better error.
        if not (isinstance(parts, tuple | list) and all(isinstance(part, Part) for part in parts)):
            return parts
        if not any(map(has_bytes, parts)):
            return parts
        upload = partial(self._upload, progress=progress)
        return await upload_what_does_not_fit(parts, await self._room_for_files(parts), upload)

    async def create_push_config(
        self, task_id: str, config: TaskPushNotificationConfig
    ) -> TaskPushNotificationConfig:
        """Have a webhook called with the task's events. A config with the same id is replaced."""
        request = structs.replace(config, task_id=task_id)
        created: TaskPushNotificationConfig = await self._call(Operation.CREATE_PUSH, request)
        return created

    async def get_push_config(self, task_id: str, config_id: str) -> TaskPushNotificationConfig:
        request = requests.GetTaskPushNotificationConfigRequest(task_id=task_id, id=config_id)
        config: TaskPushNotificationConfig = await self._call(Operation.GET_PUSH, request)
        return config

    async def list_push_configs(
        self, task_id: str, *, page_size: int = 0, page_token: str = ""
    ) -> requests.ListTaskPushNotificationConfigsResponse:
        request = requests.ListTaskPushNotificationConfigsRequest(
            task_id=task_id, page_size=page_size, page_token=page_token
        )
        page: requests.ListTaskPushNotificationConfigsResponse = await self._call(
            Operation.LIST_PUSH, request
        )
        return page

    async def delete_push_config(self, task_id: str, config_id: str) -> None:
        request = requests.DeleteTaskPushNotificationConfigRequest(task_id=task_id, id=config_id)
        await self._call(Operation.DELETE_PUSH, request)

    async def extended_card(self) -> AgentCard:
        card: AgentCard = await self._call(Operation.EXTENDED_CARD, requests.GetExtendedAgentCardRequest())
        return card

    async def _cancel_quietly(self, task_id: str) -> None:
        """For a caller that is being cancelled. Shielded, or that would stop the request too."""
        if task_id:
            with trio.move_on_after(_CANCEL_TIMEOUT, shield=True), suppress(A2AError):
                await self.cancel(task_id)

    async def _prepare(self) -> None:  # noqa: B027
        """Make sure that `card` is known."""

    async def _within(
        self, max_wait: float | None, task_ref: TaskRef, settle: Callable[[], Awaitable[Task]]
    ) -> Task:
        max_wait = self._default_max_wait if max_wait is None else max_wait
        with trio.move_on_after(max_wait):
            return await settle()
        raise StillWorking(task_ref.task_id, task_ref.context_id, max_wait)

    @property
    @abstractmethod
    def _default_max_wait(self) -> float: ...

    @abstractmethod
    async def _call(self, operation: Operation, request: Any) -> Any:
        """Run an operation that has one response, and return that."""

    @abstractmethod
    async def _send(self, sending: Outgoing, task_ref: TaskRef) -> Task:
        """Send, and wait unless the request says not to. Learn the ids even if cancelled meanwhile."""

    @abstractmethod
    async def _room_for_files(self, parts: tuple[Part, ...]) -> InlineRoom: ...

    @abstractmethod
    async def _upload(self, part: Part, progress: Progress) -> Part: ...

    @abstractmethod
    async def _download(self, url: str, target: PartialFile, *, allow_foreign: bool) -> None: ...

    @abstractmethod
    async def _wait(self, task_ref: TaskRef) -> Task: ...

    @abstractmethod
    def _stream(self, sending: Outgoing, *, detach: bool) -> AbstractAsyncContextManager[EventStream]: ...


def is_cancellation(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(trio.Cancelled) is not None
    return isinstance(error, trio.Cancelled)


def outgoing(content: Content | Message, options: MessageOptions, *, return_immediately: bool) -> Outgoing:
    if unknown := options.keys() - MessageOptions.__optional_keys__:
        raise TypeError(
            f"Unknown option {min(unknown)!r}; choose from {sorted(MessageOptions.__optional_keys__)}."
        )
    for name in ("extensions", "accepted_output_modes"):
        if isinstance(options.get(name), str):  # it would pass as a sequence of letters
            raise InvalidParams(f"{name} takes a list of str, not one str.")
    if not isinstance(content, Message):
        try:
            content = Message(message_id=new_id(), role=Role.USER, parts=as_parts(content))
        except ValueError as error:
            raise InvalidParams(f"This cannot be sent: {error}.") from None
    message = structs.replace(
        content,
        task_id=options.get("task_id") or content.task_id,
        context_id=options.get("context_id") or content.context_id,
    )
    configuration = requests.SendMessageConfiguration(
        accepted_output_modes=tuple(options.get("accepted_output_modes", ())),
        task_push_notification_config=options.get("push"),
        history_length=options.get("history_length"),
        return_immediately=return_immediately,
    )
    request = SendMessageRequest(
        message=message, configuration=configuration, metadata=options.get("metadata")
    )
    return Outgoing(request, tuple(options.get("extensions", ())), options.get("idempotency_key", ""))
