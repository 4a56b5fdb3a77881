"""A picture of one runtime's actors, of bounded size however many there are.

This is the one module that looks into actors from outside. It only reads, and never awaits, so it sees them
all at rest at one instant. A message would not do: the actor worth looking at is the one that answers none.
"""

import heapq
from collections.abc import Iterator
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, final

from msgspec import Struct

from ..protocol.ids import Scope
from ..protocol.lifecycle import Phase
from ..protocol.types import STATE_NAMES
from .push.dispatcher import Courier
from .task.actor import TaskActor
from .task.runner import TurnRun
from .timers import Alarm

if TYPE_CHECKING:
    from .system import System

_MOST_TASKS = 50
_MOST_CHILDREN = 5  # of each kind, under one task
_LONGEST_NAME = 64


@final
class Node(Struct, frozen=True, omit_defaults=True):
    kind: str
    name: str = ""
    detail: str = ""
    waiting: int | None = None  # in its mailbox or its line, or events that it has yet to pass on
    deadline: tuple[str, float] | None = None  # what for, and in how many seconds
    children: tuple["Node", ...] = ()


def actor_tree(system: "System", scope: Scope | None) -> Node:
    """Tasks outside `scope` are counted and not named. Of many, those with the deepest mailboxes show."""
    supervisor, directory, store = system.supervisor, system.directory, system.store
    now, busy = supervisor.now(), directory.busy_tasks()
    own = [task for task in reversed(busy) if task._journal.scope == scope]  # the latest first
    tasks = [_task(task, now) for task in heapq.nlargest(_MOST_TASKS, own, key=lambda t: t.mailbox_depth)]
    if more := len(own) - len(tasks):
        tasks.append(Node("more", detail=_so_many(more, "more busy task")))
    if others := len(busy) - len(own):
        tasks.append(Node("more", detail=f"{_so_many(others, 'task')} of other callers"))
    if idle := len(directory._idle_tasks):
        eviction = _deadline("max_token_age", directory._age_alarm, now)
        tasks.append(Node("more", detail=_so_many(idle, "idle task"), deadline=eviction))
    live = ", ".join(_so_many(total, kind) for kind, total in supervisor.live_actors().items() if total)
    connections = sum(server.connections for server in system.servers)
    lanes = (
        Node("lane", "commits", waiting=store.commits.depth),
        Node("lane", "reads", waiting=store.reads.depth),
    )
    return Node(
        "supervisor",
        detail=f"{_so_many(supervisor.turns, 'turn')}, {_so_many(connections, 'connection')}",
        children=(
            Node("store", type(store.backend).__name__, children=lanes),
            Node("directory", detail=live, children=tuple(tasks)),
        ),
    )


def _task(task: TaskActor, now: float) -> Node:
    journal, turn = task._journal, task._turns.current
    stage, limit = _stage(turn)
    children = [] if turn is None else [Node("turn", detail=stage, waiting=len(journal.pending))]
    if turn is not None and turn.context is not None:
        name, line = journal.context_id[:_LONGEST_NAME], turn.context.turns - 1
        children.append(Node("context", name, "held" if turn.has_lock else "awaited", line))
    if task._audience is not None:
        subscribers = task._audience._subscribers
        for each in islice(subscribers, _MOST_CHILDREN):
            behind, idle = (
                len(journal.entries) - each.position,
                _deadline("subscribe_max_idle", each._idle, now),
            )
            children.append(Node("subscriber", "", f"at event {each.position}", max(behind, 0), idle))
        children += _the_rest(len(subscribers), "subscriber")
    if task._courier is not None:
        children.append(_courier(task._courier, now))
    state = "loading" if journal.phase is Phase.NEW else STATE_NAMES[journal.state]
    deadline = _deadline(limit, task._turns._deadline, now)
    return Node("task", task.task_id[:_LONGEST_NAME], state, task.mailbox_depth, deadline, tuple(children))


def _stage(turn: TurnRun | None) -> tuple[str, str]:
    """What the turn is doing, and the limit that its task's deadline stands for."""
    if turn is None:
        return "", "timeout"
    if turn.has_ended or turn.is_draining:
        return "ending", "executor_drain_timeout"
    return ("running", "turn_timeout") if turn.has_begun else ("queued", "context_wait_timeout")


def _courier(courier: Courier, now: float) -> Node:
    # By id, since a webhook's URL may hold a secret.
    pushers = [
        Node(
            "push",
            config_id[:_LONGEST_NAME],
            "delivering" if each.is_delivering else f"at event {each.position}",
            max(courier.last_event - each.position, 0),
            _deadline("retry", each._alarm, now),
        )
        for config_id, each in islice(courier._pushers.items(), _MOST_CHILDREN)
    ]
    children = (*pushers, *_the_rest(len(courier._pushers), "webhook"))
    return Node("courier", deadline=_deadline("lease", courier._next_visit, now), children=children)


def _the_rest(total: int, noun: str) -> Iterator[Node]:
    if total > _MOST_CHILDREN:
        yield Node("more", detail=_so_many(total - _MOST_CHILDREN, f"more {noun}"))


def _deadline(purpose: str, alarm: Alarm | None, now: float) -> tuple[str, float] | None:
    return None if alarm is None or alarm.due == inf else (purpose, round(max(alarm.due - now, 0), 1))


def _so_many(total: int, noun: str) -> str:
    return f"{total:,} {noun}{'' if total == 1 else 'es' if noun.endswith('sh') else 's'}"
