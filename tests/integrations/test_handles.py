import asyncio
import inspect
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import pytest

from a2a_actors import (
    AsyncioRemote,
    AsyncioRuntime,
    BlockingRemote,
    BlockingRuntime,
    ConfigError,
    HandlerLimits,
    RemoteAgent,
    Runtime,
    StillWorking,
    TaskNotFound,
    TaskState,
    Wait,
    connect_asyncio,
    connect_blocking,
    open_asyncio_runtime,
    open_blocking_runtime,
)
from bench.probe import agent as probe
from tests.support import agent_of

LIMITS = HandlerLimits(shutdown_grace=0)
places = pytest.mark.parametrize("place", ["embedded", "remote"])


@contextmanager
def blocking_agent(place):
    with open_blocking_runtime(probe, limits=LIMITS) as runtime:
        if place == "embedded":
            yield runtime
        else:
            with runtime.serving(port=0) as url, connect_blocking(url) as remote:
                yield remote


@asynccontextmanager
async def asyncio_agent(place):
    async with open_asyncio_runtime(probe, limits=LIMITS) as runtime:
        if place == "embedded":
            yield runtime
        else:
            async with runtime.serving(port=0) as url, connect_asyncio(url) as remote:
                yield remote


@pytest.mark.parametrize(
    ("mirror", "original"),
    [
        (AsyncioRuntime, Runtime),
        (BlockingRuntime, Runtime),
        (AsyncioRemote, RemoteAgent),
        (BlockingRemote, RemoteAgent),
    ],
)
def test_every_public_method_is_there_with_its_parameters(mirror, original):
    for name, method in inspect.getmembers(original, inspect.isfunction):
        if not name.startswith("_"):
            assert [*inspect.signature(getattr(mirror, name)).parameters] == [
                *inspect.signature(method).parameters
            ]


@places
def test_blocking_calls_from_many_threads(place):
    with blocking_agent(place) as agent, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: int(agent.send(f"echo {n}").text), range(40))) == list(range(40))
        assert agent.list().total_size == 40
        with pytest.raises(TaskNotFound):
            agent.get("nothing")
        with pytest.raises(TaskNotFound), agent.subscribe("nothing"):
            pass
        with pytest.raises(StillWorking) as waiting:
            agent.wait(agent.send("sleep 100000", wait=False).id, max_wait=0.05)
        assert agent.cancel(waiting.value.task_id).state is TaskState.CANCELED
        dialogue = agent.dialogue()
        assert dialogue.send("ask").id == dialogue.task_id
        assert dialogue.send("echo yes").history[0].text == "ask"
    with pytest.raises(RuntimeError, match="inside the block"):
        agent.list()


@places
def test_a_stream_that_is_left_resumes_after_the_last_event_that_was_read(place):
    with blocking_agent(place) as agent:
        with agent.stream("stream 300") as events:
            task = next(events).task
            texts = [next(events).text for _ in range(10)]
        with agent.subscribe(task.id, last_event_id=events.last_event_id) as rest:
            texts += [event.text for event in rest]
        assert "".join(texts) == agent.get(task.id).text


@places
def test_a_cancelled_asyncio_send_cancels_its_task_and_a_cancelled_read_loses_nothing(place):
    async def main():
        async with asyncio_agent(place) as agent:
            sending = asyncio.create_task(agent.send("sleep 100000"))
            while not (tasks := (await agent.list()).tasks):
                await asyncio.sleep(0.01)
            sending.cancel()
            with pytest.raises(asyncio.CancelledError):
                await sending
            assert (await agent.get(tasks[0].id)).state is TaskState.CANCELED

            texts = []
            async with agent.stream("stream 20 3") as events:
                task = (await anext(events)).task
                while True:
                    try:
                        async with asyncio.timeout(0.001):
                            texts.append((await anext(events)).text)
                    except TimeoutError:
                        pass
                    except StopAsyncIteration:
                        break
            assert "".join(texts) == (await agent.get(task.id)).text

    asyncio.run(main())


def test_behaviours_share_the_loop_of_an_asyncio_program_and_finish_when_it_leaves():
    async def main():
        started, finished = asyncio.Event(), []

        async def behaviour(turn):
            if turn.text == "wait":
                return Wait()
            started.set()
            await asyncio.sleep(0.05)
            finished.append(asyncio.get_running_loop())
            return None

        with pytest.raises(KeyError):
            async with open_asyncio_runtime(agent_of(behaviour, loop="asyncio")) as runtime:
                task = await runtime.acting_as("ada").send("wait", wait=False)
                await runtime.resume(task.id, "go")
                await started.wait()
                assert (await runtime.statistics()).turns <= 1
                raise KeyError
        assert finished == [asyncio.get_running_loop()]

    asyncio.run(main())


def test_a_lifespan_connects_and_its_behaviour_uses_the_remote_as_a_tool():
    async def behaviour(turn):
        return await turn.resources.as_tool().call({"message": turn.text})

    with open_blocking_runtime(probe) as inner, inner.serving(port=0) as url:
        agent = agent_of(behaviour, loop="asyncio", lifespan=lambda: connect_asyncio(url))
        with open_blocking_runtime(agent) as outer:
            assert outer.send("echo relayed").text.endswith("relayed")


def test_a_failure_to_open_is_raised_as_it_is():
    with pytest.raises(ConfigError), open_blocking_runtime(probe, store="nonsense"):
        pass
    with open_blocking_runtime(probe) as runtime, runtime.serving(port=0) as url:  # noqa: SIM117
        with pytest.raises((OSError, ConfigError)), runtime.serving(port=int(url.rpartition(":")[2])):
            pass


INTERRUPTED = """
import signal
from a2a_actors import Agent, open_blocking_runtime

signal.signal(signal.SIGINT, signal.default_int_handler)

def work(turn):
    try:
        print("started", flush=True)
        turn.sleep(1000)
    finally:
        print("cleaned", flush=True)

with open_blocking_runtime(Agent(work, name="a", description="b")) as runtime:
    runtime.send("go")
"""


def test_ctrl_c_in_a_blocking_send_cancels_its_task():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED], **pipes) as process:
        try:
            assert process.stdout.readline() == "started\n"
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert output == "cleaned\n"
    assert errors.endswith("KeyboardInterrupt\n")
