"""The chores of a runtime on a shared store: keep its leases, notice others' writes, pick up after them.

Each is a child of the supervisor. It rides out a store that is down; any other exception restarts it.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from operator import methodcaller

import trio

from ...protocol.errors import Unavailable
from ...stores.contract import Mark
from ..actor import Promise
from ..messages import Address, Changed, Forward, Hints, ListTasks
from ..supervisor import Child, Supervisor
from .client import StoreClient

_SWEEP_INTERVAL = 1
_SWEEP_LIMIT = 2000
_RENEWALS_PER_CALL = 256  # each call holds locks that other replicas may be waiting for


def chores(supervisor: Supervisor, store: StoreClient, directory: Address, owner: str) -> list[Child]:
    limits, work = supervisor.limits, _Chores(supervisor, store, directory, owner)
    every = partial(partial, _repeat, supervisor)
    return [
        Child(
            "reattach poll",
            every("subscribe_reattach_interval", limits.subscribe_reattach_interval, work.poll),
        ),
        Child("lease renewal", every("lease_duration", limits.lease_renewal_interval, work.renew)),
        Child("due sweep", every("due sweep", _SWEEP_INTERVAL, work.sweep)),
        Child("change listener", work.listen),
    ]


async def _repeat(
    supervisor: Supervisor, limit: str, interval: float, chore: Callable[[], Awaitable[None]]
) -> None:
    while True:
        began = supervisor.now()
        with suppress(Unavailable):
            await chore()
        with supervisor.scope(limit, began + interval - supervisor.now()):
            await trio.sleep_forever()


class _Chores:
    def __init__(self, supervisor: Supervisor, store: StoreClient, directory: Address, owner: str) -> None:
        self._supervisor = supervisor
        self._store = store
        self._directory = directory
        self._owner = owner
        self._marks: dict[str, Mark | None] = {}  # from the last poll

    async def poll(self) -> None:
        """One query for all busy tasks. Only those that have changed since the last poll are told."""
        earlier, self._marks = self._marks, {}
        if watched := await self._task_ids(with_turn=False):
            marks = await self._store.read(lambda store: store.marks(watched))
            if not all(mark is None or type(mark) is Mark for mark in marks):
                raise TypeError("Store.marks must return a Mark or None for each task.")
            self._marks = dict(zip(watched, marks, strict=True))
            for task_id, mark in self._marks.items():
                if mark is None or mark != earlier.get(task_id):
                    self._directory.tell(Forward(task_id, mark or Changed()))

    async def renew(self) -> None:
        held, lease = await self._task_ids(with_turn=True), self._supervisor.limits.lease_duration
        for start in range(0, len(held), _RENEWALS_PER_CALL):
            await self._store.write(
                methodcaller("renew", self._owner, held[start : start + _RENEWALS_PER_CALL], lease)
            )

    async def sweep(self) -> None:
        if not self._supervisor.stopping:
            for task_id in await self._store.read(lambda store: store.due(_SWEEP_LIMIT)):
                self._directory.tell(Forward(task_id, Changed(is_due=True), wakes=True))

    async def listen(self) -> None:
        while True:
            try:
                self._directory.tell(Hints(frozenset(await self._store.wait_changed())))
            except Unavailable:
                await trio.sleep(_SWEEP_INTERVAL)

    async def _task_ids(self, *, with_turn: bool) -> tuple[str, ...]:
        self._directory.tell(ListTasks(reply := Promise[tuple[str, ...]](), with_turn))
        return await reply.wait()
