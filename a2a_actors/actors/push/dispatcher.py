"""Keeps one task's push actors in step with its configs, under the task's push lease.

Only the runtime that holds the lease delivers. The lease is released, and positions are saved with it, when
the task has no turn and no delivery is due soon; the store then says when one is. So after a crash a webhook
may hear again of what it had, and never hears less. The courier holds a trio task only to visit the store.
"""

from enum import Enum, auto
from math import inf
from typing import TYPE_CHECKING, TypeAlias, assert_never, final

from msgspec import Struct, structs

from ...protocol import v03
from ...protocol.card import PROTOCOL_VERSION
from ...protocol.errors import Unavailable
from ...protocol.lifecycle import Phase
from ...protocol.log import Entry, TaskLog
from ...stores.contract import PushEntry, PushLease
from ..actor import Actor
from ..task.messages import DropWebhook, Signal
from ..timers import Recipient
from .actor import Gone, Next, Notification, Nudge, PushActor, Rested
from .feed import PushFeed

if TYPE_CHECKING:
    from ..system import System

_RETRY_FOR = 24 * 3600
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


class _Standing(Enum):
    """With the store. As a message, it is the courier's next one."""

    DUE = auto()  # to take or renew the lease
    VISITING = auto()
    HOLDING = auto()
    REFUSED = auto()  # another runtime has the lease, or the task is gone
    FAILED = auto()
    RELEASED = auto()


CourierMessage: TypeAlias = Progress | Next | Rested | Gone | DropWebhook | _Standing | Signal


class Courier(Actor[CourierMessage]):
    kind = "courier"

    def __init__(self, system: "System", task: Recipient, earlier: TaskLog) -> None:
        super().__init__(system.supervisor)
        self._system = system
        self._task = task
        self._task_id = earlier.task_id
        self._ids = earlier.task_id, earlier.context_id
        self._feed = PushFeed(earlier, system.limits)
        self._first_known = self._feed.last_event
        self._phase = Phase.QUEUED
        self._updated_at = -inf

        self._standing = _Standing.DUE
        self._held_until = -inf
        self._next_visit = self.supervisor.alarm(self, _Standing.DUE)
        self._is_leaving = False

        self._pushers: dict[str, PushActor] = {}
        self._revision = 0
        self._has_old_configs = True
        self._dropped: set[str] = set()  # since the last read of the configs began
        self._left_off: dict[str, PushEntry] = {}  # where dropped configs had got to, until the next read
        self._gone: set[PushEntry] = set()  # answered 410, and not yet deleted from the store

    @property
    def last_event(self) -> int:
        return self._feed.last_event

    def _receive(self, message: CourierMessage) -> None:
        if type(message) is Next:
            message.promise.give(self._notification(message))
            return
        if type(message) is Progress:
            self._on_progress(message)
        elif isinstance(message, _Standing):
            self._standing = message
        elif type(message) is Gone:
            self._gone.add(PushEntry(message.entry.id, message.entry.config))
            self._drop(message.entry.id)
        elif type(message) is DropWebhook:
            self._drop(message.config_id)
        elif message is Signal.HAND_OVER:
            self._is_leaving = True
        elif isinstance(message, Signal):
            self._exit()
            return
        elif message is not Rested.RESTED:
            assert_never(message)
        self._step()

    def _receive_late(self, message: CourierMessage) -> None:
        if type(message) is Next:
            message.promise.give(None)

    def _crashed(self, message: CourierMessage) -> None:
        self._receive_late(message)
        self._exit()

    def _step(self) -> None:
        standing = self._standing
        if standing is _Standing.DUE or (standing is _Standing.HOLDING and self._needs_configs()):
            self._standing, renew_at = _Standing.VISITING, self._next_visit.due
            self._next_visit.clear()  # one visit at a time
            self.supervisor.spawn(self._visit_store, standing is _Standing.DUE, renew_at)
        elif standing is _Standing.RELEASED or (
            self._is_leaving and standing in (_Standing.REFUSED, _Standing.FAILED)
        ):
            self._exit()
        elif standing is _Standing.REFUSED:
            # The holder may leave without having seen the latest events, and put them off for a long while.
            has_news = self._phase < Phase.RESTING or self.last_event > self._first_known
            if not (has_news and self._system.store.shared):
                self._exit()

    def _exit(self) -> None:
        self._stop()
        self._next_visit.close()
        self._drop_all()
        self._task.tell(Signal.WEBHOOKS_DONE)

    # Deliveries.

    def _on_progress(self, progress: Progress) -> None:
        now = self.supervisor.now()
        if progress.entries:
            self._feed.extend(progress.entries, now)
        if progress.entries or self._updated_at == -inf:
            self._updated_at = now - max(self._system.wall_clock() - progress.updated, 0) / 1e6
        self._phase = progress.phase
        if progress.push_revision != self._revision:
            self._revision, self._has_old_configs = progress.push_revision, True
        self._nudge()

    def _nudge(self) -> None:
        if self._holds_lease:
            for pusher in self._pushers.values():
                if pusher.position < self._feed.last_event and not pusher.is_delivering:
                    pusher.tell(Nudge.MORE)

    @property
    def _holds_lease(self) -> bool:
        return self.supervisor.now() < self._held_until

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
        self._has_old_configs = True
        self._dropped.add(config_id)
        if pusher := self._pushers.pop(config_id, None):
            self._left_off[config_id] = structs.replace(pusher.entry, position=pusher.position)
            pusher.tell(Nudge.STOP)

    def _drop_all(self) -> None:
        for config_id in tuple(self._pushers):
            self._drop(config_id)

    # The lease and the configs.

    def _needs_configs(self) -> bool:
        """To catch up with them, or to check them before a release."""
        return self._has_old_configs or self._may_release()

    def _may_release(self) -> bool:
        if self._has_old_configs or not self._holds_lease:
            return False
        if self._phase < Phase.RESTING and not self._is_leaving:
            return False
        if any(pusher.is_delivering for pusher in self._pushers.values()):
            return False
        wait = self._next_retry_in()
        return (
            wait == inf or self._is_leaving or (self._system.store.shared and wait > _LONGEST_RESIDENT_WAIT)
        )

    def _next_retry_in(self) -> float:
        soonest = min((pusher.retry_at for pusher in self._pushers.values()), default=inf)
        return soonest - self.supervisor.now()

    async def _visit_store(self, wants_lease: bool, renew_at: float) -> None:
        system, now = self._system, self.supervisor.now
        if wants_lease:
            renew_at = now() + (system.renewal_interval if system.store.shared else _UNSHARED_RENEWAL)
        standing = _Standing.FAILED
        try:
            if wants_lease and not await self._take_lease():
                standing = _Standing.REFUSED
            else:
                standing = await self._review() if self._needs_configs() else _Standing.HOLDING
        except Unavailable:
            renew_at = now() + _AFTER_STORE_FAILURE
        finally:
            if standing is not _Standing.DUE:
                self._next_visit.set(renew_at - now())
            self.tell(standing)

    async def _take_lease(self) -> bool:
        store, duration = self._system.store, self._system.limits.lease_duration
        self._has_old_configs |= not self._holds_lease
        until = self.supervisor.now() + duration if store.shared else inf
        if await store.lease_push(PushLease(self._task_id, duration)):
            self._held_until = until
            self._nudge()
            return True
        self._held_until = -inf
        self._drop_all()
        return False

    async def _review(self) -> _Standing:
        # The store knows a position by the config's id alone, and a replacement must not inherit it. One
        # that comes after this read starts past any position that was reached before it.
        reached = self._advances()
        await self._read_configs()
        if self._stopped or not self._may_release() or self._advances() != reached:
            return _Standing.HOLDING
        return await self._release({pusher.entry.id: position for pusher, position in reached.items()})

    def _advances(self) -> dict[PushActor, int]:
        return {p: p.position for p in self._pushers.values() if p.position > p.entry.position}

    async def _read_configs(self) -> None:
        store = self._system.store
        self._has_old_configs = False
        self._dropped.clear()
        gone, stored = frozenset(self._gone), {}
        try:
            for entry in await store.call(store.backend.push_configs, self._task_id):
                if PushEntry(entry.id, entry.config) in gone:
                    await store.call(store.backend.delete_push, self._task_id, entry.id)
                else:
                    stored[entry.id] = entry
        except Unavailable:
            self._has_old_configs = True
            raise
        self._gone -= gone
        for config_id, pusher in tuple(self._pushers.items()):
            if config_id not in stored or stored[config_id].config != pusher.entry.config:
                self._pushers.pop(config_id).tell(Nudge.STOP)
        for config_id, entry in stored.items():
            if not (config_id in self._pushers or config_id in self._dropped or self._stopped):
                self._start_pusher(entry)
        self._left_off = {key: entry for key, entry in self._left_off.items() if key in self._dropped}

    def _start_pusher(self, entry: PushEntry) -> None:
        pusher = self._pushers[entry.id] = PushActor(self._system, self, self._ids, entry)
        # Word of a deletion may come after its id has been put again, and so drop a config that lives on.
        if (left_off := self._left_off.get(entry.id)) and left_off.config == entry.config:
            pusher.position = max(entry.position, left_off.position)
        if pusher.position < self.last_event:
            pusher.tell(Nudge.MORE)

    async def _release(self, positions: dict[str, int]) -> _Standing:
        known, wait = self.last_event, self._next_retry_in()
        due_in = 0 if wait == inf else max(wait, 0)
        if self._resting_for > _RETRY_FOR:
            due_in = _NEVER  # a later turn starts with a snapshot, since the positions stay behind
            if self._phase is Phase.FINISHED:
                positions = dict.fromkeys(self._pushers, known)
        self._held_until = -inf  # even if the call seems to fail
        await self._system.store.lease_push(PushLease(self._task_id, due_in, tuple(positions.items()), True))
        if not (self._has_old_configs or self.last_event > known):
            return _Standing.RELEASED
        self._drop_all()
        return _Standing.DUE
