"""Agents that misbehave to order, and a proxy that cuts connections. They listen on loopback, or nowhere."""

import errno
import json
import re
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from functools import partial

import h11
import trio
import trio.testing
from msgspec import structs

from a2a_actors.client import AgentConfig, ClientLimits, connect
from a2a_actors.protocol.card import IDEMPOTENCY_EXTENSION

BREAKS = (trio.BrokenResourceError, trio.ClosedResourceError, h11.RemoteProtocolError)

# What accepts a connection at each port of the virtual network.
_ACCEPTORS = ContextVar("acceptors", default=())


def card(url, *, streaming=True, keys=False, **interface):
    return {
        "name": "Mock",
        "description": "Misbehaves",
        "version": "1",
        "supportedInterfaces": [
            {"url": url, "protocolBinding": "JSONRPC", "protocolVersion": "1.0"} | interface
        ],
        "capabilities": {"streaming": streaming, "extensions": [{"uri": IDEMPOTENCY_EXTENSION}] * keys},
    }


def task(state, *texts, **status):
    artifacts = [{"artifactId": "a", "parts": [{"text": text} for text in texts]}] if texts else []
    status = {"state": f"TASK_STATE_{state.upper()}", **status}
    return {"id": "t", "contextId": "c", "status": status, "artifacts": artifacts}


def snapshot(*arguments, **status):
    return {"task": task(*arguments, **status)}


def chunk(text, append=True):
    artifact = {"artifactId": "a", "parts": [{"text": text}]}
    return {"artifactUpdate": {"taskId": "t", "contextId": "c", "artifact": artifact, "append": append}}


def status(state):
    return {"statusUpdate": {"taskId": "t", "contextId": "c", "status": task(state)["status"]}}


def said(text):
    return {"messageId": text, "role": "ROLE_AGENT", "parts": [{"text": text}]}


def frame(result):
    return b"data: %b\n\n" % json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}).encode()


class Request:
    def __init__(self, stream, head, body):
        self.write = stream.send_all
        self.target = head.target.decode()
        self.headers = {name.decode(): value.decode() for name, value in head.headers}
        self.body = json.loads(body or "{}")
        self.method, self.params = self.body.get("method"), self.body.get("params")
        self.at = trio.current_time()

    async def head(self, code=200, content_type="application/json", **headers):
        lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
        await self.write(
            f"HTTP/1.1 {code} X\r\ncontent-type: {content_type}\r\nconnection: close\r\n{lines}\r\n".encode()
        )

    async def reply(self, body, code=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        await self.head(code, content_length=len(body), **headers)
        await self.write(body)

    async def result(self, result):
        await self.reply({"jsonrpc": "2.0", "id": 1, "result": result})

    async def error(self, number, message="no", code=200, **info):
        data = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", **info}]
        error = {"code": number, "message": message, "data": data}
        await self.reply({"jsonrpc": "2.0", "id": 1, "error": error}, code)

    async def events(self, *results, first_id=None):
        await self.head(content_type="text/event-stream")
        for offset, result in enumerate(results):
            await self.write((b"id: %d\n" % (first_id + offset) if first_id else b"") + frame(result))


def events(*results, **options):
    return lambda request: request.events(*results, **options)


def result(value):
    return lambda request: request.result(value)


def error(*arguments, **options):
    return lambda request: request.error(*arguments, **options)


def reply(*arguments, **options):
    return lambda request: request.reply(*arguments, **options)


async def silence(_request):
    await trio.sleep_forever()


async def hang_up(_request):
    pass


def ignoring_breaks(handle):
    async def guarded(stream):
        try:
            async with stream:
                await handle(stream)
        except* BREAKS:
            pass

    return guarded


async def open_virtual_stream(_host, port):
    """What is written to a socket pair is readable at once, so the virtual clock never jumps past it."""
    if port > len(_ACCEPTORS.get()):
        raise ConnectionRefusedError(errno.ECONNREFUSED, "refused")
    near, far = map(trio.SocketStream, trio.socket.socketpair())
    _ACCEPTORS.get()[port - 1](far)
    return near


@asynccontextmanager
async def listening(handle):
    """Yields the URL. An exception from the block comes out as it is, not in a group."""
    guarded, failure = ignoring_breaks(handle), None
    async with trio.open_nursery() as nursery:
        if isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock):
            _ACCEPTORS.set((*_ACCEPTORS.get(), partial(nursery.start_soon, guarded)))
            port = len(_ACCEPTORS.get())
        else:
            (listener,) = await nursery.start(partial(trio.serve_tcp, guarded, 0, host="127.0.0.1"))
            port = listener.socket.getsockname()[1]
        try:
            yield f"http://127.0.0.1:{port}"
        except Exception as raised:
            failure = raised
        nursery.cancel_scope.cancel()
    if failure:
        raise failure


async def read_request(stream):
    parser, head, body = h11.Connection(h11.SERVER), None, b""
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            parser.receive_data(await stream.receive_some())
        elif isinstance(event, h11.Request):
            head = event
        elif isinstance(event, h11.Data):
            body += event.data
        else:
            raise trio.BrokenResourceError
    return Request(stream, head, body)


@asynccontextmanager
async def mock_agent(*script, serve_card=None, tls=None, **card_options):
    """Call N gets step N of the script, and any later call the last step. Yields (url, calls)."""
    calls = []

    async def handle(stream):
        request = await read_request(trio.SSLStream(stream, tls, server_side=True) if tls else stream)
        if request.method is None:
            await (serve_card or reply(card(**{"url": url} | card_options)))(request)
        else:
            calls.append(request)
            await script[min(len(calls), len(script)) - 1](request)

    async with listening(handle) as url:
        url = url.replace("http", "https") if tls else url
        yield url, calls


@asynccontextmanager
async def calling_mock(*script, limits=None, **options):
    """Yields (remote, calls)."""
    limits = ClientLimits(**limits or {})
    async with (
        mock_agent(*script, **options) as (url, calls),
        connect(AgentConfig("mock", url, limits=limits)) as remote,
    ):
        yield remote, calls


@asynccontextmanager
async def behind_cuts(url, *cuts, **options):
    """A client whose Nth connection is cut after `cuts[N]` bytes of replies. Yields (remote, all it sent)."""
    remaining, sent = iter(cuts), bytearray()

    async def relay(client):
        allowance = next(remaining, 2**40)

        async def upload():
            with suppress(*BREAKS):
                async for data in client:
                    sent.extend(data)
                    await server.send_all(data)

        server = await trio.open_tcp_stream("127.0.0.1", port)
        async with server, trio.open_nursery() as nursery:
            nursery.start_soon(upload)
            with suppress(*BREAKS):
                async for data in server:
                    await client.send_all(data[:allowance])
                    if (allowance := allowance - len(data)) <= 0:
                        break
            nursery.cancel_scope.cancel()

    async with connect(url, **options) as direct, listening(relay) as near:
        port = int(re.search(r":(\d+)", direct.interface.url)[1])
        target = direct.interface.url.replace(f":{port}", f":{near.rpartition(':')[2]}")
        interfaces = (structs.replace(direct.interface, url=target),)
        async with connect(
            near, card=structs.replace(direct.card, supported_interfaces=interfaces)
        ) as remote:
            yield remote, sent


async def text_of(opening):
    async with opening as stream:
        return "".join([event.text async for event in stream])


def chunk_numbers(text):
    """Of an answer of the probe agent."""
    return [int(word[1:].partition("@")[0]) for word in text.split()]
