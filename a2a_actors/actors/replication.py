"""The chores of a runtime on a shared store: keep its leases, notice others' writes, pick up after them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import trio

from ..protocol.errors import Unavailable
from .messages import Signal
from .task_core import TaskCore

if TYPE_CHECKING:
    from .system import System

_SWEEP_INTERVAL = 1
_SWEEP_LIMIT = 2000
_RENEWALS_PER_LEASE = 4
_RENEWALS_PER_CALL = 256  # each call holds locks that other replicas may be waiting for


class Replication:
    def __init__(self, system: "System") -> None:
        self._system = system
        self._store = system.store
        self._blocked: dict[TaskCore, str] = {}  # turns behind another runtime's, with their context's id
        limits, spawn = system.limits, system.supervisor.spawn
        spawn(_repeat, self._poll, limits.subscribe_reattach_interval)
        spawn(_repeat, self._renew, limits.lease_duration / _RENEWALS_PER_LEASE)
        spawn(_repeat, self._sweep, _SWEEP_INTERVAL)
        spawn(self._listen)

    def wake_on_change(self, context_id: str, task: TaskCore) -> None:
        self._blocked[task] = context_id

    async def _poll(self) -> None:
        self._blocked = {task: context for task, context in self._blocked.items() if task.is_waiting_to_start}
        tasks = [task for task in self._system.directory.busy_tasks() if task.is_stored]
        if tasks:
            marks = await self._store.call(self._store.backend.marks, [task.task_id for task in tasks])
            for task, mark in zip(tasks, marks, strict=True):
                if task.is_behind(mark):
                    task.tell(Signal.CHANGED)

    async def _renew(self) -> None:
        system = self._system
        held = [task.task_id for task in system.directory.busy_tasks() if task.holds_lease]
        for start in range(0, len(held), _RENEWALS_PER_CALL):
            some = held[start : start + _RENEWALS_PER_CALL]
            await self._store.call(
                self._store.backend.renew, system.owner, some, system.limits.lease_duration
            )

    async def _sweep(self) -> None:
        if not self._system.supervisor.stopping:
            for task_id in await self._store.call(self._store.backend.due, _SWEEP_LIMIT):
                self._system.directory.send(task_id, Signal.DUE)

    async def _listen(self) -> None:
        while True:
            try:
                changed = frozenset(await self._store.backend.wait_changed())
            except Exception as error:
                self._store.report(error)
                await trio.sleep(_SWEEP_INTERVAL)
                continue
            for task_id in changed:
                self._system.directory.send_if_busy(task_id, Signal.CHANGED)
            for task in [task for task, context in self._blocked.items() if context in changed]:
                task.tell(Signal.RETRY)


async def _repeat(chore: Callable[[], Awaitable[None]], interval: float) -> None:
    while True:
        due = trio.current_time() + interval
        with suppress(Unavailable):
            await chore()
        await trio.sleep_until(due)
