import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from a2a_actors import ConfigError, StepOutcomeUnknown
from a2a_actors.testing import Effects, FakeAgent, check_crashes
from tests.behaviour.durable.helpers import durable
from tests.support import agent_of


def go(driver):
    driver.send("go")


async def echo(value):
    return value


def test_each_write_and_each_step_is_a_place_to_crash():
    effects, runs = Effects(), []

    async def behaviour(turn):
        async def speak():
            runs.append(turn.attempt)
            effects.record(turn.idempotency_key)
            async with turn.artifact() as out:
                for word in "abc":
                    await out.write(word)

        try:
            await turn.step("speak", speak)
        finally:
            turn.memory["count"] = turn.memory.get("count", 0) + 1

    places = check_crashes(durable(behaviour), go, effects=effects)
    assert sum("write" in place for place in places) >= 3
    assert places[-3:] == [
        "in the step 'speak', before its result was stored",
        "after the step 'speak'",
        "just before the end of the turn",
    ]
    assert runs.count(2) == len(places) - 2  # the step ran again after each crash but the last two
    assert len(effects.recorded) == 1


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_an_effect_outside_a_step_is_caught(loop):
    effects = Effects()

    async def behaviour(turn):
        effects.record("mail")
        await turn.step("echo", echo, 1)

    with pytest.raises(AssertionError) as caught:
        check_crashes(durable(behaviour, loop=loop), go, effects=effects)
    where, what, fix = str(caught.value).splitlines()
    assert where.startswith("Crash 1 of 3, in the step 'echo', before its result was stored")
    assert what == "The effect 'mail', outside any step, happened 2 time(s) instead of 1."
    assert "Move the effect into a step" in fix


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        ("argument", "held. The step 'echo' was recorded with other arguments"),
        ("answer", r"of task 1 is .*'1'.* instead of .*'0'"),
        ("memory", "The memory of task 1"),
    ],
)
def test_a_value_that_differs_between_runs_is_caught(use, complaint):
    def make():
        counter = itertools.count()

        async def behaviour(turn):
            value = next(counter)
            await turn.step("echo", echo, value if use == "argument" else 0)
            turn.memory["value"] = value if use == "memory" else 0
            return str(value) if use == "answer" else "done"

        return durable(behaviour)

    with pytest.raises(AssertionError, match=f"(?s)Crash .*{complaint}.*Get it from a step"):
        check_crashes(make, go)


def test_runs_that_differ_with_no_crash_are_told_apart():
    with pytest.raises(AssertionError, match=r"(?s)second run with no crash.*fixed value"):
        check_crashes(durable(lambda turn: str(random.random())), go)


def test_a_step_that_runs_once_may_end_another_way():
    effects, outcomes = Effects(), set()

    async def behaviour(turn):
        try:
            await turn.step("pay", effects.record, "paid", once=True)
        except StepOutcomeUnknown:
            return "unknown"
        return "paid"

    check_crashes(durable(behaviour), lambda driver: outcomes.add(driver.send("go").text), effects=effects)
    assert outcomes == {"paid", "unknown"}


def test_parallel_steps_and_a_child_pass():
    effects = Effects()

    @effects.watch
    async def search(seconds: int) -> int:
        await trio.sleep(seconds)
        return seconds

    async def behaviour(turn):
        async with trio.open_nursery() as nursery:
            for seconds in (3, 1, 2):
                nursery.start_soon(turn.step, "search", search, seconds)
        return (await turn.delegate(turn.resources, "write")).text

    def script(driver):
        assert driver.send("go").text == "draft"

    check_crashes(
        lambda: durable(behaviour, lifespan=FakeAgent("draft", delay=60).open), script, effects=effects
    )
    assert sorted(effects.recorded) == [("search", 1), ("search", 2), ("search", 3)]


def test_a_check_that_could_prove_nothing_is_refused():
    with pytest.raises(ConfigError, match="durable=True"):
        check_crashes(agent_of(echo), go)
    with pytest.raises(AssertionError, match="ran no turn"):
        check_crashes(durable(echo), lambda driver: None)


def test_a_step_in_finally_and_steps_in_a_pool_of_threads_pass():
    effects = Effects()

    def behaviour(turn):
        try:
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(lambda number: turn.step("work", effects.record, number), range(2)))
            return turn.ask("Who?").text
        finally:
            turn.step("unlock", effects.record, "unlock")

    def script(driver):
        driver.send("go")
        assert driver.answer("Bo").text == "Bo"

    check_crashes(durable(behaviour), script, effects=effects)
    assert Counter(effects.recorded) == {0: 1, 1: 1, "unlock": 1}
