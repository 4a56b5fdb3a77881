"""An operator's work on a large store: `python -m bench.admin [--tasks N] [--postgres URL]`.

Fills a store through `commit`. Its tasks belong to tens of thousands of callers in up to 1,000 tenants. About
half are in one tenant, and a fifth in one context. Times a page of each filter, and then erases a caller with
10,000 tasks while another process sends and gets tasks without a pause. Exits with 1 if a filter takes a
second, a request fails, or a count is wrong afterwards.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from datetime import UTC, datetime

import trio

from a2a_actors import A2AError, Agent, TaskState, open_admin, open_runtime
from a2a_actors.protocol.ids import Scope
from a2a_actors.protocol.lifecycle import Phase
from a2a_actors.protocol.log import ChunkEntry, StatusEntry
from a2a_actors.stores.contract import Commit, Record, TaskQuery
from a2a_actors.stores.urls import open_store

from .large_store import LIMITS, MESSAGE, fill, task_id

ERASED_TASKS = 10_000
ROUNDS = 5
LEAVER, STAYER, OLDEST = Scope("big", "leaver"), Scope("big", "stayer"), Scope("gone", "first")


def filters(count):
    """Each name says what makes its filter hard."""
    early, late = (datetime.fromtimestamp(share * count / 1e6, UTC) for share in (0.1, 0.9))
    return {
        "none": {},
        "state, common": {"state": TaskState.COMPLETED},
        "state, rare": {"state": TaskState.FAILED},
        "since": {"since": late},
        "until": {"until": early},
        "stuck": {"stuck": True},
        "caller": {"caller": "leaver"},
        "caller, oldest": {"caller": "first"},
        "caller, in every tenant": {"caller": "everywhere"},
        "caller and tenant": {"caller": "stayer", "tenant": "big"},
        "tenant, half of all": {"tenant": "big"},
        "tenant, oldest": {"tenant": "gone"},
        "tenant and state": {"tenant": "tenant-7", "state": TaskState.FAILED},
        "context": {"context_id": task_id(1)},
        "context, a fifth of all": {"context_id": "huge"},
        "context and caller": {"context_id": "huge", "caller": "stayer", "tenant": "big"},
    }


def scope_of(number, count):
    if number % 5 == 0:
        return STAYER
    if number % (count // ERASED_TASKS // 5 * 5) == 1:
        return LEAVER
    if number < count // 20:
        return OLDEST
    if number % 97 == 0:
        return Scope(f"tenant-{number % 1000}", "everywhere")
    caller = number * 7919 % 50_000
    return Scope("big" if caller % 8 < 3 else f"tenant-{caller % 1000}", f"user-{caller}")


def stored_task(number, count):
    phase, state, records = Phase.FINISHED, TaskState.COMPLETED, ()
    if number % 10 == 3:
        phase, state = Phase.RESTING, TaskState.INPUT_REQUIRED
    elif number % 10_007 == 0:
        state = TaskState.FAILED
    elif number % 10_009 == 0:
        phase, state, records = Phase.RESTING, TaskState.WORKING, (Record("held", b"The code has changed."),)
    entries = (
        StatusEntry(TaskState.SUBMITTED, number, received=MESSAGE),
        ChunkEntry(b'"answer"', b'"%b"' % (b"y" * 100), append=False, last=True),
        StatusEntry(state, number),
    )
    where = task_id(number), scope_of(number, count), task_id(number) if number % 5 else "huge"
    memory = b'{"visits":1}' if number % 2 else None
    return Commit(*where, 0, Phase.NEW, entries, phase, state, number, None, memory=memory, records=records)


async def time_filters(admin, count):
    print(f"{'A page of 50, ms':28}{'rows':>6}{'median':>9}{'worst':>9}")
    worst = 0
    for name, wanted in filters(count).items():
        times = []
        for _ in range(ROUNDS):
            started = time.perf_counter()
            page = await admin.tasks(**wanted)
            times.append((time.perf_counter() - started) * 1000)
        print(f"{name:28}{len(page.tasks):6}{statistics.median(times):9.1f}{max(times):9.1f}")
        worst = max(worst, *times)
    return worst < 1000


async def echo(turn):
    return turn.text


async def keep_asking(url, pipe):
    """Reports the times of a send and a get, and the failures, whenever the pipe asks, until it says stop."""
    async with open_runtime(Agent(echo, name="Echo", description="Echoes"), store=url) as runtime:
        other, times, failures = runtime.acting_as("other", tenant="big"), [], 0
        pipe.send("ready")
        with trio.move_on_after(600):
            while True:
                started = time.perf_counter()
                try:
                    await other.get((await other.send("hello")).id)
                except A2AError:
                    failures += 1
                times.append((time.perf_counter() - started) * 1000)
                if pipe.poll():
                    pipe.send((times, failures))
                    times, failures = [], 0
                    if pipe.recv() == "stop":
                        return


def report_requests(label, pipe, then):
    pipe.send(then)
    times, failures = pipe.recv()
    p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
    print(
        f"Others' send and get, {label}: {len(times):,} served, {failures} failed; median "
        f"{statistics.median(times):.1f} ms, 99% {p99:.1f} ms, worst {max(times):.0f} ms"
    )
    return failures == 0


async def totals(url):
    async with open_store(url, LIMITS) as store:
        return [(await store.list(TaskQuery(scope=scope, limit=1))).total for scope in (LEAVER, STAYER)]


async def time_erasing(admin, url, vacuum):
    leaver, stayer = await totals(url)
    pipe, far_end = multiprocessing.Pipe()
    other = multiprocessing.get_context("spawn").Process(target=trio.run, args=(keep_asking, url, far_end))
    other.start()
    await trio.to_thread.run_sync(pipe.recv)
    await trio.sleep(2)
    report_requests("before", pipe, "go on")
    started = time.perf_counter()
    erased = await admin.erase(caller=LEAVER.caller, vacuum=vacuum)
    print(f"Erasing took {time.perf_counter() - started:.1f} s: {erased}")
    were_served = report_requests("meanwhile", pipe, "stop")
    await trio.to_thread.run_sync(other.join)
    return were_served and erased.tasks == leaver and await totals(url) == [0, stayer]


async def measure(url, count, vacuum):
    await fill(url, count, lambda number: stored_task(number, count))
    async with open_admin(url) as admin:
        return await time_filters(admin, count) & await time_erasing(admin, url, vacuum)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=1_000_000, help="50,000 or more")
    parser.add_argument("--postgres", metavar="URL", help="an empty database, in place of SQLite")
    parser.add_argument("--vacuum", action="store_true", default=None, help="erase with --vacuum")
    options = parser.parse_args()
    if options.tasks < 5 * ERASED_TASKS:
        parser.error("--tasks must be 50,000 or more")
    with tempfile.TemporaryDirectory() as folder:
        url = options.postgres or f"sqlite:///{folder}/large.db"
        sys.exit(0 if trio.run(measure, url, options.tasks, options.vacuum) else 1)


if __name__ == "__main__":
    main()
