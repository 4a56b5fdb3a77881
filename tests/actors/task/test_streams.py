"""The promises on streams and resuming."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from a2a_actors import InvalidParams, TaskNotFound, TaskState, UnsupportedOperation
from tests.actors.helpers import FaultyStore, actors, collect, states_of, text_of
from tests.support import running


def numbers(text):
    return [int(chunk[1:].partition("@")[0]) for chunk in text.split()]


async def test_a_stream_opens_with_the_task_and_closes_with_its_turn(autojump_clock):
    async with running() as runtime:
        events = await collect(runtime.stream("stream 3"))
        assert states_of(events) == ["submitted", "working", "completed"]
        chunks = [event.artifact_update for event in events if event.artifact_update]
        assert [(c.append, c.last_chunk) for c in chunks] == [(False, False), (True, False), (True, True)]
        assert states_of(await collect(runtime.stream("ask")))[-1] == "input-required"


@pytest.mark.parametrize("read", range(7))
async def test_a_task_outlives_its_stream(autojump_clock, read):  # py#296
    async with running() as runtime:
        async with runtime.stream("stream 4 10") as events:
            task_id = (await anext(events)).task.id
            for _ in range(read):
                await anext(events)
        assert numbers((await runtime.wait(task_id)).text) == [0, 1, 2, 3]


@pytest.mark.parametrize("shared", [False, True])
async def test_joining_at_any_moment_gives_each_chunk_once(autojump_clock, shared):  # py#832
    texts = []

    async def join(runtime, task_id, after):
        await trio.sleep(after)
        texts.append(text_of(await collect(runtime.subscribe(task_id))))

    async with running(store=FaultyStore() if shared else "memory") as runtime:
        task = await runtime.send("stream 20 1", wait=False)
        async with trio.open_nursery() as nursery:
            for step in range(36):
                nursery.start_soon(join, runtime, task.id, step / 2000)
        assert texts == [(await runtime.get(task.id)).text] * 36


async def test_a_subscription_to_a_parked_task_spans_its_turns(autojump_clock):  # go#439
    async with running() as runtime:
        task = await runtime.send("ask")
        async with runtime.subscribe(task.id) as events:
            await runtime.send("ask", task_id=task.id)
            await runtime.send("echo done", task_id=task.id)
            seen = [event async for event in events]
    turn = ["submitted", "working"]
    assert states_of(seen) == ["input-required", *turn, "input-required", *turn, "completed"]


async def test_a_send_stream_ends_at_its_own_question_however_late_it_is_read(autojump_clock):
    async with running() as runtime, runtime.stream("ask") as events:
        task_id = (await anext(events)).task.id
        await runtime.wait(task_id)
        await runtime.send("echo done", task_id=task_id)
        assert states_of([event async for event in events]) == ["working", "input-required"]


async def test_a_reader_that_pauses_delays_nobody_and_misses_nothing(autojump_clock):  # py#1136
    async with running() as runtime:
        task = await runtime.send("ask")
        async with runtime.subscribe(task.id) as slow:
            fast = await collect(runtime.stream("stream 3000 0 0 1000", task_id=task.id))
            await trio.sleep(600)
            assert text_of([event async for event in slow]) == text_of(fast)
    assert len(text_of(fast)) > 3_000_000


async def test_a_crowd_sees_the_same_events(autojump_clock):
    seen = []

    async def watch(runtime, task_id):
        seen.append(await collect(runtime.subscribe(task_id)))

    async with running() as runtime, trio.open_nursery() as nursery:
        task = await runtime.send("ask")
        for _ in range(1200):
            nursery.start_soon(watch, runtime, task.id)
        await wait_all_tasks_blocked()
        assert actors(runtime, "subscriber") == 1200
        await runtime.send("stream 5 1", task_id=task.id)
    assert seen == [seen[0]] * 1200
    assert numbers(text_of(seen[0])) == [0, 1, 2, 3, 4]


async def test_fifty_thousand_tokens_are_one_part(autojump_clock):  # py#494
    async with running() as runtime:
        (part,) = (await runtime.send("stream 50000")).parts
    assert numbers(part.text) == list(range(50_000))


async def test_resuming_gives_the_task_as_it_stood_and_then_every_later_event(autojump_clock):
    async with running() as runtime:
        async with runtime.stream("stream 5 1") as stream:
            numbered = [(stream.last_event_id, event) async for event in stream]
        events = [event for _, event in numbered]
        assert [number for number, _ in numbered] == [str(n + 1) for n in range(len(events))]
        for read, (number, _) in enumerate(numbered, 1):
            snapshot, *later = await collect(runtime.subscribe(events[0].task.id, last_event_id=number))
            assert later == events[read:]
            assert text_of([snapshot]) == text_of(events[:read])
            assert states_of([snapshot]) == states_of(events[:read])[-1:]


async def test_a_refusal_comes_before_the_stream_opens(autojump_clock):
    async with running() as runtime:
        done = await runtime.send("quit")
        for error, stream in (
            (TaskNotFound, runtime.subscribe("nothing")),
            (UnsupportedOperation, runtime.subscribe(done.id)),
            (UnsupportedOperation, runtime.stream("quit", task_id=done.id)),
            (InvalidParams, runtime.subscribe(done.id, last_event_id="-1")),
        ):
            with pytest.raises(error):
                await stream.__aenter__()


async def test_a_behaviour_runs_only_so_far_ahead_of_the_store(autojump_clock):
    written = 0

    async def behaviour(turn):
        nonlocal written
        async with turn.artifact() as out:
            for _ in range(5000):
                await out.write("x")
                written += 1

    store = FaultyStore(latency=1)
    async with running(behaviour, store=store) as runtime:
        task = await runtime.send("go", wait=False)
        await trio.sleep(0.5)
        assert 0 < written < 1100
        assert (await store.inner.load([(task.id, 0)]))[0].state is TaskState.SUBMITTED
        assert (await runtime.wait(task.id)).text == "x" * 5000
