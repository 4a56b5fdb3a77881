"""What a site counts, and its bound on large requests that are still arriving, over real sockets."""

import struct

import trio

from a2a_actors import serve
from tests.server.bindings.test_websocket import HANDSHAKE
from tests.server.helpers import load_of
from tests.server.raw import dial, echo, fetch, request
from tests.support import eventually, running, served

LARGE = request(echo("x" * 400_000))
LIMITS = {"max_total_upload_size": 450_000}


async def test_max_total_upload_size_refuses_a_second_upload_and_no_small_request():
    async with served(limits=LIMITS) as (runtime, url), dial(url) as first:
        load = load_of(runtime)
        await first.send(LARGE[:-1])
        await eventually(lambda: load.uploads.total > 400_000)
        refused = await fetch(url, LARGE)
        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        assert "max_total_upload_size=450000" in refused.json["error"]["message"]
        assert (await fetch(url, request(echo("small")))).text == "small"
        await first.send(LARGE[-1:])
        assert len((await first.reply()).text) == 400_000
        assert load.uploads.total == 0
        assert (await fetch(url, LARGE)).status == 200


async def test_an_upload_that_is_alone_may_pass_it_and_frees_its_room_when_dropped():
    async with served(limits={"max_total_upload_size": 1}) as (runtime, url):
        assert (await fetch(url, LARGE)).status == 200
        async with dial(url) as leaving:
            await leaving.send(LARGE[:-1])
            await eventually(lambda: load_of(runtime).uploads.total)
        await eventually(lambda: not load_of(runtime).uploads.total)


async def test_a_websocket_shares_the_room():
    async with served(limits=LIMITS) as (runtime, url), dial(url) as first, dial(url) as second:
        load = load_of(runtime)
        await first.send(LARGE[:-1])
        await eventually(lambda: load.uploads.total > 400_000)
        held = load.uploads.total
        unfinished = struct.pack("!BBQ", 0x81, 0xFF, 400_000) + bytes(4) + b" " * 200_000
        await second.send(request(method="GET", path="/ws", headers=HANDSHAKE) + unfinished)
        said = b"".join([data async for data in second.stream])
        assert (1013).to_bytes(2) + b"The agent is at its limit max_total_upload_size" in said
        assert load.uploads.total == held


async def test_each_site_has_its_own_max_connections_and_the_runtime_shows_their_sum():
    async with served(limits={"max_connections": 1}) as (runtime, url), trio.open_nursery() as nursery:
        other_url = await nursery.start(lambda task_status: serve(runtime, port=0, task_status=task_status))
        async with dial(url) as first, dial(other_url) as second:
            assert [(await each.ask(request(echo("x")))).status for each in (first, second)] == [200, 200]
            assert runtime.statistics().connections == 2
            assert (await fetch(url, request(echo("x")))).status == 503
        nursery.cancel_scope.cancel()


async def test_a_connection_to_several_agents_is_counted_once():
    async with running() as owner, running() as other, trio.open_nursery() as nursery:
        agents = {"/a": owner, "/b": other}
        url = await nursery.start(lambda task_status: serve(agents, port=0, task_status=task_status))
        async with dial(url) as client:
            assert (await client.ask(request(echo("x"), path="/b"))).text == "x"
            assert (owner.statistics().connections, other.statistics().connections) == (1, 0)
        await eventually(lambda: not owner.statistics().connections)
        nursery.cancel_scope.cancel()
