"""Faults that users of other A2A libraries report about replicas, on real processes and both SQL stores."""

from contextlib import ExitStack
from itertools import cycle

import pytest
import trio

from a2a_actors import open_runtime
from tests.chaos import scripted
from tests.chaos.callers import Refused, until
from tests.chaos.fleet import Fleet
from tests.chaos.history import CANCELED, COMPLETED, PARKED, SUBMITTED, WORKING, labels_of, state_of


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def fleet(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    with ExitStack() as stack:
        store = f"sqlite:///{folder}/tasks.db"
        if request.param == "postgres":
            store = stack.enter_context(request.getfixturevalue("postgres_cluster").new_database())
        yield stack.enter_context(Fleet(folder, store, 2, "--lease-duration", 3))


def states(events):
    return [state for _, event in events if (state := state_of(event))]


def test_turns_that_alternate_between_replicas_overwrite_nothing(fleet, callers):
    """a2a-python#1188"""
    ids, labels = {}, []
    for replica, ending in zip(cycle(fleet.replicas), [*["ask"] * 5, "done"]):
        message = callers.message(ending=ending, **ids)
        task = message.send(replica)
        ids, labels = {"taskId": task["id"]}, [*labels, message.label]
    assert [callers.get(replica, task["id"]) for replica in fleet.replicas] == [task, task]
    assert (task["status"]["state"], labels_of(task)) == (COMPLETED, labels)
    given = [f"{turns} {state}" for turns, state in enumerate(["-", *labels[:-1]])]
    assert [artifact["name"] for artifact in task["artifacts"]] == given
    assert len({pid for _, pid in fleet.traced("started")[-6:]}) == 2


def test_a_silent_agent_is_watched_and_cancelled_through_another_replica(fleet, callers):
    """a2a-python#446"""
    owner, other = fleet.replicas
    message = callers.message(ending="hang", webhook=True)
    task_id, _, own_events = message.stream(owner)
    assert [state_of(next(own_events)[1]) for _ in range(2)] == [WORKING, None]
    watched = callers.subscribe(other, task_id)
    assert state_of(next(watched)[1]) == WORKING

    assert callers.cancel(other, task_id)["status"]["state"] == CANCELED
    assert states(own_events) == states(watched) == [CANCELED]
    assert until(lambda: (message.label, owner.process.pid) in fleet.traced("stopped"))
    assert until(lambda: CANCELED in states(callers.history.deliveries.get(message.label, ())))


def test_a_subscriber_to_a_parked_task_gets_the_next_turn_after_a_restart(fleet, callers):
    """a2a-go#439"""
    restarted, other = fleet.replicas
    task_id = callers.message(ending="ask").send(restarted)["id"]
    restarted.kill()
    restarted.start()
    streams = [callers.subscribe(replica, task_id) for replica in fleet.replicas]
    assert [state_of(next(events)[1]) for events in streams] == [PARKED, PARKED]

    callers.message(3, taskId=task_id).send(other)
    here, there = map(list, streams)
    assert here == there
    assert states(here) == [SUBMITTED, WORKING, COMPLETED]
    assert sum("artifactUpdate" in event for _, event in here) >= 3


def test_an_outside_job_resumes_its_task_from_another_process_after_a_restart(fleet, callers, monkeypatch):
    """a2a-js#620"""
    restarted, other = fleet.replicas
    message = callers.message(ending="wait", webhook=True)
    task_id = message.send(restarted, wait=False)["id"]
    # The next turn of the context starts only once this one has come to rest.
    callers.message(contextId=callers.get(other, task_id)["contextId"]).send(restarted)
    restarted.kill()
    restarted.start()
    streams = [callers.subscribe(replica, task_id) for replica in fleet.replicas]
    assert [state_of(next(events)[1]) for events in streams] == [WORKING, WORKING]
    with pytest.raises(Refused, match="UNSUPPORTED_OPERATION"):
        callers.message(taskId=task_id).send(other)

    async def report_the_job_twice():
        async with open_runtime(scripted.agent, store=fleet.store, allow_webhooks=["127.0.0.1"]) as host:
            for _ in range(2):
                await host.resume(task_id, "job 1 0 done", key="job")

    monkeypatch.chdir(fleet.folder)
    trio.run(report_the_job_twice)
    assert [states(events)[-1] for events in streams] == [COMPLETED, COMPLETED]
    task = callers.get(restarted, task_id)
    assert labels_of(task) == [message.label]  # What `resume` sends stays out of the history.
    assert task["artifacts"][-1]["name"] == f"2 {message.label}"
    assert until(lambda: COMPLETED in states(callers.history.deliveries.get(message.label, ())))
