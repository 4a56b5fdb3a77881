"""The same durable agent on trio, on asyncio and in threads, on every store and over HTTP. In real time."""

import asyncio
import time
from contextlib import nullcontext

import httpx
import pytest
import trio

from a2a_actors import TaskState, connect
from tests.behaviour.durable.helpers import durable
from tests.support import eventually, running, served


def work(calls, name: str) -> str:
    calls.append(name)
    time.sleep(0.01)
    return name


class Ledger:
    """Not data, so a replay does not compare it."""

    def __init__(self):
        self.calls, self.urls = [], []
        self.append = self.calls.append


async def on_trio(turn):
    async with trio.open_nursery() as nursery:
        for name in "ab":
            nursery.start_soon(turn.step, "work", work, turn.resources, name)
    return await rest(turn)


async def on_asyncio(turn):
    await asyncio.gather(*(turn.step("work", work, turn.resources, name) for name in "ab"))
    return await rest(turn)


async def rest(turn):
    async with turn.artifact() as out:
        await out.write("Dear ")
        await out.write((await turn.ask("To whom?")).text)
        await turn.sleep(0.01)
        callback = await turn.callback("job")
        await turn.step("start", turn.resources.urls.append, callback.url)
        await out.write(f", {(await callback.wait()).text}")
        await out.write(f", {(await turn.inbox(wait=True))[0].text}")


def in_a_thread(turn):
    for name in "ab":
        turn.step("work", work, turn.resources, name)
    with turn.artifact() as out:
        out.write("Dear ")
        out.write(turn.ask("To whom?").text)
        turn.sleep(0.01)
        callback = turn.callback("job")
        turn.step("start", turn.resources.urls.append, callback.url)
        out.write(f", {callback.wait().text}")
        out.write(f", {turn.inbox(wait=True)[0].text}")


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    return f"sqlite:///{tmp_path}/tasks.db" if is_sqlite else request.getfixturevalue("postgres_url")


@pytest.mark.parametrize("behaviour", [on_trio, on_asyncio, in_a_thread])
async def test_every_kind_of_wait_with_restarts_between(behaviour, store_url):
    ledger = Ledger()
    loop = {"loop": "asyncio"} if behaviour is on_asyncio else {}
    agent = durable(behaviour, inbox=True, lifespan=lambda: nullcontext(ledger), **loop)
    async with running(agent, store=store_url) as runtime:
        task = await runtime.send("go")
    async with served(agent, store=store_url) as (runtime, url), connect(url) as remote:
        await remote.send("Ann", task_id=task.id, wait=False)
        await eventually(lambda: ledger.urls and not runtime.statistics().turns)
        async with httpx.AsyncClient(trust_env=False) as http:
            for body in ("it is built", "again"):
                assert (await http.post(ledger.urls[0], content=body)).is_success
    async with running(agent, store=store_url) as runtime:
        task = await runtime.send("bye", task_id=task.id)
    assert (task.state, task.text) == (TaskState.COMPLETED, "Dear Ann, it is built, bye")
    assert (sorted(ledger.calls), len(ledger.urls)) == (["a", "b"], 1)


async def test_a_callbacks_url_takes_json_and_fits_its_own_wait_only():
    urls = []

    async def behaviour(turn):
        callback = await turn.callback("job")
        await turn.step("start", urls.append, callback.url)
        return (await callback.wait()).data

    async with served(durable(behaviour)) as (runtime, _), httpx.AsyncClient(trust_env=False) as http:
        first = await runtime.send("go", wait=False)
        await eventually(lambda: urls)
        second = await runtime.send("go", wait=False)
        for wrong in (urls[0].replace(first.id, second.id), urls[0][:-4] + "AAAA", urls[0] + "%00"):
            assert (await http.post(wrong, json={})).status_code == 404
        assert (await http.get(urls[0])).status_code == 405
        broken = await http.post(urls[0], content="{", headers={"Content-Type": "application/json"})
        assert broken.status_code == 400
        assert (await http.post(urls[0], json={"pages": 3})).is_success
        assert (await runtime.wait(first.id)).data == {"pages": 3}
        assert (await http.post(urls[0], json={"pages": 4})).is_success  # or its sender would go on trying
