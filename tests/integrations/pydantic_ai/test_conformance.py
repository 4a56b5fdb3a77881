"""pydantic-ai's own suite for durable engines, with each of its agents served as a user would serve it."""

import asyncio

import pytest
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from a2a_actors import MemoryStore, TaskState, Turn, agent_from_pydantic_ai
from a2a_actors.integrations.pydantic_ai.durability import TurnDurability
from a2a_actors.integrations.pydantic_ai.runner import Runner
from tests.support import eventually, running


class Placeholder(AbstractCapability):
    """The suite puts an engine's capability on its agents. Ours is added to each run instead."""

    engine_spec = TurnDurability.engine_spec


class Engine:
    """A run is stopped with all its steps recorded, and recovered by another runtime on the same store."""

    name = "a2a_actors"
    durability = Placeholder

    def __init__(self, monkeypatch):
        self.store, step, answer = MemoryStore(shared=True), Turn.step, Runner.answer

        async def noted_step(turn, name, *arguments, **options):
            await self.stop_if(len(self.units) == self.cut)
            result = await step(turn, name, *arguments, **options)
            self.units.append(name)
            return result

        async def unfinished_answer(runner, turn):
            outcome = await answer(runner, turn)
            await self.stop_if(self.cut == "end")
            return outcome

        monkeypatch.setattr(Turn, "step", noted_step)
        monkeypatch.setattr(Runner, "answer", unfinished_answer)

    async def stop_if(self, is_reached):
        if is_reached:
            self.has_stopped = True
            await asyncio.Event().wait()

    def runtime(self, cut):
        self.cut, self.units, self.has_stopped = cut, [], False
        return running(self.agent, store=self.store, limits={"shutdown_grace": 0})

    async def run_until(self, cut):
        async with self.runtime(cut) as runtime:
            task = await runtime.send(self.prompt, wait=False)
            await eventually(lambda: self.has_stopped)
            if cut == "end":
                await until_whole(runtime, task.id)
            return EngineRun(task.id, (await runtime.get(task.id)).text, self.units)

    async def run(self, agent, prompt):
        can_stream = agent.model.stream_function is not None
        self.agent, self.prompt = agent_from_pydantic_ai(agent, stream=can_stream), prompt
        return await self.run_until("end")

    async def recover(self, run, *, after=None):
        if after is not None:
            run = await self.run_until(after)
        async with self.runtime(None) as runtime:
            task = await runtime.wait(run.id)
        assert task.state is TaskState.COMPLETED
        return EngineRun(task.id, task.text, self.units)


async def until_whole(runtime, task_id):
    async with runtime.subscribe(task_id, last_event_id="1") as events:
        async for event in events:
            if event.artifact_update and event.artifact_update.last_chunk:
                return


class TestEngine(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "trio"

    @pytest.fixture
    def engine(self, monkeypatch):
        return Engine(monkeypatch)
