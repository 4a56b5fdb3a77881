"""What a send and a token cost a SQL store, for sizing one: `bench/.venv/bin/python -m bench.store_costs`.

Commits are batched, so each unit costs more under a light load than under a heavy one. Both are shown.
"""

import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial

import psutil
import psycopg

from bench.harness import measure, servers
from bench.harness.answers import COMPLETED
from bench.harness.environment import BENCH
from bench.harness.measure import Meter, Sample, Trial, Workload
from bench.workloads import core as workloads
from bench.workloads import replicas

_POSTGRES = """SELECT pg_database_size(current_database()), pg_current_wal_lsn() - '0/0',
    (SELECT array_agg(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid()),
    (SELECT count(*) FROM pg_stat_activity WHERE application_name = 'a2a-actors')"""


def totals(trial: Trial) -> tuple[dict[str, float], int]:
    """Counters that only grow, and the number of the server's connections to PostgreSQL."""
    counters = {"µs of server CPU": trial.process.cpu_seconds() * 1e6}
    if (path := trial.store_url.removeprefix("sqlite:///")) != trial.store_url:
        with closing(sqlite3.connect(path)) as file:
            [[size]] = file.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        return counters | {"bytes stored": size}, 0
    with psycopg.connect(trial.store_url) as database:
        [(size, wal, pids, connections)] = database.execute(_POSTGRES).fetchall()
    cpu = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
    return counters | {
        "µs of database CPU": cpu * 1e6,
        "bytes stored": size,
        "bytes of WAL": float(wal),
    }, connections


async def lone_sends(trial: Trial, meter: Meter) -> None:
    with meter.timing():
        for _ in range(trial.effort.scaled(300)):
            await workloads.send(trial.client, workloads.message("echo 0123456789abcdef"), COMPLETED)
            meter.record([0])


async def report(label: str, one_round: Callable[[Trial, Meter], Awaitable[None]], trial: Trial) -> Sample:
    await measure.warm_up(trial, one_round)
    meter, (before, _) = Meter(trial.process.cpu_seconds), totals(trial)
    await one_round(trial, meter)
    sample, (after, connections) = meter.sample(), totals(trial)
    costs = [f"{(after[name] - before[name]) / (sample.count or 1):,.0f} {name}" for name in after]
    print(
        f"{label}: {', '.join(costs)}" + (f"; {connections} connections" if connections else ""), flush=True
    )
    return sample


LOADS: dict[str, Callable[[Trial, Meter], Awaitable[None]]] = {
    "send of 32 callers": partial(workloads.echo_round, calls=3000),
    "send of 1 caller": lone_sends,
    "token of 50 streams": partial(workloads.streams_round, streams=50, chunks=150, gap_ms=20),
    "token of 1 stream": partial(workloads.streams_round, streams=1, chunks=200, gap_ms=20),
}

if __name__ == "__main__":
    measure.prepare_process()
    for store in (servers.sqlite, replicas.postgres):
        for load, one_round in LOADS.items():
            costs = partial(report, f"{store.__name__}, each {load}", one_round)
            workload = Workload("store-costs", "", costs, store=store)
            measure.run_trial(workload, servers.OURS, measure.FULL, BENCH / "results")
