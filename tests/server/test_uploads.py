"""The bound on large requests that are still arriving, over real sockets."""

import struct

from tests.server.bindings.test_websocket import HANDSHAKE
from tests.server.helpers import load_of
from tests.server.raw import dial, echo, fetch, request
from tests.support import eventually, served

LARGE = request(echo("x" * 400_000))
LIMITS = {"max_total_upload_size": 450_000}


async def test_max_total_upload_size_refuses_a_second_upload_and_no_small_request():
    async with served(limits=LIMITS) as (runtime, url), dial(url) as first:
        load = load_of(runtime)
        await first.send(LARGE[:-1])
        await eventually(lambda: load.upload_bytes > 400_000)
        refused = await fetch(url, LARGE)
        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        assert "max_total_upload_size=450000" in refused.json["error"]["message"]
        assert (await fetch(url, request(echo("small")))).text == "small"
        await first.send(LARGE[-1:])
        assert len((await first.reply()).text) == 400_000
        assert load.upload_bytes == 0
        assert (await fetch(url, LARGE)).status == 200


async def test_an_upload_that_is_alone_may_pass_it_and_frees_its_room_when_dropped():
    async with served(limits={"max_total_upload_size": 1}) as (runtime, url):
        assert (await fetch(url, LARGE)).status == 200
        async with dial(url) as leaving:
            await leaving.send(LARGE[:-1])
            await eventually(lambda: load_of(runtime).upload_bytes)
        await eventually(lambda: not load_of(runtime).upload_bytes)


async def test_a_websocket_shares_the_room():
    async with served(limits=LIMITS) as (runtime, url), dial(url) as first, dial(url) as second:
        load = load_of(runtime)
        await first.send(LARGE[:-1])
        await eventually(lambda: load.upload_bytes > 400_000)
        held = load.upload_bytes
        unfinished = struct.pack("!BBQ", 0x81, 0xFF, 400_000) + bytes(4) + b" " * 200_000
        await second.send(request(method="GET", path="/ws", headers=HANDSHAKE) + unfinished)
        said = b"".join([data async for data in second.stream])
        assert (1013).to_bytes(2) + b"The server is at its limit max_total_upload_size" in said
        assert load.upload_bytes == held
