"""A large file up, through a behaviour and back: `python -m bench.files [--size MIB] [--store NAME]`.

A file of random bytes is uploaded by our client, copied by a behaviour, downloaded and compared. Server and
client are processes of their own, and their memory is the peak resident size; that of PostgreSQL is left out.
Meanwhile a bystander sends short messages 10 ms apart, as it does for 5 s before, which shows what is due to
the machine. The plain copy is `shutil.copyfile` and an fsync, in the temporary folder, which also holds the
stores. The command exits with 1 if the file comes back changed, a process passes 200 MB, or the bystander's
p99 passes 100 ms.
"""

import asyncio
import filecmp
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click

from a2a_actors import connect_asyncio, connect_blocking
from a2a_actors.limits import MiB
from bench.clients.http import HOST
from bench.harness import servers
from bench.harness.environment import CHECKOUT
from bench.workloads import replicas

STORES = {"sqlite": servers.sqlite, "postgres": replicas.postgres}
MOST_MEMORY, MOST_P99 = 200e6, 0.1

_COPIER = servers.OURS.variant("copier", agent="bench/agents/copier.py:agent")
_QUIET_SECONDS = 5
_CLIENT = "import sys; from bench.files import round_trip; round_trip(*sys.argv[1:])"


def peak_memory(pid: int) -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def round_trip(url: str, source: str, target: str) -> None:
    """Runs in the client's process, and prints the seconds of each stage and its memory."""
    with connect_blocking(url) as agent:
        times = [time.perf_counter()]
        part = agent.upload(source)
        times.append(time.perf_counter())
        task = agent.send(part)
        times.append(time.perf_counter())
        agent.download(task.files[0], target)
        times.append(time.perf_counter())
    print(json.dumps([[times[n + 1] - times[n] for n in range(3)], peak_memory(os.getpid())]))


def plain_copy(source: Path, target: Path) -> float:
    began = time.perf_counter()
    shutil.copyfile(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())
    seconds = time.perf_counter() - began
    target.unlink()
    return seconds


async def bystanders_p99(url: str, during: asyncio.Task[Any]) -> float:
    waits = []
    async with connect_asyncio(url) as bystander:
        while not during.done() or len(waits) < 2:
            began = time.perf_counter()
            assert (await bystander.send("hello")).text == "hello"
            waits.append(time.perf_counter() - began)
            await asyncio.sleep(0.01)
    return statistics.quantiles(waits, n=100, method="inclusive")[-1]


async def trial(name: str, source: Path) -> bool:
    megabytes = source.stat().st_size / 1e6
    with tempfile.TemporaryDirectory() as folder, STORES[name](Path(folder)) as store_url:
        target = Path(folder) / "back"
        plain = plain_copy(source, target)
        async with servers.start(_COPIER, store_url, (), Path(folder) / "server.log") as server:
            url = f"http://{HOST}:{server.port}"
            p99_before = await bystanders_p99(url, asyncio.create_task(asyncio.sleep(_QUIET_SECONDS)))
            command = sys.executable, "-c", _CLIENT, url, source, target
            client = await asyncio.create_subprocess_exec(
                *command, cwd=CHECKOUT, stdout=asyncio.subprocess.PIPE
            )
            p99 = await bystanders_p99(url, output := asyncio.create_task(client.communicate()))
            server_memory = peak_memory(server.pid)
        if client.returncode:
            raise click.ClickException("The client failed; the cause is above.")
        is_intact = filecmp.cmp(source, target, shallow=False)
    seconds, client_memory = json.loads(output.result()[0])
    up, through, down = (megabytes / each for each in seconds)
    print(
        f"{name}: {'intact' if is_intact else 'CHANGED'}. MB/s: up {up:.0f}, through {through:.0f}, "
        f"down {down:.0f}, plain copy {megabytes / plain:.0f}. Peak MB: server {server_memory / 1e6:.0f}, "
        f"client {client_memory / 1e6:.0f}. "
        f"Bystander's p99: {p99 * 1000:.0f} ms, {p99_before * 1000:.0f} before."
    )
    return is_intact and max(server_memory, client_memory) < MOST_MEMORY and p99 < MOST_P99


@click.command(help=__doc__)
@click.option("--size", default=1024, type=click.IntRange(16, 2048), show_default=True, help="In MiB.")
@click.option("--store", "stores", multiple=True, type=click.Choice(list(STORES)), default=list(STORES))
def main(size: int, stores: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < 6 * size * MiB:
            raise click.ClickException(f"It needs {6 * size:,} MiB in {tempfile.gettempdir()}.")
        source = Path(folder) / "random.bin"
        with source.open("wb") as file:
            for _ in range(size):
                file.write(os.urandom(MiB))
            os.fsync(file.fileno())
        results = [asyncio.run(trial(name, source)) for name in stores]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
