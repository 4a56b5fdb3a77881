"""What is particular to our client on gRPC, and how it fares with a2a-sdk's server."""

import socket
import ssl

import pytest
import trio
from msgspec import structs

import a2a_actors as a2a
from a2a_actors import AgentConfig, ClientLimits, Part, TaskState, connect, connect_asyncio
from a2a_actors.client import ConnectionFailed, Dialogue
from a2a_actors.client.transports.base import Endpoint
from a2a_actors.client.transports.grpc import GrpcTransport, _options
from a2a_actors.net.url import Url
from tests.client.mocks import chunk_numbers, hang_up, listening, text_of
from tests.peers.live import live_peer
from tests.support import eventually, on_asyncio, served

WITH_GRPC = {"grpc_port": 0}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def with_address(remote, address):
    return structs.replace(
        remote.card, supported_interfaces=(structs.replace(remote.interface, url=address),)
    )


@pytest.mark.parametrize(
    ("card", "named", "origin"),
    [
        ("http://a.test", "b.test:50051", "http://b.test:50051"),
        ("https://a.test", "b.test:50051", "https://b.test:50051"),
        ("http://a.test", "b.test:443", "https://b.test"),
        ("http://a.test", "b.test", "https://b.test"),
        ("http://a.test", "[2001:db8::1]:5", "http://[2001:db8::1]:5"),
        ("https://a.test", "grpc://b.test:5", "http://b.test:5"),
        ("http://a.test", "GRPCS://b.test:5/", "https://b.test:5"),
    ],
)
def test_where_an_address_leads(card, named, origin):
    assert GrpcTransport.parse_url(named, Url.parse(card)).origin == origin


@pytest.mark.parametrize("named", ["unix:///run/a.sock", "unix:/run/a.sock", "xds:///a", "u:p@b.test:5", ""])
def test_only_a_host_is_an_address(named):
    with pytest.raises(ValueError):
        GrpcTransport.parse_url(named, Url.parse("http://a.test"))


def test_the_proxy_is_the_one_that_http_would_use(monkeypatch):
    def options(url):
        return dict(_options(Endpoint(Url.parse(url), None, ClientLimits(), ())))

    monkeypatch.setenv("no_proxy", "other.test")
    monkeypatch.setenv("https_proxy", "http://me:a%2Fb@proxy.test:3128")
    assert options("https://a.test")["grpc.http_proxy"] == "http://me:a%2Fb@proxy.test:3128"
    for url in "https://127.0.0.1", "https://other.test":
        assert not options(url)["grpc.enable_http_proxy"]
    monkeypatch.setenv("https_proxy", "https://proxy.test")
    with pytest.raises(a2a.ConfigError, match="proxy"):
        options("https://a.test")


async def test_the_server_of_a2a_sdk():
    with live_peer("python-sdk", "--push", "--grpc-port", str(free_port())) as url:
        async with connect(url, binding="grpc") as remote, listening(hang_up) as webhook:
            dialogue = Dialogue(remote)
            assert (await dialogue.send("ask")).text == "next?"
            assert chunk_numbers(await text_of(dialogue.stream("stream 20 2"))) == list(range(20))
            parts = Part(text="mirror"), Part(raw=b"\xff\0", filename="a.bin"), Part(data={"a": [1, None]})
            task = await remote.send(parts)
            assert (await remote.get(task.id)).parts == task.parts == parts
            assert (await remote.list()).total_size == 2
            await remote.create_push_config(task.id, a2a.TaskPushNotificationConfig(id="one", url=webhook))
            assert (await remote.get_push_config(task.id, "one")).url == webhook
            await remote.delete_push_config(task.id, "one")
            assert not (await remote.list_push_configs(task.id)).configs
            working = await remote.send("sleep 60000", wait=False)
            assert (await remote.cancel(working.id)).state is TaskState.CANCELED
            with pytest.raises(a2a.TaskNotCancelable):
                await remote.cancel(task.id)
            with pytest.raises(a2a.TaskNotFound):
                await remote.wait("none")


async def test_what_grpc_cannot_carry_is_refused_before_it_leaves():
    async with served(serve_options=WITH_GRPC) as (runtime, url):
        async with connect(url, binding="grpc") as remote:
            with pytest.raises(a2a.LimitExceeded, match="max_struct_integer"):
                await remote.send({"n": 2**53 + 1})
        assert not runtime.statistics().counters
        for options, words in [
            ({"config": AgentConfig("a", url).with_header("X-Key-Bin", "v")}, "X-Key-Bin"),
            (
                {
                    "config": url,
                    "card": with_address(remote, "https://127.0.0.1:1"),
                    "ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
                },
                "no authority",
            ),
        ]:
            with pytest.raises(a2a.ConfigError, match=words):
                async with connect(**options, binding="grpc"):
                    pass


async def test_a_failure_to_connect_says_why_and_the_next_call_tries_afresh():
    port = free_port()
    async with served(serve_options=WITH_GRPC) as (_, url), connect(url, binding="grpc") as first:
        config = AgentConfig("a", url, limits=ClientLimits(max_retries=0))
        async with connect(config, card=with_address(first, url.removeprefix("http://"))) as remote:
            with pytest.raises(ConnectionFailed, match="port is that of gRPC"):
                await remote.get("t")
    async with connect(config, card=with_address(first, f"127.0.0.1:{port}")) as remote:
        for _ in range(2):
            with pytest.raises(ConnectionFailed, match="refused") as raised:
                await remote.send("echo x")
            assert not raised.value.may_have_run
        async with served(serve_options={"grpc_port": port}):
            assert (await remote.send("echo x")).text == "x"


async def test_a_paused_reader_holds_up_no_other_call_and_leaving_ends_its_stream():
    async with served(serve_options=WITH_GRPC) as (runtime, url), connect(url, binding="grpc") as remote:
        async with remote.stream("stream 100 0 0 200000") as paused, remote.stream("sleep 9e6"):
            await eventually(lambda: runtime.statistics().turns == 1)
            assert (await remote.send("echo on")).text == "on"
            assert chunk_numbers("".join([e.text[:30].rstrip("x") async for e in paused])) == list(range(100))
        await eventually(lambda: not runtime.statistics().actors["subscriber"])


async def test_a_task_that_is_quiet_for_longer_than_the_idle_limit():
    async with served(serve_options=WITH_GRPC) as (_, url):
        config = AgentConfig("a", url, binding="grpc", limits=ClientLimits(stream_idle_timeout=0.3))
        async with connect(config) as remote:
            assert (await remote.send("sleep 900")).state is TaskState.COMPLETED


async def test_from_an_asyncio_program():
    async def call(url):
        async with connect_asyncio(url, binding="grpc") as remote:
            return (await remote.send("echo hi")).text

    async with served(serve_options=WITH_GRPC) as (_, url):
        with trio.fail_after(30):
            assert await on_asyncio(call, url) == "hi"
