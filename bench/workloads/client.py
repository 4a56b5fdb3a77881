"""Our client and a2a-sdk's under the same loads. Each runs in this process, whose CPU time is the cost."""

import asyncio
import os
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio
import uvloop

from a2a_actors.client import connect
from bench.harness.answers import chunk_times, expect
from bench.harness.measure import Meter

Ask = Callable[[str], Awaitable[str]]


@dataclass(frozen=True)
class Load:
    """`callers` at once each make `calls` calls: echoes, or else streams of `chunks` chunks."""

    callers: int
    calls: int = 1
    chunks: int = 0
    gap_ms: int = 0
    delay_ms: int = 0

    @property
    def command(self) -> str:
        return f"stream {self.chunks} {self.gap_ms} {self.delay_ms}" if self.chunks else "echo hello"

    async def run_caller(self, ask: Ask, answers: list[str], latencies: list[float]) -> None:
        for _ in range(self.calls):
            began = time.perf_counter()
            answers.append(await ask(self.command))
            latencies.append(time.perf_counter() - began)

    def record(self, meter: Meter, answers: list[str], latencies: list[float]) -> None:
        expect("the number of answers", len(answers), self.callers * self.calls)
        for answer in answers:
            expect("an answer", len(chunk_times(answer)) if self.chunks else answer, self.chunks or "hello")
        meter.record(latencies, len(answers) * (self.chunks or 1))


def run_ours(url: str, load: Load, meter: Meter) -> None:
    async def main() -> None:
        async def ask(command: str) -> str:
            if not load.chunks:
                return (await remote.send(command)).text
            async with remote.stream(command) as events:
                return "".join([event.text async for event in events])

        answers: list[str] = []
        latencies: list[float] = []
        async with connect(url) as remote:
            await ask("echo warm")
            with meter.timing():
                async with trio.open_nursery() as nursery:
                    for _ in range(load.callers):
                        nursery.start_soon(load.run_caller, ask, answers, latencies)
        load.record(meter, answers, latencies)

    trio.run(main)


def run_python_sdk(url: str, load: Load, meter: Meter) -> None:
    """At its cheapest: no tracing, on uvloop, and with blocking sends where nothing is streamed."""
    os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"
    import httpx
    from a2a.client import ClientConfig, create_client
    from a2a.types import Message, Part, Role, SendMessageRequest

    async def main() -> None:
        async def ask(command: str) -> str:
            message = Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=[Part(text=command)])
            texts = []
            async for event in client.send_message(SendMessageRequest(message=message)):
                if event.HasField("artifact_update"):
                    texts.append(event.artifact_update.artifact.parts[0].text)
                elif event.task.artifacts:
                    texts.append(event.task.artifacts[0].parts[0].text)
            return "".join(texts)

        answers: list[str] = []
        latencies: list[float] = []
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=load.callers)
        async with httpx.AsyncClient(limits=limits, timeout=60, trust_env=False) as http:
            client = await create_client(url, ClientConfig(streaming=bool(load.chunks), httpx_client=http))
            await ask("echo warm")
            with meter.timing():
                await asyncio.gather(*(load.run_caller(ask, answers, latencies) for _ in range(load.callers)))
        load.record(meter, answers, latencies)

    uvloop.run(main())
