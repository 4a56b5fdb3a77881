"""Refusals when the CPU is the limit. Work is a jump of the virtual clock, during which nothing else runs."""

import pytest
import trio

from a2a_actors import Unavailable
from a2a_actors.server.overload import LoadShedder
from tests.server.raw import dial, echo, get, request
from tests.support import running, served

COST = 0.005


def work(runtime, clock, turns, cost=COST):
    runtime.service.supervisor.turns_begun += turns
    clock.jump(turns * cost)


async def offer(runtime, shedder, clock, *, rate, seconds, cost=COST):
    """The time spent and the number refused in each round, which offers all that came since the last."""
    rounds, until, last = [], trio.current_time() + seconds, trio.current_time()
    while last < until:
        await trio.sleep(0.01)
        now = trio.current_time()
        offered, last, admitted = int((now - last) * rate), now, 0
        for _ in range(offered):
            try:
                shedder.admit()
                admitted += 1
            except Unavailable:
                pass
        work(runtime, clock, admitted, cost)
        rounds.append((admitted * cost, offered - admitted))
    return rounds


async def test_a_lasting_overload_is_cut_to_what_the_loop_does_promptly(autojump_clock):
    async with running() as runtime:
        shedder = LoadShedder(runtime.service.supervisor)
        await offer(runtime, shedder, autojump_clock, rate=5 / COST, seconds=60)
        rounds = await offer(runtime, shedder, autojump_clock, rate=5 / COST, seconds=20)
        assert max(busy for busy, _ in rounds) < 0.3
        assert sum(busy for busy, _ in rounds) > 0.85 * 20
        await trio.sleep(2)
        for _ in range(10_000):
            shedder.admit()


async def test_a_sudden_overload_takes_on_no_more_than_a_burst_of_work(autojump_clock):
    async with running() as runtime:
        shedder = LoadShedder(runtime.service.supervisor)
        rounds = await offer(runtime, shedder, autojump_clock, rate=5 / COST, seconds=20)
        assert max(busy for busy, _ in rounds) < 3.1


async def test_a_pause_of_the_process_refuses_nothing(autojump_clock):
    async with running() as runtime:
        shedder = LoadShedder(runtime.service.supervisor)
        for pause in (0.3, 0.9, 2):
            await offer(runtime, shedder, autojump_clock, rate=3000, seconds=2, cost=0.0001)
            autojump_clock.jump(pause)
            for _ in range(int(3000 * pause)):
                shedder.admit()
            work(runtime, autojump_clock, int(3000 * pause), 0.0001)
        assert "errors.max_loop_lag" not in runtime.statistics().counters


@pytest.mark.parametrize(("burst", "pause"), [(10_000, 2), (500, 3), (150, 0.01)])
async def test_bursts_and_a_busy_loop_that_keeps_up_are_not_refused(autojump_clock, burst, pause):
    async with running() as runtime:
        shedder = LoadShedder(runtime.service.supervisor)
        for _ in range(10):
            for _ in range(burst):
                shedder.admit()
            work(runtime, autojump_clock, burst)
            await trio.sleep(pause)
        assert "errors.max_loop_lag" not in runtime.statistics().counters


async def test_max_loop_lag(autojump_clock):
    async with running(limits={"max_loop_lag": 20}) as runtime:
        shedder = LoadShedder(runtime.service.supervisor)
        rounds = await offer(runtime, shedder, autojump_clock, rate=2 / COST, seconds=40)
        assert not any(refused for _, refused in rounds)
        rounds = await offer(runtime, shedder, autojump_clock, rate=2 / COST, seconds=400)
        assert any(refused for _, refused in rounds)


async def test_only_messages_from_the_network_are_refused(monkeypatch):
    def refuse(self):
        raise Unavailable("Behind.")

    monkeypatch.setattr(LoadShedder, "admit", refuse)
    async with served() as (runtime, url), dial(url) as client:
        task = await runtime.send("echo embedded")
        reply = await client.ask(request(echo("a")))
        assert (reply.status, reply.headers["retry-after"]) == (503, "1")
        assert (await get(url, f"/tasks/{task.id}")).status == 200
