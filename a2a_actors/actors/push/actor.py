"""The push actor: one config's position in a task's log, and its deliveries, one at a time.

It holds a trio task only while it delivers. Nothing waits for it.
"""

from enum import Enum, auto
from math import inf
from typing import TYPE_CHECKING, assert_never, final

import trio
from msgspec import Struct

from ...stores.contract import PushEntry
from ...webhooks.address_policy import parse_target
from ...webhooks.contract import PushRequest, WebhookRefused
from ...webhooks.registration import decode_registration
from ..actor import Actor, Promise
from ..logs import ids
from ..supervisor import logger
from ..timers import Recipient

if TYPE_CHECKING:
    from ..system import System

_GONE = 410
_WORTH_ANOTHER_ATTEMPT = (408, 425, 429)
# Between the three attempts of one delivery, as shares of `push_delivery_timeout`.
_RETRY_SHARES = (0.05, 0.15)
_FIRST_BACKOFF = 1
_LONGEST_BACKOFF = 900


class Notification(Struct, frozen=True):
    event: int
    body: bytes
    deadline: float
    resting_for: float  # how long the task has had no turn


@final
class Next(Struct, frozen=True):
    """Asks for what follows `position`. The answer is None if there is nothing to send now."""

    promise: Promise[Notification | None]
    position: int
    has_missed: bool
    version: str


@final
class Gone(Struct, frozen=True):
    entry: PushEntry


class Nudge(Enum):
    MORE = auto()  # there may be something to send
    BACKOFF_OVER = auto()
    STOP = auto()


class Rested(Enum):
    RESTED = auto()


class PushActor(Actor[Nudge]):
    __slots__ = (
        "_alarm",
        "_backoff",
        "_courier",
        "_has_missed",
        "_host",
        "_ids",
        "_registration",
        "_scope",
        "_system",
        "entry",
        "position",
    )

    kind = "push"

    def __init__(
        self, system: "System", courier: Recipient, task_ids: tuple[str, str], entry: PushEntry
    ) -> None:
        super().__init__(system.supervisor)
        self._system = system
        self._courier = courier
        self._ids = task_ids  # of the task and its context
        self.entry = entry
        self.position = entry.position
        self._registration = decode_registration(entry.config)
        self._host = parse_target(self._registration.config.url).host
        self._has_missed = False
        self._backoff = 0.0
        self._alarm = self.supervisor.alarm(self, Nudge.BACKOFF_OVER)
        self._scope: trio.CancelScope | None = None

    @property
    def is_delivering(self) -> bool:
        return self._scope is not None

    @property
    def retry_at(self) -> float:
        return self._alarm.due

    def _receive(self, message: Nudge) -> None:
        if message is Nudge.MORE or message is Nudge.BACKOFF_OVER:
            if self._scope is None and self._alarm.due == inf:
                self._scope = trio.CancelScope()
                self.supervisor.spawn(self._deliver_all, self._scope)
        elif message is Nudge.STOP:
            self._stop()
            self._alarm.close()
            if self._scope is not None:
                self._scope.cancel()
        else:
            assert_never(message)

    async def _deliver_all(self, scope: trio.CancelScope) -> None:
        try:
            with scope:
                while not self._stopped and (notification := await self._next()):
                    outcome = await self._deliver(notification)
                    self.supervisor.count("push", outcome)
                    if not self._record(outcome, notification):
                        break
        finally:
            self._scope = None
            self._courier.tell(Rested.RESTED)

    async def _next(self) -> Notification | None:
        request = Next(Promise(), self.position, self._has_missed, self._registration.version)
        self._courier.tell(request)
        return await request.promise.wait()

    def _record(self, outcome: str, notification: Notification) -> bool:
        """Returns whether to go on at once."""
        self._has_missed = outcome != "delivered"
        # Or dead webhooks would all queue for ever, and stay in memory, once they outnumber their slots.
        backs_off = outcome != "skipped" or self._is_failing(notification)
        if outcome == "delivered":
            self.position, self._backoff = notification.event, 0
        elif outcome == "gone":
            self._courier.tell(Gone(self.entry))
        elif backs_off:
            # The task's age carries the backoff across restarts, with nothing to store.
            doubled = max(2 * self._backoff, notification.resting_for / 2, _FIRST_BACKOFF)
            self._backoff = min(doubled, _LONGEST_BACKOFF)
            self._alarm.set(self._backoff)
        return outcome == "delivered" or not backs_off

    def _is_failing(self, notification: Notification) -> bool:
        return self._backoff > 0 or notification.resting_for > self._system.limits.push_delivery_budget

    async def _deliver(self, notification: Notification) -> str:
        system, now = self._system, self.supervisor.now
        timeout = system.limits.push_delivery_timeout
        delays = getattr(system.push_sender, "retry_delays", None)
        if delays is None:
            delays = [timeout * share for share in _RETRY_SHARES]
        held: list[tuple[str, bool]] = []
        has_had_its_time = False
        try:
            with self.supervisor.deadline(notification.deadline - now()) as scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                is_failing = self._is_failing(notification)
                await system.push_slots.acquire(self._host, is_failing=is_failing, held=held)
                started = now()
                # One that the budget cuts short is not to blame, unless that keeps happening.
                has_had_its_time = started + timeout <= scope.deadline or self._has_missed
                scope.deadline = min(started + timeout, scope.deadline)
                request = self._registration.request(notification.event, notification.body)
                outcome = await self._attempts(request, delays)
                self.supervisor.observe("push", outcome, now() - started)
                return outcome
        finally:
            system.push_slots.release(held)
        if not has_had_its_time:
            return "skipped"
        self._report("no answer in time")
        return "timeout_truncated" if sum(delays) >= timeout else "timeout"

    async def _attempts(self, request: PushRequest, delays: list[float]) -> str:
        for delay in (*delays, None):
            try:
                status = await self._system.push_sender.send(request)
            except Exception as error:
                # Only its kind: the text may quote the URL or a header.
                problem, may_pass = type(error).__name__, not isinstance(error, WebhookRefused)
            else:
                if 200 <= status < 300:
                    await trio.lowlevel.cancel_shielded_checkpoint()  # in case the sender never yields
                    return "delivered"
                if status == _GONE:
                    return "gone"
                problem, may_pass = f"status {status}", status >= 500 or status in _WORTH_ANOTHER_ATTEMPT
            if delay is None or not may_pass:
                break
            await trio.sleep(delay)
        self._report(problem)
        return "failed"

    def _report(self, problem: str) -> None:
        if not self._backoff:
            own = ids(*self._ids)
            logger.warning(
                "A webhook of task %s at %s failed: %s.", own["task_id"], self._host, problem, extra=own
            )
