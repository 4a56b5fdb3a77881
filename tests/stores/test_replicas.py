"""Several stores on one database, racing."""

import random
from collections import Counter

from a2a_actors.protocol.ids import Scope
from a2a_actors.protocol.lifecycle import Phase
from a2a_actors.stores.contract import PushEntry, PushLease, PushQuota, Record, SendKey, Start, Verdict
from a2a_actors.testing.store_contract.helpers import LONG, apply, create, listed, move, step, verdicts
from tests.stores.helpers import replicas, together

ROUNDS = range(15)


async def race(stores, attempt):
    results = []

    async def run(number):
        results.extend(await attempt(stores[number], f"replica-{number}"))

    await together(run, range(len(stores)))
    return Counter(results)


async def test_each_race_has_one_winner(sql_url):
    async def start(store, me):
        commit = create(f"{me}-{n}", context_id=f"turns-{n}", start=Start.IN_ORDER)
        return await verdicts(store, commit, owner=me)

    async def take_key(store, me):
        commit = create(f"{me}-key-{n}", context_id=me, send_key=SendKey(str(n), b""))
        return await verdicts(store, commit, owner=me)

    async def answer(store, me):
        return await verdicts(store, answering, owner=me)

    async def deliver(store, me):
        return await store.lease_push(me, [PushLease(f"parked-{n}", LONG)])

    async with replicas(sql_url, 3) as stores:
        for n in ROUNDS:
            await apply(stores[0], create(f"parked-{n}", Phase.RESTING))
            answering = await step(stores[0], f"parked-{n}", Phase.QUEUED)
            assert await race(stores, start) == {Verdict.STARTED: 1, Verdict.STORED: 2}
            assert await race(stores, take_key) == {Verdict.STORED: 1, Verdict.KEY_TAKEN: 2}
            assert await race(stores, answer) == {Verdict.STORED: 1, Verdict.CONFLICT: 2}
            assert await race(stores, deliver) == {True: 1, False: 2}


async def test_a_turn_does_not_finish_past_a_post(sql_url):
    async def post_or_finish(store, me):
        if me == "replica-0":
            return await verdicts(store, finishing)
        return [await store.post(task_id, Record("answer", me.encode()))]

    async with replicas(sql_url, 3) as stores:
        for task_id in map(str, ROUNDS):
            await apply(stores[0], create(task_id, Phase.RUNNING))
            finishing = await step(stores[0], task_id, Phase.FINISHED, posted=0)
            assert (await race(stores, post_or_finish))[Verdict.STORED] == 1
            [task] = await stores[0].load([(task_id, 0)])
            assert (task.phase, task.posted) in ((Phase.FINISHED, 0), (Phase.RUNNING, 1))


async def test_a_tenants_quota_holds(sql_url):
    async def put(store, me):
        config = PushEntry(str(n), b""), PushQuota(per_task=100, per_tenant=n + 1)
        if me == "replica-0":
            return [await move(store, me, Phase.RESTING, push=config)]
        return [await store.put_push(me, *config)]

    async with replicas(sql_url, 3) as stores:
        await apply(stores[0], *(create(f"replica-{n}", Phase.RESTING, context_id=str(n)) for n in range(3)))
        for n in ROUNDS:  # noqa: B007
            assert await race(stores, put) == {Verdict.STORED: 1, Verdict.TENANT_PUSH_QUOTA: 2}


async def test_tenants_counts_stay_exact_while_replicas_add_and_retire_configs(sql_url):
    config = PushEntry("p", b"")
    scopes = [Scope(f"tenant-{number}") for number in range(8)]

    async def add_and_retire(store, me):
        generator = random.Random(me)
        for n in ROUNDS:
            tasks = {f"{me}-{n}-{scope.tenant}": scope for scope in generator.sample(scopes, 4)}
            push = config, PushQuota(per_task=1, per_tenant=3)
            await apply(store, *(create(i, Phase.FINISHED, scope=s, push=push) for i, s in tasks.items()))
            await store.delete_push(tasks.popitem()[0], "p")
            await store.lease_push(me, [PushLease(i, 0, (("p", 1),), release=True) for i in tasks])
        return []

    async with replicas(sql_url, 3) as stores:
        await race(stores, add_and_retire)
        for scope in scopes:
            push = config, PushQuota(per_task=1, per_tenant=1)
            last = (create(f"{scope.tenant}-{n}", scope=scope, push=push) for n in range(2))
            assert await verdicts(stores[0], *last) == [Verdict.STORED, Verdict.TENANT_PUSH_QUOTA]


async def test_crossing_batches_neither_deadlock_nor_share_a_ticket(sql_url):
    async def enqueue(store, me):
        generator, tickets = random.Random(me), []
        for n, size in enumerate([20, 20, 300, 20, 20, 20]):
            contexts = generator.sample(range(size), size)
            commits = [create(f"{me}-{n}-{context}", context_id=str(context)) for context in contexts]
            tickets += zip(contexts, [r.ticket for r in await store.commit(me, commits)], strict=True)
        return tickets

    async with replicas(sql_url, 3) as stores:
        assert len(await race(stores, enqueue)) == 1200
        assert (await listed(stores[0]))[1] == 1200
