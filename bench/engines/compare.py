"""Runs each engine on each store, interleaved, and holds the medians against the targets."""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import click
import psutil
import psycopg

from bench.harness import servers
from bench.harness.environment import BENCH, CHECKOUT
from bench.workloads import replicas

ENGINES = {"a2a_actors": "ours", "DBOS": "with_dbos", "LangGraph": "with_langgraph"}
STORES: dict[str, servers.Store] = {"SQLite": servers.sqlite, "PostgreSQL": replicas.postgres}


def run_engine(module: str, store: servers.Store) -> Any:
    (results := BENCH / "results").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=results) as scratch, store(Path(scratch)) as url:
        command = [sys.executable, "-m", f"bench.engines.{module}", url]
        if url.startswith("postgresql"):
            with psycopg.connect(url) as database:
                command.append(str(psutil.Process(database.info.backend_pid).ppid()))
        return json.loads(subprocess.check_output(command, cwd=CHECKOUT, timeout=600).splitlines()[-1])


def verdict(what: str, figure: float, target: float, is_met: bool) -> None:
    click.echo(f"{what}: {figure:.1f} (target {target}){'' if is_met else ' MISSED'}")


@click.command(help=__doc__)
@click.option("-n", "--runs", default=3, show_default=True)
@click.option("--sleepers/--no-sleepers", default=True, help="Also put 100,000 turns to sleep on SQLite.")
def main(runs: int, sleepers: bool) -> None:
    for store_name, store in STORES.items():
        samples = defaultdict(list)
        for name, module in [*ENGINES.items()] * runs:
            samples[name].append(run_engine(module, store))
        figures = [{key: median(run[key] for run in each) for key in each[0]} for each in samples.values()]
        for name, figure in zip(ENGINES, figures, strict=True):
            rates = "{per_cpu_second:,.0f} steps per CPU-second, {per_second:,.0f} a second".format(**figure)
            click.echo(f"{store_name}, {name}: {rates}, a lone one in {figure['lone_ms']:.2f} ms")
        ours, *peers = figures
        rate = ours["per_cpu_second"] / max(peer["per_cpu_second"] for peer in peers)
        lone = min(peer["lone_ms"] for peer in peers) / ours["lone_ms"]
        verdict(f"{store_name}, times the better peer's rate", rate, 10, rate >= 10)
        verdict(f"{store_name}, times as quick at a lone step", lone, 2, lone >= 2)
    if sleepers:
        size = run_engine("sleepers", servers.sqlite)
        verdict("MB with 100,000 sleeping turns", size, 150, size <= 150)


if __name__ == "__main__":
    main()
