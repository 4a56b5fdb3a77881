"""PostgreSQL against a2a-sdk in its cluster mode, two replicas on it, and many parked tasks on SQLite."""

from functools import partial

from bench.harness import servers
from bench.harness.measure import Sample, Trial, Workload
from bench.harness.servers import OURS, PYTHON_SDK
from bench.harness.targets import Target
from bench.workloads import core as workloads
from bench.workloads import replicas


async def measure_many_parked(trial: Trial) -> Sample:
    tasks = trial.effort.scaled(100_000)
    await workloads.concurrently(tasks, partial(workloads.park, trial.client))
    return Sample(trial.process.resident_bytes() / 1e6, count=tasks)


MANY_PARKED = Workload("durable-parked", "MB", measure_many_parked, True, servers.sqlite, ["sql"])

TARGETS = [
    Target(replicas.on_postgres("postgres-send", workloads.DURABLE_SEND), OURS, PYTHON_SDK, 5),
    Target(replicas.on_postgres("postgres-tokens", workloads.DURABLE_TOKENS), OURS, PYTHON_SDK, 5),
    Target(replicas.LAG, OURS, None, 25),
    Target(replicas.CANCEL, OURS, None, 300),
    Target(MANY_PARKED, OURS, None, 150),
]
