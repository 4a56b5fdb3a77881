"""Leases follow the life of their runtime, not its event loop or the wall clock. These run in real time."""

import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import trio

from a2a_actors.limits import HandlerLimits
from a2a_actors.protocol.lifecycle import Phase
from a2a_actors.stores.contract import PushEntry, PushLease, Verdict
from a2a_actors.stores.urls import open_store
from a2a_actors.testing.store_contract.helpers import (
    LONG,
    ME,
    OTHER,
    ROOMY,
    apply,
    create,
    expect_about,
    load,
    move,
)
from tests.postgres_cluster import execute
from tests.stores.helpers import eventually

LEASE = 1.5


def opened(url, lease=LEASE, **limits):
    return open_store(url, HandlerLimits(lease_duration=lease, store_timeout=30, **limits))


async def hold(store, lease):
    """Takes the lease on a turn, and on the webhooks of a finished task."""
    hooked = create("hooked", Phase.FINISHED, push=(PushEntry("p", b""), ROOMY))
    await apply(store, create("turn", Phase.RUNNING, due_in=lease), hooked)
    assert await store.lease_push(ME, [PushLease("hooked", lease)]) == [True]


async def assert_held(store):
    assert await store.due(10) == []
    assert (await load(store, "turn")).due_in > 0
    assert await move(store, "turn", Phase.FINISHED, OTHER) is Verdict.CONFLICT
    assert await store.lease_push(OTHER, [PushLease("hooked", LONG)]) == [False]


async def assert_free(store):
    assert sorted(await store.due(10)) == ["hooked", "turn"]
    assert (await load(store, "turn")).due_in <= 0
    assert await move(store, "turn", Phase.FINISHED, OTHER) is Verdict.STORED
    assert await store.lease_push(OTHER, [PushLease("hooked", LONG)]) == [True]


async def until_free(store):
    async def are_due():
        return len(await store.due(10)) == 2

    await eventually(are_due)
    await assert_free(store)


@contextmanager
def holder(url, lease, **limits):
    """Another process, which takes the leases and then blocks its loop."""
    script = f"""if True:
        import sys, trio
        from tests.stores.test_liveness import hold, opened
        async def main():
            async with opened({url!r}, {lease}, **{limits}) as store:
                await hold(store, {lease})
                print(flush=True)
                sys.stdin.read()
        trio.run(main)"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


@pytest.fixture
def set_clock(sql_url, monkeypatch):
    """Sets the clock that the store reads to so many seconds from the true time."""

    true_time = time.time_ns

    def for_sqlite(seconds):
        monkeypatch.setattr(time, "time_ns", lambda: true_time() + seconds * 10**9)

    def for_postgres(seconds):
        for name in ("clock_timestamp", "statement_timestamp"):
            body = f"SELECT pg_catalog.{name}() + interval '{seconds} s'"
            execute(
                sql_url,
                f"CREATE OR REPLACE FUNCTION public.{name}() RETURNS timestamptz AS $${body}$$ LANGUAGE sql",
            )

    if sql_url.startswith("sqlite"):
        return for_sqlite
    execute(sql_url, f"ALTER DATABASE {sql_url.rpartition('/')[2]} SET search_path = public, pg_catalog")
    for_postgres(0)
    return for_postgres


@pytest.fixture
def sql_url(sql_url, tmp_path, monkeypatch):
    """With the lock files of either store in `tmp_path`."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return sql_url


async def test_a_blocked_loop_keeps_its_leases_until_max_loop_stall(sql_url):
    async with opened(sql_url) as store:
        with holder(sql_url, LEASE, max_loop_stall=LEASE + 2.5):
            await trio.sleep(LEASE + 0.5)
            await assert_held(store)
            await until_free(store)


async def test_a_frozen_process_loses_its_leases_though_the_clock_is_set_back(sql_url, set_clock, caplog):
    async with opened(sql_url) as store:
        with holder(sql_url, LEASE) as child:
            while True:
                child.send_signal(signal.SIGSTOP)
                with trio.move_on_after(1):  # On SQLite it may have been stopped with the write lock.
                    await store.delete_push("none", "none")
                    break
                child.send_signal(signal.SIGCONT)
            set_clock(-3600)
            await until_free(store)
    assert "has been silent for its lease_duration=1.5" in caplog.text


async def test_a_clock_that_jumps_forward_ends_no_lease(sql_url, set_clock):
    async with opened(sql_url, 10) as mine, opened(sql_url, 10) as theirs:
        await hold(mine, 10)
        await apply(mine, create("parked", Phase.RESTING, due_in=100))
        set_clock(15)
        await assert_held(theirs)
        assert (await load(theirs, "parked")).due_in <= 85  # a timeout does follow the clock


async def test_a_clock_that_is_set_back_does_not_hide_a_dropped_task_from_its_owner(sql_url, set_clock):
    async with opened(sql_url) as store:
        await hold(store, LEASE)
        set_clock(-3600)
        await until_free(store)


async def test_a_killed_runtime_is_known_to_be_dead_at_once(sql_url, tmp_path):
    with holder(sql_url, LONG):
        async with opened(sql_url) as store:
            await assert_held(store)
    async with opened(sql_url) as store:
        await assert_free(store)
    assert not list(tmp_path.glob("*-lock-*"))


async def test_a_missing_lock_file_proves_nothing_and_is_replaced(sql_url, tmp_path):
    async def is_back():
        return list(tmp_path.glob("*-lock-*"))

    with holder(sql_url, LONG):
        [lock_file] = tmp_path.glob("*-lock-*")
        lock_file.unlink()
        async with opened(sql_url) as store:
            await assert_held(store)
            await eventually(is_back)


async def test_closing_gives_up_leases_and_keeps_timeouts(sql_url, tmp_path):
    async with opened(sql_url) as theirs:
        async with opened(sql_url, LONG) as mine:
            await hold(mine, LONG)
            await apply(mine, create("parked", Phase.RESTING, due_in=LONG))
        await assert_free(theirs)
        expect_about((await load(theirs, "parked")).due_in, LONG)
    assert not list(tmp_path.glob("*-lock-*"))
    await eventually(_no_heartbeat_is_left)


async def _no_heartbeat_is_left():
    return all(thread.name != "a2a-heartbeat" for thread in threading.enumerate())


async def test_a_live_runtime_can_hand_a_turn_over(sql_url):
    async with opened(sql_url) as mine, opened(sql_url) as theirs:
        await apply(mine, create("a"))
        await move(mine, "a", Phase.QUEUED, due_in=0, entries=())
        assert await theirs.due(10) == ["a"]
        assert await move(theirs, "a", Phase.RUNNING, OTHER) is Verdict.STORED


async def test_an_outage_longer_than_the_lease_costs_nobody_a_lease(postgres_url, postgres_cluster):
    async with opened(postgres_url) as mine, opened(postgres_url) as theirs:
        await hold(mine, LEASE)
        postgres_cluster.stop()
        await trio.sleep(LEASE + 0.5)
        postgres_cluster.start()
        for _ in range(5):
            await assert_held(theirs)
            await trio.sleep(0.1)


async def test_a_call_that_ends_while_the_loop_is_late_gives_its_result(sql_url):
    async def block_the_loop():
        time.sleep(1)

    async with opened(sql_url) as store, trio.open_nursery() as nursery:
        await apply(store, create("first"))
        with trio.move_on_after(0.5) as timeout:
            nursery.start_soon(block_the_loop)
            await apply(store, create("a"))
        assert timeout.cancel_called
        assert not timeout.cancelled_caught
