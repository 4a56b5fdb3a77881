"""Reaching an agent: refusals, timeouts, TLS, proxies and kept connections."""

import ssl

import pytest
import trio
import trustme

import a2a_actors as a2a
from a2a_actors.client import AgentConfig, ClientLimits, ConnectionFailed, TimedOut, connect
from a2a_actors.net.connect import proxy_for
from a2a_actors.net.url import Url
from a2a_actors.protocol.codec import convert
from tests.client.mocks import (
    card,
    events,
    frame,
    listening,
    mock_agent,
    read_request,
    reply,
    result,
    silence,
    snapshot,
    task,
)


async def test_a_refused_connection_is_known_not_to_have_run(virtual_network):
    async with mock_agent() as (url, _), connect(url, endpoint="http://127.0.0.1:99") as remote:
        with pytest.raises(ConnectionFailed, match="refused") as raised:
            await remote.send("x")
    assert not raised.value.may_have_run


async def test_connect_timeout(virtual_network):
    async with listening(silence) as url:
        config = AgentConfig("mock", url.replace("http", "https"), limits=ClientLimits(connect_timeout=7))
        with pytest.raises(TimedOut, match="connect_timeout=7"):
            async with connect(config):
                pass
    assert trio.current_time() == 7


@pytest.fixture
def contexts():
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    server.verify_mode = ssl.CERT_REQUIRED
    for context in server, client:
        authority.issue_cert("127.0.0.1", "agent.invalid").configure_cert(context)
        authority.configure_trust(context)
    return server, client


async def test_a_private_authority_and_a_client_certificate(virtual_network, contexts):
    async with mock_agent(events(snapshot("completed", "ok")), tls=contexts[0]) as (url, _):
        async with connect(url, ssl_context=contexts[1]) as remote:
            assert (await remote.send("x")).text == "ok"
        with pytest.raises(ConnectionFailed, match=r"certificate is not trusted.*ssl_context"):
            async with connect(url):
                pass
        with pytest.raises(ConnectionFailed, match="starts with https"):
            async with connect(url.replace("https:", "http:")):
                pass


@pytest.mark.parametrize("is_encrypted", [False, True])
async def test_a_connection_is_kept_until_its_peer_closes_it(virtual_network, is_encrypted, contexts):
    accepted, closed = [], trio.Event()

    async def twice(stream):
        accepted.append(stream)
        secured = trio.SSLStream(stream, contexts[0], server_side=True) if is_encrypted else stream
        body = frame(snapshot("completed"))
        for _ in range(2):
            request = await read_request(secured)
            head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: %d\r\n\r\n"
            await request.write(head % len(body) + body)
        await stream.aclose()
        closed.set()

    async with listening(twice) as url:
        url = url.replace("http", "https") if is_encrypted else url
        async with connect(url, card=convert(card(url), a2a.AgentCard), ssl_context=contexts[1]) as remote:
            for _ in range(2):
                await remote.send("x")
            await closed.wait()
            await trio.sleep(0.05)
            await remote.send("x")  # it has no key, so it would fail on the closed connection
    assert len(accepted) == 2


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy_from_the_environment(virtual_network, scheme, contexts, monkeypatch):
    """The proxy plays the agent too, whose name is therefore never looked up."""
    seen = []

    async def proxy(stream):
        seen.append(request := await read_request(stream))
        if scheme == "https":
            await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            request = await read_request(trio.SSLStream(stream, contexts[0], server_side=True))
            assert "proxy-authorization" not in request.headers
        await (result(task("working")) if request.method else reply(card(agent)))(request)

    agent = f"{scheme}://agent.invalid/"
    async with listening(proxy) as url:
        monkeypatch.setenv(f"{scheme}_proxy", url.replace("//", "//me:p%40ss@"))
        monkeypatch.setenv("no_proxy", "inside.invalid")
        assert proxy_for(Url.parse(agent))
        assert not any(proxy_for(Url.parse(f"{scheme}://{h}")) for h in ("a.inside.invalid", "localhost"))
        async with connect(agent, ssl_context=contexts[1]) as remote:
            assert (await remote.get("t")).id == "t"
    assert seen[1].target == (agent if scheme == "http" else "agent.invalid:443")
    assert seen[1].headers["proxy-authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [("192.0.2.7", True), ("[2001:db8::1]", True), ("a.test", True), ("192.0.3.7", False), ("b.test", False)],
)
def test_no_proxy_takes_ranges(monkeypatch, host, is_direct):
    monkeypatch.setenv("https_proxy", "http://proxy.test:3128")
    monkeypatch.setenv("no_proxy", "a.test, 192.0.2.1/24,2001:db8::/32,bad/99")
    assert (proxy_for(Url.parse(f"https://{host}/")) is None) == is_direct
