"""A user's types and long answers, through each binding and each SQL store."""

from dataclasses import dataclass
from datetime import date
from typing import Any

import pytest
from pydantic import BaseModel, Field

from a2a_actors import Ask, TaskState, Turn, connect
from a2a_actors.client.transports.registry import TRANSPORTS
from tests.support import agent_of, running, served


class Stop(BaseModel):
    day: date = Field(alias="onDay")
    nights: float = 1
    extra: Any = None


@dataclass
class Route:
    stops: list[Stop]


ROUTE = Route([Stop(onDay=date(2030, 1, 2))])


@pytest.mark.parametrize("binding", TRANSPORTS)
@pytest.mark.parametrize("routes", [[], [ROUTE], [ROUTE, ROUTE]], ids=len)
async def test_models_and_lists_cross_each_binding(binding, routes):
    async def behaviour(turn):
        return turn.data(list[Route])

    options = {"grpc_port": 0} if binding == "grpc" else {}
    async with served(behaviour, serve_options=options) as (_, url), connect(url, binding=binding) as remote:
        task = await remote.send(routes)
    assert task.data_as(list[Route]) == routes
    assert all("onDay" in route["stops"][0] for route in task.data)


@pytest.mark.parametrize("fields", [{"nights": float("nan")}, {"extra": [float("inf")]}])
async def test_a_model_with_no_json_form_fails_its_turn(fields):
    async def behaviour(turn):
        return Stop(onDay=date(2030, 1, 2), **fields)

    async with running(behaviour) as runtime:
        task = await runtime.send("go")
    assert task.state is TaskState.FAILED
    assert "NaN" in task.text


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_a_long_task_with_typed_state_outlives_its_runtime(kind, request, tmp_path):
    async def behaviour(turn: Turn[Route]):
        earlier = await turn.conversation(last=2)
        async with turn.artifact() as out:
            for _ in range(1500):
                await out.write(turn.text)
        if turn.text == "c":
            return [turn.state, {"earlier": earlier.as_chat()}]
        return Ask("More?") if turn.state else Ask("More?", state=ROUTE)

    url = request.getfixturevalue("postgres_url") if kind == "postgres" else f"sqlite:///{tmp_path}/tasks.db"
    async with running(agent_of(behaviour), store=url) as reader:
        task_id = None
        for text in "abc":
            async with running(agent_of(behaviour), store=url) as writer:
                task = await (writer.send(text, task_id=task_id) if task_id else writer.send(text))
            task_id = task.id
            assert await reader.get(task_id) == await reader.get(task_id) == task
    route, chat = task.data_as(tuple[Route, dict])
    assert route == ROUTE
    assert [message["content"] for message in chat["earlier"]] == ["b", "b" * 1500 + "\nMore?"]
