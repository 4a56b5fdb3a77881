"""What an engine's process is asked to do, and how that is timed. It prints its figures as JSON."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

AT_ONCE = 32
STEPS = 10
LONE_STEPS = 200
SECONDS = 3


@dataclass(frozen=True)
class Batch:
    """So many workflows, each of which must count to `steps`, one committed step at a time."""

    workflows: int
    at_once: int
    steps: int


def store_url() -> str:
    return sys.argv[1]


def batches() -> Iterator[Batch]:
    """The engine runs each batch before it asks for the next."""
    yield Batch(2 * AT_ONCE, AT_ONCE, STEPS)  # to warm up
    steps, cpu, began = 0, _cpu_seconds(), time.perf_counter()
    while time.perf_counter() - began < SECONDS:
        yield (batch := Batch(4 * AT_ONCE, AT_ONCE, STEPS))
        steps += batch.workflows * batch.steps
    cpu, wall, began = _cpu_seconds() - cpu, time.perf_counter() - began, time.perf_counter()
    yield (batch := Batch(3, 1, LONE_STEPS))
    lone = (time.perf_counter() - began) / (batch.workflows * batch.steps)
    print(json.dumps({"per_cpu_second": steps / cpu, "per_second": steps / wall, "lone_ms": lone * 1000}))


def run_in_threads(workflow: Callable[[int], int]) -> None:
    for batch in batches():
        with ThreadPoolExecutor(batch.at_once) as pool:
            results = set(pool.map(workflow, [batch.steps] * batch.workflows))
        assert results == {batch.steps}, results


def _cpu_seconds() -> float:
    """Of this process, and of every process of the database server whose id is the second argument."""
    if len(sys.argv) < 3:
        return time.process_time()
    server = psutil.Process(int(sys.argv[2]))
    return time.process_time() + sum(sum(each.cpu_times()[:4]) for each in (server, *server.children()))
