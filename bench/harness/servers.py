"""The servers under test: how each is started, and what its processes cost. None outlives its trial."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import trustme

from bench.clients.http import HOST, Pool
from bench.clients.jsonrpc import Client, JsonRpc
from bench.harness.answers import BenchError
from bench.harness.environment import CHECKOUT, install_js_peer

START_TIMEOUT = 30


@dataclass(frozen=True, kw_only=True)
class Server:
    name: str
    program: Sequence[str]
    agent: str | None = None
    flags: Sequence[str] = ()
    features: Mapping[str, Sequence[str]]
    """What a workload may need of it, and the flags that turn that on."""
    env: Mapping[str, str] = field(default_factory=dict)
    tls: bool = False
    client: Callable[[int], Client] = JsonRpc
    store: "Store | None" = None
    """Used in place of the workload's store."""
    warm_up_seconds: float = 0.3
    install: Callable[[], str | None] = lambda: None
    """Runs once, before any trial. Returns a reason if the server has to be skipped."""

    def variant(self, name: str, *flags: str, **changes: Any) -> "Server":
        return replace(self, name=name, flags=(*self.flags, *flags), **changes)


OURS = Server(
    name="ours",
    program=(sys.executable, "-m", "a2a_actors", "serve"),
    agent="bench/probe.py:agent",
    features={"sql": (), "push": ("--allow-webhook", HOST)},
)
PYTHON_SDK = Server(
    name="python-sdk",
    program=(sys.executable, "-m", "bench.peers.python_sdk"),
    features={"sql": (), "push": ("--push",)},
    env={"OTEL_INSTRUMENTATION_A2A_SDK_ENABLED": "false"},
)
JS_SDK = Server(
    name="js-sdk",
    program=("node", "bench/peers/js_sdk.mjs"),
    features={"push": ("--push",)},
    env={"NODE_ENV": "production"},
    warm_up_seconds=3,  # the JIT levels off after about 4,000 calls
    install=install_js_peer,
)

Store = Callable[[Path], contextlib.AbstractContextManager[str]]
"""Given a scratch folder, provides an empty store and yields its `--store` value."""


@contextlib.contextmanager
def memory(_scratch: Path) -> Iterator[str]:
    yield "memory"


@contextlib.contextmanager
def sqlite(scratch: Path) -> Iterator[str]:
    yield f"sqlite:///{scratch / 'tasks.db'}"


class Process:
    """A running server, with all its threads and child processes."""

    def __init__(self, pid: int, port: int) -> None:
        self.pid, self.port = pid, port
        root = psutil.Process(pid)
        # Listed once, when the server is up: a scan of the process table is too slow for a timed window.
        self._family = [root, *root.children(recursive=True)]

    def cpu_seconds(self) -> float:
        if sys.platform != "linux":
            return sum(sum(member.cpu_times()[:2]) for member in self._family)
        # psutil counts in ticks of 10 ms here. This is the clock of clock_getcpuclockid(3), in nanoseconds.
        return sum(time.clock_gettime(~member.pid << 3 | 2) for member in self._family)

    def resident_bytes(self) -> int:
        return sum(member.memory_info().rss for member in self._family)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.asynccontextmanager
async def start(server: Server, store_url: str, needs: Sequence[str], log: Path) -> AsyncIterator[Process]:
    port = free_port()
    command = [*server.program, *filter(None, [server.agent]), "--port", str(port), "--store", store_url]
    command += [*server.flags, *(flag for need in needs for flag in server.features[need])]
    if server.tls:
        certificate = log.with_suffix(".pem")
        trustme.CA().issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(str(certificate))
        command += ["--tls-cert", str(certificate)]
    with log.open("wb") as output:
        child = subprocess.Popen(
            command,
            cwd=CHECKOUT,
            env={**os.environ, **server.env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        deadline = time.monotonic() + START_TIMEOUT
        while not await _serves_card(port, server.tls):
            if child.poll() is not None or time.monotonic() > deadline:
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise BenchError(f"did not start: {last_line}")
            await asyncio.sleep(0.02)
        yield Process(child.pid, port)
    finally:
        # Its store is scratch, so there is nothing to shut down for.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


async def _serves_card(port: int, tls: bool) -> bool:
    with contextlib.closing(Pool(port, tls=tls)) as pool, contextlib.suppress(OSError):
        response = await pool.request(b"GET", b"/.well-known/agent-card.json")
        await asyncio.wait_for(response.ended.wait(), 1)
        return response.status == 200
    return False
