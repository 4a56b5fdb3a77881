import asyncio
import contextvars
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext

import pytest
import trio

from a2a_actors.integrations.handles import _Leaving, follow
from a2a_actors.portal import (
    PortalClosed,
    ThreadCancelled,
    ThreadChannel,
    Threads,
    open_trio_portal,
    trio_portal,
)
from a2a_actors.portal.asyncio_loop import AsyncioPortal, open_asyncio_portal
from a2a_actors.portal.future import CallQueue
from tests.support import eventually

NAME = contextvars.ContextVar("name", default="")


async def name():
    return NAME.get()


async def fail(error):
    raise error


def test_many_posts_wake_a_loop_once_and_run_in_order(caplog):
    wakes, seen = [], []
    queue = CallQueue(wakes.append)
    queue.post(int, "not a number")
    for number in range(100):
        queue.post(seen.append, number)
    (drain,) = wakes
    drain()
    assert seen == list(range(100))
    assert "ValueError" in caplog.text


async def test_values_errors_and_context_cross_to_asyncio_and_back():
    NAME.set("outer")

    async def there():
        NAME.set(NAME.get() + ", inner")
        return await trio_portal().run(name)

    async with open_asyncio_portal() as portal:
        assert await portal.run(there) == "outer, inner"
        with pytest.raises(SystemExit):
            await portal.run(fail, SystemExit())
        with pytest.raises(RuntimeError, match="not by its caller"):
            await portal.run(fail, asyncio.CancelledError())
        assert await portal.run(name) == "outer"
    with pytest.raises(PortalClosed):
        await portal.run(name)


async def test_a_cancellation_crosses_twice_and_waits_for_each_clean_up():
    order = []

    async def innermost():
        try:
            scope.cancel()
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(0.01)
            order.append("trio")

    async def middle():
        try:
            await trio_portal().run(innermost)
        finally:
            await asyncio.sleep(0.01)
            order.append("asyncio")

    async with open_asyncio_portal() as portal:
        with trio.CancelScope() as scope:
            await portal.run(middle)
        assert scope.cancelled_caught
        assert order == ["trio", "asyncio"]


async def test_posts_come_before_the_result_even_of_work_that_ended_before_anyone_waited():
    seen = []

    async def work():
        trio_portal().post(seen.append, "posted")

    async with open_asyncio_portal() as portal:
        job, ended = portal.start(work), threading.Event()
        job.done.add_callback(ended.set)
        assert ended.wait(20)
        await job.join()
        assert seen == ["posted"]


async def test_a_call_that_is_cancelled_before_it_starts_returns():
    async with open_asyncio_portal() as portal:
        for _ in range(50):
            with trio.move_on_after(0) as scope:
                await portal.run(asyncio.sleep, 1000)
            assert scope.cancelled_caught


async def test_closing_the_loop_cleans_up_its_stray_tasks_and_outlives_their_exits():
    cleaned, tasks = [], []

    async def stray():
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    async def spawn():
        tasks.extend(map(asyncio.create_task, [stray(), fail(SystemExit())]))
        await asyncio.wait(tasks[1:])
        return asyncio.get_running_loop(), tasks[1].exception()

    async with open_asyncio_portal() as portal:
        loop, error = await portal.run(spawn)
    assert isinstance(error, SystemExit)
    assert cleaned
    assert loop.is_closed()


async def test_threads_keep_to_their_limit_and_one_that_is_left_running_keeps_its_place(caplog):
    threads, started, release = Threads(1), threading.Event(), threading.Event()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: threads.run(lambda: (started.set(), release.wait(20)), grace=0.01))
        await eventually(started.is_set)
        nursery.cancel_scope.cancel()
    assert "left running" in caplog.text
    with trio.move_on_after(0.05) as scope:
        await threads.run(int)
    assert scope.cancelled_caught
    release.set()
    assert await threads.run(int, "7") == 7


async def test_a_thread_is_cancelled_once_so_that_its_clean_up_can_make_calls():
    seen = []

    async def hang():
        scope.cancel()
        await trio.sleep_forever()

    def work():
        try:
            trio_portal().run_blocking(hang)
        except ThreadCancelled:
            seen.append(trio_portal().run_blocking(name))
            raise

    NAME.set("mine")
    with trio.CancelScope() as scope:
        await Threads(1).run(work)
    assert seen == ["mine"]


async def test_blocking_on_a_loop_of_ours_is_refused():
    async def block():
        trio_portal().run_blocking(name)

    with pytest.raises(RuntimeError, match="would stop this event loop"):
        await block()
    async with open_asyncio_portal() as portal:
        with pytest.raises(RuntimeError, match="would stop this event loop"):
            await portal.run(block)


def test_many_threads_call_trio_and_a_call_that_outlives_it_gets_an_error():
    async def double(number):
        await trio.lowlevel.checkpoint()
        return number * 2

    with ThreadPoolExecutor(8) as pool:
        with open_trio_portal() as portal:
            assert list(pool.map(lambda n: portal.run_blocking(double, n), range(2000))) == [
                *range(0, 4000, 2)
            ]
            hanging = pool.submit(portal.run_blocking, trio.sleep_forever)
        assert isinstance(hanging.exception(20), PortalClosed)
    with pytest.raises(PortalClosed):
        portal.run_blocking(double, 1)


def test_a_proxied_block_is_left_by_the_task_that_entered_it_even_when_cancelled():
    tasks = []

    @asynccontextmanager
    async def manager():
        tasks.append(trio.lowlevel.current_task())
        yield "value"
        await trio.sleep(0.01)
        tasks.append(trio.lowlevel.current_task())

    async def main():
        async with open_trio_portal() as portal, portal.enter(manager) as value:
            assert value == "value"
            asyncio.current_task().cancel()
            await asyncio.sleep(1000)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    first, last = tasks
    assert first is last


def test_asyncio_work_goes_to_the_host_loop_if_there_is_one():
    async def which():
        return asyncio.get_running_loop()

    async def on_trio():
        async with open_asyncio_portal() as portal:
            return await portal.run(which)

    async def main():
        async with open_trio_portal(host=AsyncioPortal(await which())) as portal:
            assert await portal.run(on_trio) is await which()

    asyncio.run(main())


class Counting:
    def __init__(self, end):
        self.made, self.end = 0, end

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.made == self.end:
            raise LookupError
        self.made += 1
        self.last_event_id = str(self.made)
        return self.made


def test_a_followed_stream_keeps_order_reads_a_bounded_way_ahead_and_ends_with_its_error():
    source, read = Counting(5000), []
    with (
        open_trio_portal() as portal,
        follow(portal, lambda: nullcontext(source), _Leaving(), ahead=8) as channel,
        pytest.raises(LookupError),
    ):
        for number, event_id in channel:
            assert event_id == str(number)
            read.append(number)
            assert source.made - number <= 9
    assert read == list(range(1, 5001))


async def test_a_cancelled_read_of_a_channel_loses_nothing():
    channel = ThreadChannel()
    with trio.move_on_after(0.01):
        await anext(channel)
    await channel.put(1)
    channel.close()
    assert [item async for item in channel] == [1]


def test_a_program_on_trio_alone_never_imports_asyncio_or_the_sdk():
    code = "import sys, a2a_actors.integrations; assert not {'asyncio', 'a2a'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
