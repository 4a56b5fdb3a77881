"""What RFC 9110 and RFC 9112 let a client do, beyond a plain request."""

import gzip
import socket
import zlib

import pytest
import trio

from tests import support
from tests.server.helpers import CARD, TOKENS, left_nothing
from tests.server.mounting import PREFIX, serve_mounted
from tests.server.raw import dial, echo, fetch, get, message, request, rpc
from tests.support import eventually, served


@pytest.fixture(params=["", PREFIX])
def root(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(support, "serve", serve_mounted)
    return request.param


def coded(root, body, coding="gzip"):
    return request(body, path=f"{root}/", headers={"Content-Encoding": coding})


@pytest.mark.parametrize(
    ("coding", "encode"),
    [("gzip", gzip.compress), ("X-GZip", gzip.compress), ("deflate", zlib.compress), ("identity", bytes)],
)
async def test_a_compressed_body(root, coding, encode):
    async with served() as (_, url):
        assert (await fetch(url, coded(root, encode(echo("é")), coding))).text == "é"


async def test_a_compressed_body_that_cannot_be_used(root):
    whole = gzip.compress(echo("a"))
    async with served(limits={"max_request_size": 10_000}) as (_, url):
        large = await fetch(url, coded(root, gzip.compress(echo("a" * 1_000_000))))
        assert large.status == 413 and b"max_request_size=10000" in large.body
        for broken in (whole[:-3], whole + b"x", echo("a")):
            assert "Content-Encoding" in (await fetch(url, coded(root, broken))).json["error"]["message"]
        for coding in ("br", "gzip, gzip"):
            unknown = await fetch(url, coded(root, whole, coding))
            assert (unknown.status, unknown.headers["accept-encoding"]) == (415, "gzip, deflate")


async def test_nothing_is_decompressed_for_an_unknown_caller(root):
    async with served(serve_options={"authenticator": TOKENS}) as (_, url):
        assert (await fetch(url, coded(root, b"broken"))).status == 401


async def test_head_is_get_without_the_body(root):
    async with served() as (_, url), dial(url) as client:
        task = (await client.ask(request(echo("a"), path=f"{root}/"))).task
        for path in ("/tasks", f"/tasks/{task['id']}", "/tasks/unknown"):
            head, whole = [await client.ask(request(b"", method, root + path)) for method in ("HEAD", "GET")]
            assert (head.status, head.body) == (whole.status, b"")
            assert int(head.headers["content-length"]) == len(whole.body)


async def test_an_absolute_target_names_the_host():
    async with served() as (_, url):
        card = await get(url, f"http://localhost:1{CARD}", {"Host": "other.test"})
        assert card.json["supportedInterfaces"][0]["url"] == "http://localhost:1/"
        assert (await get(url, f"http://other.test{CARD}")).status == 403
        assert (await get(url, f"http://user@localhost{CARD}")).status == 400


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_a_client_that_half_closes_gets_its_answer(method, version, monkeypatch):
    monkeypatch.setattr("a2a_actors.server.http.connection._PEER_CHECK_INTERVAL", 0.02)

    async def slow(turn):
        await trio.sleep(0.2)
        return "the answer"

    async with served(slow) as (runtime, url), dial(url) as client:
        await client.send(request(rpc(method, message("x")), version=version))
        client.stream.socket.shutdown(socket.SHUT_WR)
        received = b"".join([data async for data in client.stream])
        assert b"the answer" in received and b"TASK_STATE_COMPLETED" in received
        assert version == "1.1" or b"100 Continue" not in received
        await left_nothing(runtime)


async def test_ping_says_whether_a_turn_is_open(root):
    async with served(serve_options={"authenticator": TOKENS}) as (runtime, url):
        assert (await get(url, f"{root}/ping")).json == {"status": "Healthy"}
        await runtime.send("sleep 9e6", wait=False)
        await eventually(lambda: runtime.statistics().turns)
        assert (await get(url, f"{root}/ping")).json == {"status": "HealthyBusy"}
