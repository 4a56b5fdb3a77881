"""The operations: check a request, scope it to its caller, and message an actor.

Every binding and the embedded runtime come through here, so each rule stands once. Responses are canonical
ProtoJSON; a stream is a `Subscriber`.
"""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from types import MappingProxyType
from typing import Any, TypeAlias, cast

import msgspec
from msgspec import structs

from ..actors.actor import Promise
from ..actors.in_flight import COPIES, SMALL, Account
from ..actors.logs import CALLING_TURNS, log_ids
from ..actors.messages import (
    NOT_LOADED,
    Await,
    Cancel,
    Deliver,
    Forget,
    Forward,
    KeyTaken,
    Route,
    Subscribe,
    TaskRequest,
    Want,
)
from ..actors.store.chores import retry_held
from ..actors.store.client import NO_ENTRIES
from ..actors.store.folds import LONG_LOG
from ..actors.subscriber import OnEnd, Subscriber
from ..actors.supervisor import logger
from ..actors.system import ServerLoad, System
from ..actors.task.transitions import NotAsking, TaskIsBusy
from ..behaviour.continuation import Continuation
from ..behaviour.inbox import Posted
from ..limits import HandlerLimits
from ..protocol import requests, v03
from ..protocol.card import IDEMPOTENCY_EXTENSION, AgentCard, AgentExtension
from ..protocol.codec import encode
from ..protocol.conversion import dump_model
from ..protocol.errors import (
    A2AError,
    BehaviourError,
    ExtendedCardNotConfigured,
    InvalidParams,
    PermissionDenied,
    TaskNotFound,
    Unavailable,
    UnsupportedOperation,
)
from ..protocol.ids import Scope, new_id
from ..protocol.lifecycle import Phase, Trigger
from ..protocol.log import TaskLog, bare_reply, encode_task, log_size
from ..protocol.requests import Operation, SendMessageRequest
from ..protocol.types import Message, Role
from ..stores.contract import SendKey, StoredTask
from . import listing, validation
from .files import files_extension, keep_named_files
from .posts import Posts
from .push_configs import PushConfigs
from .request_context import RequestContext

_NOT_GRANTED = "This caller is not granted that tenant. Name none, or have the agent's operator grant it."
_IDEMPOTENCY = AgentExtension(
    uri=IDEMPOTENCY_EXTENSION, description="Sends with the same Idempotency-Key header and caller run once."
)

_Load: TypeAlias = Callable[[str, int], Awaitable[StoredTask | None]]
_Handler: TypeAlias = Callable[[Any, Scope, RequestContext], Awaitable[bytes | Subscriber]]


class Service:
    def __init__(self, system: System) -> None:
        self.system = system
        self.tracer = system.tracer
        self.limits = system.limits
        self.supervisor = system.supervisor
        extended = system.agent.extended_card
        # Both are without interfaces, which bindings add.
        self.card = _served_card(system.agent.card, self.limits, has_extended=extended is not None)
        self._extended_card = extended and _served_card(extended, self.limits, has_extended=True)
        self._check = validation.Validator(
            self._extended_card or self.card,
            self.limits,
            takes_any_media=not system.agent._enforces_input_modes,
        )
        self._push_configs = push = PushConfigs(system, self._check, partial(self._load, after=NO_ENTRIES))
        self.posts = Posts(system)
        self._handlers: Mapping[Operation, _Handler] = MappingProxyType(
            {
                Operation.SEND: self._send,
                Operation.STREAM: partial(self.deliver, want=Want.STREAM),
                Operation.GET: self._get,
                Operation.LIST: self._list,
                Operation.CANCEL: self._cancel,
                Operation.SUBSCRIBE: self._subscribe,
                Operation.CREATE_PUSH: push.create,
                Operation.GET_PUSH: push.get,
                Operation.LIST_PUSH: push.list,
                Operation.DELETE_PUSH: push.delete,
                Operation.EXTENDED_CARD: self._get_extended_card,
            }
        )

    def add_server(self, load: ServerLoad) -> None:
        """Show a server's connections in the statistics, and let its last replies out at shutdown."""
        self.system.servers.append(load)

    async def why_not_ready(self) -> str:
        """Empty if the runtime can take work. This asks the store."""
        if failing := self.supervisor.failing_children():
            return f"the runtime's {failing[0]} keeps crashing"
        with suppress(A2AError), self.supervisor.scope("store_timeout", self.limits.store_timeout):
            await self.system.store.load(new_id(), NO_ENTRIES)
            return ""
        return "the store does not answer"

    async def handle(self, operation: Operation, request: Any, context: RequestContext) -> bytes | Subscriber:
        """Run any operation. `request` is of its `request_type`."""
        if self.tracer is None:
            return await self._handlers[operation](
                request, self.scope_of(operation, request, context), context
            )
        with self.tracer.request(operation.method, context.trace) as span:
            result = await self._handlers[operation](
                request, self.scope_of(operation, request, context), context
            )
            if isinstance(result, Subscriber):
                span.goes_on = True
                result.tell(OnEnd(span.end))
            return result

    def scope_of(self, operation: Operation, request: Any, context: RequestContext) -> Scope:
        """The first step of every operation."""
        self.supervisor.count("requests", operation.method)
        self._check.extensions(context.extensions)
        return self.scope_for(request.tenant, context)

    def scope_for(self, tenant: str, context: RequestContext) -> Scope:
        """`tenant` is the one that the request names, if any."""
        self._check.id("tenant", tenant, required=False)
        tenant = tenant or context.tenant
        if context.granted_tenants is not None and tenant not in context.granted_tenants:
            raise PermissionDenied(_NOT_GRANTED if tenant else "This caller has several tenants. Name one.")
        return Scope(tenant, context.caller)

    # The handlers.

    async def _send(self, request: SendMessageRequest, scope: Scope, context: RequestContext) -> bytes:
        configuration = request.configuration
        want = Want.ACCEPTED if configuration.return_immediately else Want.SETTLED
        log = await self.deliver(request, scope, context, want)
        if context.account is not None and (size := log_size(log)) > SMALL:
            await context.account.reserve_for_result(size)
        if want is Want.SETTLED and (reply := bare_reply(log)):
            return _settled(b'{"message":%b}' % reply, context)
        return _settled(b'{"task":%b}' % encode_task(log, configuration.history_length), context)

    async def _get(self, request: requests.GetTaskRequest, scope: Scope, context: RequestContext) -> bytes:
        validation.history_length("historyLength", request.history_length)
        log = await self._log(request.id, scope, context.account)
        return _settled(encode_task(log, request.history_length), context)

    async def _list(self, request: requests.ListTasksRequest, scope: Scope, context: RequestContext) -> bytes:
        if context.is_stranger:  # they share a scope, in which only the ids of their tasks keep them apart
            raise PermissionDenied("Anonymous callers cannot list tasks on a public agent.")
        self._check.id("contextId", request.context_id, required=False)
        validation.history_length("historyLength", request.history_length)
        query = listing.task_query(request, scope)
        if context.account is not None:  # The first task of a page may have any size.
            await context.account.reserve(self.limits.max_task_size)
        page = await self.system.store.read(lambda store: store.list(query))
        if context.account is not None:
            await context.account.pace(listing.size_of_page(page))
        return _settled(listing.encode_page(page, query, request.history_length), context)

    async def _cancel(
        self, request: requests.CancelTaskRequest, scope: Scope, context: RequestContext
    ) -> bytes:
        self._check.metadata("metadata", request.metadata)
        metadata = msgspec.json.encode(request.metadata) if request.metadata else b""
        log = await self._ask(request.id, Cancel(Promise(), scope, metadata), context.account)
        if context.account is not None and (size := log_size(log)) > SMALL:
            await context.account.reserve_for_result(size)
        return _settled(encode_task(log), context)

    async def _subscribe(
        self, request: requests.SubscribeToTaskRequest, scope: Scope, context: RequestContext
    ) -> Subscriber:
        return await self._follow(request.id, scope, context, until_settled=False)

    async def _get_extended_card(self, _: object, __: Scope, context: RequestContext) -> bytes:
        if self._extended_card is None:
            kind = ExtendedCardNotConfigured if context.version == v03.VERSION else UnsupportedOperation
            raise kind("The agent has no extended card.")
        if context.is_stranger:
            raise PermissionDenied("The extended card is for authenticated callers.")
        return encode(self._extended_card)

    # Messages.

    async def deliver(
        self,
        request: SendMessageRequest,
        scope: Scope,
        context: RequestContext,
        want: Want,
        *,
        trigger: Trigger = Trigger.MESSAGE,
        will_wait: bool = False,
    ) -> Any:
        """Hand a message to its task. Returns a Subscriber for `Want.STREAM`, and otherwise a TaskLog."""
        self._check.send(request)
        message, configuration = request.message, request.configuration
        if context.is_stranger:
            validation.unguessable("contextId", "" if message.task_id else message.context_id)
            validation.unguessable("Idempotency-Key", context.idempotency_key)
        push = configuration.task_push_notification_config
        received = encode(structs.replace(message, task_id="", context_id=""))
        is_resumed = trigger is Trigger.RESUME
        continuation = Continuation(
            metadata=request.metadata or None,
            extensions=context.extensions,
            accepted_output_modes=configuration.accepted_output_modes,
            history_length=configuration.history_length,
            is_resumed=is_resumed,
            message=received.decode() if is_resumed else "",
            base_url=context.base_url,
            trace=self.tracer.current() if self.tracer else (),
        )
        key = self._send_key(request, context) if context.idempotency_key else None
        delivery = Deliver(
            Promise(),
            scope,
            b"" if is_resumed else received,
            message.context_id,
            trigger,
            want,
            continuation.encode(),
            CALLING_TURNS.get() if will_wait or want is not Want.ACCEPTED else (),
            configuration.history_length,
            key,
            None if push is None else self._push_configs.entry(push, context),
            context.holder,
            context.account.decoded_size if context.account else 0,
        )
        task_id = message.task_id
        has_inbox = self.system.agent.inbox and task_id != "" and not is_resumed
        target = task_id or new_id()
        if any(part.url for part in message.parts):
            await self._keep_files(message, target, scope, context)
        try:
            if task_id and self.system.agent.memory.is_declared:
                await self._check_memory(task_id, scope)
            # A repeat of a message that went to the inbox must not answer a question that has come since.
            if not (has_inbox and key and await self._is_in_inbox(task_id, scope, key)):
                return await self._ask(target, delivery, context.account, is_new=not task_id)
        except (KeyTaken, UnsupportedOperation) as refusal:
            # A repeated answer is refused by its task before the store gets to see its key.
            if key is not None and (first_use := await self._first_use(key, scope)):
                task_id = first_use
            elif not (has_inbox and isinstance(refusal, NotAsking)):
                raise
            elif not await self.posts.to_inbox(task_id, Posted(received, delivery.note), key):
                return await self.deliver(request, scope, context, want, will_wait=will_wait)  # to be refused
            elif push is not None:
                await self._push_configs.create(structs.replace(push, task_id=task_id), scope, context)
        if want is Want.STREAM:
            return await self._follow(task_id, scope, context, until_settled=True)
        if want is Want.SETTLED:
            return await self.settled(task_id, scope, context.account)
        return await self._log(task_id, scope, context.account)

    async def _keep_files(
        self, message: Message, task_id: str, scope: Scope, context: RequestContext
    ) -> None:
        if message.task_id:  # Nobody may tie a file to another's task.
            await self._load(task_id, scope, NO_ENTRIES)
        await keep_named_files(self.system.files, message, task_id, scope, context)

    async def owner_of(self, task_id: str) -> Scope:
        return (await self._load(task_id, None, NO_ENTRIES)).scope

    async def _is_in_inbox(self, task_id: str, scope: Scope, key: SendKey) -> bool:
        task = await self._load(task_id, scope, NO_ENTRIES)
        return task.posted > 0 and await self.posts.is_in_inbox(task_id, key)

    async def retry_held(self, task_id: str) -> TaskLog:
        """Have a held task go on, whoever's it is."""
        return await retry_held(self.system.directory, await self._load(task_id, None, NO_ENTRIES))

    async def create_once(self, task_id: str, delivery: Deliver) -> TaskLog:
        """Make a task of a delivery that needs no check, or find the one that its key has made."""
        try:
            log: TaskLog = await self._ask(task_id, delivery, is_new=True)
        except KeyTaken:
            first = delivery.send_key and await self._first_use(delivery.send_key, delivery.scope)
            if not first:  # That task has been deleted since.
                return await self.create_once(task_id, structs.replace(delivery, reply=Promise()))
            log = await self._log(first, delivery.scope, None)
        return log

    async def _check_memory(self, task_id: str, scope: Scope) -> None:
        """Refuse a message for a resting task whose next turn could not read its memory."""
        task = await self._load(task_id, scope, NO_ENTRIES)
        if task.phase is Phase.RESTING:
            context = await self.system.store.read(lambda store: store.context(scope, task.context_id))
            try:
                self.system.agent.memory.load(context.memory)
            except BehaviourError as error:
                logger.warning("%s", error, exc_info=error, extra=log_ids(task_id, task.context_id))
                raise UnsupportedOperation(f"{error} Task {task_id} stays as it is.") from error

    async def settled(self, task_id: str, scope: Scope, account: Account | None = None) -> TaskLog:
        log: TaskLog = await self._ask(
            task_id, Await(Promise(), scope, ancestors=CALLING_TURNS.get()), account
        )
        return log

    async def at_rest(self, task_id: str, scope: Scope) -> StoredTask:
        """Wait until the task has no turn. The result has none of its entries."""
        await self._ask(task_id, Await(Promise(), scope, rest=True, ancestors=CALLING_TURNS.get()))
        return await self._load(task_id, scope, NO_ENTRIES)

    async def resume(self, request: SendMessageRequest, key: str, name: str | None = None) -> TaskLog:
        """Wake a resting task, or answer its callback of that name, whoever's it is."""
        task_id = request.message.task_id
        scope = await self.owner_of(task_id)
        request = structs.replace(request, message=structs.replace(request.message, role=Role.AGENT))
        if name is not None:
            self._check.send(request)
            await keep_named_files(self.system.files, request.message, task_id, scope, RequestContext())
            message = encode(structs.replace(request.message, task_id="", context_id=""))
            await self.posts.to_named_callback(task_id, name, message, key)
            return await self._log(task_id, scope, None)
        context = RequestContext(idempotency_key=key and f"resume {task_id} {key}")
        while True:
            try:
                log: TaskLog = await self.deliver(
                    request, scope, context, Want.ACCEPTED, trigger=Trigger.RESUME
                )
            except TaskIsBusy:
                # The outside job may be done before the turn that started it has returned `Wait`. But without
                # a key, a turn that was itself resumed makes this look like a repeat.
                note = (await self._load(task_id, None, NO_ENTRIES)).note
                if not key and Continuation.decode(note).is_resumed:
                    raise
                await self.at_rest(task_id, scope)
            else:
                return log

    def _send_key(self, request: SendMessageRequest, context: RequestContext) -> SendKey:
        self._check.id("Idempotency-Key", context.idempotency_key)
        # A retry may well have a new message id, and another way of waiting.
        content = structs.replace(request.message, message_id=""), request.metadata
        digest = hashlib.sha256(msgspec.json.encode(content, order="sorted", enc_hook=dump_model)).digest()
        return SendKey(context.idempotency_key, digest)

    async def _first_use(self, key: SendKey, scope: Scope) -> str | None:
        found = await self.system.store.read(lambda store: store.find_key(scope, key.key))
        if found is not None and found[1] != key.digest:
            raise InvalidParams("This Idempotency-Key was used for another message. Use a new key.")
        return found[0] if found else None

    async def _follow(
        self, task_id: str, scope: Scope, context: RequestContext, *, until_settled: bool
    ) -> Subscriber:
        after = validation.event_number(context.last_event_id)
        if after and (catchup := self.limits.subscribe_replay_catchup):
            with self.supervisor.scope("subscribe_replay_catchup", catchup, task_id):
                await self._ask(task_id, Await(Promise(), scope, event=after), context.account)
        subscriber: Subscriber = await self._ask(
            task_id, Subscribe(Promise(), scope, after, until_settled, context.holder), context.account
        )
        return subscriber

    # Every operation on a task passes `_load` or `_ask`.

    async def _log(self, task_id: str, scope: Scope, account: Account | None) -> TaskLog:
        """The account has room for the log by the time it is returned, and holds nothing while it waits."""
        store = self.system.store
        log = await self._read_log(task_id, scope, store.load if account is None else store.load_if_small)
        size = log if isinstance(log, int) else log_size(log)
        if account is not None and size > SMALL:
            if isinstance(log, int) or not account.reserve_nowait(size):
                del log
                await account.reserve(size)
                log = await self._read_log(task_id, scope, store.load_large)
            await account.pace(size)
        assert isinstance(log, TaskLog)
        return log

    async def _read_log(self, task_id: str, scope: Scope, load: _Load) -> TaskLog | int:
        """The log, or roughly its size if the store has withheld it."""
        folds = self.system.folds
        known = folds.latest.get(task_id)
        stored = await self._load(task_id, scope, known.count if known else 0, load)
        if stored.withheld:
            return stored.withheld + (log_size(known.log) if known else 0)
        if known or len(stored.entries) >= LONG_LOG:
            if log := await folds.catch_up(known, stored):
                return log
            if known:
                stored = await self._load(task_id, scope, 0, load)
        return stored.withheld or TaskLog(task_id, stored.context_id, stored.entries)

    async def _load(
        self, task_id: str, scope: Scope | None, after: int = 0, load: _Load | None = None
    ) -> StoredTask:
        """Reads need no task actor: the store has all that anyone may see."""
        self._name_task(task_id)
        stored = await (load or self.system.store.load)(task_id, after)
        if stored is None or (scope is not None and stored.scope != scope):
            raise TaskNotFound.of(task_id)
        return stored

    async def _ask(
        self, task_id: str, request: TaskRequest, account: Account | None = None, *, is_new: bool = False
    ) -> Any:
        """Where an actor would have to read the task from a database, the account first finds room for it."""
        self._name_task(task_id)
        may_load = is_new or account is None or not self.system.store.is_shared
        reply, directory = cast("Promise[Any]", request.reply), self.system.directory
        directory.tell(Route(reply, task_id, request, is_new, may_load))
        try:
            answer = await reply.wait()
        except Unavailable as error:
            if type(request) is not Deliver:  # the task exists, so the caller must not send its message again
                error.metadata = {**error.metadata, "taskId": task_id}
            raise
        finally:
            if reply.abandoned:
                directory.tell(Forward(task_id, Forget(reply)))
        if answer is not NOT_LOADED:
            return answer
        assert account is not None
        if size := (await self._load(task_id, request.scope, 0, self.system.store.load_if_small)).withheld:
            await account.keep(COPIES * size)
        return await self._ask(task_id, structs.replace(request, reply=Promise()))

    def _name_task(self, task_id: str) -> None:
        self._check.id("The task's id", task_id)
        if self.tracer is not None:
            self.tracer.request_is_about(task_id)


def _settled(answer: bytes, context: RequestContext) -> bytes:
    return answer if context.account is None else context.account.settle(answer)


def _served_card(card: AgentCard, limits: HandlerLimits, *, has_extended: bool) -> AgentCard:
    capabilities = structs.replace(
        card.capabilities,
        extensions=(*card.capabilities.extensions, _IDEMPOTENCY, files_extension(limits)),
        push_notifications=True,
        extended_agent_card=has_extended or None,
    )
    return structs.replace(card, capabilities=capabilities)
