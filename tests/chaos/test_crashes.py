"""One real server on SQLite: killed, out of disk, locked out. `python -m tests.chaos` has the long run."""

import copy
import resource
import sqlite3
import time
from contextlib import closing, contextmanager

import pytest

from tests.chaos.callers import NoAnswer, Unavailable, until
from tests.chaos.checker import turns_of, violations
from tests.chaos.fleet import Fleet
from tests.chaos.history import COMPLETED, FAILED, PARKED, WORKING, state_of
from tests.chaos.runs import crash_loop, settle


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    history, _ = crash_loop(tmp_path_factory.mktemp("crashes"), kills=5, seed=1)
    return history


def test_a_crash_loop_breaks_no_promise(crashed):
    assert violations(crashed) == []
    assert any(turn.state == COMPLETED for turn in turns_of(crashed))


def lose_a_task(history):
    del history.records[history.snapshots[0]["id"]]


def run_a_turn_again(history):
    history.runs.append(history.runs[0])


def skip_an_event(history):
    del next(stream for stream in history.streams if len(stream.events) > 2).events[1]


def never_start_a_turn(history):
    history.marked_as_started.clear()


def forget_a_webhook(history):
    history.watched["unheard"] = next(iter(history.records))


def make_a_second_task(history):
    next(send for send in history.sends if send.task_ids).task_ids.add("another")


@pytest.mark.parametrize(
    ("damage", "promise"),
    [
        (lose_a_task, "no lost event"),
        (run_a_turn_again, "no turn runs twice"),
        (skip_an_event, "no gap"),
        (never_start_a_turn, "an accepted turn is run"),
        (forget_a_webhook, "final state by webhook"),
        (make_a_second_task, "one run per key"),
    ],
)
def test_the_checker_notices_a_damaged_history(crashed, damage, promise):
    damage(history := copy.deepcopy(crashed))
    assert promise in {line.partition(":")[0] for line in violations(history)}


def test_with_default_limits_a_dead_turn_fails_within_15_s_and_the_next_one_runs(tmp_path, callers):
    with Fleet(tmp_path, f"sqlite:///{tmp_path}/tasks.db", 1) as fleet:
        [server] = fleet.replicas
        dying = callers.message(3, ending="hang", contextId="c", webhook=True)
        task_id, _, events = dying.stream(server)
        seen = [next(events)[1] for _ in range(4)]
        queued = callers.message(contextId="c").send(server, wait=False)
        server.kill()
        killed_at = time.time()
        with pytest.raises(NoAnswer):
            next(events)
        server.start()

        assert [state_of(event) for _, event in callers.subscribe(server, task_id, 5)] == [WORKING, FAILED]
        assert time.time() - killed_at < 15
        failed = callers.get(server, task_id)
        assert "runtime stopped" in failed["status"]["message"]["parts"][0]["text"]
        chunks = [event["artifactUpdate"]["artifact"]["parts"][0]["text"] for event in seen[1:]]
        assert failed["artifacts"][0]["parts"] == [{"text": "".join(chunks)}]
        assert violations(settle(fleet, callers)) == []
        assert callers.get(server, queued["id"])["status"]["state"] == COMPLETED


@contextmanager
def full_disk(fleet):
    """The server may write nothing past the first page of any file."""
    if not hasattr(resource, "prlimit"):
        pytest.skip("Only Linux can limit a running process.")
    pid = fleet.replicas[0].process.pid
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (4096, before[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_FSIZE, before)


@contextmanager
def locked_database(fleet):
    with closing(sqlite3.connect(fleet.sqlite_path, timeout=30, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@pytest.mark.parametrize("outage", [full_disk, locked_database])
def test_a_store_that_takes_no_writes_gives_retryable_errors_and_then_works_again(tmp_path, callers, outage):
    with Fleet(tmp_path, f"sqlite:///{tmp_path}/tasks.db", 1, "--store-timeout", 0.7) as fleet:
        [server] = fleet.replicas
        parked = callers.message(ending="ask").send(server)["id"]
        running, _, events = callers.message(20, 0.1, webhook=True).stream(server)
        new, answer = callers.message(keyed=True), callers.message(taskId=parked, keyed=True)

        with outage(fleet):
            for request in (new.send, answer.send, lambda server: callers.cancel(server, parked)):
                began = time.monotonic()
                with pytest.raises(Unavailable):
                    request(server)
                assert time.monotonic() - began < 5
            with pytest.raises(Unavailable):
                list(events)
            assert callers.get(server, parked)["status"]["state"] == PARKED
            assert {new.label, answer.label}.isdisjoint(dict(fleet.traced("started")))

        assert until(lambda: callers.get(server, running)["status"]["state"] == COMPLETED)
        assert [message.send(server)["status"]["state"] for message in (new, answer)] == [COMPLETED] * 2
        assert violations(settle(fleet, callers)) == []
