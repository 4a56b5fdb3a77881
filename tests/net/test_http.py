"""The pool of connections, against a server on the virtual network."""

from contextlib import asynccontextmanager, closing

import trio

from a2a_actors.net.connect import Connector
from a2a_actors.net.http import HttpClient
from a2a_actors.net.url import Url
from tests.client.mocks import listening, read_request


@asynccontextmanager
async def pool(**options):
    """Yields `get(host)`, which returns the number of the connection that answered, and those still open."""
    accepted, still_open = [], set()

    async def answer(stream):
        accepted.append(stream)
        still_open.add(number := len(accepted))
        try:
            while await read_request(stream):
                await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n%d" % number)
        finally:
            still_open.remove(number)

    async def get(host="127.0.0.1", **request_options):
        response = await http.request("GET", Url.parse(url.replace("127.0.0.1", host)), (), **request_options)
        return int(await response.read_all(1))

    async with listening(answer) as url:
        with closing(HttpClient(Connector(), **options)) as http:
            yield get, still_open


async def test_a_connection_is_reused_until_it_has_been_idle_too_long(virtual_network):
    async with pool(keep_alive=10) as (get, still_open):
        assert await get() == 1
        await trio.sleep(9)
        assert await get() == 1
        await trio.sleep(11)
        assert await get() == 2
        assert await get(reuse=False) == 3
        await trio.sleep(1)
        assert still_open == {2, 3}


async def test_the_least_recently_used_origin_makes_room(virtual_network):
    async with pool(max_connections=2) as (get, still_open):
        assert [await get(f"127.0.0.{n}") for n in (1, 2, 1, 3, 1)] == [1, 2, 1, 3, 1]
        await trio.sleep(1)
        assert still_open == {1, 3}


async def test_a_burst_does_not_wait_and_leaves_no_more_than_the_cap(virtual_network):
    async with pool(max_connections=2) as (get, still_open):
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(get)
        await trio.sleep(1)
        assert len(still_open) == 2
