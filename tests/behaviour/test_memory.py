"""Memory and state, across releases of an agent and on every loop."""

import logging
from dataclasses import dataclass, field
from datetime import date

import pytest
from pydantic import BaseModel

from a2a_actors import Ask, Part, TaskState, Turn, TypeMismatch, UnsupportedOperation
from a2a_actors.stores.memory import MemoryStore
from tests.support import agent_of, running


@pytest.fixture(params=["trio", "asyncio", "thread"])
def hosted(request):
    """Makes an agent of a plain function, to run on each kind of loop."""

    def make(function, **options):
        async def behaviour(turn):
            return function(turn)

        if request.param == "thread":
            return agent_of(function, **options)
        behaviour.__annotations__ = function.__annotations__
        return agent_of(behaviour, loop=request.param, **options)

    return make


@dataclass
class OldAddress:
    city: str = ""


@dataclass
class Old:
    count: int = 0
    address: OldAddress = field(default_factory=OldAddress)


class NewAddress(BaseModel):
    city: str = ""
    street: str = ""


class New(BaseModel):
    count: int = 0
    address: NewAddress = NewAddress()
    born: date | None = None


FULL = New(address=NewAddress(street="Via Appia"), born=date(2000, 1, 2))


def edit(value, text):
    if text == "write":
        value.count, value.address.city = 1, "Rome"


def expected(text):
    value = FULL.model_copy(deep=True)
    edit(value, text)
    return value


async def send(agent, store, content, **options):
    async with running(agent, store=store) as runtime:
        return await runtime.send(content, **options)


@pytest.mark.parametrize("text", ["read", "write"])
async def test_an_older_release_keeps_the_memory_fields_of_a_newer(hosted, text):
    def newer(turn):
        if turn.text == "fill":
            turn.memory = FULL
        return turn.memory

    def older(turn):
        edit(turn.memory, turn.text)

    store = MemoryStore(shared=True)
    await send(hosted(newer, memory=New), store, "fill", context_id="c")
    assert (await send(hosted(older, memory=Old), store, text, context_id="c")).state is TaskState.COMPLETED
    assert (await send(hosted(newer, memory=New), store, "", context_id="c")).data_as(New) == expected(text)


@pytest.mark.parametrize("text", ["read", "write"])
async def test_an_older_release_keeps_the_state_fields_of_a_newer(hosted, text):
    def newer(turn: Turn[New]):
        return turn.state or Ask("?", state=FULL)

    def older(turn: Turn[Old]):
        edit(turn.state, turn.text)
        return Ask("?", state=turn.state)

    store = MemoryStore(shared=True)
    task = await send(hosted(newer), store, "")
    await send(hosted(older), store, text, task_id=task.id)
    assert (await send(hosted(newer), store, "", task_id=task.id)).data_as(New) == expected(text)


async def test_a_parked_task_waits_until_its_memory_is_migrated(hosted):
    def first(turn):
        turn.memory["count"] = "three"
        return Ask("?")

    def second(turn):
        return str(turn.memory.count)

    def broken(stored):
        raise KeyError("private")

    store = MemoryStore(shared=True)
    task = await send(hosted(first), store, "")
    for hook in (None, broken, lambda stored: stored):
        async with running(hosted(second, memory=Old, migrate_memory=hook), store=store) as runtime:
            with pytest.raises(UnsupportedOperation, match=r"no longer fits.*migrate_memory"):
                await runtime.send("yes", task_id=task.id)
            assert await runtime.get(task.id) == task
    migrating = hosted(second, memory=Old, migrate_memory=lambda stored: Old(len(stored["count"])))
    assert (await send(migrating, store, "yes", task_id=task.id)).text == "5"
    assert (await send(hosted(second, memory=Old), store, "", context_id=task.context_id)).text == "5"


async def test_asking_again_keeps_the_state_unless_it_is_cleared(hosted):
    def behaviour(turn):
        if turn.text == "start":
            return Ask("?", state=[1])
        if turn.text == "assign":
            turn.state = [*turn.state, 2]
        return Ask(str(turn.state), state=None) if turn.text == "clear" else Ask(str(turn.state))

    async with running(hosted(behaviour)) as runtime:
        task = await runtime.send("start")
        seen = [(await runtime.send(text, task_id=task.id)).text for text in ("", "assign", "", "clear", "")]
    assert seen == ["[1]", "[1, 2]", "[1, 2]", "[1, 2]", "None"]


@dataclass
class Place:
    city: str


@dataclass
class Team:
    members: list[New]


async def test_models_go_in_and_out_and_a_misfit_is_rejected_quietly(hosted, caplog):
    def behaviour(turn):
        return {"members": turn.data(Team).members}

    async with running(hosted(behaviour)) as runtime:
        task = await runtime.send(Team([FULL]), idempotency_key="k")
        misfit = await runtime.send({"members": [{}, {"address": {"city": 3}}]})
        absent = await runtime.send("text")
        assert "errors.behaviour" not in runtime.statistics().counters
    assert task.data_as(Team) == Team([FULL])
    assert misfit.state is absent.state is TaskState.REJECTED
    assert "`$.members[1].address.city`" in misfit.text
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with pytest.raises(TypeMismatch, match="missing required field `city`"):
        task.data_as(Place)


@pytest.mark.parametrize("length", range(4))
async def test_a_list_of_records_is_one_value_at_any_length(length):
    async def behaviour(turn):
        return turn.data(list[OldAddress])

    records = [{"city": str(number)} for number in range(length)]
    async with running(behaviour) as runtime:
        task = await runtime.send(records)
    assert task.history[0].parts == task.parts == (Part(data=records),)
    assert task.data == records
