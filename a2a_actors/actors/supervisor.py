"""Owns the nursery and every deadline, contains crashes, and keeps the counts.

Nothing that runs under it can cancel a sibling by raising.
"""

import contextvars
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple

import trio

from ..limits import HandlerLimits
from ..observability.metrics import Metrics
from .timers import Alarm, AlarmClock, Recipient

Args = TypeVarTuple("Args")

logger = logging.getLogger("a2a_actors")

_ACTOR_KINDS = ("task", "context", "subscriber", "push", "courier")


class Supervisor:
    def __init__(self, nursery: trio.Nursery, limits: HandlerLimits, metrics: Metrics | None) -> None:
        self.limits = limits
        self.stopping = False  # no more turns are accepted
        self.has_stopped = False
        self.turns = 0
        self.turns_begun = 0  # ever
        self._nursery = nursery
        self._metrics = metrics
        self._alarms = AlarmClock()
        self._actors = dict.fromkeys(_ACTOR_KINDS, 0)
        self._counters: defaultdict[tuple[str, str], int] = defaultdict(int)
        self.now = self._alarms.now
        self.spawn(self._keep_time)

    async def _keep_time(self) -> None:
        while True:  # one recipient that raises must not stop every other deadline
            await self._guarded(self._alarms.run, ())

    def spawn(self, function: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Run a task, with none of the caller's context variables."""
        start: Callable[..., None] = self._nursery.start_soon
        name = getattr(function, "__qualname__", function)  # or trio builds a string for each task
        contextvars.Context().run(start, self._guarded, function, args, name=name)

    # Protected, so that Ctrl-C goes to the program's main task and shuts down in good order.
    @trio.lowlevel.enable_ki_protection
    async def _guarded(self, function: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
        try:
            await function(*args)
        except* Exception as errors:
            self.report_crash("service", errors)

    def contain(self, function: Callable[[*Args], object], *args: *Args) -> None:
        try:
            function(*args)
        except Exception as error:
            logger.error("%r raised.", function, exc_info=error)

    def alarm(self, recipient: Recipient, message: object) -> Alarm:
        return Alarm(self._alarms, recipient, message)

    def deadline(self, seconds: float) -> trio.CancelScope:
        return trio.CancelScope(deadline=self.now() + seconds)

    def actor_started(self, kind: str) -> None:
        self._actors[kind] += 1

    def actor_stopped(self, kind: str) -> None:
        self._actors[kind] -= 1

    def report_crash(self, kind: str, error: BaseException) -> None:
        logger.error("A %s crashed. This is a fault in a2a_actors.", kind, exc_info=error)
        self.count("errors", "crash")

    def count(self, name: str, label: str) -> None:
        self._counters[name, label] += 1
        if self._metrics is not None:
            self.contain(self._metrics.count, name, label)

    def observe(self, name: str, label: str, seconds: float) -> None:
        if self._metrics is not None:
            self.contain(self._metrics.observe, name, label, seconds)

    def live_actors(self) -> dict[str, int]:
        return dict(self._actors)

    def counters(self) -> dict[str, int]:
        return {f"{name}.{label}": total for (name, label), total in sorted(self._counters.items())}
