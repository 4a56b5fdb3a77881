"""No mutable collection is shared: between actors, through messages, or at the top of a module."""

import collections
import gc
import importlib
import pkgutil
import typing
from enum import Enum

import trio
from msgspec import Struct

import a2a_actors
from a2a_actors import Agent, MemoryStore, TaskPushNotificationConfig
from a2a_actors.actors.actor import Actor, Promise
from a2a_actors.actors.context import ContextMessage
from a2a_actors.actors.directory import Directory
from a2a_actors.actors.push.dispatcher import CourierMessage
from a2a_actors.actors.push.slots import PushSlots
from a2a_actors.actors.store.actor import StoreActor
from a2a_actors.actors.store.leases import Replication
from a2a_actors.actors.subscriber import Batch, SubscriberMessage
from a2a_actors.actors.supervisor import Supervisor
from a2a_actors.actors.system import System
from a2a_actors.actors.task.messages import TaskMessage
from a2a_actors.actors.task.runner import TurnRun
from a2a_actors.actors.timers import AlarmClock
from tests.actors.push.test_push import Webhooks
from tests.support import running

MUTABLE = (list, dict, set, bytearray, collections.deque)
OWNERS = (
    Actor,
    Supervisor,
    AlarmClock,
    Directory,
    StoreActor,
    Replication,
    PushSlots,
    MemoryStore,
    System,
    Agent,
)


def collections_of(owner):
    """Every mutable collection that it reaches through our own objects without passing another owner."""
    found, seen, queue = {}, set(), [owner]
    while queue:
        for item in gc.get_referents(queue.pop()):
            if id(item) in seen or isinstance(item, (*OWNERS, type, Enum, Promise)):
                continue
            seen.add(id(item))
            if isinstance(item, MUTABLE):
                found[id(item)] = item
            if isinstance(item, (*MUTABLE, tuple)) or type(item).__module__.startswith("a2a_actors"):
                queue.append(item)
    return found


def shared_collections(runtime):
    supervisor = runtime.service.supervisor
    system = runtime.service.system
    owners = [o for o in gc.get_objects() if isinstance(o, Actor) and o.supervisor is supervisor]
    owners += [supervisor, system.directory, system.store, system.store.backend, system.push_slots]
    owners.append(system.store.replication)
    holders, shared = {}, []
    for owner in owners:
        for key, collection in collections_of(owner).items():
            if holders.setdefault(key, (owner, collection))[0] is not owner:
                shared.append((holders[key][0], owner, collection))
    return {type(owner).__name__ for owner in owners}, shared


async def test_no_mutable_collection_has_two_owners(autojump_clock):
    hook = TaskPushNotificationConfig(url="https://hooks.test/")
    async with running(store=MemoryStore(shared=True), push_sender=Webhooks(takes=1)) as runtime:
        await runtime.send("ask", metadata={"list": [1]})
        tasks = [await runtime.send("stream 9 500", context_id="c", push=hook, wait=False) for _ in range(3)]
        async with runtime.subscribe(tasks[0].id), runtime.subscribe(tasks[0].id):
            await trio.sleep(2)
            kinds, shared = shared_collections(runtime)
            assert {"TaskActor", "ContextActor", "Subscriber", "PushActor", "Courier"} <= kinds
            assert shared == []

            # The check does see a leak.
            system = runtime.service.system
            turn = next(o for o in gc.get_objects() if isinstance(o, TurnRun) and o.limits is system.limits)
            turn.leak = system.directory._busy_tasks
            assert shared_collections(runtime)[1]


def test_messages_are_frozen():
    for union in (TaskMessage, ContextMessage, SubscriberMessage, CourierMessage):
        for kind in typing.get_args(union):
            is_frozen = issubclass(kind, Struct) and kind.__struct_config__.frozen
            assert is_frozen or issubclass(kind, Enum) or kind is Batch, kind


def test_no_module_holds_a_mutable_collection():
    found = []
    for info in pkgutil.walk_packages(a2a_actors.__path__, "a2a_actors."):
        if not info.name.endswith("__main__"):
            members = vars(importlib.import_module(info.name))
            found += [
                f"{info.name}.{name}"
                for name, value in members.items()
                if isinstance(value, MUTABLE) and not name.startswith("__")
            ]
    assert found == []
