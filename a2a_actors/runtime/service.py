"""The operations: check a request, scope it to its caller, and message an actor.

Every binding and the embedded runtime come through here, so each rule stands once. Responses are canonical
ProtoJSON; a stream is a `Subscriber`.
"""

import hashlib
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import structs

from ..actors.actor import Promise
from ..actors.logs import CALLING_TURNS
from ..actors.subscriber import Subscriber
from ..actors.system import ServerLoad, System
from ..actors.task.admission import TaskIsBusy
from ..actors.task.messages import Await, Cancel, Deliver, Follow, Forget, KeyTaken, Request, Want
from ..behaviour.continuation import BLANK, Note, decode_note
from ..protocol import requests
from ..protocol.card import IDEMPOTENCY_EXTENSION, AgentCard, AgentExtension
from ..protocol.codec import encode
from ..protocol.errors import A2AError, InvalidParams, PermissionDenied, TaskNotFound, UnsupportedOperation
from ..protocol.ids import Scope, new_id
from ..protocol.lifecycle import Trigger
from ..protocol.log import TaskLog, bare_reply, encode_task
from ..protocol.requests import Operation, SendMessageRequest
from ..stores.contract import SendKey, StoredTask
from . import listing
from . import validation as checks
from .caller import Call
from .push_configs import PushConfigs

_NO_ENTRIES = 2**31 - 1  # an event number past the end of any log
_RESUMED = Note(is_resumed=True)
_IDEMPOTENCY = AgentExtension(
    uri=IDEMPOTENCY_EXTENSION, description="Sends with the same Idempotency-Key header and caller run once."
)


class Service:
    def __init__(self, system: System) -> None:
        self.system = system
        self.tracer = system.tracer
        self.limits = system.limits
        self.supervisor = system.supervisor
        extended = system.agent.extended_card
        # Both are without interfaces, which bindings add.
        self.card = _served_card(system.agent.card, has_extended=extended is not None)
        self._extended_card = extended and _served_card(extended, has_extended=True)
        self._checks = checks.Checks(self._extended_card or self.card, self.limits)
        self._push_configs = PushConfigs(system, self._checks, partial(self._load, after=_NO_ENTRIES))

    def add_server(self, load: ServerLoad) -> None:
        """Show a server's connections in the statistics, and let its last replies out at shutdown."""
        self.system.servers.append(load)

    async def handle(self, operation: Operation, request: Any, call: Call) -> bytes | Subscriber:
        """Run any operation. `request` is of its `request_type`."""
        scope = self.scope_of(operation, request, call)
        if operation is Operation.SEND:
            configuration = request.configuration
            if configuration.return_immediately:
                log = await self.deliver(request, scope, call, Want.ACCEPTED)
            else:
                log = await self.deliver(request, scope, call, Want.SETTLED)
                if reply := bare_reply(log):
                    return b'{"message":%b}' % reply
            return b'{"task":%b}' % encode_task(log, configuration.history_length)
        if operation is Operation.GET:
            return await self._get(request, scope)
        if operation is Operation.STREAM:
            subscriber: Subscriber = await self.deliver(request, scope, call, Want.STREAM)
            return subscriber
        if operation is Operation.SUBSCRIBE:
            return await self._follow(request.id, scope, call, until_settled=False)
        if operation is Operation.CANCEL:
            self._checks.metadata("metadata", request.metadata)
            return encode_task(await self._ask(request.id, Cancel(Promise(), scope)))
        if operation is Operation.LIST:
            if call.is_stranger:  # they share a scope, in which only the ids of their tasks keep them apart
                raise PermissionDenied("Anonymous callers cannot list tasks on a public agent.")
            return await self._list(request, scope)
        if operation is Operation.EXTENDED_CARD:
            if self._extended_card is None:
                raise UnsupportedOperation("The agent has no extended card.")
            if call.is_stranger:
                raise PermissionDenied("The extended card is for authenticated callers.")
            return encode(self._extended_card)
        return await self._push_configs.handle(operation, request, scope, call)

    def scope_of(self, operation: Operation, request: Any, call: Call) -> Scope:
        """The first step of every operation."""
        self.supervisor.count("requests", operation.method)
        self._checks.id("tenant", request.tenant, required=False)
        self._checks.extensions(call.extensions)
        if call.tenant is not None and request.tenant not in ("", call.tenant):
            raise PermissionDenied("This caller does not belong to that tenant.")
        return Scope(call.tenant or request.tenant, call.caller)

    async def is_store_up(self) -> bool:
        store = self.system.store
        with suppress(A2AError), self.supervisor.deadline(self.limits.store_timeout):
            await store.call(store.backend.load, ((new_id(), _NO_ENTRIES),))
            return True
        return False

    async def deliver(
        self,
        request: SendMessageRequest,
        scope: Scope,
        call: Call,
        want: Want,
        *,
        trigger: Trigger = Trigger.MESSAGE,
        will_wait: bool = False,
    ) -> Any:
        """Hand a message to its task. Returns a Subscriber for `Want.STREAM`, and otherwise a TaskLog."""
        self._checks.send(request)
        message, configuration = request.message, request.configuration
        push = configuration.task_push_notification_config
        note = _RESUMED if trigger is Trigger.RESUME else BLANK
        if request.metadata or call.extensions or configuration.accepted_output_modes:
            note = Note("", "", request.metadata, call.extensions, configuration.accepted_output_modes)
        if self.tracer is not None:
            note = structs.replace(note, trace=self.tracer.current())
        key = self._send_key(request, call) if call.idempotency_key else None
        delivery = Deliver(
            Promise(),
            scope,
            message,
            trigger,
            want,
            note,
            CALLING_TURNS.get() if will_wait or want is not Want.ACCEPTED else (),
            configuration.history_length,
            key,
            None if push is None else self._push_configs.entry(push, call),
        )
        try:
            if message.task_id:
                return await self._ask(message.task_id, delivery)
            return await self._answer(
                self.system.directory.create(scope, message.context_id, delivery), delivery
            )
        except (KeyTaken, UnsupportedOperation):
            # A repeated answer is refused by its task before the store gets to see its key.
            if key is None or (task_id := await self._first_use(key, scope)) is None:
                raise
        if want is Want.STREAM:
            return await self._follow(task_id, scope, call, until_settled=True)
        return await (self.settled(task_id, scope) if want is Want.SETTLED else self._log(task_id, scope))

    async def settled(self, task_id: str, scope: Scope) -> TaskLog:
        log: TaskLog = await self._ask(task_id, Await(Promise(), scope, blocked_turns=CALLING_TURNS.get()))
        return log

    async def resume(self, request: SendMessageRequest, key: str) -> TaskLog:
        """Wake a resting task, whoever's it is."""
        task_id = request.message.task_id
        scope = (await self._load(task_id, None, _NO_ENTRIES)).scope
        call = Call(idempotency_key=key and f"resume {task_id} {key}")
        while True:
            try:
                log: TaskLog = await self.deliver(request, scope, call, Want.ACCEPTED, trigger=Trigger.RESUME)
            except TaskIsBusy:
                # The outside job may be done before the turn that started it has returned `Wait`. But without
                # a key, a turn that was itself resumed makes this look like a repeat.
                if not key and decode_note((await self._load(task_id, None, _NO_ENTRIES)).note).is_resumed:
                    raise
                await self._ask(
                    task_id, Await(Promise(), scope, rest=True, blocked_turns=CALLING_TURNS.get())
                )
            else:
                return log

    def _send_key(self, request: SendMessageRequest, call: Call) -> SendKey:
        self._checks.id("Idempotency-Key", call.idempotency_key)
        # A retry may well have a new message id, and another way of waiting.
        content = structs.replace(request.message, message_id=""), request.metadata
        return SendKey(
            call.idempotency_key, hashlib.sha256(msgspec.json.encode(content, order="sorted")).digest()
        )

    async def _first_use(self, key: SendKey, scope: Scope) -> str | None:
        store = self.system.store
        found = await store.call(store.backend.find_key, scope, key.key)
        if found is not None and found[1] != key.digest:
            raise InvalidParams("This Idempotency-Key was used for another message. Use a new key.")
        return found[0] if found else None

    async def _follow(self, task_id: str, scope: Scope, call: Call, *, until_settled: bool) -> Subscriber:
        after = checks.event_number(call.last_event_id)
        if after and self.limits.subscribe_replay_catchup:
            with self.supervisor.deadline(self.limits.subscribe_replay_catchup):
                await self._ask(task_id, Await(Promise(), scope, event=after))
        subscriber: Subscriber = await self._ask(task_id, Follow(Promise(), scope, after, until_settled))
        if after and subscriber.position < after:
            self.supervisor.count("errors", "event_log_catchup")
        return subscriber

    async def _get(self, request: requests.GetTaskRequest, scope: Scope) -> bytes:
        checks.history_length("historyLength", request.history_length)
        return encode_task(await self._log(request.id, scope), request.history_length)

    async def _list(self, request: requests.ListTasksRequest, scope: Scope) -> bytes:
        self._checks.id("contextId", request.context_id, required=False)
        checks.history_length("historyLength", request.history_length)
        query, store = listing.task_query(request, scope), self.system.store
        return listing.encode_page(await store.call(store.backend.list, query), query, request.history_length)

    async def _log(self, task_id: str, scope: Scope) -> TaskLog:
        stored = await self._load(task_id, scope)
        return TaskLog(task_id, stored.context_id, stored.entries)

    async def _load(self, task_id: str, scope: Scope | None, after: int = 0) -> StoredTask:
        """Reads need no actor: the store has all that anyone may see."""
        self._check_task_id(task_id)
        stored = await self.system.store.load(task_id, after)
        if stored is None or (scope is not None and stored.scope != scope):
            raise TaskNotFound.of(task_id)
        return stored

    def _check_task_id(self, task_id: str) -> None:
        self._checks.id("The task's id", task_id)

    async def _ask(self, task_id: str, request: Any) -> Any:
        self._check_task_id(task_id)
        self.system.directory.send(task_id, request)
        return await self._answer(task_id, request)

    async def _answer(self, task_id: str, request: Request) -> Any:
        promise = request.promise
        try:
            return await promise.wait()
        finally:
            if promise.abandoned:
                self.system.directory.send_if_busy(task_id, Forget(promise))


def _served_card(card: AgentCard, *, has_extended: bool) -> AgentCard:
    extensions = (*card.capabilities.extensions, _IDEMPOTENCY)
    capabilities = structs.replace(
        card.capabilities,
        extensions=extensions,
        push_notifications=True,
        extended_agent_card=has_extended or None,
    )
    return structs.replace(card, capabilities=capabilities)
