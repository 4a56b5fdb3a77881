"""One trial: a workload on a freshly started server, giving one sample. The rules are the same for all."""

import asyncio
import contextlib
import gc
import resource
import signal
import statistics
import sys
import tempfile
import time
from array import array
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy
import psutil
import uvloop

from bench.clients.jsonrpc import Client
from bench.harness import servers
from bench.harness.answers import BenchError
from bench.harness.servers import Process, Server, Store

TRIAL_TIMEOUT = 120
_SETTLE = 0.002


class Sample(msgspec.Struct, frozen=True):
    value: float
    """In the workload's unit."""
    wall_rate: float | None = None
    p50_ms: float | None = None
    p99_ms: float | None = None
    count: float | None = None
    cpu_seconds: float | None = None


def median(samples: Sequence[Sample]) -> Sample:
    columns = zip(*map(msgspec.structs.astuple, samples), strict=True)
    return Sample(*[None if None in column else statistics.median(column) for column in columns])  # type: ignore[arg-type]


@dataclass(frozen=True)
class Effort:
    """Rounds repeat until the server has used `cpu_seconds`, or `wall_seconds` have passed."""

    cpu_seconds: float
    wall_seconds: float
    scale: float = 1
    """Shrinks a round's length, never its concurrency."""

    def scaled(self, size: int) -> int:
        return max(2, round(size * self.scale))


FULL = Effort(cpu_seconds=1, wall_seconds=2)
QUICK = Effort(cpu_seconds=0.2, wall_seconds=0.4, scale=0.2)
WARM_UP_SCALE = 0.05


class Meter:
    """Adds up the timed windows of a trial. Set-up and checking happen outside them."""

    def __init__(self, cpu_clock: Callable[[], float]) -> None:
        self._cpu_clock = cpu_clock
        self._created = time.monotonic()
        self._delays = array("d")
        self._wall_seconds = self.cpu_seconds = 0.0
        self._count = 0

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        gc.disable()  # a pause of the load generator would count as the server's lag
        cpu, wall = self._settled_cpu(), time.perf_counter()
        try:
            yield
        finally:
            gc.enable()
        self._wall_seconds += time.perf_counter() - wall
        self.cpu_seconds += self._settled_cpu() - cpu

    def _settled_cpu(self) -> float:
        """The kernel brings a running process's CPU time up to date only at a tick, or when it sleeps."""
        time.sleep(_SETTLE)
        return self._cpu_clock()

    def record(self, delays: Sequence[float], count: int | None = None) -> None:
        """Count checked work: one unit for each latency or lag, unless `count` says otherwise."""
        self._delays.extend(delays)
        self._count += len(delays) if count is None else count

    def rounds(self, effort: Effort) -> Iterable[None]:
        yield
        while (
            self.cpu_seconds < effort.cpu_seconds and time.monotonic() - self._created < effort.wall_seconds
        ):
            yield

    def sample(self) -> Sample:
        p50, p99 = (float(delay) * 1000 for delay in numpy.percentile(self._delays, [50, 99]))
        count, cpu = self._count, self.cpu_seconds
        return Sample(count / cpu, count / self._wall_seconds, p50, p99, count, cpu)


@dataclass(frozen=True)
class Trial:
    server: Server
    process: Process
    store_url: str
    client: Client
    effort: Effort


Round = Callable[[Trial, Meter], Awaitable[None]]


async def warm_up(trial: Trial, one_round: Round) -> None:
    seconds = trial.server.warm_up_seconds * trial.effort.scale
    await _repeat(replace(trial, effort=Effort(float("inf"), seconds, WARM_UP_SCALE)), one_round)


async def rate(trial: Trial, one_round: Round) -> Sample:
    """Work per second of the server's CPU time."""
    await warm_up(trial, one_round)
    return (await _repeat(trial, one_round)).sample()


async def _repeat(trial: Trial, one_round: Round) -> Meter:
    meter = Meter(trial.process.cpu_seconds)
    for _ in meter.rounds(trial.effort):
        await one_round(trial, meter)
    return meter


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    measure: Callable[[Trial], Awaitable[Sample]]
    lower_is_better: bool = False
    store: Store = servers.memory
    needs: Sequence[str] = ()
    """Keys of `Server.features`."""

    def runs_on(self, server: Server) -> bool:
        return all(need in server.features for need in self.needs)


def prepare_process() -> None:
    """Make this process a fit load generator. Servers inherit its descriptor limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536) if hard > 0 else 65_536, hard))
    gc.freeze()
    gc.set_threshold(100_000)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, so the server ends too


def run_trial(
    workload: Workload,
    server: Server,
    effort: Effort,
    output: Path,
    on_start: Callable[[Process], None] = lambda _: None,
) -> Sample:
    """Raises BenchError if there is no figure. The server's log is kept in `output`."""
    log = output / "logs" / f"{workload.name}.{server.name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    timeout = TRIAL_TIMEOUT + effort.wall_seconds

    async def run(store_url: str) -> Sample:
        async with servers.start(server, store_url, workload.needs, log) as process, asyncio.timeout(timeout):
            on_start(process)
            with contextlib.closing(server.client(process.port)) as client:
                return await workload.measure(Trial(server, process, store_url, client, effort))

    # Not the system's temporary folder: that may be in memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(dir=output) as scratch:
        try:
            with (server.store or workload.store)(Path(scratch).resolve()) as store_url:
                return uvloop.run(run(store_url))
        except TimeoutError:
            raise BenchError(f"not finished after {timeout:g} s") from None
        except (OSError, psutil.Error, msgspec.DecodeError) as error:
            raise BenchError(f"{type(error).__name__}: {error}") from error
