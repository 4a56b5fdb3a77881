"""Runtimes on one store, which can be killed."""

from contextlib import asynccontextmanager

import trio

from a2a_actors import Agent, HandlerLimits, MemoryStore
from a2a_actors.actors.supervisor import Supervisor
from a2a_actors.actors.system import System
from a2a_actors.protocol.ids import Scope
from a2a_actors.runtime.embedded import Runtime
from a2a_actors.runtime.service import Service
from tests.actors.helpers import FaultyStore, virtual_wall_clock
from tests.support import agent_of


def durable(behaviour, **options):
    return agent_of(behaviour, durable=True, **options)


class Fleet:
    """`runtime` is the one that was started last."""

    def __init__(self, nursery, limits):
        self.store = MemoryStore(shared=True)
        self._nursery, self._limits = nursery, HandlerLimits(**limits)

    async def start(self, agent):
        self.agent = agent if isinstance(agent, Agent) else durable(agent)
        await self._nursery.start(self._run)
        return self.runtime

    async def _run(self, task_status):
        self.link = FaultyStore(self.store)
        async with trio.open_nursery() as nursery:
            self._scope = nursery.cancel_scope
            supervisor = Supervisor(nursery, self._limits, None)
            self.system = System(supervisor, self.agent, self.link, None, None, virtual_wall_clock)
            self.runtime = Runtime(Service(self.system), Scope())
            task_status.started()

    async def crash(self, then=None):
        """Kill the runtime, and start another, with new code if there is any."""
        self.link.fault = "hang"
        self._scope.cancel()
        return await self.start(then or self.agent)

    async def deploy(self, then=None):
        await self.system.shut_down()
        return await self.crash(then)

    async def records(self, task_id, prefix=""):
        return {record.key: record.value for record in await self.store.records(task_id, prefix)}


@asynccontextmanager
async def fleet_of(agent, **limits):
    async with trio.open_nursery() as nursery:
        fleet = Fleet(nursery, limits)
        await fleet.start(agent)
        with trio.fail_after(10**7):
            yield fleet
        assert "errors.crash" not in fleet.runtime.statistics().counters
        nursery.cancel_scope.cancel()


class Calls(list):
    """A step that notes its argument, takes a while, and returns the argument."""

    async def slow(self, value, seconds=1):
        self.append(value)
        await trio.sleep(seconds)
        return value


async def until_working(runtime, text="go", seconds=0.5, **options):
    task = await runtime.send(text, wait=False, **options)
    await trio.sleep(seconds)
    return task.id


async def applied(runtime, task_id):
    """Each artifact's text as a client has it that has applied every event, and all the text it was sent."""
    artifacts, sent = {}, ""
    async with runtime.subscribe(task_id, last_event_id="1") as events:
        async for event in events:
            if update := event.artifact_update:
                key, text = update.artifact.artifact_id, update.artifact.text
                artifacts[key] = artifacts[key] + text if update.append else text
                sent += text
    return [text for text in artifacts.values() if text], sent
