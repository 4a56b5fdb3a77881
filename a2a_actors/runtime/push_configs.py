"""The four operations on push configs."""

import base64
import re
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import UNSET, structs

from ..actors.system import System
from ..actors.task.admission import refusal_by_store
from ..actors.task.messages import DropWebhook, Signal
from ..protocol import requests
from ..protocol.codec import encode
from ..protocol.errors import InvalidParams, LimitExceeded, TaskNotFound
from ..protocol.ids import Scope, new_id
from ..protocol.requests import Operation, TaskPushNotificationConfig
from ..stores.contract import PushEntry, PushQuota, Verdict
from ..webhooks.address_policy import parse_target
from ..webhooks.registration import Registration, decode_registration
from .caller import Call
from .validation import Checks

_LONGEST_FIELD = 8192
_HEADER_VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")
_SCHEME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class PushConfigs:
    def __init__(
        self, system: System, checks: Checks, find_task: Callable[[str, Scope], Awaitable[object]]
    ) -> None:
        self._system = system
        self._store = system.store
        self._checks = checks
        self._find_task = find_task
        self._quota = PushQuota(system.limits.max_push_configs_per_task, system.limits.max_total_push_configs)

    async def handle(self, operation: Operation, request: Any, scope: Scope, call: Call) -> bytes:
        task_id = request.task_id
        await self._find_task(task_id, scope)
        if operation is Operation.CREATE_PUSH:
            return encode(await self._create(request, call))
        if operation is Operation.LIST_PUSH:
            return encode(await self._list(request))
        self._checks.id("id", request.id)
        if operation is Operation.DELETE_PUSH:
            try:
                await self._store.call(self._store.backend.delete_push, task_id, request.id)
            except BaseException:  # it may have been deleted even so, which a read will show
                self._system.directory.send_if_busy(task_id, Signal.CHANGED)
                raise
            self._system.directory.send_if_busy(task_id, DropWebhook(request.id))
            return b"{}"
        for entry in await self._store.call(self._store.backend.push_configs, task_id):
            if entry.id == request.id:
                return encode(_config(entry, task_id))
        raise TaskNotFound(f"Task {task_id} has no push config {request.id!r}.", taskId=task_id)

    def entry(self, config: TaskPushNotificationConfig, call: Call) -> tuple[PushEntry, PushQuota]:
        """A checked config as the store takes it. No name is resolved."""
        self._checks.id("The push config's id", config.id, required=False)
        scheme = credentials = ""
        if config.authentication is not None:
            scheme, credentials = config.authentication.scheme, config.authentication.credentials
        for field, value in (
            ("url", config.url),
            ("token", config.token),
            ("authentication", scheme + credentials),
        ):
            if len(value) > _LONGEST_FIELD:
                raise LimitExceeded(
                    f"The push config's {field} is past the limit of {_LONGEST_FIELD} characters."
                )
        for field, value in (("token", config.token), ("authentication.credentials", credentials)):
            if not _HEADER_VALUE.fullmatch(value):
                raise InvalidParams(
                    f"The push config's {field} must be printable ASCII, with no space around it."
                )
        if credentials and not _SCHEME.fullmatch(scheme):
            raise InvalidParams("The push config's authentication.scheme must be one word, such as Bearer.")
        parse_target(config.url)
        if check_url := getattr(self._system.push_sender, "check_url", None):
            check_url(config.url)
        config = structs.replace(config, id=config.id or new_id(), task_id="")
        tracer = self._system.tracer
        registration = Registration(config, call.version, tracer.current() if tracer else UNSET)
        return PushEntry(config.id, encode(registration)), self._quota

    async def _create(self, config: TaskPushNotificationConfig, call: Call) -> TaskPushNotificationConfig:
        entry, quota = self.entry(config, call)
        try:
            verdict = await self._store.call(self._store.backend.put_push, config.task_id, entry, quota)
        finally:  # it may have been stored even so
            self._system.directory.send(config.task_id, Signal.DUE)
        if verdict is Verdict.CONFLICT:
            raise TaskNotFound.of(config.task_id)
        if verdict is not Verdict.STORED:
            raise refusal_by_store(self._system, verdict)
        return _config(entry, config.task_id)

    async def _list(
        self, request: requests.ListTaskPushNotificationConfigsRequest
    ) -> requests.ListTaskPushNotificationConfigsResponse:
        if request.page_size < 0:
            raise InvalidParams(f"pageSize must be 0 or more, not {request.page_size}.")
        try:
            after = base64.b64decode(request.page_token, b"-_", validate=True).decode()
        except ValueError:
            raise InvalidParams("pageToken is not the nextPageToken of an earlier page.") from None
        stored = await self._store.call(self._store.backend.push_configs, request.task_id)
        entries = [entry for entry in stored if entry.id > after]
        page = entries[: request.page_size or None]
        token = base64.urlsafe_b64encode(page[-1].id.encode()).decode() if len(page) < len(entries) else ""
        return requests.ListTaskPushNotificationConfigsResponse(
            configs=tuple(_config(entry, request.task_id) for entry in page), next_page_token=token
        )


def _config(entry: PushEntry, task_id: str) -> TaskPushNotificationConfig:
    return structs.replace(decode_registration(entry.config).config, task_id=task_id)
