"""Which id has which actor, and which of them are idle.

No method awaits, so looking an actor up and messaging it is one step, as is finding it idle and evicting it.
"""

from collections import OrderedDict
from typing import TYPE_CHECKING

from ..protocol.errors import Unavailable
from ..protocol.ids import Scope, new_id
from .context import ContextActor, ContextKey, Evict
from .task.actor import TaskActor
from .task.log import Journal
from .task.messages import Request, Signal, TaskMessage

if TYPE_CHECKING:
    from .system import System

_EVICT = Evict()
# Idle tasks with a larger copy of their log share room for one `max_task_size`.
_SMALL_COPY = 64 * 1024


class Directory:
    def __init__(self, system: "System") -> None:
        self._system = system
        self._limits = system.limits
        self._busy_tasks: dict[str, TaskActor] = {}
        self._idle_tasks: OrderedDict[str, TaskActor] = OrderedDict()  # longest idle first
        self._large_copies: OrderedDict[str, int] = OrderedDict()  # the sizes of those idle tasks
        self._large_copies_size = 0
        self._busy_contexts: dict[ContextKey, ContextActor] = {}
        self._free_contexts: OrderedDict[ContextKey, ContextActor] = OrderedDict()
        self._age_alarm = system.supervisor.alarm(self, Signal.DEADLINE)
        self._lost_turns: set[str] = set()  # grows only if an actor crashes
        self._is_closed = False

    def send(self, task_id: str, message: TaskMessage) -> None:
        """Give a request or a signal to a task's actor, starting one if there is none. It reports as busy."""
        if not self._refuses(message):
            actor = self._busy_tasks.get(task_id) or self._idle_tasks.get(task_id)
            (actor or TaskActor(self._system, Journal(task_id), is_new=False)).tell(message)

    def send_if_busy(self, task_id: str, message: TaskMessage) -> None:
        if actor := self._busy_tasks.get(task_id):
            actor.tell(message)

    def create(self, scope: Scope, context_id: str, message: TaskMessage) -> str:
        """Start a new task with this message, and return its id."""
        task_id = new_id()
        if not self._refuses(message):
            actor = TaskActor(self._system, Journal(task_id, scope, context_id or new_id()), is_new=True)
            actor.tell(message)
        return task_id

    def _refuses(self, message: TaskMessage) -> bool:
        if self._is_closed and isinstance(message, Request):
            message.promise.refuse(Unavailable("The agent has shut down."))
        return self._is_closed

    def task_is_busy(self, actor: TaskActor) -> None:
        self._busy_tasks[actor.task_id] = actor
        if self._idle_tasks:
            self._end_idling(actor.task_id)
            self._evict_surplus_tasks()

    def busy_tasks(self) -> tuple[TaskActor, ...]:
        return tuple(self._busy_tasks.values())

    def busy_task(self, task_id: str) -> TaskActor | None:
        return self._busy_tasks.get(task_id)

    def turn_was_lost(self, task_id: str) -> None:
        """Its actor has crashed, and the next one must not run that turn again."""
        self._lost_turns.add(task_id)

    def has_lost_turn(self, task_id: str) -> bool:
        return task_id in self._lost_turns

    def task_is_idle(self, actor: TaskActor, copy_size: int) -> None:
        if self._busy_tasks.pop(actor.task_id, None) is None:
            return
        if not self._idle_tasks:
            self._age_alarm.set(self._limits.max_token_age)
        actor.idle_since = self._system.supervisor.now()
        self._idle_tasks[actor.task_id] = actor
        if copy_size > _SMALL_COPY:
            self._large_copies[actor.task_id] = copy_size
            self._large_copies_size += copy_size
            while self._large_copies_size > self._limits.max_task_size:
                self._evict_task(next(iter(self._large_copies)))
        self._evict_surplus_tasks()

    def task_has_stopped(self, actor: TaskActor) -> None:
        if self._busy_tasks.pop(actor.task_id, None) is None:
            self._end_idling(actor.task_id)

    def _end_idling(self, task_id: str) -> None:
        self._idle_tasks.pop(task_id, None)
        self._large_copies_size -= self._large_copies.pop(task_id, 0)

    def _evict_surplus_tasks(self) -> None:
        surplus = len(self._busy_tasks) + len(self._idle_tasks) - self._limits.max_cancellation_tokens
        for _ in range(min(surplus, len(self._idle_tasks))):
            self._evict_oldest_task()

    def _evict_oldest_task(self) -> None:
        self._evict_task(next(iter(self._idle_tasks)))

    def _evict_task(self, task_id: str) -> None:
        actor = self._busy_tasks[task_id] = self._idle_tasks[task_id]  # until it has stopped
        self._end_idling(task_id)
        actor.tell(Signal.EVICT)

    def tell(self, _: Signal) -> None:
        """The alarm for the oldest idle task."""
        now = self._system.supervisor.now()
        while self._idle_tasks:
            since = next(iter(self._idle_tasks.values())).idle_since
            if (left := since + self._limits.max_token_age - now) > 0:
                self._age_alarm.set(left)
                return
            self._evict_oldest_task()

    def context(self, scope: Scope, context_id: str) -> ContextActor:
        """The context's actor, for a turn that joins it in the same step."""
        key = scope.tenant, scope.caller, context_id
        actor = self._busy_contexts.get(key)
        if actor is None:
            actor = self._free_contexts.pop(key, None) or ContextActor(self._system, key)
            self._busy_contexts[key] = actor
            self._evict_surplus_contexts()
        return actor

    def busy_context(self, scope: Scope, context_id: str) -> ContextActor | None:
        return self._busy_contexts.get((scope.tenant, scope.caller, context_id))

    def turns_in(self, scope: Scope, context_id: str) -> int:
        actor = self.busy_context(scope, context_id)
        return actor.turns if actor else 0

    def context_is_free(self, actor: ContextActor) -> None:
        self._free_contexts[actor.key] = self._busy_contexts.pop(actor.key)
        self._evict_surplus_contexts()

    def _evict_surplus_contexts(self) -> None:
        free, room = self._free_contexts, self._limits.max_context_locks - len(self._busy_contexts)
        while free and (len(free) > room or self._is_closed):
            free.popitem(last=False)[1].tell(_EVICT)

    def close(self) -> None:
        """Stop every actor, in whatever state."""
        self._is_closed = True
        self._age_alarm.close()
        for actor in (*self._busy_tasks.values(), *self._idle_tasks.values()):
            actor.tell(Signal.ABORT)
        self._evict_surplus_contexts()
