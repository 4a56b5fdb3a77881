"""HTTP/1.1 and the limits on connections, over real sockets."""

import socket
import struct
from functools import partial

import pytest
import trio

from a2a_actors import serve
from tests.server.helpers import CARD, chunk_numbers, left_nothing
from tests.server.raw import dial, echo, fetch, get, message, request, rpc
from tests.support import eventually, running, served

CHUNKED = {"Content-Length": None, "Transfer-Encoding": "chunked"}
FLOOD = "stream 160 0 0 100000"


def streaming(command):
    return request(rpc("SendStreamingMessage", message(command)))


def chunks(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in (*pieces, b""))


async def test_one_connection_serves_calls_errors_and_streams_in_turn():
    async with served() as (runtime, url), dial(url) as client:
        for word in ("a", "bb" * 100, "c"):
            assert (await client.ask(request(echo(word)))).text == word
            assert (await client.ask(request(b"{"))).json["error"]["code"] == -32700
            assert b"COMPLETED" in (await client.ask(streaming("stream 2"))).body
        assert runtime.statistics().connections == 1


async def test_pipelined_requests_are_answered_in_order():
    slow = request(rpc("SendMessage", message("sleep 50")))
    async with served() as (_, url), dial(url) as client:
        await client.send(
            slow + streaming("stream 2 20") + b"\r\n" + b"".join(request(echo(n)) for n in range(50))
        )
        assert "artifacts" not in (await client.reply()).task
        assert b"#1@" in (await client.reply()).body
        assert [(await client.reply()).text for _ in range(50)] == [str(n) for n in range(50)]


async def test_a_request_that_comes_during_a_long_call_is_kept():
    async with served() as (runtime, url), dial(url) as client:
        await client.send(request(rpc("SendMessage", message("sleep 1200"))))
        await eventually(lambda: runtime.statistics().turns)
        await client.send(request(echo("next")))
        await client.reply()
        assert (await client.reply()).text == "next"


async def test_a_chunked_body():
    body = echo("pieces")
    async with served() as (_, url):
        assert (await fetch(url, request(chunks(body[:9], body[9:]), headers=CHUNKED))).text == "pieces"


async def test_expect_100_continue():
    async with served() as (_, url), dial(url) as client:
        for _ in range(2):
            await client.send(request(headers={"Expect": "100-continue", "Content-Length": len(echo("a"))}))
            assert (await client.head()).status == 100
            await client.send(echo("a"))
            assert (await client.reply()).text == "a"


@pytest.mark.parametrize("path", ["/", "/message:send"])
@pytest.mark.parametrize(
    "oversize",
    [
        {"headers": {"Content-Length": 1001}},
        {"headers": {"Content-Length": 1001, "Expect": "100-continue"}},
        {"headers": CHUNKED, "body": chunks(b" " * 600, b" " * 600)[:-5]},
        {"body": b" " * 3_000_000},
    ],
)
async def test_max_request_size_is_413_without_waiting_for_the_body(path, oversize):
    async with served(limits={"max_request_size": 1000}) as (_, url), dial(url) as client:
        assert (await client.ask(request(echo("a").ljust(1000)))).text == "a"
        reply = await client.ask(request(path=path, **oversize))
        assert reply.status == 413 and "max_request_size=1000" in reply.json["error"]["message"]
        assert await client.is_closed()


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01\x02\x00\x01", 400),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\nAuthorization : secret\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\nsecret\r\n\r\n", 400),
        (b"GET http://[ HTTP/1.1\r\nHost: localhost\r\n\r\n", 400),
        (request(headers={"Content-Length": "-1"}), 400),
        (request(headers={"Content-Length": "9" * 5000}), 400),
        (request(headers={"Transfer-Encoding": "chunked"}), 400),
        (request(b"zz\r\n", headers=CHUNKED), 400),
        (request(headers={"Transfer-Encoding": "gzip"}), 501),
        (request(headers={"X-Long": "a" * 70_000}), 431),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_malformed_http_is_refused_and_harms_nobody(data, status):
    async with served() as (_, url), dial(url) as client:
        await client.send(data)
        reply = await client.reply()
        assert reply.status == status and b"secret" not in reply.body and await client.is_closed()
        assert (await fetch(url, request(echo("a")))).text == "a"


@pytest.mark.parametrize("closing", [{"version": "1.0"}, {"headers": {"Connection": "Close"}}])
@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_a_connection_closes_when_asked_to(closing, method):
    async with served() as (_, url), dial(url) as client:
        reply = await client.ask(request(rpc(method, message("echo a")), **closing))
        assert b"COMPLETED" in reply.body and await client.is_closed()


async def test_max_connections():
    async with served(limits={"max_connections": 1}) as (runtime, url):
        async with dial(url) as first:
            await first.ask(request(echo("a")))
            reply = await fetch(url, request(echo("b")))
            assert (reply.status, reply.headers["retry-after"]) == (503, "1")
            assert b"max_connections=1" in reply.body
        await left_nothing(runtime)
        assert (await fetch(url, request(echo("c")))).text == "c"


async def dribble(client, data, gap):
    for byte in data:
        await client.send(bytes([byte]))
        await trio.sleep(gap)


async def test_read_timeout_bounds_silence_a_whole_head_and_a_pause_in_the_body():
    async with served(limits={"read_timeout": 0.2}) as (runtime, url):
        async with (
            dial(url) as silent,
            dial(url) as slow_head,
            dial(url) as stalled,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(dribble, slow_head, b"GET / HTTP/1.1\r\nX: " + b"x" * 5000, 0.02)
            await stalled.send(request(echo("a"))[:-1])
            late = await slow_head.reply()
            nursery.cancel_scope.cancel()
            with trio.CancelScope(shield=True):
                assert late.status == 408 and b"read_timeout=0.2" in late.body
                assert (await stalled.reply()).status == 408 and await silent.is_closed()
        await left_nothing(runtime)


async def test_a_body_and_an_answer_may_take_longer_than_read_timeout():
    data = request(rpc("SendMessage", message("sleep 700")))
    async with served(limits={"read_timeout": 0.6}) as (_, url), dial(url) as client:
        await client.send(data[:-40])
        await dribble(client, data[-40:], 0.02)
        assert (await client.reply()).task["status"]["state"] == "TASK_STATE_COMPLETED"


async def test_idle_connection_timeout_spares_a_quiet_stream():
    async with served(limits={"idle_connection_timeout": 0.1}) as (_, url), dial(url) as client:
        assert b"COMPLETED" in (await client.ask(streaming("sleep 300"))).body
        assert await client.is_closed()


async def test_heartbeat_interval():
    async with served(limits={"heartbeat_interval": 0.02}) as (_, url), dial(url) as client:
        await client.send(streaming("sleep 9e6"))
        await client.head()
        seen = b""
        with trio.fail_after(10):
            while seen.count(b"\n: heartbeat\n") < 3:
                seen += await client.piece()


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_write_timeout_cuts_a_stalled_reader_and_not_its_task(method):
    async with (
        served(limits={"write_timeout": 0.1}) as (runtime, url),
        dial(url, receive_buffer=4096) as client,
    ):
        await client.send(request(rpc(method, message(FLOOD))))
        await eventually(lambda: runtime.statistics().counters.get("errors.write_timeout") == 1)
        await left_nothing(runtime)
        await eventually(lambda: not runtime.statistics().turns)
        (task,) = (await runtime.list()).tasks
        assert len(chunk_numbers((await runtime.get(task.id)).text)) == 160


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_a_slow_reader_loses_nothing_and_keeps_its_connection(method):
    async with served(limits={"write_timeout": 0.6}) as (_, url), dial(url, receive_buffer=65536) as client:
        await client.send(request(rpc(method, message(FLOOD))))
        await client.head()
        pieces = []
        for _ in range(40):  # longer than the timeout, and too little for the kernel to report room
            pieces.append(await client.piece())
            await trio.sleep(0.02)
        assert chunk_numbers(b"".join([*pieces, await client.body()]).decode()) == list(range(160))
        assert (await client.ask(request(echo("a")))).text == "a"


@pytest.mark.parametrize(("leftover", "resets"), [(b"", False), (b"\r\n", False), (b"", True)])
async def test_hanging_up_on_a_blocking_send_leaves_only_the_task(leftover, resets):
    async with served() as (runtime, url):
        async with dial(url) as client:
            await client.send(request(rpc("SendMessage", message("sleep 9e6"))))
            await eventually(lambda: runtime.statistics().turns)
            await client.send(leftover)
            if resets:
                client.stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await left_nothing(runtime)
        assert runtime.statistics().turns == 1


async def test_hanging_up_at_any_point_leaves_nothing():
    data = streaming("stream 50 0 0 100000")
    async with served() as (runtime, url):
        for cut in (0, 10, len(data) - 10, len(data)):
            async with dial(url, receive_buffer=4096) as client:
                await client.send(data[:cut])
                if cut == len(data):
                    await client.head()
                    await eventually(lambda: not runtime.statistics().turns)
        await left_nothing(runtime)


@pytest.mark.parametrize(("grace", "work", "state"), [(20, 200, "COMPLETED"), (0.05, 9e6, "FAILED")])
async def test_shutdown_answers_a_blocking_send(grace, work, state):
    replies = []

    async def call(url):
        replies.append(await fetch(url, request(rpc("SendMessage", message(f"sleep {work}")))))

    async with trio.open_nursery() as nursery, served(limits={"shutdown_grace": grace}) as (runtime, url):
        nursery.start_soon(call, url)
        await eventually(lambda: runtime.statistics().counters)
    assert replies[0].task["status"]["state"] == f"TASK_STATE_{state}"
    with pytest.raises(ConnectionRefusedError):
        await get(url, CARD)


async def test_serving_on_a_socket_that_listens_already():
    listener = socket.create_server(("127.0.0.1", 0))
    async with running() as runtime, trio.open_nursery() as nursery:
        url = await nursery.start(partial(serve, runtime, listener=listener))
        assert url == f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert (await fetch(url, request(echo("a")))).text == "a"
        nursery.cancel_scope.cancel()
    assert listener.fileno() == -1
