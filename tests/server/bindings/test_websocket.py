"""What is particular to WebSocket: many calls on one connection, and the connection's own life."""

import json
import tracemalloc

import pytest
import trio
import trio_websocket
from wsproto import events

from a2a_actors import Identity, Unauthenticated
from tests import support
from tests.server.drivers import Socket, open_socket
from tests.server.helpers import Scripted, chunk_numbers, left_nothing, state, text
from tests.server.mounting import serve_mounted
from tests.server.raw import dial, echo, fetch, message, request, rpc
from tests.support import eventually, served

HANDSHAKE = {
    "Upgrade": "websocket",
    "Connection": "keep-alive, Upgrade",
    "Sec-WebSocket-Version": 13,
    "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
}


def cancel(call_id):
    return json.dumps({"jsonrpc": "2.0", "id": call_id, "cancelStream": True})


def masked(first_byte, payload):
    """With a mask of zeros, which changes nothing."""
    return bytes([first_byte, 0x80 | len(payload)]) + bytes(4) + payload


async def until_end(socket, call_id):
    frames = []
    while (frame := await socket.receive()) != {"jsonrpc": "2.0", "id": call_id, "streamEnd": True}:
        frames.append(frame)
    return frames


async def test_a_stock_client_with_the_subprotocol():
    async with served() as (runtime, url):
        async with dial(url) as raw, trio.open_nursery() as nursery:
            client = await trio_websocket.wrap_client_stream(
                nursery, raw.stream, "127.0.0.1", "/ws", subprotocols=["other", "a2a.v1"]
            )
            for size in (1, 200, 70_000):
                await client.send_message(echo("é" * size).decode())
                assert text(json.loads(await client.get_message())["result"]) == "é" * size
            await client.ping()
            await client.aclose()
            assert (client.subprotocol, client.closed.code) == ("a2a.v1", 1000)
        await left_nothing(runtime)


async def test_calls_overtake_each_other_and_ids_keep_their_type():
    async with served() as (_, url), open_socket(url) as socket:
        await socket.send(rpc("SendMessage", message("sleep 9e6"), 1))
        await socket.send(rpc("SendMessage", message("echo a"), "1"))
        assert (await socket.receive())["id"] == "1"
        await socket.send(rpc("SendMessage", message("echo b"), 1))
        clash = await socket.receive()
        assert clash["id"] is None and "still in flight" in clash["error"]["message"]
        await socket.send(cancel(1))
        assert await until_end(socket, 1) == []
        await socket.send(rpc("SendMessage", message("echo c"), 1))
        assert text((await socket.receive())["result"]) == "c"


@pytest.mark.parametrize("at_once", [False, True])
async def test_cancel_stream_leaves_the_task_running(at_once):
    async with served() as (runtime, url), open_socket(url) as socket:
        opening = socket.protocol.send(
            events.TextMessage(rpc("SendStreamingMessage", message("sleep 9e6")).decode())
        )
        closing = socket.protocol.send(events.TextMessage(cancel(1)))
        await socket.stream.send_all(opening + closing * at_once)
        if not at_once:
            await socket.receive()
            await socket.stream.send_all(closing)
        await until_end(socket, 1)
        await socket.send(cancel(1))  # for which there is no answer
        await socket.send(rpc("ListTasks", {}, 2))
        (task,) = (await socket.receive())["result"]["tasks"]
        assert state(task) in ("SUBMITTED", "WORKING")
        await eventually(lambda: not runtime.statistics().actors["subscriber"])


async def test_a_closed_connection_leaves_no_trio_task():
    async with served() as (runtime, url):
        await runtime.send("quit")
        tasks = runtime.service.supervisor._nursery
        before = len(tasks.child_tasks)
        async with open_socket(url) as socket:
            for call_id in range(100):
                await socket.send(rpc("SendMessage", message("sleep 20"), call_id))
            assert {(await socket.receive())["id"] for _ in range(100)} == set(range(100))
        await eventually(lambda: len(tasks.child_tasks) <= before)


@pytest.mark.parametrize("serve", [support.serve, serve_mounted])
async def test_a_quiet_connection_does_not_hold_its_last_request(serve, monkeypatch):
    def held_by_us():
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/a2a_actors/server/*")])
        return sum(trace.size for trace in ours.traces)

    monkeypatch.setattr(support, "serve", serve)
    async with served() as (_, url), open_socket(url) as socket:
        tracemalloc.start()
        try:
            await socket.send(rpc("ListTasks", {}).ljust(4_000_000))
            assert "result" in await socket.receive()
            await eventually(lambda: held_by_us() < 2_000_000)
        finally:
            tracemalloc.stop()


async def test_max_websocket_calls():
    async with served(serve_options={"max_websocket_calls": 2}) as (_, url), open_socket(url) as socket:
        for call_id in (1, 2, 3):
            await socket.send(rpc("SendMessage", message("sleep 9e6"), call_id))
        refusal = await socket.receive()
        assert refusal["id"] == 3 and "max_websocket_calls=2" in refusal["error"]["message"]
        await socket.post(events.Ping(b"still read"))
        assert await socket.event() == events.Pong(b"still read")
        await socket.send(cancel(1))
        await until_end(socket, 1)
        await socket.send(echo("room"))
        assert text((await socket.receive())["result"]) == "room"


async def test_no_stream_starves_another():
    async with served() as (runtime, url), open_socket(url, receive_buffer=65536) as socket:
        await socket.send(rpc("SendStreamingMessage", message("stream 400 0 0 50000"), "long"))
        await eventually(lambda: runtime.statistics().counters and not runtime.statistics().turns)
        await socket.send(rpc("SendStreamingMessage", message("stream 20 0 0 50000"), "short"))
        frames = await until_end(socket, "short")
        assert sum(frame["id"] == "long" for frame in frames) < 300
        frames += await until_end(socket, "long")
        for name, count in (("short", 20), ("long", 400)):
            results = [frame["result"] for frame in frames if frame["id"] == name]
            assert chunk_numbers(text(*results)) == list(range(count))


async def test_a_bad_request_does_not_end_the_connection():
    async with served() as (_, url), open_socket(url) as socket:
        for frame, code in [
            ("{", -32700),
            ("[]", -32600),
            ('{"jsonrpc":"2.0","method":"ListTasks"}', -32600),
            ('{"jsonrpc":"2.0","id":1,"method":"ListTasks","serviceParams":{"a":1}}', -32600),
            (rpc("message/send", {}), -32601),
            ("[" * 100_000, -32602),
        ]:
            await socket.send(frame)
            assert (await socket.receive())["error"]["code"] == code
        await socket.send('{"jsonrpc": "2.0", "id": 7, "params": ' + "[" * 200)
        assert (await socket.receive())["id"] == 7


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (masked(0x82, b"{}"), 1003),
        (masked(0x81, b"\xff"), 1007),
        (b"\x81\x02{}", 1002),
        (masked(0x81, b"x" * 101), 1009),
        (masked(0x81, "é".encode() * 51), 1009),
        (masked(0x01, b"x" * 60) + masked(0x00, b"x" * 60), 1009),
        (masked(0x88, (4000).to_bytes(2)), 4000),
        (masked(0x88, b""), 1005),
    ],
)
async def test_a_bad_frame_closes_with_its_code(frame, code):
    async with served(limits={"max_request_size": 100}) as (runtime, url):
        async with open_socket(url) as socket:
            await socket.stream.send_all(frame)
            assert (await socket.receive()).code == code
        await left_nothing(runtime)


async def test_fragments_are_joined_even_within_a_character_and_around_a_ping():
    first, *middle, last = (bytes([byte]) for byte in echo("@").replace(b"@", "é".encode()))
    between = masked(0x00, b"") + masked(0x89, b"hello")
    async with served() as (_, url), open_socket(url) as socket:
        await socket.stream.send_all(
            masked(0x01, first) + between + b"".join(masked(0x00, byte) for byte in middle)
        )
        assert await socket.event() == events.Pong(b"hello")
        await socket.stream.send_all(masked(0x80, last))
        assert text((await socket.receive())["result"]) == "é"


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"Sec-WebSocket-Key": None}, 400),
        ({"Sec-WebSocket-Key": "short"}, 400),
        ({"Connection": None}, 400),
        ({"Sec-WebSocket-Version": 8}, 426),
        ({"Upgrade": None}, 426),
        ({"Host": "é"}, 400),
        ({"A2A-Version": "0.3"}, 400),
        ({"Origin": "https://evil.test"}, 403),
        ({"Host": "evil.test"}, 403),
    ],
)
async def test_a_bad_handshake_is_refused(change, status):
    async with served() as (runtime, url):
        assert (
            await fetch(url, request(method="GET", path="/ws", headers=HANDSHAKE | change))
        ).status == status
        await left_nothing(runtime)


async def test_odd_headers_and_frames_that_come_with_the_handshake():
    headers = HANDSHAKE | {
        "Sec-WebSocket-Protocol": "é",
        "Sec-WebSocket-Extensions": "é",
        "A2A-Version": None,
    }
    async with served() as (_, url), dial(url) as client:
        await client.send(
            request(method="GET", path="/ws", headers=headers) + masked(0x81, rpc("ListTasks", {}))
        )
        seen = b""
        with trio.fail_after(20):
            while b'"totalSize":0' not in seen:
                seen += await client.stream.receive_some()
        assert seen.startswith(b"HTTP/1.1 101") and b"s3pPLMBiTxaQ9kYGzzhZRbK+xOo=" in seen


async def test_pings_keep_a_live_peer_and_find_a_dead_one():
    limits = {"heartbeat_interval": 0.02, "read_timeout": 0.5, "idle_connection_timeout": 0.01}
    async with served(limits=limits) as (runtime, url):
        async with open_socket(url) as socket:
            for _ in range(3):
                await socket.post((await socket.event()).response())
            assert isinstance(await socket.event(), events.Ping)
            assert "read_timeout" in (await socket.event()).reason
        await left_nothing(runtime)


async def test_write_timeout_cuts_a_peer_that_stops_reading():
    async with (
        served(limits={"write_timeout": 0.1}) as (runtime, url),
        open_socket(url, receive_buffer=4096) as socket,
    ):
        await socket.send(rpc("SendStreamingMessage", message("stream 160 0 0 100000")))
        await eventually(lambda: runtime.statistics().counters.get("errors.write_timeout"))
        await left_nothing(runtime)


async def test_credentials_that_lapse_close_the_connection():
    authenticator = Scripted(Identity("a"))
    async with served(serve_options={"authenticator": authenticator}) as (_, url), open_socket(url) as socket:
        await socket.send(echo("a"))
        assert "result" in await socket.receive()
        authenticator.verdict = Unauthenticated("Expired.")
        await socket.send(echo("a"))
        assert (await socket.receive())["error"]["message"] == "Expired."
        assert (await socket.receive()).code == 1008


async def test_shutdown_says_going_away():
    closes = []

    async def wait(url, task_status):
        async with open_socket(url) as socket:
            task_status.started()
            closes.append((await socket.receive()).code)

    async with trio.open_nursery() as nursery, served() as (_, url):
        await nursery.start(wait, url)
    assert closes == [1001]


async def test_the_handshake_is_answered_with_the_active_extensions():
    uri = "urn:a2a-actors:extension:idempotency-key:v1"
    async with served() as (_, url), dial(url) as client:
        answer = await Socket(client.stream).handshake("/ws", {"A2A-Extensions": f"{uri}, urn:unknown"})
        assert (b"a2a-extensions", uri.encode()) in answer.extra_headers
