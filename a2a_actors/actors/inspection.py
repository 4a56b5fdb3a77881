"""A picture of one runtime's actors, of bounded size however many there are. Each actor describes itself."""

import heapq
from collections.abc import Sequence
from contextlib import suppress

from msgspec import structs

from ..protocol.errors import A2AError
from ..protocol.ids import Scope
from .actor import Promise
from .directory import BusyTasks
from .messages import Address, Describe, Node
from .system import System

_MOST_TASKS = 50
_MOST_CHILDREN = 5  # of each kind, under one actor
_LONGEST_NAME = 64


async def actor_tree(system: System, scope: Scope | None) -> Node:
    """Tasks outside `scope` are counted and not named. Of many, those with the deepest mailboxes show."""
    supervisor = system.supervisor
    system.directory.tell(BusyTasks(listed := Promise[tuple[Address, ...]]()))
    busy = await listed.wait()
    directory, store, *own = await _describe((system.directory, system.store_actor, *reversed(busy)), scope)
    deepest = heapq.nlargest(_MOST_TASKS, own, key=lambda task: task.waiting or 0)
    tasks = [await _with_children(task, scope) for task in deepest]
    if more := len(own) - len(tasks):
        tasks.append(Node("more", detail=_so_many(more, "more busy task")))
    if others := len(busy) - len(own):
        tasks.append(Node("more", detail=f"{_so_many(others, 'task')} of other callers"))
    if directory.waiting:
        tasks.append(Node("more", "", _so_many(directory.waiting, "idle task"), None, directory.deadline))
    live = ", ".join(_so_many(total, kind) for kind, total in supervisor.live_actors().items() if total)
    children = [
        Node("child", child.name, _so_many(child.restarts, "restart"))
        for child in supervisor.children()
        if child.restarts
    ]
    return Node(
        "supervisor",
        detail=f"{_so_many(supervisor.turns, 'turn')}, {_so_many(system.connections, 'connection')}",
        children=(*children, store, Node("directory", detail=live, children=tuple(tasks))),
    )


async def _describe(actors: Sequence[Address], scope: Scope | None) -> list[Node]:
    """Leaves out those that are outside the scope, or have stopped meanwhile."""
    replies = [Promise[Node | None]() for _ in actors]
    for actor, reply in zip(actors, replies, strict=True):
        actor.tell(Describe(reply, scope))
    nodes = []
    for reply in replies:
        with suppress(A2AError):
            if node := await reply.wait():
                nodes.append(node)
    return nodes


async def _with_children(node: Node, scope: Scope | None) -> Node:
    """A child is a Node already, or a tuple of the addresses of actors of one kind."""
    children: list[Node] = []
    for child in node.children:
        shown = [child] if isinstance(child, Node) else await _describe(child[:_MOST_CHILDREN], scope)
        children += [await _with_children(each, scope) for each in shown]
        if shown and not isinstance(child, Node) and len(child) > _MOST_CHILDREN:
            noun = "webhook" if shown[0].kind == "push" else shown[0].kind
            children.append(Node("more", detail=_so_many(len(child) - _MOST_CHILDREN, f"more {noun}")))
    return structs.replace(node, name=node.name[:_LONGEST_NAME], children=tuple(children))


def _so_many(total: int, noun: str) -> str:
    return f"{total:,} {noun}{'' if total == 1 else 'es' if noun.endswith('sh') else 's'}"
