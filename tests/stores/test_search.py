"""Searches across callers, on each built-in store, against a plain filter over the same tasks."""

import itertools
import random
from contextlib import nullcontext

import pytest

from a2a_actors import MemoryStore, TaskState
from a2a_actors.protocol.ids import Scope
from a2a_actors.protocol.lifecycle import Phase
from a2a_actors.stores.contract import Record
from a2a_actors.stores.search import Search, Selection
from a2a_actors.testing.store_contract.helpers import LONG, apply, create
from tests.stores.helpers import opened

# Among these are names that are prefixes of others, differ only by case or hold LIKE's wildcards.
NAMES = ["", "a", "A", "a_", "ab", "a b", "é%"]
STAGES = [
    (Phase.QUEUED, TaskState.SUBMITTED),
    (Phase.RUNNING, TaskState.WORKING),
    (Phase.RESTING, TaskState.WORKING),
    (Phase.RESTING, TaskState.INPUT_REQUIRED),
    (Phase.FINISHED, TaskState.COMPLETED),
    (Phase.FINISHED, TaskState.FAILED),
]


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def url(request):
    return None if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def store(url):
    async with opened(url) if url else nullcontext(MemoryStore(shared=True)) as store:
        yield store


def some_tasks():
    pick = random.Random(1).choice
    scopes = [*itertools.starmap(Scope, itertools.product(NAMES, NAMES))]
    scopes += [Scope(f"tenant-{number}", "a") for number in range(5)]  # more than are walked one by one
    for number in range(300):
        phase, state = pick(STAGES)
        where = {"scope": pick(scopes), "context_id": pick(NAMES[1:])}
        yield create(f"{number:03}", phase, state=state, updated=pick(range(40)), **where)


async def found_ids(store, **search):
    return [found.task.task_id for found in await store.search(Search(**{"limit": 1000, **search}))]


async def test_every_mix_of_filters_pages_through_what_it_matches(store):
    tasks = sorted(some_tasks(), key=lambda task: (task.updated, task.task_id), reverse=True)
    await apply(store, *tasks)
    pick = random.Random(2).choice
    for _ in range(150):
        tenant, caller, context_id = (pick([None, pick(NAMES)]) for _ in range(3))
        state, since = pick([None, pick(STAGES)[1]]), pick([None, 20])
        expected = [
            task.task_id
            for task in tasks
            if tenant in (None, task.scope.tenant) and caller in (None, task.scope.caller)
            if context_id in (None, task.context_id) and state in (None, task.state)
            if task.updated >= (since or 0)
        ]
        selection, ids, before = Selection(tenant=tenant, caller=caller, context_id=context_id), [], None
        while page := await store.search(
            Search(limit=25, selection=selection, state=state, since=since, before=before)
        ):
            ids += [found.task.task_id for found in page]
            before = page[-1].task.updated, page[-1].task.task_id
        assert ids == expected, (selection, state, since)


async def test_stuck_tasks_are_held_or_long_overdue(store):
    held = (Record("held", b"why"),)
    await apply(
        store,
        create("held", Phase.RESTING, records=held, updated=4),
        create("lapsed", Phase.RUNNING, due_in=-60, updated=3),
        create("timed out", Phase.RESTING, due_in=-60, updated=2, scope=Scope("other", "other")),
        create("canceled while held", Phase.FINISHED, records=held),
        create("running", Phase.RUNNING),
        create("asking", Phase.RESTING, due_in=LONG),
    )
    stuck = await store.search(Search(limit=10, only_stuck=True))
    assert [(found.task.task_id, found.is_overdue) for found in stuck] == [
        ("held", False),
        ("lapsed", True),
        ("timed out", True),
    ]
    assert await found_ids(store, only_stuck=True, selection=Selection(tenant="other")) == ["timed out"]
    assert await found_ids(store, only_stuck=True, state=TaskState.COMPLETED) == []
    assert await found_ids(store, task_id="running") == ["running"]
    assert await found_ids(store, task_id="missing") == []
