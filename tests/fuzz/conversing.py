"""Feeds bytes to a real connection and runtime, on virtual time, with no socket and no webhook called."""

import json
import logging
import re
from logging.handlers import BufferingHandler

import trio
import trio.testing

from a2a_actors import Ask, TaskPushNotificationConfig
from a2a_actors.server.http.connection import Connection
from a2a_actors.server.security.origins import OriginPolicy
from a2a_actors.server.site import Site
from a2a_actors.testing import WebhookRecorder
from tests.simulation.transports import BufferTransport, Peer
from tests.support import agent_of, running

# Stand for the ids of the runtime's tasks, and are as long.
FINISHED, PARKED = "f" * 36, "p" * 36
WEBHOOK = "https://hooks.invalid/"
_LONGER_THAN_ANY_TIMEOUT = 2000  # a pipeline may hold four subscriptions, each idle for 300 s


async def _mirror(turn):
    await turn.conversation(last=4)
    return Ask("And?") if turn.text == "ask" else turn.message.parts


_AGENT = agent_of(_mirror, input_modes=["*/*"])


def converse(pieces):
    """All that the server says to a peer who sends this and then keeps quiet. Fails on a crash or a hang."""
    errors, logger = BufferingHandler(1000), logging.getLogger("a2a_actors")
    errors.setLevel(logging.ERROR)
    logger.addHandler(errors)
    try:
        said = trio.run(_converse, pieces, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        logger.removeHandler(errors)
    assert not errors.buffer, [logging.Formatter().format(record) for record in errors.buffer]
    assert b"INTERNAL_ERROR" not in said
    assert not re.search(rb"HTTP/1.1 50[0234]", said)
    return said


async def _converse(pieces):
    async with running(_AGENT, push_sender=WebhookRecorder()) as runtime:
        ids = {FINISHED: (await runtime.send("hello")).id, PARKED: (await runtime.send("ask")).id}
        await runtime.create_push_config(ids[PARKED], TaskPushNotificationConfig(id="hook", url=WEBHOOK))
        site = Site({"": runtime}, OriginPolicy("127.0.0.1", {}), {})
        peer, supervisor = _Peer(b"", 10**9), runtime.service.supervisor
        supervisor.spawn(Connection(site, BufferTransport(peer, "127.0.0.1")).run)
        for piece in pieces:
            for placeholder, task_id in ids.items():
                piece = piece.replace(placeholder.encode(), task_id.encode())
            peer.request += piece
            peer.changed.unpark_all()
            await trio.sleep(0.001)
        with trio.fail_after(_LONGER_THAN_ANY_TIMEOUT):
            await peer.wait_until(lambda: False)
    return peer.in_transit


class _Peer(Peer):
    def shutdown(self, how):
        """The server has no more to say."""


def request(method, target, body=b"", version="1.0", headers=b"Connection: close\r\n"):
    head = b"%b %b HTTP/1.1\r\nHost: localhost\r\nA2A-Version: %b\r\n%bContent-Length: %d\r\n\r\n"
    return head % (method.encode(), target.encode(), version.encode(), headers, len(body)) + body


def documents_in(response):
    """The body of one response, or the data of its events, which must be JSON in UTF-8."""
    head, _, body = response.partition(b"\r\n\r\n")
    payloads = re.findall(rb"(?m)^data: (.*)$", body) if b"text/event-stream" in head else [body]
    return [json.loads(payload.decode()) for payload in payloads]
