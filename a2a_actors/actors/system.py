"""The actors of one runtime, wired together, and the order in which they stop."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import trio

from ..behaviour.agent import Agent
from ..observability.metrics import Statistics
from ..protocol.ids import new_id
from ..stores.contract import Store
from ..webhooks.contract import PushSender
from .directory import Directory
from .push.slots import PushSlots
from .store.actor import StoreActor
from .store.leases import Replication
from .supervisor import Supervisor
from .task.actor import TaskActor
from .task.messages import Signal
from .task.pool import Runners

if TYPE_CHECKING:
    from ..observability.otel import Tracer

_RENEWALS_PER_LEASE = 4
_SHUTDOWN_POLL = 0.01
# How long the last replies and stream endings get to reach their peers.
_FAREWELL = 1


class ServerLoad(Protocol):
    """What a runtime needs to know of a server in front of it."""

    @property
    def connections(self) -> int: ...

    @property
    def requests_in_flight(self) -> int: ...


class System:
    def __init__(
        self,
        supervisor: Supervisor,
        agent: Agent,
        store: Store,
        push_sender: PushSender,
        resources: object,
        wall_clock: Callable[[], int],
        tracer: "Tracer | None" = None,
    ) -> None:
        self.supervisor = supervisor
        self.limits = supervisor.limits
        self.agent = agent
        self.tracer = tracer
        self.resources = resources
        self.servers: list[ServerLoad] = []
        self.push_sender = push_sender
        self.push_slots = PushSlots(self.limits)
        self.owner = new_id()  # this runtime's name in the store
        self.renewal_interval = self.limits.lease_duration / _RENEWALS_PER_LEASE
        self._wall_clock = wall_clock
        self._last_instant = 0
        self.store = StoreActor(supervisor, store, self.owner)
        self.runners = Runners(supervisor)
        self.directory = Directory(self)
        if store.shared:
            self.store.replication = Replication(self)

    def wall_clock(self) -> int:
        """Microseconds since the epoch, never the same twice, so that timestamps order our events."""
        self._last_instant = max(self._wall_clock() // 1000, self._last_instant + 1)
        return self._last_instant

    def statistics(self) -> Statistics:
        supervisor = self.supervisor
        waiting = sum(task.mailbox_depth for task in self.directory.busy_tasks())
        return Statistics(
            actors=supervisor.live_actors(),
            turns=supervisor.turns,
            mailbox_depth=waiting + self.store.commits.depth + self.store.reads.depth,
            connections=sum(server.connections for server in self.servers),
            counters=supervisor.counters(),
        )

    async def shut_down(self) -> None:
        """Let turns finish, settle those that do not, store that, and only then stop the actors."""
        supervisor, limits, directory = self.supervisor, self.limits, self.directory
        supervisor.stopping = True
        await self._until(lambda: not supervisor.turns, limits.shutdown_grace)
        for task in directory.busy_tasks():
            if task.holds_lease:
                task.tell(Signal.SHUT_DOWN)
        await self._until_no_task(lambda task: not task.is_saved, limits.store_timeout)
        await self._until(lambda: not supervisor.turns, limits.executor_drain_timeout)
        for task in directory.busy_tasks():
            task.tell(Signal.HAND_OVER)
        await self._until_no_task(lambda task: task.has_webhooks_to_call, limits.push_delivery_timeout)
        await self._until_no_task(lambda task: task.is_telling_last, _FAREWELL)
        directory.close()
        await self._until(lambda: not any(server.requests_in_flight for server in self.servers), _FAREWELL)
        supervisor.has_stopped = True

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        with self.supervisor.deadline(seconds):
            while not condition():
                await trio.sleep(_SHUTDOWN_POLL)

    async def _until_no_task(self, is_busy: Callable[[TaskActor], bool], seconds: float) -> None:
        await self._until(lambda: not any(map(is_busy, self.directory.busy_tasks())), seconds)
