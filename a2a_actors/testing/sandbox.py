"""What a driver drives: one runtime after another on one store, under a skipping clock. All on trio."""

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, TypeVar, cast, final

import trio
import trio.testing
from msgspec import structs

from ..actors.logs import CALLING_TURNS
from ..actors.messages import Changed, Forward
from ..actors.store.client import NO_ENTRIES
from ..actors.supervisor import Child, Supervisor
from ..actors.system import System
from ..actors.task.runner import TurnRunner
from ..behaviour.agent import Agent
from ..behaviour.inbox import Inbox
from ..limits import HandlerLimits
from ..portal import TrioPortal
from ..protocol.ids import Scope
from ..protocol.lifecycle import Phase
from ..runtime.embedded import Runtime
from ..runtime.lifespan import HOSTING_RUNTIME
from ..runtime.service import Service
from ..stores.contract import Store, StoredTask
from ..stores.memory import MemoryStore
from ..webhooks.contract import PushSender
from .clock import SkippingClock, awaited_calls
from .crash_points import WatchedStore

T = TypeVar("T")

BASE_URL = "https://agent.invalid"
_MOST_DUE = 1000
# Rounding must not leave a timer of a day just short of a skip of a day.
_TIMER_SLACK = 0.001
_ENDLESS_LEASE = 10**10


class _WithoutPolling(Supervisor):
    """A sandbox wakes due tasks itself, and polling would make the clock stop at every second."""

    def start_child(self, child: Child) -> None:
        if child.name not in ("due sweep", "reattach poll"):
            super().start_child(child)


@final
class Sandbox:
    runtime: Runtime
    nursery: trio.Nursery

    def __init__(self, agent: Agent, limits: HandlerLimits, push_sender: PushSender, patience: float) -> None:
        limits = structs.replace(limits, lease_duration=_ENDLESS_LEASE)  # A crash ends the leases itself.
        self.clock = SkippingClock()
        self.store = WatchedStore(MemoryStore(limits, shared=True), limits.lease_duration)
        self._lifespans = AsyncExitStack()
        self.on_crash: Callable[[], None] = lambda: None
        self._agent = agent
        self._limits = limits
        self._push_sender = push_sender
        self._patience = patience
        self._resources: dict[Agent, object] = {}

    async def start(self) -> None:
        """A lifespan stands for the outside world here, so it is entered once and outlives each crash."""
        agent = self._agent
        HOSTING_RUNTIME.set(lambda: self.runtime)
        if agent.lifespan is not None and agent not in self._resources:
            with self.clock.advancing(self.nursery):
                self._resources[agent] = await self._lifespans.enter_async_context(agent.lifespan())
        self.store.is_cut_off = False
        await self.nursery.start(self._run)

    async def _run(self, task_status: trio.TaskStatus[None]) -> None:
        self._has_stopped = trio.Event()
        async with trio.open_nursery() as nursery:
            self._lifetime = nursery.cancel_scope
            system = System(
                _WithoutPolling(nursery, self._limits, None),
                self._agent,
                cast(Store, self.store),
                self._push_sender,
                self._resources.get(self._agent),
                self.clock.wall_clock,
            )
            system.served_url = BASE_URL
            self.runtime = Runtime(Service(system), Scope())
            task_status.started()
        self._has_stopped.set()

    async def _kill(self) -> None:
        self.store.is_cut_off, self.store.stopped = True, None
        self._end_turns()
        self._lifetime.cancel()
        with self.clock.advancing(self.nursery):
            await self._has_stopped.wait()
        for task_id, owner in self.store.owners.items():
            await self.store.renew(owner, [task_id], 0)

    def _end_turns(self) -> None:
        """A real kill takes the turns' threads with it. Here they must be told, or they wait for ever."""
        calls, doomed = list(awaited_calls()), set()
        for task, frame in calls:
            runner = frame.f_locals.get("self")
            if type(runner) is TurnRunner and runner.log.task_id in self.store.owners:
                runner.cancel(for_good=False)
                doomed.add(task)
            elif any(turn.task_id in self.store.owners for turn in task.context.get(CALLING_TURNS, ())[-1:]):
                doomed.add(task)
        for task, frame in calls:
            if task in doomed and frame.f_code is TrioPortal._perform.__code__:
                frame.f_locals["job"].cancel()

    async def close(self) -> None:
        if hasattr(self, "runtime"):
            await self._kill()
        with self.clock.advancing(self.nursery):
            await self._lifespans.aclose()
        self.clock.trio_clock.autojump_threshold = 0  # for the calls that were left to fail

    async def restart(self, agent: Agent | None = None) -> None:
        self.on_crash()
        await self._kill()
        self._agent = agent or self._agent
        await self.start()

    async def request(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call that is safe to repeat, and repeat it if the runtime crashes under it."""
        while True:
            # A send shields itself, so one whose runtime has died is left to fail, and is not waited for.
            results: list[T | Exception] = []
            self.nursery.start_soon(_capture, call, results)
            await trio.testing.wait_all_tasks_blocked()
            while not (results or self.store.is_cut_off):
                if not self.release():
                    await self.clock.advance()
                await trio.testing.wait_all_tasks_blocked()
            if not results:
                await self.restart()
            elif isinstance(results[0], Exception):
                raise results[0]
            else:
                return results[0]

    def release(self) -> bool:
        """Let a turn go on that `stop_at` has stopped, and return whether there was one."""
        stopped, self.store.stopped = self.store.stopped, None
        if stopped is not None:
            stopped.set()
        return stopped is not None

    async def settle(self) -> None:
        """Run until every task has finished, or waits for its caller, the outside world or a stored timer."""
        give_up = time.monotonic() + self._patience
        woken: set[str] = set()
        while time.monotonic() < give_up:
            await trio.testing.wait_all_tasks_blocked()
            if self.store.is_cut_off:
                await self.restart()
                woken = set()
                continue
            if self.store.stopped is not None:
                return
            due = set(await self.store.due(_MOST_DUE))
            if due - woken:
                for task_id in due - woken:
                    self.runtime.service.system.directory.tell(
                        Forward(task_id, Changed(is_due=True), wakes=True)
                    )
            elif due or await self._is_busy():
                await self.clock.advance()
            else:
                return
            woken = due
        raise TimeoutError(
            f"The agent was still at work after patience={self._patience:g} real seconds. Only trio's sleeps "
            "and turn.sleep can be skipped, not those of asyncio or of a thread."
        )

    async def _is_busy(self) -> bool:
        phases = [task.phase for task in await self.tasks()]
        running = phases.count(Phase.RUNNING)
        # A turn that is not durable waits for its inbox in memory.
        listening = sum(frame.f_code is Inbox._wait_for_news.__code__ for _, frame in awaited_calls())
        if listening and listening >= running:
            return False
        return bool(running or Phase.QUEUED in phases or self.runtime.statistics().turns)

    async def skip(self, seconds: float) -> None:
        """Jumps from one stored timer to the next."""
        end = trio.current_time() + seconds
        while self.store.stopped is None and (left := end - trio.current_time()) > 0:
            timers = [task.due_in for task in await self.tasks() if task.due_in is not None]
            self.clock.trio_clock.jump(max(min([left, *timers]), 0) + _TIMER_SLACK)
            await self.settle()

    async def tasks(self, after: int = NO_ENTRIES) -> list[StoredTask]:
        """In the order in which they were made."""
        found: list[Any] = await self.store.load([(task_id, after) for task_id in self.store.owners])
        return [task for task in found if task is not None]


async def _capture(call: Callable[[], Awaitable[T]], results: list[T | Exception]) -> None:
    try:
        results.append(await call())
    except Exception as error:
        results.append(error)
