"""The chores of a runtime on a shared store: keep its leases, notice others' writes, pick up after them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import trio

from ...protocol.errors import Unavailable
from ..task.messages import Signal

if TYPE_CHECKING:
    from ..system import System

_SWEEP_INTERVAL = 1
_SWEEP_LIMIT = 2000
_RENEWALS_PER_CALL = 256  # each call holds locks that other replicas may be waiting for


class Replication:
    def __init__(self, system: "System") -> None:
        self._system = system
        self._store = system.store
        self._blocked: dict[str, str] = {}  # the contexts of tasks that wait behind another runtime's turn
        limits, spawn = system.limits, system.supervisor.spawn
        spawn(_repeat, self._poll, limits.subscribe_reattach_interval)
        spawn(_repeat, self._renew, system.renewal_interval)
        spawn(_repeat, self._sweep, _SWEEP_INTERVAL)
        spawn(self._listen)

    def wake_on_change(self, task_id: str, context_id: str) -> None:
        self._blocked[task_id] = context_id

    async def _poll(self) -> None:
        directory = self._system.directory
        self._blocked = {
            task_id: context
            for task_id, context in self._blocked.items()
            if (task := directory.busy_task(task_id)) and task.is_waiting_to_start
        }
        watched = [task.task_id for task in directory.busy_tasks() if task.is_stored]
        if watched:
            marks = await self._store.call(self._store.backend.marks, watched)
            for task_id, mark in zip(watched, marks, strict=True):
                if (task := directory.busy_task(task_id)) and task.is_behind(mark):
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
                changed = dict.fromkeys(await self._store.backend.wait_changed())
            except Exception as error:
                self._store.report(error)
                await trio.sleep(_SWEEP_INTERVAL)
                continue
            for task_id in changed:
                self._system.directory.send_if_busy(task_id, Signal.CHANGED)
            for task_id in [task_id for task_id, context in self._blocked.items() if context in changed]:
                self._system.directory.send_if_busy(task_id, Signal.RETRY)


async def _repeat(chore: Callable[[], Awaitable[None]], interval: float) -> None:
    while True:
        due = trio.current_time() + interval
        with suppress(Unavailable):
            await chore()
        await trio.sleep_until(due)
