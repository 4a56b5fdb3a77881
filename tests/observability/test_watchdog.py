"""The watchdog names what holds up an event loop, and is quiet otherwise."""

import bdb
import os
import signal
import sys
import threading
import time
from functools import partial

import pytest
import trio

from a2a_actors.observability import watchdog
from tests.support import agent_of, eventually, running, server_process

LOOPS = pytest.mark.parametrize("loop", ["trio", "asyncio"])


@pytest.fixture
def reports(monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "_TICK", 0.05)
    return lambda: [record for record in caplog.records if record.module == "watchdog"]


def watchdogs():
    return [thread for thread in threading.enumerate() if "watchdog" in thread.name]


def sleep_until(condition):
    for _ in range(2000):
        if condition():
            break
        time.sleep(0.01)
    time.sleep(0.3)  # long enough for a second report, if there were one


@LOOPS
async def test_the_line_that_blocks_is_logged_once_for_each_stall(reports, loop):
    async def blocking(turn):
        sleep_until(lambda: len(reports()) >= int(turn.text))

    agent = agent_of(blocking, loop=loop)
    async with running(agent) as runtime, running(agent):
        tasks = [await runtime.send(count) for count in "12"]
    assert [record.task_id for record in reports()] == [task.id for task in tasks]
    first, _, stack = reports()[0].getMessage().partition("\n")
    assert f"{__file__}:{blocking.__code__.co_firstlineno + 1}" in first and "plain `def`" in first
    assert "time.sleep(" in stack and not watchdogs()


async def test_threads_that_take_the_interpreter_are_named(reports):
    def crunch(turn):
        while time.monotonic() < end and not enough.is_set():
            sum(range(20_000))

    end, enough = time.monotonic() + 30, threading.Event()
    async with running(crunch) as runtime, trio.open_nursery() as nursery:
        for _ in range(12):
            nursery.start_soon(runtime.send, "x")
        try:
            await eventually(reports)
        finally:
            enough.set()
    (report,) = reports()
    assert "hold the GIL" in report.getMessage() and "in crunch" in report.getMessage()


async def test_many_short_steps_are_no_stall(reports):
    async def step():
        sleep_briefly()

    sleep_briefly = partial(time.sleep, 0.002)
    async with running(), trio.open_nursery() as nursery:
        for _ in range(300):
            nursery.start_soon(step)
    assert not reports()


async def test_a_debugger_may_pause_the_loop(reports):
    class Pausing(bdb.Bdb):
        def user_line(self, frame):
            time.sleep(0.5)

    debugger = Pausing()
    debugger.reset()
    async with running():
        debugger.dispatch_line(sys._getframe())
    assert not reports()


async def test_a_virtual_clock_gets_no_watchdog(autojump_clock):
    async with running():
        assert not watchdogs()


def test_a_process_that_was_stopped_has_not_stalled(tmp_path):
    with server_process("--store", "memory", cwd=tmp_path) as (process, _):
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(1.5)
        os.kill(process.pid, signal.SIGCONT)
        time.sleep(0.5)
    assert "event loop" not in (tmp_path / "server.log").read_text()
