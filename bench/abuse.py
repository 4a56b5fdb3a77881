"""Whether one caller can hurt another: `python -m bench.abuse [-a NAME] [--store memory]`.

For each abuse a new server starts on loopback, with default limits and its data capped at 4 GB by an rlimit.
One caller abuses it. A second, with a token of its own, sends `echo` 20 times a second, each time on a new
connection, from another process. It goes on until 3 s after the abuse has been sent.

Exits with 1 if the server's resident memory passes 2 GB, if the second caller's p99 passes 1 s, or if that
caller gets an error. Needs Linux, for the cap, the peak of memory and the addresses in 127.0.0.0/8.
"""

import asyncio
import contextlib
import multiprocessing
import re
import resource
import secrets
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import uvloop

from bench.harness import options, servers
from bench.harness.measure import prepare_process
from bench.workloads.abuse import ABUSES, Abuse, Abuser, neighbour

CAP = 4_000_000_000
MOST_MEMORY = 2_000_000_000
SLOWEST_P99 = 1
AFTERWARDS = 3
LONGEST_ABUSE = 20


def _peak_memory(pid: int) -> int | None:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else None


async def measure(name: str, abuse: Abuse, store: str, folder: Path, log: Path) -> bool:
    token, others_token, stop = secrets.token_hex(16), secrets.token_hex(16), folder / "stop"
    (tokens := folder / "tokens.toml").write_text(f'abuser = "{token}"\nneighbour = "{others_token}"\n')
    tokens.chmod(0o600)
    flags = ("--tokens", str(tokens), "--allow-webhook", "127.0.0.0/8")
    server = servers.OURS.variant("ours", *flags, agent=f"bench/agents/abused.py:{abuse.agent}")
    loop, spawn = asyncio.get_running_loop(), multiprocessing.get_context("spawn")
    with getattr(servers, abuse.store or store)(folder) as url, ProcessPoolExecutor(1, spawn) as pool:
        async with servers.start(server, url, [], log) as process:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP, CAP))
            await loop.run_in_executor(pool, time.sleep, 0)
            calls = loop.run_in_executor(pool, neighbour, process.port, others_token, abuse.has_webhook, stop)
            started, is_cut = time.monotonic(), True
            try:
                with contextlib.closing(Abuser(process.port, token)) as abuser:
                    with contextlib.suppress(TimeoutError, ConnectionError):
                        await asyncio.wait_for(abuse.run(abuser), LONGEST_ABUSE)
                        is_cut = False
                    await asyncio.sleep(AFTERWARDS)
                    stop.touch()
                    times, errors = await calls
            finally:
                stop.touch()
            peak = _peak_memory(process.pid)
    p99 = sorted(times)[len(times) * 99 // 100]
    is_met = peak is not None and peak < MOST_MEMORY and p99 < SLOWEST_P99 and not errors
    answers = ", ".join(f"{count} x {status}" for status, count in sorted(abuser.statuses.items()))
    print(
        f"{name:16} {'died' if peak is None else f'{peak / 1e6:.0f} MB':>8}  p99 {p99 * 1000:5.0f} ms  "
        f"{len(errors)} errors in {len(times)}  {time.monotonic() - started:3.0f} s  "
        f"{'met' if is_met else 'MISSED':6}  abuser: {answers or 'read nothing'}{', cut short' * is_cut}",
        flush=True,
    )
    if errors:
        print(f"  first error: {errors[0]}")
    return is_met


@click.command(help=__doc__)
@click.option("--abuse", "-a", "names", multiple=True, type=click.Choice(ABUSES), default=tuple(ABUSES))
@click.option("--store", type=click.Choice(["memory", "sqlite"]), default="sqlite", show_default=True)
@options.output
def main(names: tuple[str, ...], store: str, output: Path) -> None:
    output.mkdir(parents=True, exist_ok=True)
    prepare_process()
    verdicts = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            log = output / f"abuse-{name}.log"
            verdicts.append(uvloop.run(measure(name, ABUSES[name], store, Path(folder), log)))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
