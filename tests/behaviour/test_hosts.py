"""Behaviours on asyncio and in threads. Both look idle to the virtual clock, so these run in real time."""

import asyncio
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

import httpx2
import pytest
import trio

from a2a_actors import (
    A2AError,
    Ask,
    AsyncioHandle,
    BlockingHandle,
    BlockingTurn,
    ConfigError,
    LimitExceeded,
    MemoryStore,
    TaskState,
    Turn,
    TurnEnded,
)
from tests.support import agent_of, eventually, running, served

kinds = pytest.mark.parametrize("kind", ["asyncio", "thread"])


def either(kind, on_asyncio, in_thread, **options):
    return (
        agent_of(on_asyncio, loop="asyncio", **options)
        if kind == "asyncio"
        else agent_of(in_thread, **options)
    )


@kinds
async def test_a_stream_arrives_whole_and_in_order(kind):
    words = [f"{number} " for number in range(3000)]

    async def tokens():
        for word in words:
            yield word

    async def on_asyncio(turn):
        await turn.status("Writing")
        await turn.stream(tokens())

    def in_thread(turn):
        turn.status("Writing")
        turn.stream(words)

    async with running(either(kind, on_asyncio, in_thread)) as runtime, runtime.stream("go") as stream:
        events = [event async for event in stream]
    assert [event.text for event in events if event.text] == words
    assert "Writing" in [event.status.text for event in events if event.status]
    assert events[-2].artifact_update.last_chunk
    assert events[-1].status.state is TaskState.COMPLETED


@kinds
async def test_a_slow_store_holds_the_writer_back(kind):
    written, gate = [], trio.Event()

    class Slow:
        def __init__(self):
            self.inner = MemoryStore()

        def __getattr__(self, name):
            return getattr(self.inner, name)

        async def commit(self, *args):
            if written:
                await gate.wait()
            return await self.inner.commit(*args)

    async def on_asyncio(turn):
        async with turn.artifact() as out:
            for _ in range(5000):
                written.append(1)
                await out.write("x")

    def in_thread(turn):
        turn.stream(written.append(1) or "x" for _ in range(5000))

    async with running(
        either(kind, on_asyncio, in_thread), store=Slow(), limits={"store_timeout": 60}
    ) as runtime:
        task = await runtime.send("go", wait=False)
        await eventually(lambda: len(written) > 500)
        await trio.sleep(0.2)
        assert len(written) < 1600
        gate.set()
        assert (await runtime.wait(task.id)).text == "x" * 5000


@kinds
@pytest.mark.parametrize("limits", [{"max_artifacts_per_task": 2}, {"max_task_size": 3000}])
async def test_a_limit_is_raised_at_the_write_that_passes_it(kind, limits):
    async def on_asyncio(turn):
        for count in range(5):
            try:
                await turn.artifact().write("x" * 1000)
            except LimitExceeded:
                return Ask(str(count))
        return None

    def in_thread(turn):
        for count in range(5):
            try:
                turn.artifact().write("x" * 1000)
            except LimitExceeded:
                return Ask(str(count))
        return None

    async with running(either(kind, on_asyncio, in_thread), limits=limits) as runtime:
        task = await runtime.send("go")
    assert (task.text, len(task.artifacts)) == ("2", 2)


@kinds
@pytest.mark.parametrize("doing", ["sleeping", "writing"])
async def test_clean_up_after_a_cancel_ends_before_the_next_turn_of_the_context(kind, doing, caplog):
    seen = []

    async def on_asyncio(turn):
        if turn.text == "next":
            return seen[-1]
        try:
            seen.append("started")
            while True:
                await (asyncio.sleep(1000) if doing == "sleeping" else turn.status(str(time.time())))
        finally:
            await asyncio.sleep(0.05)
            with pytest.raises(TurnEnded):
                await turn.status("late")
            seen.append("cleaned")

    def in_thread(turn):
        if turn.text == "next":
            return seen[-1]
        try:
            seen.append("started")
            while True:
                turn.sleep(1000) if doing == "sleeping" else turn.status(str(time.time()))
        finally:
            time.sleep(0.05)
            assert turn.has_ended
            seen.append("cleaned")

    async with running(either(kind, on_asyncio, in_thread)) as runtime:
        task = await runtime.send("go", wait=False)
        await eventually(lambda: seen)
        assert (await runtime.cancel(task.id)).state is TaskState.CANCELED
        assert (await runtime.send("next", context_id=task.context_id)).text == "cleaned"
    assert not caplog.records


@kinds
@pytest.mark.parametrize("error", [ValueError("secret"), SystemExit("secret"), StopIteration("secret")])
async def test_an_error_fails_only_its_turn_and_goes_to_the_log(kind, error, caplog):
    def in_thread(turn):
        turn.memory["lost"] = True
        raise error

    async def on_asyncio(turn):
        in_thread(turn)

    async with running(either(kind, on_asyncio, in_thread)) as runtime:
        for _ in range(2):
            task = await runtime.send("go")
            assert task.state is TaskState.FAILED
            assert "secret" not in task.text
    assert "secret" in caplog.text
    assert "in in_thread" in caplog.text


@dataclass
class Trip:
    city: str


@kinds
async def test_state_memory_history_and_conversation(kind):
    def ask(turn, then):
        turn.memory = {"city": turn.text}
        return Ask("Which day?", state=Trip(turn.text), then=then)

    def answer(turn, conversation):
        return f"{turn.state.city} {turn.memory} {len(turn.history)} {[m.text for m in conversation]}"

    async def confirm_on_asyncio(turn: Turn[Trip]):
        return answer(turn, await turn.conversation())

    def confirm_in_thread(turn: BlockingTurn[Trip]):
        return answer(turn, turn.conversation())

    async def on_asyncio(turn):
        return ask(turn, confirm_on_asyncio)

    then = confirm_on_asyncio if kind == "asyncio" else confirm_in_thread
    async with running(either(kind, on_asyncio, partial(ask, then=then), behaviours=[then])) as runtime:
        task = await runtime.send("Oslo")
        task = await runtime.send("Monday", task_id=task.id)
    assert task.text == "Oslo {'city': 'Oslo'} 3 ['Oslo', 'Which day?']"


@kinds
async def test_children_write_after_their_parent_returns_and_their_error_cancels_it(kind):
    async def child_task(turn):
        await asyncio.sleep(0.02)
        await turn.artifact().write(str(1 / int(turn.text)))

    def child_thread(turn):
        time.sleep(0.02)
        turn.artifact().write(str(1 / int(turn.text)))

    async def on_asyncio(turn):
        turn.nursery.start_soon(child_task, turn)
        await asyncio.sleep(1000 * (turn.text == "0"))

    def in_thread(turn):
        turn.nursery.start_soon(child_thread, turn)
        turn.sleep(1000 * (turn.text == "0"))

    async with running(either(kind, on_asyncio, in_thread, max_threads=1)) as runtime:
        assert (await runtime.send("2")).text == "0.5"
        assert (await runtime.send("0")).state is TaskState.FAILED


@kinds
async def test_calling_ones_own_agent_works_and_ones_own_context_is_refused(kind):
    def options(turn):
        return {"context_id": turn.context_id} if turn.text == "same" else {}

    async def on_asyncio(turn):
        try:
            return (turn.text == "inner" and "ok") or (
                await AsyncioHandle(runtime).send("inner", **options(turn))
            ).text
        except A2AError as error:
            return f"refused: {error}"

    def in_thread(turn):
        try:
            return (
                "ok" if turn.text == "inner" else BlockingHandle(runtime).send("inner", **options(turn)).text
            )
        except A2AError as error:
            return f"refused: {error}"

    async with running(either(kind, on_asyncio, in_thread, max_threads=1)) as runtime:
        assert (await runtime.send("other", max_wait=20)).text == "ok"
        assert (await runtime.send("same", max_wait=20)).text.startswith("refused")


@kinds
async def test_a_cancel_flows_on_to_the_agent_that_is_being_called(kind):
    inner_ids = []

    async def slow(turn):
        inner_ids.append(turn.task_id)
        await trio.sleep_forever()

    async def on_asyncio(turn):
        await AsyncioHandle(inner).send("go")

    async with running(slow) as inner:
        agent = either(kind, on_asyncio, lambda turn: BlockingHandle(inner).send("go"))
        async with running(agent) as outer:
            task = await outer.send("go", wait=False)
            await eventually(lambda: inner_ids)
            await outer.cancel(task.id)
            assert (await inner.wait(inner_ids[0], max_wait=20)).state is TaskState.CANCELED


async def test_an_async_lifespan_shares_the_loop_of_its_behaviours():
    seen = []

    @asynccontextmanager
    async def lifespan():
        yield asyncio.get_running_loop()
        await asyncio.sleep(0)
        seen.append("closed")

    async def behaviour(turn):
        return str(turn.resources is asyncio.get_running_loop())

    async with running(agent_of(behaviour, loop="asyncio", lifespan=lifespan)) as runtime:
        assert (await runtime.send("go")).text == "True"
    assert seen == ["closed"]


@pytest.mark.parametrize("kind", ["trio", "asyncio", "thread", "mixed"])
async def test_a_plain_lifespan_runs_in_one_thread_that_is_no_loops(kind):
    threads = []

    @contextmanager
    def lifespan():
        threads.append(threading.current_thread())
        yield "pool"
        threads.append(threading.current_thread())

    def plain(turn):
        assert threading.current_thread() is not threads[0]
        return turn.resources

    async def on_a_loop(turn):
        return plain(turn)

    agent = agent_of(
        plain if kind == "thread" else on_a_loop,
        loop="asyncio" if kind == "asyncio" else "trio",
        behaviours=[plain] * (kind == "mixed"),
        lifespan=lifespan,
    )
    async with running(agent) as runtime:
        assert (await runtime.send("go")).text == "pool"
    first, last = threads
    assert first is last


@pytest.mark.parametrize(
    "call", [partial(asyncio.sleep, 0), partial(asyncio.sleep, 1), partial(asyncio.to_thread, int)]
)
async def test_an_asyncio_call_on_trio_names_the_setting(call, caplog):
    async def behaviour(turn):
        await call()

    @asynccontextmanager
    async def lifespan():
        yield await call()

    async with running(behaviour) as runtime:
        assert 'loop="asyncio"' in (await runtime.send("go")).text
    assert 'loop="asyncio"' in caplog.text
    with pytest.raises(ConfigError, match='loop="asyncio"'):
        async with running(agent_of(behaviour, lifespan=lifespan)):
            pass


async def test_other_mix_ups_show_the_right_form():
    async def calls_trio(turn):
        await runtime.send("again")

    async with running(agent_of(calls_trio, loop="asyncio")) as runtime:
        assert "AsyncioHandle" in (await runtime.send("go")).text
    async with running(lambda turn: calls_trio(turn)) as runtime:
        assert "`async def`" in (await runtime.send("go")).text
    with pytest.raises(ConfigError, match="context manager"):
        async with running(agent_of(calls_trio, lifespan=partial(trio.sleep, 0))):
            pass
    for wrong in ({"loop": "uvloop"}, {"max_threads": 0}, {"lifespan": 3}):
        with pytest.raises(ConfigError, match=next(iter(wrong))):
            agent_of(calls_trio, **wrong)


async def test_200_blocking_behaviours_starve_neither_the_store_nor_the_card(tmp_path):
    inside, release = [], threading.Event()

    def block(turn):
        turn.status("Blocked")
        inside.append(turn.task_id)
        release.wait(60)
        return "done"

    store = f"sqlite:///{tmp_path}/tasks.db"
    async with (
        served(agent_of(block), store=store) as (runtime, url),
        httpx2.AsyncClient(trust_env=False) as http,
    ):
        try:
            async with trio.open_nursery() as nursery:
                for _ in range(200):
                    nursery.start_soon(partial(runtime.send, "go", wait=False))
            await eventually(lambda: len(inside) == 200)
            assert (await http.get(f"{url}/.well-known/agent-card.json")).json()["name"] == "Test"
            assert (await runtime.list()).total_size == 200
            assert await trio.to_thread.run_sync(int) == 0
        finally:
            release.set()
        assert {(await runtime.wait(task_id)).text for task_id in inside} == {"done"}


NEVER_RETURNS = """
import asyncio, threading, trio
from a2a_actors import *

started = threading.Event()

def stuck(turn):
    started.set()
    threading.Event().wait()

async def stuck_in_executor(turn):
    await asyncio.to_thread(stuck, turn)

async def stuck_loop(turn):
    stuck(turn)

async def main():
    agent = Agent(BEHAVIOUR, name="a", description="b", loop="asyncio")
    limits = HandlerLimits(shutdown_grace=0, executor_drain_timeout=0.05)
    async with open_runtime(agent, limits=limits) as runtime:
        await runtime.send("go", wait=False)
        await trio.to_thread.run_sync(started.wait)

trio.run(main)
"""


@pytest.mark.parametrize("behaviour", ["stuck", "stuck_in_executor", "stuck_loop"])
def test_a_thread_that_never_returns_does_not_keep_the_process_alive(behaviour):
    code = NEVER_RETURNS.replace("BEHAVIOUR", behaviour)
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
