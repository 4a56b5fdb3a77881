import asyncio
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest
import trio
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from a2a_actors import (
    AsgiApp,
    ConfigError,
    TaskNotCancelable,
    TaskNotFound,
    TaskPushNotificationConfig,
    TaskState,
    Wait,
    connect,
)
from a2a_actors.protocol.requests import Operation
from a2a_actors.runtime.request_context import RequestContext
from a2a_actors.testing import WebhookRecorder
from tests.support import HEADERS, agent_of, eventually, probe, running, served, server_process

TRACE, PARENT = 0x0AF7651916CD43DD8448EB211C80319C, 0xB7AD6B7169203331
TRACEPARENT = f"00-{TRACE:032x}-{PARENT:016x}-01"


class Spans:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.within = self.provider.get_tracer("test").start_as_current_span

    def all(self):
        return self.exporter.get_finished_spans()

    def one(self, name):
        (span,) = [span for span in self.all() if span.name == name]
        return span

    def lineage(self, span):
        parent = next(
            (s for s in self.all() if span.parent and s.context.span_id == span.parent.span_id), None
        )
        return [*(self.lineage(parent) if parent else ()), span.name]


@pytest.fixture
def spans():
    return Spans()


@pytest.mark.parametrize("tokens", [1, 1000])
async def test_one_trace_across_two_agents_however_many_tokens(spans, tokens):
    async with served(tracing=spans.provider) as (_, url), connect(url) as inner:

        async def relay(turn):
            async with inner.stream(turn.text) as events, turn.artifact() as out:
                async for event in events:
                    if event.text:
                        await out.write(event.text)

        async with running(relay, tracing=spans.provider) as outer:
            with spans.within("caller"):
                assert (await outer.send(f"stream {tokens}")).text.count("#") == tokens
    assert len({span.context.trace_id for span in spans.all()}) == 1
    deepest = max(map(spans.lineage, spans.all()), key=len)
    assert deepest == ["caller", "SendMessage", "turn", "SendStreamingMessage", "turn"]
    assert len(spans.all()) == 5


@pytest.mark.parametrize("binding", ["jsonrpc", "jsonrpc-0.3", "rest", "websocket", "grpc"])
async def test_each_call_brings_its_own_context(spans, binding):
    async with (
        served(tracing=spans.provider, serve_options={"grpc_port": 0} if binding == "grpc" else {}) as (
            _,
            url,
        ),
        connect(url, binding=binding, tracing=True) as remote,
    ):
        with spans.within("first"):
            task = await remote.send("echo hi")
        with spans.within("second"):
            await remote.get(task.id)
        with pytest.raises(TaskNotCancelable):
            await remote.cancel(task.id)
    assert spans.lineage(spans.one("turn"))[0] == "first"
    assert spans.lineage(spans.one("GetTask")) == ["second", "GetTask"]
    assert (
        spans.one("GetTask").attributes["a2a.task.id"]
        == spans.one("turn").attributes["a2a.task.id"]
        == task.id
    )
    assert spans.one("CancelTask").parent is None


async def test_an_untraced_client_sends_no_context(spans):
    async with served(tracing=spans.provider) as (_, url), connect(url) as remote:
        with spans.within("private"):
            await remote.list()
    assert spans.one("ListTasks").parent is None


@pytest.mark.parametrize("header", [TRACEPARENT, "nonsense", f"00-{0:032x}-{PARENT:016x}-01", "0" * 5000])
async def test_a_malformed_context_starts_a_new_trace(spans, header):
    async with served(tracing=spans.provider) as (_, url), httpx2.AsyncClient() as http:
        reply = await http.get(
            f"{url}/tasks", headers={**HEADERS, "Traceparent": header, "Tracestate": "a=b"}
        )
    span = spans.one("ListTasks")
    assert reply.status_code == 200
    expected = (PARENT, "b") if header == TRACEPARENT else (None, None)
    assert (span.parent and span.parent.span_id, span.context.trace_state.get("a")) == expected


@pytest.mark.parametrize("kind", ["trio", "asyncio", "thread"])
async def test_the_turns_span_is_current_in_a_behaviour(spans, kind):
    def plain(turn):
        with spans.within("own"):
            pass

    async def coroutine(turn):
        plain(turn)

    agent = agent_of(plain) if kind == "thread" else agent_of(coroutine, loop=kind)
    async with running(agent, tracing=spans.provider) as runtime:
        await runtime.send("hi")
    assert spans.lineage(spans.one("own")) == ["SendMessage", "turn", "own"]
    assert not trace.get_current_span().get_span_context().is_valid


async def test_a_queued_turn_keeps_its_trace_across_a_restart(spans, tmp_path):
    opened = partial(running, store=f"sqlite:///{tmp_path}/tasks.db", tracing=spans.provider)
    started = trio.Event()

    async def behaviour(turn):
        started.set()
        await trio.sleep(3600 if turn.text == "hold" else 0)

    async with opened(behaviour, limits={"shutdown_grace": 0}) as runtime:
        await runtime.send("hold", context_id="c", wait=False)
        await started.wait()
        with spans.within("caller"):
            queued = await runtime.send("later", context_id="c", wait=False)
    async with opened(behaviour) as runtime:
        assert (await runtime.wait(queued.id)).state is TaskState.COMPLETED
    (turn,) = [span for span in spans.all() if span.attributes.get("a2a.turn.outcome") == "completed"]
    assert spans.lineage(turn) == ["caller", "SendMessage", "turn"]


@pytest.mark.parametrize("is_traced", [True, False])
async def test_webhooks_get_the_context_and_cost_no_spans(spans, is_traced):
    hooks = WebhookRecorder()
    async with running(push_sender=hooks, tracing=is_traced and spans.provider) as runtime:
        with spans.within("caller"):
            await runtime.send("stream 20", push=TaskPushNotificationConfig(url="https://hooks.example/"))
        await hooks.wait_state(TaskState.COMPLETED)
    (header,) = {dict(request.headers).get("traceparent") for request in hooks.requests}
    if is_traced:
        request = spans.one("SendMessage").context
        assert header.startswith(f"00-{request.trace_id:032x}-{request.span_id:016x}-")
    assert (len(spans.all()), header is None) == ((3, False) if is_traced else (1, True))


async def test_failures_are_marked_and_no_text_is_kept(spans):
    async with running(tracing=spans.provider) as runtime:
        task = await runtime.send("crash secret-words", metadata={"key": "secret-value"})
        with pytest.raises(TaskNotFound):
            await runtime.get("none")
    turn, get = spans.one("turn"), spans.one("GetTask")
    assert (turn.status.status_code, turn.attributes["error.type"]) == (StatusCode.ERROR, "RuntimeError")
    assert turn.attributes["a2a.error.reference"] in task.status.message.text
    assert (get.status.status_code, get.attributes["error.type"]) == (StatusCode.UNSET, "TASK_NOT_FOUND")
    assert "secret" not in "".join(span.to_json() for span in spans.all())


async def test_a_span_lasts_as_long_as_its_stream_or_turn(spans, autojump_clock):
    async with running(tracing=spans.provider, limits={"turn_timeout": 60}) as runtime:
        async with runtime.stream("sleep 9000") as events:
            task = (await anext(events)).task
            await trio.sleep(1)
            assert spans.all() == ()
        await trio.sleep(1)
        assert [span.name for span in spans.all()] == ["SendStreamingMessage"]
        await runtime.cancel(task.id)
        await runtime.send("sleep 90000")
        await runtime.send("echo hi", task_id=(await runtime.send("ask")).id)
    outcomes = [span.attributes["a2a.turn.outcome"] for span in spans.all() if span.name == "turn"]
    assert sorted(outcomes) == ["canceled", "completed", "failed", "input-required"]


async def test_a_resumed_turn_is_a_child_of_the_resume(autojump_clock, spans):
    async def behaviour(turn):
        return "done" if turn.state else Wait(state=True)

    async with running(behaviour, tracing=spans.provider) as runtime:
        await runtime.resume((await runtime.send("go", wait=False)).id, "ready")
    assert ["Resume", "turn"] in map(spans.lineage, spans.all())


async def test_a_wrong_setting_is_named():
    with pytest.raises(ConfigError, match="TracerProvider"):
        async with running(tracing="yes"):
            pass


async def test_serve_trace_exports_to_a_collector(tmp_path, monkeypatch):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{collector.server_port}/")
        try:
            with server_process("--trace", "--store", "memory", cwd=tmp_path) as (process, url):
                async with connect(url, header_hook=lambda _: {"traceparent": TRACEPARENT}) as remote:
                    await remote.send("echo hi")
                process.terminate()  # which sends what is left
                await eventually(lambda: process.poll() is not None)
        finally:
            collector.shutdown()
    exported = [span for each in received for scope in each.scope_spans for span in scope.spans]
    assert [int.from_bytes(span.trace_id) for span in exported] == [TRACE, TRACE]
    assert {a.key: a.value.string_value for a in received[0].resource.attributes}["service.name"] == "Probe"


def test_under_asgi_the_hosts_span_comes_between(spans):
    app = AsgiApp(probe, tracing=spans.provider)

    async def host(scope, receive, send):
        with spans.within("host", TraceContextTextMapPropagator().extract({"traceparent": TRACEPARENT})):
            await app({**scope, "server": ("127.0.0.1", 80)}, receive, send)

    async def call():
        async with app.lifespan(), httpx2.AsyncClient(transport=httpx2.ASGITransport(host)) as http:
            return await http.get("http://127.0.0.1/tasks", headers={**HEADERS, "traceparent": TRACEPARENT})

    assert asyncio.run(call()).status_code == 200
    assert spans.lineage(spans.one("ListTasks")) == ["host", "ListTasks"]
    assert spans.one("ListTasks").context.trace_id == TRACE


async def test_a_tracestate_with_a_line_break_is_dropped_unquoted(spans, caplog):
    call = RequestContext(trace=(("traceparent", TRACEPARENT), ("tracestate", "a\nforged")))
    async with running(tracing=spans.provider) as runtime:
        await runtime.service.handle(Operation.LIST, Operation.LIST.request_type(), call)
    assert (spans.one("ListTasks").context.trace_id, caplog.text) == (TRACE, "")
