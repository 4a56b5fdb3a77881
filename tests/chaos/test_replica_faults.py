"""Real replicas on PostgreSQL under faults. `python -m tests.chaos` has the long run."""

import time

import pytest

from tests.chaos.checker import turns_of, violations
from tests.chaos.fleet import Fleet
from tests.chaos.history import COMPLETED, FAILED
from tests.chaos.runs import replica_chaos, settle


def test_one_fault_of_each_kind_breaks_no_promise(tmp_path, postgres_cluster, postgres_url):
    history, faults = replica_chaos(tmp_path, postgres_cluster, postgres_url, faults=5, seed=1)
    assert violations(history) == []
    assert len(faults) == 5
    assert any(turn.state == COMPLETED for turn in turns_of(history))


@pytest.mark.parametrize(
    ("agent", "broken"),
    [("scripted.py", set()), ("unfenced.py", {"one terminal state", "one order of events"})],
)
def test_only_the_fence_stops_a_write_that_arrives_after_a_takeover(
    tmp_path, postgres_url, callers, agent, broken
):
    """A replica that is merely paused may hear of the takeover before it writes. This one cannot."""
    limits = ("--lease-duration", 1, "--store-timeout", 30)
    with Fleet(tmp_path, postgres_url, 2, *limits, agent=agent) as fleet:
        late, other = fleet.replicas
        task_id, _, events = callers.message(1, 1, contextId="c").stream(late)
        next(event for _, event in events if "artifactUpdate" in event)
        late.relay.stall()
        time.sleep(1.5)  # its turn ends, and the commit of that is held up
        assert callers.message(contextId="c").send(other)["status"]["state"] == COMPLETED
        assert callers.get(other, task_id)["status"]["state"] == FAILED
        late.relay.mend()
        list(events)
        found = {line.partition(":")[0] for line in violations(settle(fleet, callers))}
    assert found & {"one terminal state", "one order of events"} == broken
    assert broken or not found
