"""Callers and webhooks that write all they see into a History."""

import json
import random
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import httpx2

from tests.chaos.history import SETTLED, History, Send, Stream, state_of, task_id_of
from tests.chaos.relay import serving
from tests.support import HEADERS

PATIENCE = 60
_UNAVAILABLE = "UNAVAILABLE"


class NoAnswer(Exception):
    """The request may or may not have had its effect."""


class Unavailable(NoAnswer):
    """The replica itself said so."""


class Refused(Exception):
    """Its text is the error's reason, such as TASK_NOT_FOUND."""


def until(condition, seconds=PATIENCE):
    """The first true value of `condition()`, or its last value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


class _Webhook(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(length := int(self.headers["Content-Length"]))
        is_taken = len(body) == length and self.server.dice.random() >= self.server.failure_rate
        if is_taken:
            delivery = int(self.headers["X-A2A-Event-Id"]), json.loads(body)
            self.server.history.deliveries.setdefault(self.path[1:], []).append(delivery)
        self.send_response_only(204 if is_taken else 503)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def handle(self):
        with suppress(OSError):  # its caller was killed
            super().handle()


class _Receiver(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, history):
        super().__init__(("127.0.0.1", 0), _Webhook)
        self.history, self.dice, self.failure_rate = history, random.Random(0), 0


@contextmanager
def calling():
    history = History()
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    with (
        serving(_Receiver(history)) as receiver,
        httpx2.Client(headers=HEADERS, limits=limits, timeout=PATIENCE, trust_env=False) as http,
    ):
        yield Callers(history, http, receiver)


class Callers:
    def __init__(self, history, http, receiver):
        self.history, self.receiver = history, receiver
        self._http = http
        self._labels = count()

    def _results(self, replica, method, params, headers):
        """(event number, result) for each event of a stream, or once for a plain reply."""
        if not (url := replica.url):
            raise NoAnswer
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            with self._http.sse(url, method="POST", json=request, headers=headers) as source:
                if "event-stream" in source.response.headers["Content-Type"]:
                    for event in source:
                        result = _unwrap(json.loads(event.data))
                        yield int(event.id), result
                else:
                    yield None, _unwrap(json.loads(source.response.read()))
        except httpx2.TransportError as error:
            if isinstance(error, httpx2.ReadTimeout):
                self.history.surprises.append(f"{method} {params} hung")
            raise NoAnswer from error

    def call(self, replica, method, params, headers=None):
        [(_, result)] = self._results(replica, method, params, headers)
        return result

    def get(self, replica, task_id, method="GetTask"):
        self.history.snapshots.append(task := self.call(replica, method, {"id": task_id}))
        return task

    def cancel(self, replica, task_id):
        return self.get(replica, task_id, "CancelTask")

    def _stream(self, replica, method, params, headers, resumed_at=None):
        self.history.streams.append(stream := Stream(resumed_at))
        with closing(self._results(replica, method, params, headers)) as results:
            for numbered in results:
                stream.events.append(numbered)
                yield numbered
        if state_of(stream.events[-1][1]) not in SETTLED:
            self.history.surprises.append(f"A stream ended cleanly in mid-turn, at {stream.events[-1]}")

    def subscribe(self, replica, task_id, after=None):
        headers = {"Last-Event-ID": str(after)} if after else None
        return self._stream(replica, "SubscribeToTask", {"id": task_id}, headers, after)

    def webhook(self, name):
        return {"url": f"http://127.0.0.1:{self.receiver.server_port}/{name}"}

    def message(self, chunks=1, gap=0, ending="done", *, keyed=False, webhook=False, **ids):
        """A message that can be sent any number of times. `ids` may be taskId or contextId."""
        send = Send(f"m{next(self._labels)}", chunks, time.monotonic())
        self.history.sends.append(send)
        parts = [{"text": f"{send.label} {chunks} {gap} {ending}"}]
        message = {"messageId": send.label, "role": "ROLE_USER", "parts": parts, **ids}
        push = {"taskPushNotificationConfig": self.webhook(send.label)} if webhook else {}
        if webhook:
            self.history.watched[send.label] = None  # whichever task takes the message
        return Outgoing(self, send, message, push, {"Idempotency-Key": send.label} if keyed else None)


class Outgoing:
    def __init__(self, callers, send, message, configuration, headers):
        self.label = send.label
        self._callers, self._send = callers, send
        self._message, self._configuration, self._headers = message, configuration, headers

    @contextmanager
    def _attempt(self):
        try:
            yield
        except (NoAnswer, Refused) as error:
            self._send.attempts.append("refused" if isinstance(error, Refused) else "unknown")
            raise

    def _accepted(self, task_id):
        send = self._send
        send.accepted_at = min(send.accepted_at, time.monotonic())
        send.task_ids.add(task_id)
        send.attempts.append("accepted")

    def send(self, replica, *, wait=True):
        configuration = {**self._configuration, "returnImmediately": not wait}
        params = {"message": self._message, "configuration": configuration}
        with self._attempt():
            task = self._callers.call(replica, "SendMessage", params, self._headers)["task"]
        self._accepted(task["id"])
        self._callers.history.snapshots.append(task)
        if wait and task["status"]["state"] not in SETTLED:
            self._callers.history.surprises.append(f"A blocking send returned {task}")
        return task

    def stream(self, replica):
        """The task's id, the number of the first event, and the events that follow."""
        params = {"message": self._message, "configuration": self._configuration}
        events = self._callers._stream(replica, "SendStreamingMessage", params, self._headers)
        with self._attempt():
            number, first = next(events)
        self._accepted(task_id_of(first))
        return task_id_of(first), number, events


def _unwrap(envelope):
    if "error" not in envelope:
        return envelope["result"]
    reason = envelope["error"]["data"][0]["reason"]
    raise Unavailable if reason == _UNAVAILABLE else Refused(reason)
