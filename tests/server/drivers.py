"""One small client for each binding, all with the same methods, so that one suite runs over them.

Each takes and returns JSON of A2A 1.0. A driver is an async context manager of
(url, headers, tls) that yields an object with `call` and `stream`. conftest.py lists them all.
"""

import itertools
import json
from contextlib import asynccontextmanager
from urllib.parse import quote, urlencode, urlsplit

import trio
import wsproto
from wsproto import events

from a2a_actors.protocol import v03
from a2a_actors.protocol.requests import Operation
from tests.server.raw import PATIENCE, dial, request, rpc

OPERATIONS = {operation.method: operation for operation in Operation}


class Refused(Exception):
    """An A2A error. `code` is the binding's own."""

    def __init__(self, error, status=None, headers=None):
        (info,) = error.get("data") or error["details"]
        assert info["domain"] == "a2a-protocol.org"
        super().__init__(f"{info['reason']}: {error['message']}")
        self.reason, self.code, self.status, self.headers = info["reason"], error["code"], status, headers


class Events:
    """`last_id` is the number of the event that `next` returned last."""

    def __init__(self, receive):
        self._receive = receive
        self.last_id = None

    async def next(self):
        numbered = await self._receive()
        if numbered is None:
            return None
        self.last_id, event = numbered
        return event

    async def rest(self):
        found = []
        while event := await self.next():
            found.append(event)
        return found


class JsonRpc:
    version = "1.0"

    def __init__(self, url, headers, tls):
        self._url, self._tls = url, tls
        self._headers = {"A2A-Version": self.version, **headers}
        self._prefix = urlsplit(url).path

    @classmethod
    @asynccontextmanager
    async def open(cls, url, headers=None, tls=None):
        yield cls(url, headers or {}, tls)

    def spell(self, method, params):
        return "POST", "/", rpc(method, params)

    def unwrap(self, method, document):
        assert (document["jsonrpc"], document["id"]) == ("2.0", 1)
        return document["result"]

    async def call(self, method, params, headers=None):
        async with self._exchange(method, params, headers) as (client, head):
            return self._read(method, await client.body(), head)

    @asynccontextmanager
    async def stream(self, method, params, headers=None):
        async def receive():
            fields = await client.event()
            return fields and (fields.get("id"), self._read(method, fields["data"], head))

        async with self._exchange(method, params, headers) as (client, head):
            if head.headers["content-type"] != "text/event-stream":
                self._read(method, await client.body(), head)
                raise AssertionError("neither a stream nor an error")
            yield Events(receive)

    @asynccontextmanager
    async def _exchange(self, method, params, headers):
        verb, path, body = self.spell(method, json.loads(json.dumps(params)))
        async with dial(self._url, tls=self._tls) as client:
            await client.send(request(body, verb, self._prefix + path, self._headers | (headers or {})))
            yield client, await client.head(verb)

    def _read(self, method, payload, head):
        document = json.loads(payload)
        if "error" in document:
            raise Refused(document["error"], head.status, head.headers)
        assert head.status == 200
        return self.unwrap(method, document)


class Rest(JsonRpc):
    CONFIGS = "/tasks/{taskId}/pushNotificationConfigs"
    ROUTES = {
        "SendMessage": "POST /message:send",
        "SendStreamingMessage": "POST /message:stream",
        "GetTask": "GET /tasks/{id}",
        "ListTasks": "GET /tasks",
        "CancelTask": "POST /tasks/{id}:cancel",
        "SubscribeToTask": "POST /tasks/{id}:subscribe",
        "CreateTaskPushNotificationConfig": f"POST {CONFIGS}",
        "ListTaskPushNotificationConfigs": f"GET {CONFIGS}",
        "GetTaskPushNotificationConfig": f"GET {CONFIGS}/{{id}}",
        "DeleteTaskPushNotificationConfig": f"DELETE {CONFIGS}/{{id}}",
        "GetExtendedAgentCard": "GET /extendedAgentCard",
    }

    def spell(self, method, params):
        verb, template = self.ROUTES[method].split()
        template = "/{tenant}" * ("tenant" in params) + template
        named = {key: quote(params.pop(key), safe="") for key in tuple(params) if f"{{{key}}}" in template}
        path = template.format(**named)
        if verb == "POST":
            return verb, path, json.dumps(params).encode()
        query = urlencode({k: json.dumps(v) if isinstance(v, bool) else v for k, v in params.items()})
        return verb, f"{path}?{query}".rstrip("?"), b""

    def unwrap(self, method, document):
        return document


class JsonRpc03(JsonRpc):
    """It translates with the server's own module, so test_protocol_0_3.py checks the bytes themselves."""

    version = None

    def spell(self, method, params):
        operation = OPERATIONS[method]
        return super().spell(v03.METHODS[operation], v03.params_down(operation, params))

    def unwrap(self, method, document):
        result = super().unwrap(method, document)
        return result if method == "GetExtendedAgentCard" else v03.result_up(OPERATIONS[method], result)


class Socket:
    """A WebSocket on wsproto, which reads only when it is asked to."""

    def __init__(self, stream):
        self.stream = stream
        self.protocol = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)

    async def handshake(self, path, headers, subprotocols=()):
        host = headers.pop("Host", "127.0.0.1")
        extra = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.post(events.Request(host, path, extra_headers=extra, subprotocols=list(subprotocols)))
        answer = await self.event()
        if isinstance(answer, events.RejectConnection):
            fields = {name.decode(): value.decode() for name, value in answer.headers}
            raise Refused(json.loads((await self.event()).data)["error"], answer.status_code, fields)
        return answer

    async def post(self, event):
        await self.stream.send_all(self.protocol.send(event))

    async def send(self, text):
        await self.post(events.TextMessage(text if isinstance(text, str) else text.decode()))

    async def event(self):
        with trio.fail_after(PATIENCE):
            while (event := next(self.protocol.events(), None)) is None:
                self.protocol.receive_data(await self.stream.receive_some() or None)
        return event

    async def receive(self):
        """The next message as JSON, or the event of closing."""
        pieces = []
        while not isinstance(event := await self.event(), events.CloseConnection):
            if isinstance(event, events.Ping):
                await self.post(event.response())
                continue
            pieces.append(event.data)
            if event.message_finished:
                return json.loads("".join(pieces))
        return event


@asynccontextmanager
async def open_socket(url, headers=None, **options):
    async with dial(url, **options) as client:
        socket = Socket(client.stream)
        await socket.handshake(f"{urlsplit(url).path}/ws", dict(headers or {}))
        yield socket


class WebSocket:
    """For one task at a time. Frames of other calls are put aside until those are read."""

    def __init__(self, socket):
        self._socket = socket
        self._ids = itertools.count(1)
        self._frames = {}

    @classmethod
    @asynccontextmanager
    async def open(cls, url, headers=None, tls=None):
        async with open_socket(url, headers, tls=tls) as socket:
            yield cls(socket)

    async def call(self, method, params, headers=None):
        return (await self._frame(await self._start(method, params, headers)))["result"]

    @asynccontextmanager
    async def stream(self, method, params, headers=None):
        async def receive():
            frame = first.pop() if first else await self._frame(call_id)
            return None if frame.get("streamEnd") else (frame["eventId"], frame["result"])

        call_id = await self._start(method, params, headers)
        first = [await self._frame(call_id)]
        yield Events(receive)
        await self._socket.send(json.dumps({"jsonrpc": "2.0", "id": call_id, "cancelStream": True}))

    async def _start(self, method, params, headers):
        call_id = next(self._ids)
        extra = {"serviceParams": headers} if headers else {}
        await self._socket.send(json.dumps(json.loads(rpc(method, params, call_id)) | extra))
        return call_id

    async def _frame(self, call_id):
        while not self._frames.get(call_id):
            frame = await self._socket.receive()
            # An error that has no id is about the last request.
            self._frames.setdefault(frame["id"] or call_id, []).append(frame)
        frame = self._frames[call_id].pop(0)
        if "error" in frame:
            raise Refused(frame["error"])
        return frame


DRIVERS = {"json-rpc": JsonRpc.open, "rest": Rest.open, "0.3": JsonRpc03.open, "websocket": WebSocket.open}
