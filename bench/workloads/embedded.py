"""Fan-out with no socket. Subscribers share the runtime's process, so their reading counts as its cost."""

import time

import trio

from a2a_actors import open_runtime
from bench.harness.answers import chunk_times, expect
from bench.harness.measure import TRIAL_TIMEOUT, WARM_UP_SCALE, Effort, Meter, Sample
from bench.probe import agent


def measure_fanout(effort: Effort, *, subscribers: int, chunks: int, gap_ms: int = 0) -> Sample:
    warm_up = Effort(0, 0, WARM_UP_SCALE)
    trio.run(_round, Meter(time.process_time), subscribers, warm_up.scaled(chunks), gap_ms)
    meter = Meter(time.process_time)
    for _ in meter.rounds(effort):
        trio.run(_round, meter, subscribers, effort.scaled(chunks), gap_ms)
    return meter.sample()


async def _round(meter: Meter, subscribers: int, chunks: int, gap_ms: int) -> None:
    heard: list[tuple[list[str], list[float]]] = []

    async def listen(task_status: trio.TaskStatus[None]) -> None:
        texts, arrivals = [], []
        async with runtime.subscribe(task_id) as events:
            joined = False
            async for event in events:
                if not joined:  # the first event is the Task: from here on nothing can be missed
                    joined = True
                    task_status.started()
                elif text := event.text:
                    texts.append(text)
                    arrivals.append(time.time())
        heard.append((texts, arrivals))
        if len(heard) == subscribers:
            all_heard.set()

    all_heard = trio.Event()
    with trio.fail_after(TRIAL_TIMEOUT):
        async with open_runtime(agent) as runtime, trio.open_nursery() as nursery:
            task_id = (await runtime.send("ask")).id
            for _ in range(subscribers):
                await nursery.start(listen)
            with meter.timing():
                await runtime.send(f"stream {chunks} {gap_ms}", task_id=task_id)
                await all_heard.wait()

    for texts, arrivals in heard:
        written = chunk_times("".join(texts))
        expect("the number of chunks and of their events", (len(written), len(texts)), (chunks, chunks))
        meter.record([arrived - sent for arrived, sent in zip(arrivals, written, strict=True)])
