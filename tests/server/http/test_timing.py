"""When a connection is cut and when it is not, on virtual time and with the default limits."""

from contextlib import asynccontextmanager

import pytest
import trio

from a2a_actors.server.http.connection import Connection
from a2a_actors.server.security.origins import OriginPolicy
from a2a_actors.server.site import Site
from tests.server.bindings.test_websocket import HANDSHAKE, masked
from tests.server.raw import echo, message, request, rpc
from tests.simulation.transports import BufferTransport, Peer
from tests.support import running


class Kernel(Peer):
    """As a real one, it takes bytes as soon as there is room, and is slow to say that there is."""

    def shutdown(self, how):
        self.close()

    def say(self, data):
        self.request += data
        self.changed.unpark_all()


class KernelTransport(BufferTransport):
    __slots__ = ()

    async def wait_writable(self):
        await trio.lowlevel.checkpoint()
        await self._socket.wait_until(lambda: not self._socket.in_transit)


@asynccontextmanager
async def connected(first_bytes, room=10**6):
    async with running(limits={"shutdown_grace": 0}) as runtime:
        site = Site({"": runtime}, OriginPolicy("127.0.0.1", {}), {})
        peer, supervisor = Kernel(first_bytes, room), runtime.service.supervisor
        supervisor.spawn(Connection(site, KernelTransport(peer, "127.0.0.1")).run)
        yield runtime, peer


def over_websocket(body):
    fragments = [masked(0x00, body[at : at + 100]) for at in range(0, len(body), 100)]
    handshake = request(method="GET", path="/ws", headers=HANDSHAKE)
    return handshake + masked(0x01, b"") + b"".join(fragments) + masked(0x80, b"")


floods = pytest.mark.parametrize(
    "flood",
    [
        carry(rpc(method, message(f"stream 100 {gap} 0 1000")))
        for carry in (request, over_websocket)
        for method, gap in (("SendMessage", 0), ("SendStreamingMessage", 100))
    ],
    ids=["http-send", "http-stream", "websocket-send", "websocket-stream"],
)


@floods
async def test_a_stalled_reader_is_cut_near_write_timeout_though_the_kernel_takes_a_little_more(
    flood, autojump_clock
):
    async with connected(flood, room=5000) as (runtime, peer):
        start = trio.current_time()
        await trio.sleep(1)
        peer.room += 100
        await peer.wait_until(lambda: False)
        assert 31 <= trio.current_time() - start < 35
        assert runtime.statistics().counters["errors.write_timeout"] == 1


@floods
async def test_a_slow_reader_is_not_cut_though_the_kernel_never_reports_room(flood, autojump_clock):
    async with connected(flood, room=20_000) as (_, peer):
        while b"#99@" not in peer.in_transit:
            await trio.sleep(25)
            assert not peer.is_closed
            peer.room += 2000
            if b"/ws" in flood:
                peer.say(masked(0x8A, b""))


@pytest.mark.parametrize("attempt", range(8))  # the timer and the read race, in an order that trio picks
@pytest.mark.parametrize("sent_early", [0, -10], ids=["idle", "mid-body"])
async def test_bytes_that_came_in_time_are_served_though_the_loop_is_late(
    attempt, sent_early, autojump_clock
):
    second = request(echo("second"))
    async with connected(request(echo("first")) + second[:sent_early]) as (_, peer):
        await trio.sleep(1)
        peer.say(second[sent_early:])
        autojump_clock.jump(100)
        await peer.wait_until(lambda: False)
        assert peer.in_transit.count(b"HTTP/1.1 200") == 2
