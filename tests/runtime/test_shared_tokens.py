"""Embedded subscribers share decoded tokens, and nothing that one of them could change."""

import trio

from a2a_actors import Ask, Part
from tests.actors.helpers import collect
from tests.support import running


async def mixed(turn):
    if turn.state is None:
        return Ask("Ready?", state=True)
    async with turn.artifact() as one, turn.artifact() as two:
        for out, content in [
            *((one, text) for text in "abc"),
            *((two, text) for text in "de"),
            (one, {"list": []}),
            *((one, text) for text in ("f", "", "g", "h")),
            (one, Part(text="i", metadata={"list": []})),
            *((one, text) for text in "jk"),
        ]:
            await out.write(content)
    return None


async def test_a_burst_reads_as_it_does_one_event_at_a_time(autojump_clock):
    heard = []

    async def listen(runtime, task_id):
        async with runtime.subscribe(task_id) as events:
            heard.append([(events.last_event_id, event.text, event) async for event in events])

    async with running(mixed) as runtime, trio.open_nursery() as nursery:
        task = await runtime.send("go")
        for _ in range(2):
            nursery.start_soon(listen, runtime, task.id)
        await trio.sleep(1)
        await runtime.send("yes", task_id=task.id)
    async with running(mixed, limits={"subscribe_replay_limit": 1}) as runtime:
        singly = await collect(runtime.stream("yes", task_id=(await runtime.send("go")).id))
    first, second = heard
    assert first == second
    assert [int(number) for number, _, _ in first] == list(range(3, 3 + len(first)))
    assert [text for _, text, _ in first if text] == [event.text for event in singly if event.text]
    shared = [text for (_, text, one), (_, _, other) in zip(first, second, strict=True) if one is other]
    assert shared == ["c", "h", "k"]
