import trio

from a2a_actors.protocol.lifecycle import Phase
from a2a_actors.stores.contract import PushEntry, PushLease, PushQuota, Record, SendKey, StoredContext
from a2a_actors.testing.store_contract.helpers import ME, SCOPE, apply, create, listed, load, move
from tests.stores.helpers import eventually, microseconds_ago, opened, replicas

HOUR = 3600


def finished(task_id, age, **changes):
    return create(task_id, Phase.FINISHED, updated=microseconds_ago(age), **changes)


async def until_left(store, total):
    async def is_swept():
        return (await listed(store))[1] <= total

    await eventually(is_swept)
    ids, counted = await listed(store)
    assert counted == len(ids)
    return ids


async def test_only_old_finished_tasks_go_and_only_with_a_retention(sql_url):
    async with opened(sql_url) as store:
        await apply(store, *(finished(f"old-{n}", 2 * HOUR, memory=b"kept") for n in range(350)))
        await apply(store, finished("recent", 60, context_id="whole"), create("parked", Phase.RESTING))
    async with opened(sql_url) as store:
        await trio.sleep(0.1)
        assert (await listed(store))[1] == 352
    async with replicas(sql_url, 2, retention=HOUR) as (store, _):
        assert await until_left(store, 2) == ["recent", "parked"]
        assert await listed(store, context_id="context") == (["parked"], 1)
        assert await store.context(SCOPE, "context") == StoredContext(b"kept", lost_tasks=True)
        assert await store.context(SCOPE, "whole") == StoredContext()


async def test_a_task_stays_while_webhooks_are_due_then_leaves_nothing_behind(sql_url):
    extras = {"send_key": SendKey("k", b"d"), "push": (PushEntry("p", b"c"), PushQuota(1, 1))}
    async with opened(sql_url, retention=0.05) as store:
        await apply(store, finished("watched", 2 * HOUR, **extras), finished("plain", HOUR))
        assert await until_left(store, 1) == ["watched"]
        await store.lease_push(ME, [PushLease("watched", 0, (("p", 1),), release=True)])
        assert await until_left(store, 0) == []
        assert not await store.push_configs("watched")
        again = create("watched", **extras)
        await apply(store, again)
        assert (await load(store, "watched")).entries == again.entries


async def test_records_and_posts_go_with_their_task(sql_url):
    async with opened(sql_url, retention=0.05) as store:
        await apply(store, create("a", Phase.RESTING, records=(Record("committed", b""),)))
        await store.post("a", Record("posted", b""))
        await move(store, "a", Phase.FINISHED)
        await until_left(store, 0)
        await apply(store, create("a", Phase.RESTING))
        assert ((await load(store, "a")).posted, await store.records("a", "")) == (0, [])


async def test_a_context_goes_after_its_last_task(sql_url):
    async def is_dropped():
        return await store.context(SCOPE, "unused") == StoredContext()

    async with opened(sql_url, retention=0.05) as store:
        await apply(
            store,
            *(finished(name, HOUR, context_id=name, memory=b"m") for name in ("used", "unused")),
            create("parked", Phase.RESTING, context_id="used"),
        )
        await eventually(is_dropped)
        assert await store.context(SCOPE, "used") == StoredContext(b"m", lost_tasks=True)
