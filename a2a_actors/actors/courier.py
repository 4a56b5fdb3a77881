"""Keeps one task's push actors in step with its configs, under the task's push lease.

Only the runtime that holds the lease delivers. Positions are saved when the lease is renewed or released,
so after a crash a webhook hears again of what it had, never less. The lease is released when the task has
no turn and no delivery is due soon; the store then says when one is.
"""

from enum import Enum, auto
from math import inf
from typing import TYPE_CHECKING, TypeAlias, assert_never, final

from msgspec import Struct

from ..protocol import v03
from ..protocol.card import PROTOCOL_VERSION
from ..protocol.errors import Unavailable
from ..protocol.lifecycle import Phase
from ..protocol.log import Entry, TaskLog
from ..stores.contract import PushEntry, PushLease
from .alarms import Recipient
from .mailbox import Actor
from .messages import DropWebhook, Signal
from .push import Gone, Next, Notification, Nudge, PushActor, Rested
from .push_feed import PushFeed

if TYPE_CHECKING:
    from .system import System

_RETRY_FOR = 24 * 3600
_RENEWALS_PER_LEASE = 4
_AFTER_STORE_FAILURE = 1
# A longer wait is left to a shared store, so that dead webhooks hold no memory.
_LONGEST_RESIDENT_WAIT = 30
# Nobody else can take the lease of an unshared store, and renewing only shows whether it still has the task.
_UNSHARED_RENEWAL = 60
_NEVER = 1e9


@final
class Progress(Struct, frozen=True):
    entries: tuple[Entry, ...]
    phase: Phase
    updated: int
    push_revision: int


@final
class Leased(Struct, frozen=True):
    is_granted: bool


@final
class _Configs(Struct, frozen=True):
    entries: tuple[PushEntry, ...] | None  # None if the store failed
    deleted: tuple[str, ...] = ()


class _Timer(Enum):
    RENEW = auto()


CourierMessage: TypeAlias = (
    Progress | Next | Rested | Gone | DropWebhook | Leased | _Configs | _Timer | Signal
)


class Courier(Actor[CourierMessage]):
    kind = "courier"

    def __init__(self, system: "System", task: Recipient, earlier: TaskLog) -> None:
        super().__init__(system.supervisor)
        self._system = system
        self._task = task
        self._task_id = earlier.task_id
        self._feed = PushFeed(earlier, system.limits)
        self._pushers: dict[str, PushActor] = {}
        self._gone: set[str] = set()  # answered 410, and not yet deleted from the store
        self._dropped: set[str] = set()  # since the last read of the configs began
        self._phase = Phase.QUEUED
        self._updated_at = 0.0
        self._revision = 0
        self._held_until = -inf
        self._renewal = self.supervisor.alarm(self, _Timer.RENEW)
        self._wants_lease = self._wants_configs = True
        self._is_calling_store = self._is_backing_off = self._is_releasing = self._is_leaving = False
        self._asked_at, self._asked_at_event = 0.0, 0

    @property
    def last_event(self) -> int:
        return self._feed.last_event

    def _receive(self, message: CourierMessage) -> None:
        if type(message) is Next:
            message.promise.give(self._notification(message))
            return
        if type(message) is Progress:
            self._on_progress(message)
        elif type(message) is Leased:
            self._on_leased(message.is_granted)
        elif type(message) is _Configs:
            self._gone.difference_update(message.deleted)
            self._on_configs(message.entries)
        elif type(message) is Gone:
            self._gone.add(message.config_id)
            self._drop(message.config_id)
        elif type(message) is DropWebhook:
            self._drop(message.config_id)
        elif isinstance(message, Signal):
            self._on_signal(message)
        elif message is _Timer.RENEW:
            self._wants_lease, self._is_backing_off = True, False
        elif message is not Rested.RESTED:
            assert_never(message)
        self._step()

    def _receive_late(self, message: CourierMessage) -> None:
        if type(message) is Next:
            message.promise.give(None)

    def _crashed(self, message: CourierMessage) -> None:
        self._receive_late(message)
        self._exit()

    def _on_signal(self, signal: Signal) -> None:
        if signal is Signal.STORE_FAILED:
            self._back_off()
        elif signal is Signal.HAND_OVER:
            self._is_leaving = True
        elif signal is Signal.ABORT:
            self._exit()

    def _on_progress(self, progress: Progress) -> None:
        now = self.supervisor.now()
        if progress.entries:
            self._feed.extend(progress.entries, now)
        if progress.entries or not self._updated_at:
            self._updated_at = now - max(self._system.wall_clock() - progress.updated, 0) / 1e6
        self._phase = progress.phase
        if progress.push_revision != self._revision:
            self._revision, self._wants_configs = progress.push_revision, True
        self._nudge()

    def _nudge(self) -> None:
        if self._holds_lease:
            for pusher in self._pushers.values():
                if pusher.position < self._feed.last_event and not pusher.is_delivering:
                    pusher.tell(Nudge.MORE)

    @property
    def _holds_lease(self) -> bool:
        return not self._is_releasing and self.supervisor.now() < self._held_until

    @property
    def _resting_for(self) -> float:
        return self.supervisor.now() - self._updated_at if self._phase >= Phase.RESTING else 0

    def _notification(self, request: Next) -> Notification | None:
        feed, now = self._feed, self.supervisor.now()
        # Protocol 0.3 has no payload but the whole Task, which is too much to send for each chunk.
        is_legacy = request.version != PROTOCOL_VERSION
        event = feed.next_status(request.position) if is_legacy else request.position + 1
        has_given_up = request.has_missed and self._resting_for > _RETRY_FOR
        if event > feed.last_event or not self._holds_lease or has_given_up:
            return None
        deadline = None if request.has_missed else feed.deadline_of(event, now)
        if deadline is None:
            if not request.has_missed:
                self.supervisor.count("push", "skipped")
            event, deadline = feed.last_event, now + self._system.limits.push_delivery_budget
            body = feed.snapshot(event)
        else:
            body = feed.snapshot(event) if is_legacy else feed.event(event)
        return Notification(event, v03.push_payload(body) if is_legacy else body, deadline, self._resting_for)

    def _drop(self, config_id: str) -> None:
        self._wants_configs = True
        self._dropped.add(config_id)
        if pusher := self._pushers.pop(config_id, None):
            pusher.tell(Nudge.STOP)

    def _step(self) -> None:
        if self._stopped or self._is_calling_store:
            return
        holds_lease = self._holds_lease
        if self._is_backing_off or not (holds_lease or self._wants_lease):
            is_another_runtimes = not self._is_backing_off
            if self._is_leaving or (
                is_another_runtimes and self._phase >= Phase.RESTING and not self._pushers
            ):
                self._exit()
        elif self._wants_lease or self._may_release():
            self._is_calling_store = True
            self._system.store.push_leases.ask(self)
        elif self._wants_configs:
            self._is_calling_store, self._wants_configs = True, False
            self._dropped.clear()
            self.supervisor.spawn(self._read_configs, tuple(self._gone))

    def _may_release(self) -> bool:
        if self._wants_configs or (self._pushers and self._phase < Phase.RESTING and not self._is_leaving):
            return False
        if any(pusher.is_delivering for pusher in self._pushers.values()):
            return False
        wait = self._next_retry_in()
        return (
            wait == inf or self._is_leaving or (self._system.store.shared and wait > _LONGEST_RESIDENT_WAIT)
        )

    def _next_retry_in(self) -> float:
        return (
            min((pusher.retry_at for pusher in self._pushers.values()), default=inf) - self.supervisor.now()
        )

    def take_lease(self) -> PushLease:
        """Asked by the store actor, in its own step."""
        self._wants_lease = False
        self._is_releasing = self._holds_lease and self._may_release()
        self._asked_at, self._asked_at_event = self.supervisor.now(), self._feed.last_event
        positions = {config_id: pusher.position for config_id, pusher in self._pushers.items()}
        due_in = self._system.limits.lease_duration
        if self._is_releasing and self._resting_for > _RETRY_FOR:
            due_in = _NEVER  # a later turn starts with a snapshot, since the positions stay behind
            if self._phase is Phase.FINISHED:
                positions = dict.fromkeys(positions, self._feed.last_event)
        elif self._is_releasing:
            wait = self._next_retry_in()
            due_in = 0 if wait == inf else max(wait, 0)
        return PushLease(self._task_id, due_in, tuple(positions.items()), self._is_releasing)

    def _on_leased(self, is_granted: bool) -> None:
        limits, is_shared = self._system.limits, self._system.store.shared
        was_release, self._is_releasing, self._is_calling_store = self._is_releasing, False, False
        self._renewal.set(limits.lease_duration / _RENEWALS_PER_LEASE if is_shared else _UNSHARED_RENEWAL)
        if is_granted and not was_release:
            self._held_until = self._asked_at + limits.lease_duration if is_shared else inf
            self._nudge()
            return
        has_news = self._wants_configs or self._feed.last_event > self._asked_at_event
        if is_granted and not has_news:
            self._exit()
            return
        self._held_until, self._wants_lease = -inf, is_granted
        for config_id in tuple(self._pushers):
            self._drop(config_id)

    async def _read_configs(self, gone: tuple[str, ...]) -> None:
        store = self._system.store
        try:
            for config_id in gone:
                await store.call(store.backend.delete_push, self._task_id, config_id)
            self.tell(_Configs(tuple(await store.call(store.backend.push_configs, self._task_id)), gone))
        except Unavailable:
            self.tell(_Configs(None))

    def _on_configs(self, entries: tuple[PushEntry, ...] | None) -> None:
        self._is_calling_store = False
        if entries is None:
            self._wants_configs = True
            self._back_off()
            return
        stored = {entry.id: entry for entry in entries}
        for config_id, pusher in tuple(self._pushers.items()):
            if config_id not in stored or stored[config_id].config != pusher.entry.config:
                self._pushers.pop(config_id).tell(Nudge.STOP)
        for config_id, entry in stored.items():
            if config_id not in self._pushers and config_id not in self._dropped:
                self._pushers[config_id] = PushActor(self._system, self, self._task_id, entry)
        self._nudge()

    def _back_off(self) -> None:
        self._is_calling_store = self._is_releasing = False
        self._is_backing_off = True
        self._renewal.set(_AFTER_STORE_FAILURE)

    def _exit(self) -> None:
        self._stop()
        self._renewal.close()
        for config_id in tuple(self._pushers):
            self._drop(config_id)
        self._task.tell(Signal.WEBHOOKS_DONE)
