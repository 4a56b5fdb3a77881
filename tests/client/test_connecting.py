"""Reaching an agent: late, by another way, and with credentials that expire."""

import asyncio
import base64
import socket
from contextlib import asynccontextmanager
from datetime import datetime, timedelta, timezone

import pytest
import trio

import a2a_actors as a2a
from a2a_actors import Part, TaskState
from a2a_actors.client import AgentConfig, ConnectionFailed, Dialogue, connect, load_agents
from a2a_actors.client.transports.registry import TRANSPORTS
from tests.client.mocks import (
    calling_mock,
    card,
    error,
    events,
    listening,
    mock_agent,
    reply,
    result,
    silence,
    snapshot,
)
from tests.support import agent_of, on_asyncio, served

DONE = events(snapshot("completed", "ok"))
SENT = result(snapshot("completed", "ok"))
DOWN = "http://127.0.0.1:99"  # nothing listens there on the virtual network
TOKENS = a2a.Tokens({"alice": "new-token"})


async def test_a_lazy_connection_starts_while_its_agent_is_down(virtual_network):
    is_up = False

    async def serve_card(request):
        await (request.reply(card(url)) if is_up else request.reply(b"", 503))

    async with mock_agent(DONE, serve_card=serve_card) as (url, _), connect(url, lazy=True) as remote:
        tool = remote.as_tool()
        assert "Unavailable" in await tool.call({"message": "x"}) and "Misbehaves" not in tool.description
        is_up = True
        assert (await remote.send("x")).text == "ok" and "Misbehaves" in tool.description


@pytest.mark.parametrize("binding", TRANSPORTS)
async def test_a_lazy_connection_outlives_the_task_that_opened_it(binding):
    async with served() as (_, url), connect(url, binding=binding, lazy=True) as remote:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(remote.send, "echo x")
        assert (await remote.send("echo y")).text == "y"


def test_blocking_code_can_connect_lazily():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        limits = a2a.ClientLimits(max_retries=0)
        config = AgentConfig("a", f"http://127.0.0.1:{closed.getsockname()[1]}", limits=limits)
        with a2a.connect_blocking(config, lazy=True) as remote, pytest.raises(ConnectionFailed) as raised:
            remote.send("x")
    assert not raised.value.may_have_run


async def test_a_card_that_names_an_inner_port(virtual_network):
    async with calling_mock(DONE, url=f"{DOWN}/rpc") as (remote, calls):
        assert (await remote.send("x")).text == "ok"
    assert [call.target for call in calls] == ["/rpc"]


@pytest.mark.parametrize("has_token", [False, True])
async def test_a_first_interface_that_is_down(virtual_network, has_token):
    async with mock_agent(DONE) as (second, calls):
        offered = card(DOWN)
        offered["supportedInterfaces"] += card(second)["supportedInterfaces"]
        async with mock_agent(serve_card=reply(offered)) as (url, _):
            config = AgentConfig("a", f"{url}/listed.json")
            async with connect(config.with_bearer_token("t") if has_token else config) as remote:
                if has_token:
                    with pytest.raises(ConnectionFailed, match=":99"):
                        await remote.send("x")
                else:
                    assert (await remote.send("x")).text == "ok"
    assert len(calls) == (not has_token)


async def test_an_endpoint_and_no_streaming_from_the_file(virtual_network, tmp_path):
    async with mock_agent(SENT) as (inner, calls), mock_agent(silence) as (url, _):
        (file := tmp_path / "a.toml").write_text(
            f'[agents.a]\nurl="{url}"\nendpoint="{inner}"\nstreaming=false'
        )
        async with connect(load_agents(file)["a"]) as remote:
            assert (await remote.send("x")).text == "ok"
    assert [call.method for call in calls] == ["SendMessage"]


@pytest.mark.parametrize(
    ("respond", "keys", "is_sent_again"),
    [
        (error(-32601), False, True),
        (error(-32004, "Streaming is not supported"), False, True),
        (error(-32004, "I gave up half way"), False, False),
        (silence, True, True),
        (silence, False, False),
        (events(), False, False),
    ],
)
async def test_a_stream_gives_way_only_if_nothing_can_run_twice(
    virtual_network, respond, keys, is_sent_again
):
    async with calling_mock(respond, SENT, keys=keys) as (remote, calls):
        if is_sent_again:
            assert (await remote.send("x")).text == "ok"
            assert calls[0].headers.get("idempotency-key") == calls[1].headers.get("idempotency-key")
        else:
            with pytest.raises(a2a.A2AError, match=r"streaming=False|UNSUPPORTED"):
                await remote.send("x")
    assert len(calls) == 1 + is_sent_again


async def test_a_message_in_doubt_goes_again_under_its_key_and_the_error_names_its_task(virtual_network):
    unsure = error(-32603, code=503, reason="UNAVAILABLE", metadata={"taskId": "t"})
    async with calling_mock(unsure, reply(b"", 503), keys=True) as (remote, calls):
        with pytest.raises(a2a.Unavailable, match="may have got") as raised:
            await remote.send("x")
    assert {call.headers["idempotency-key"] for call in calls} == {raised.value.metadata["idempotencyKey"]}
    assert raised.value.metadata["taskId"] == "t"


@pytest.mark.parametrize("binding", TRANSPORTS)
async def test_refused_credentials_are_renewed_once_for_all_callers(binding):
    tokens = iter(["old-token", "new-token"])
    async with served(serve_options={"authenticator": TOKENS}) as (runtime, url):
        config = AgentConfig("a", url).with_bearer_token("replaced")
        renewing = connect(config, binding=binding, credentials=lambda: next(tokens))
        async with renewing as remote, trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(remote.send, "echo x")
        assert (await runtime.acting_as("alice").list()).total_size == 5
        async with connect(url, binding=binding, credentials=lambda: "always-wrong") as remote:
            with pytest.raises(a2a.Unauthenticated):
                await remote.send("echo x")


async def test_an_asyncio_callback_runs_on_its_own_loop():
    async def token():
        await asyncio.sleep(0)
        return "new-token"

    async def call(url):
        async with a2a.connect_asyncio(url, credentials=token, lazy=True) as remote:
            return (await remote.send("echo x")).text

    async with served(serve_options={"authenticator": TOKENS}) as (_, url):
        assert await on_asyncio(call, url) == "x"


async def test_oauth2_from_the_file_covers_the_card(virtual_network, tmp_path, monkeypatch):
    asked = []

    async def issue(stream):
        asked.append(await stream.receive_some())
        await stream.send_all(b'HTTP/1.1 200 OK\r\n\r\n{"access_token": "token-%d"}' % len(asked))

    async def serve_card(request):
        await request.reply(card(url), 200 if request.headers["authorization"] == "Bearer token-2" else 401)

    monkeypatch.setenv("SECRET", "a b")
    async with listening(issue) as issuer, mock_agent(DONE, serve_card=serve_card) as (url, calls):
        grant = f'token_url="{issuer}", client_id="me", client_secret="${{SECRET}}", scope="x y"'
        (file := tmp_path / "a.toml").write_text(f'[agents.a]\nurl="{url}"\noauth2={{{grant}}}')
        async with connect(load_agents(file)["a"]) as remote:
            await remote.send("x")
    assert calls[0].headers["authorization"] == "Bearer token-2"
    assert base64.b64encode(b"me:a+b") in asked[0] and asked[0].endswith(b"=client_credentials&scope=x+y")


async def test_credentials_are_never_doubled_nor_sent_in_plaintext(virtual_network):
    hook = {"header_hook": lambda _: {"Authorization": "Bearer other"}}
    async with mock_agent(DONE) as (url, calls):
        async with connect(AgentConfig("a", url).with_bearer_token("t"), **hook) as remote:
            with pytest.raises(a2a.InvalidParams, match="credentials="):
                await remote.send("x")
        with pytest.raises(a2a.ConfigError, match="plaintext"):
            async with connect(
                url, endpoint="http://agent.invalid", credentials=lambda: {"X-Key": "k"}, card=remote.card
            ):
                pass
    assert not calls


async def test_a_time_goes_in_utc_and_a_refused_media_type_keeps_its_class(virtual_network):
    async with calling_mock(error(-32005, reason="CONTENT_TYPE_NOT_SUPPORTED")) as (remote, calls):
        with pytest.raises(a2a.A2AError) as raised:
            await remote.list(updated_since=datetime(2030, 1, 1, 2, tzinfo=timezone(timedelta(hours=2))))
    assert type(raised.value) is a2a.ContentTypeNotSupported
    assert calls[0].params["statusTimestampAfter"] == "2030-01-01T00:00:00Z"


@pytest.mark.parametrize("binding", TRANSPORTS)
async def test_the_default_client_reads_what_the_default_server_takes(binding):
    async def ok(turn):
        return "ok"

    async with served(agent_of(ok, input_modes=["*/*"])) as (_, url), connect(url, binding=binding) as remote:
        task = await remote.send(Part(raw=bytes(7_000_000)))
        assert task.text == "ok" and (await remote.get(task.id)).history == task.history


@asynccontextmanager
async def child(binding):
    async with served() as (runtime, url), connect(url, binding=binding, lazy=True) as remote:
        yield remote if binding else runtime


@pytest.mark.parametrize("binding", [None, *TRANSPORTS])
@pytest.mark.parametrize("how", ["cancel", "detach", "break", "asked"])
async def test_only_a_cancelled_stream_cancels_its_task(binding, how):
    async with child(binding) as agent:
        dialogue = Dialogue(agent)
        with trio.CancelScope() as scope:
            async with dialogue.stream(
                "ask" if how == "asked" else "sleep 60000", detach=how == "detach"
            ) as stream:
                task_id = (await anext(stream)).task.id
                if how == "asked":
                    assert [event async for event in stream]
                if how != "break":
                    scope.cancel()
                    await trio.sleep_forever()
        assert ((await agent.get(task_id)).state is TaskState.CANCELED) == (how == "cancel")
        assert dialogue.task_id == ("" if how == "cancel" else task_id)


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_only_a_cancelled_stream_cancels_its_task_on_asyncio(is_cancelled):
    async def call(url):
        async with a2a.connect_asyncio(url) as remote:
            try:
                async with remote.stream("sleep 60000") as stream:
                    task_id = (await anext(stream)).task.id
                    if is_cancelled:
                        asyncio.current_task().cancel()
                        await asyncio.sleep(60)
            except asyncio.CancelledError:
                asyncio.current_task().uncancel()
            return (await remote.get(task_id)).state

    async with served() as (_, url):
        assert (await on_asyncio(call, url) is TaskState.CANCELED) == is_cancelled
