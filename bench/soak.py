"""Whether a server levels off under steady churn: `python -m bench.soak [--minutes 20]`.

Mixed traffic on SQLite with default limits, beside 10,000 subscribers, slow readers and dead webhooks. A
series has levelled off if its median over the last quarter of the run is within 3% (memory) or 10% (counts)
of that over the third. Exits with 1 if one has not, if any answer was wrong, or if anything stays open
afterwards. A run of under 15 minutes ends before idle task actors reach their threshold, and so fails on
them.
"""

import asyncio
import contextlib
import json
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import psutil
import uvloop
from matplotlib.figure import Figure

from bench.agents.watched import PREFIX
from bench.clients.jsonrpc import JsonRpc, Params
from bench.harness import options, servers
from bench.harness.answers import BenchError
from bench.harness.measure import prepare_process
from bench.workloads.soak import Traffic, dead_ports, send
from bench.workloads.webhooks import open_receiver

WATCHED = replace(servers.OURS, program=(sys.executable, "-m", "bench.agents.watched"), agent=None)
SAMPLE_INTERVAL = 5
MEMORY = "memory (MB)"
ACTORS = ("task", "context", "subscriber", "push", "courier")
# Growth that is allowed, as a share and on top of that; small counts are noisy.
TOLERANCES = {MEMORY: (0.03, 0), "descriptors": (0.1, 0), "threads": (0.1, 2)}
TOLERANCES |= dict.fromkeys((f"{kind} actors" for kind in ACTORS), (0.1, 20))
# Parked tasks and tasks with webhooks to retry are kept whatever the retention, so the database is only
# shown.
SHOWN = (*TOLERANCES, "database (MB)", "cores")
OPEN_AFTERWARDS = 100  # the database, the listener and connections to webhooks

Sample = dict[str, Any]


class _Reporter(JsonRpc):
    def route(self, operation: str, params: Params, request_id: int) -> tuple[bytes, bytes, bytes]:
        return b"POST", PREFIX.encode(), super().route(operation, params, request_id)[2]


class Watch:
    def __init__(self, server: servers.Process, scratch: Path) -> None:
        self._server, self._scratch = server, scratch
        self._started = self._last = time.monotonic()
        self._cpu = server.cpu_seconds()

    async def _report(self) -> Any:
        with contextlib.closing(_Reporter(self._server.port)) as reporter:
            for _ in range(30):
                with contextlib.suppress(BenchError):  # a server that is behind refuses this too
                    return json.loads((await send(reporter, "report")).text)
                await asyncio.sleep(1)
        raise BenchError("the server has not reported its statistics for 30 s")

    async def follow(self, until: float, traffic: Traffic) -> list[Sample]:
        samples = []
        while time.monotonic() + SAMPLE_INTERVAL < until:
            await asyncio.sleep(SAMPLE_INTERVAL)
            samples.append(sample := await self.sample())
            if len(samples) % 6 == 0:
                figures = ", ".join(f"{name} {round(sample[name], 2):g}" for name in ("minute", *SHOWN))
                options.tell(f"{figures}, failures {traffic.failures.total()}")
        return samples

    async def sample(self) -> Sample:
        reported = await self._report()
        process, now, cpu = psutil.Process(self._server.pid), time.monotonic(), self._server.cpu_seconds()
        cores = (cpu - self._cpu) / (now - self._last)
        self._cpu, self._last = cpu, now
        return {f"{kind} actors": reported["actors"][kind] for kind in ACTORS} | {
            "minute": (now - self._started) / 60,
            MEMORY: self._server.resident_bytes() / 1e6,
            "descriptors": process.num_fds(),
            "threads": process.num_threads(),
            "database (MB)": sum(file.stat().st_size for file in self._scratch.iterdir()) / 1e6,
            "cores": cores,
            "turns": reported["turns"],
            "counters": reported["counters"],
        }


async def soak(
    minutes: float, subscribers: int, retention: float, log: Path
) -> tuple[list[Sample], Sample, Traffic]:
    """The samples under load, the one after it, and the callers' tallies."""
    server = WATCHED.variant("watched", *(("--retention", str(retention)) if retention else ()))
    with tempfile.TemporaryDirectory() as folder, servers.sqlite(Path(folder)) as store, dead_ports() as dead:
        async with open_receiver() as receiver, servers.start(server, store, ["push"], log) as process:
            watch, until = Watch(process, Path(folder)), time.monotonic() + minutes * 60
            traffic = Traffic(process.port, receiver, dead, until)
            async with asyncio.TaskGroup() as group:
                group.create_task(traffic.run(subscribers))
                samples = await watch.follow(until, traffic)
            await asyncio.sleep(SAMPLE_INTERVAL)
            return samples, await watch.sample(), traffic


def judge(samples: list[Sample], afterwards: Sample, traffic: Traffic) -> list[str]:
    """Prints each series by quarter, and returns what is wrong."""
    faults = [f"{caller}: {count} wrong answers or refusals" for caller, count in traffic.failures.items()]
    size = len(samples) // 4
    print(f"{'Median by quarter':20}{1:>10}{2:>10}{3:>10}{4:>10}{'afterwards':>12}")
    for name in SHOWN:
        quarters = [statistics.median(s[name] for s in samples[n * size :][:size]) for n in range(4)]
        print(f"{name:20}{''.join(f'{value:10.2f}' for value in quarters)}{afterwards[name]:12.2f}")
        if name in TOLERANCES and quarters[3] > quarters[2] * (1 + TOLERANCES[name][0]) + TOLERANCES[name][1]:
            faults.append(f"{name}: still growing, from {quarters[2]:.0f} to {quarters[3]:.0f}")
    for name, most in {"subscriber actors": 0, "turns": 0, "descriptors": OPEN_AFTERWARDS}.items():
        if afterwards[name] > most:
            faults.append(f"{name}: {afterwards[name]} left after the last caller")
    if crashes := afterwards["counters"].get("errors.crash"):
        faults.append(f"{crashes} crashes; see the server's log")
    return faults


def draw(samples: list[Sample], path: Path) -> None:
    figure = Figure(figsize=(14, 5.5), layout="constrained")
    for axes, name in zip(figure.subplots(2, len(SHOWN) // 2, sharex=True).flat, SHOWN, strict=True):
        axes.plot([sample["minute"] for sample in samples], [sample[name] for sample in samples])
        axes.set_title(name, loc="left", fontsize=10)
        axes.set_ylim(0, 1.15 * max(sample[name] for sample in samples) or 1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("minutes")
    figure.savefig(path, dpi=100)


@click.command(help=__doc__)
@click.option("--minutes", default=20.0, type=click.FloatRange(0.5), show_default=True)
@click.option("--subscribers", default=10_000, show_default=True)
@click.option("--retention", default=60.0, show_default=True, help="In seconds; 0 for none.")
@options.output
def main(minutes: float, subscribers: int, retention: float, output: Path) -> None:
    prepare_process()
    output.mkdir(parents=True, exist_ok=True)
    samples, afterwards, traffic = uvloop.run(soak(minutes, subscribers, retention, output / "soak.log"))
    record = {"samples": samples, "afterwards": afterwards, "served": traffic.served}
    (output / "soak.json").write_text(json.dumps(record))
    draw(samples, output / "soak.png")
    faults = judge(samples, afterwards, traffic)
    print(f"Callers served: {dict(traffic.served)}\nThe server's counters: {afterwards['counters']}")
    print("\n".join(f"FAILED {fault}" for fault in faults) or "Everything levelled off.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
