"""What ordinary asyncio code does around steps and waits, and its usual mistakes."""

import asyncio

import pytest

from a2a_actors import BehaviourError
from a2a_actors.behaviour.durable import waits
from a2a_actors.testing import Driver
from tests.behaviour.durable.helpers import durable


def test_parallel_questions_are_asked_in_the_order_of_the_calls():
    async def behaviour(turn):
        return " ".join(answer.text for answer in await asyncio.gather(*map(turn.ask, "abcdef")))

    with Driver(durable(behaviour, loop="asyncio")) as driver:
        asked = [driver.send("go").text, *(driver.answer(str(number)).text for number in range(6))]
    assert asked == [*"abcdef", "0 1 2 3 4 5"]


def test_a_wait_in_a_loose_asyncio_task_is_cancelled_when_the_turn_leaves():
    tasks = []

    async def behaviour(turn):
        tasks.extend([asyncio.create_task(turn.ask("Who?")), asyncio.create_task(turn.sleep(60))])
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await asyncio.wait(tasks)

    with Driver(durable(behaviour, loop="asyncio")) as driver:
        driver.send("go")
    assert [task.cancelled() for task in tasks] == [True, True]


def test_branches_that_have_ended_do_not_slow_each_later_wait(monkeypatch):
    monkeypatch.setattr(waits, "_SETTLE_UNSEEN", 3600)

    async def behaviour(turn):
        await asyncio.gather(turn.step("a", int), turn.step("b", int))
        return (await turn.ask("One?")).text + (await turn.ask("Two?")).text

    with Driver(durable(behaviour, loop="asyncio"), patience=20) as driver:
        driver.send("go")
        driver.answer("a")
        assert driver.answer("b").text == "ab"


async def words():
    yield "Hello"


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda turn: turn.sleep(None), "a number of seconds"),
        (lambda turn: turn.callback(3), "takes a name"),
        (lambda turn: turn.step("answer", words), r"lambda: turn\.stream"),
    ],
)
def test_a_mistake_is_shown_the_right_form(mistake, advice):
    async def behaviour(turn):
        await mistake(turn)

    with Driver(durable(behaviour)) as driver, pytest.raises(BehaviourError, match=advice):
        driver.send("go")
