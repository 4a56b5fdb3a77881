"""The two runs: faults under load, then a look at all that is left."""

import random
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import cycle, islice

from tests.chaos.callers import NoAnswer, calling, until
from tests.chaos.checker import webhooks_behind
from tests.chaos.fleet import Fleet
from tests.chaos.history import COMPLETED, PARKED, SETTLED, SUBMITTED, WORKING, Record
from tests.chaos.load import under_load

LEASE = 1
SHORT_LIMITS = ("--lease-duration", LEASE, "--store-timeout", 1.5)
# Other replicas look for expired leases once a second.
_PAST_THE_LEASE = (LEASE + 1.1, LEASE + 2)


def crash_loop(folder, kills, seed):
    """One process on SQLite, killed again and again. Returns the history and a count of the faults."""
    dice = random.Random(seed)
    with Fleet(folder, f"sqlite:///{folder}/tasks.db", 1, *SHORT_LIMITS) as fleet:
        [replica] = fleet.replicas

        def kill():
            # Some lives end within the recovery from the last crash, and some see it through.
            time.sleep(dice.uniform(0, dice.choice([0.1, 0.8, 1.6])))
            replica.kill()
            replica.start()

        return _run(fleet, [kill] * kills, seed)


def replica_chaos(folder, cluster, url, faults, seed, agent="scripted.py"):
    """Three processes on PostgreSQL."""
    with Fleet(folder, url, 3, *SHORT_LIMITS, agent=agent) as fleet:
        return _run(fleet, replica_faults(fleet, cluster, random.Random(seed), faults), seed)


def replica_faults(fleet, cluster, dice, count, *, deploys=False):
    """Every kind comes equally often. Two may be called at once."""
    database = threading.Lock()

    @contextmanager
    def victim():
        time.sleep(dice.uniform(0.2, 1))
        replica = dice.choice([each for each in fleet.replicas if not each.in_trouble.locked()])
        with replica.in_trouble:
            yield replica

    def start(replica):
        with database:  # without which a server refuses to start
            replica.start()

    def kill():
        with victim() as replica:
            replica.kill()
            start(replica)

    def pause():
        with victim() as replica, replica.paused():
            time.sleep(dice.uniform(*_PAST_THE_LEASE))

    def cut_off():
        with victim() as replica:
            replica.relay.stall(replies_only=dice.random() < 0.5)
            time.sleep(dice.uniform(*_PAST_THE_LEASE))
            if dice.random() < 0.5:
                replica.relay.reset()
            replica.relay.mend()

    def lose_replies():
        """Within the lease, so the replica must work out which of its commits landed, and go on."""
        with victim() as replica:
            for _ in range(5):
                replica.relay.stall(replies_only=True)
                time.sleep(dice.uniform(0, 0.01))
                replica.relay.reset()
                time.sleep(0.06)
                replica.relay.mend()
                time.sleep(dice.uniform(0.1, 0.3))

    def restart_database():
        time.sleep(dice.uniform(0.2, 1))
        with database:
            cluster.stop(dice.choice(["immediate", "fast"]))
            time.sleep(dice.choice([0, 2 * LEASE]))
            cluster.start()

    def rolling_deploy():
        for replica in fleet.replicas:
            with replica.in_trouble:
                replica.shut_down()
                start(replica)

    kinds = [kill, pause, cut_off, lose_replies, restart_database] + [rolling_deploy] * deploys
    chosen = [*islice(cycle(kinds), count)]
    dice.shuffle(chosen)
    return chosen


def _run(fleet, faults, seed):
    with calling() as callers:
        callers.receiver.failure_rate = 0.05
        with under_load(fleet, callers, seed, per_second=15):
            for fault in faults:
                fault()
        callers.receiver.failure_rate = 0
        return settle(fleet, callers), Counter(fault.__name__ for fault in faults)


def _patiently(request, *args):
    """A replica that is short of CPU may miss its store's timeout, with no fault about."""
    for _ in range(10):
        try:
            return request(*args)
        except NoAnswer:
            time.sleep(1)
    return request(*args)


def settle(fleet, callers):
    """With all faults mended, answer every parked task and complete the history."""
    history = callers.history
    replicas = cycle([replica for replica in fleet.replicas if replica.url])

    def listed(**query):
        query, task_ids = {**query, "pageSize": 100, "historyLength": 0}, []
        while True:
            page = _patiently(callers.call, next(replicas), "ListTasks", query)
            task_ids += (task["id"] for task in page["tasks"])
            if not (token := page["nextPageToken"]):
                return task_ids
            query["pageToken"] = token

    def log_of(task_id):
        with closing(callers.subscribe(next(replicas), task_id, after=1)) as events:
            return [event for _, event in events]

    # In this order, or a task that moves on between the two listings would be missed.
    if not until(lambda: not (listed(status=SUBMITTED) or listed(status=WORKING))):
        history.surprises.append("Tasks stay submitted or working")
    for task_id in listed(status=PARKED):
        answered = _patiently(callers.message(taskId=task_id, keyed=True).send, next(replicas))
        if answered["status"]["state"] != COMPLETED:
            history.surprises.append(f"A parked task could not be answered: {answered}")
    for task_id in listed():
        task = _patiently(callers.get, next(replicas), task_id)
        if task["status"]["state"] in SETTLED:
            history.records[task_id] = Record(task, _patiently(log_of, task_id))
    until(lambda: not any(webhooks_behind(history)))
    history.runs = [label for label, _ in fleet.traced("started")]
    history.marked_as_started = fleet.marked_as_started()
    if "crashed" in fleet.log():
        history.surprises.append(f"An actor crashed; see {fleet.folder / 'server.log'}")
    return history
