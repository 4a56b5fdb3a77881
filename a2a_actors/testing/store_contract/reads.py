"""The store contract's rules for reading: logs, listings, marks and what has fallen due."""

import random
from collections.abc import Sequence

import trio

from ...protocol.ids import Scope
from ...protocol.lifecycle import Phase
from ...protocol.log import ChunkEntry, Entry, StatusEntry
from ...protocol.types import TaskState
from ...stores.contract import Mark, PushEntry, SendKey, Store, TaskQuery
from .helpers import (
    LONG,
    ME,
    ROOMY,
    SCOPE,
    apply,
    chunk,
    create,
    expect,
    expect_about,
    listed,
    load,
    move,
    needs_sharing,
    output,
    positions,
)

_NEW, _QUEUED, _RUNNING, _RESTING, _FINISHED = Phase


async def _long_log(store: Store) -> list[Entry]:
    """Stores task "a" in commits of every mix of entries."""
    status = StatusEntry(TaskState.WORKING, 5, b'{"m":1}', b'{"r":2}', True, b'"messageId":"i",', b'{"e":3}')
    odd = ChunkEntry(
        b'"b"', b'{"data":1}', append=False, last=True, header=b'"name":"n",', metadata=b'{"e":4}'
    )
    first = create("a", _RUNNING)
    await apply(store, first)
    log = [*first.entries]
    mixes: list[Sequence[Entry]] = [
        [chunk(1), odd],
        [status, chunk(2), status, status, chunk(3)],
        [],
        *([chunk(number)] for number in range(4, 14)),
        [status],
        [odd, status],
        [chunk(14)],
    ]
    for entries in mixes:
        await apply(store, await output(store, "a", entries))
        log += entries
    return log


class ReadRules:
    async def test_load_gives_the_entries_after_any_number(self, store: Store) -> None:
        log = await _long_log(store)
        numbers = [*range(len(log) + 2), 2**40]
        for after in numbers:
            expect(list((await load(store, "a", after)).entries), log[after:])
        together = await store.load([("a", after) for after in numbers])
        expect([task and list(task.entries) for task in together], [log[after:] for after in numbers])

    async def test_load_withholds_entries_past_max_size(self, store: Store) -> None:
        await apply(store, create("a", _RUNNING), create("b"))
        await apply(store, await output(store, "a", [ChunkEntry(b'"large"', b'"%b"' % (b"x" * 100_000))]))
        await apply(store, await output(store, "a", [chunk(1)]))
        for wanted, entries, tens_of_kb in ((("a", 0), 0, 10), (("a", 1), 0, 10), (("a", 2), 1, 0)):
            tasks = await store.load([wanted, ("b", 0)], 50_000)
            found = [task and (len(task.entries), task.withheld // 10_000) for task in tasks]
            expect(found, [(entries, tens_of_kb), (1, 0)])

    async def test_load_answers_in_the_order_asked(self, store: Store) -> None:
        await apply(store, create("a"), create("b"))
        tasks = await store.load([("b", 0), ("missing", 0), ("a", 1)])
        expect([task and task.task_id for task in tasks], ["b", None, "a"])
        expect((list(await store.load([])), list(await store.commit(ME, []))), ([], []))

    async def test_a_task_and_its_entries_are_read_at_one_instant(self, store: Store) -> None:
        async def write() -> None:
            for _ in range(30):
                await move(store, "a", _RUNNING)
                await trio.lowlevel.checkpoint()

        async def read() -> None:
            for _ in range(30):
                task = await load(store, "a")
                expect(len(task.entries), task.updated)
                await trio.lowlevel.checkpoint()

        await apply(store, create("a", _RUNNING))
        async with trio.open_nursery() as nursery:
            for work in (write, read, read, read):
                nursery.start_soon(work)

    async def test_a_large_entry_comes_back_whole(self, store: Store) -> None:
        large = random.Random(0).randbytes(3_000_000)
        entries = (StatusEntry(TaskState.SUBMITTED, 1, received=large), ChunkEntry(b'"a"', large))
        await apply(store, create("a", entries=entries, note=large, memory=large), create("b"))
        task = await load(store, "a")
        memory = (await store.context(SCOPE, "context")).memory
        expect((tuple(task.entries), task.note, memory) == (entries, large, large), True)

    async def test_ten_thousand_ids_fit_in_one_call(self, store: Store) -> None:
        ids = [f"task-{number}" for number in range(10_000)]
        stored = ids[::20]
        await apply(store, *(create(task_id, context_id=task_id, due_in=0) for task_id in stored))
        tasks = await store.load([(task_id, 0) for task_id in ids])
        expect([task and task.task_id for task in tasks[::20]], stored)
        expect(tasks.count(None), len(ids) - len(stored))
        if store.shared:
            expect(list(await store.marks(ids)), [task and Mark(1, 0) for task in tasks])
            await store.renew(ME, ids, LONG)
            expect_about((await load(store, stored[-1])).due_in, LONG)

    async def test_any_text_is_an_id(self, store: Store) -> None:
        generator = random.Random(0)
        long = "".join(chr(generator.randrange(0x10000, 0x110000)) for _ in range(1023))
        names = [
            long + "a",
            long + "b",
            "\0",
            "a\0b",
            "a\0c",
            "a",
            "A",
            "a ",
            "'; --\"\\%s?$1\n",
            "é",
            "e\u0301",
        ]
        for name in names:
            extras = {"send_key": SendKey(name, b"d"), "push": (PushEntry(name, b"c"), ROOMY)}
            scope = Scope(name, name)
            commit = create(name, scope=scope, context_id=name, memory=name.encode(), due_in=0, **extras)
            await apply(store, commit, owner=name)
        for name in names:
            scope = Scope(name, name)
            task = await load(store, name)
            expect((task.task_id, task.scope, task.context_id, task.owner), (name, scope, name, name))
            expect(await listed(store, scope=scope, context_id=name), ([name], 1))
            expect((await store.context(scope, name)).memory, name.encode())
            expect(await store.find_key(scope, name), (name, b"d"))
            expect(await positions(store, name), {name: 0})
        if store.shared:
            expect(sorted(await store.due(100)), sorted(names))

    async def test_pages_go_by_time_then_id_descending(self, store: Store) -> None:
        ids = [
            "a",
            "B",
            "b",
            "ab",
            "a\0",
            "é",
            "\uffff",
            "\U00010000",
            "z" * 500 + "1",
            "z" * 500 + "2",
            "10",
            "9",
        ]
        places = [(number % 2, task_id) for number, task_id in enumerate(ids)] + [(0, "z" * 500), (7, "0")]
        await apply(store, *(create(i, Phase(1 + len(i) % 4), updated=updated) for updated, i in places))
        places.sort(reverse=True)
        for context_id in ("", "context"):
            for start in range(len(places) + 1):
                before = places[start - 1] if start else None
                page = await listed(store, limit=3, before=before, context_id=context_id)
                expect(page, ([task_id for _, task_id in places[start : start + 3]], len(places)))

    async def test_filters_combine_and_the_total_follows_them(self, store: Store) -> None:
        await apply(
            store,
            create("a", _FINISHED, context_id="x", updated=1),
            create("b", _RESTING, context_id="x", updated=2),
            create("c", _FINISHED, context_id="y", updated=3),
            create("d", _FINISHED, context_id="x", updated=4),
            create("theirs", _FINISHED, context_id="x", scope=Scope(SCOPE.tenant, "another")),
        )
        done = TaskState.COMPLETED
        expect(await listed(store), (["d", "c", "b", "a"], 4))
        expect(await listed(store, state=done, limit=1), (["d"], 3))
        expect(await listed(store, context_id="x"), (["d", "b", "a"], 3))
        expect(await listed(store, context_id="x", state=done), (["d", "a"], 2))
        expect(await listed(store, updated_since=2, before=(4, "d")), (["c", "b"], 3))
        expect(await listed(store, updated_since=2, context_id="x", state=done), (["d"], 1))
        expect((await listed(store, with_total=False))[0], ["d", "c", "b", "a"])
        for nothing in ({"state": TaskState.FAILED}, {"context_id": "z"}, {"scope": Scope()}):
            expect(await listed(store, **nothing), ([], 0))

    async def test_listings_follow_a_task_through_its_states(self, store: Store) -> None:
        await apply(store, create("a"), create("b", updated=2))
        for state in TaskState:
            if state is not TaskState.SUBMITTED:
                await move(store, "a", _RUNNING, state=state, updated=3)
                for context_id in ("", "context"):
                    expect(await listed(store, context_id=context_id), (["a", "b"], 2))
                    expect(await listed(store, context_id=context_id, state=state), (["a"], 1))
        expect(await listed(store, state=TaskState.SUBMITTED), (["b"], 1))

    async def test_a_listing_has_every_status_and_chunks_on_request(self, store: Store) -> None:
        log = await _long_log(store)
        [brief] = (await store.list(TaskQuery(scope=SCOPE, limit=1))).tasks
        statuses = [entry for entry in log if isinstance(entry, StatusEntry)]
        expect([entry for entry in brief.entries if isinstance(entry, StatusEntry)], statuses)
        [full] = (await store.list(TaskQuery(scope=SCOPE, limit=1, with_chunks=True))).tasks
        expect(list(full.entries), log)

    async def test_marks_change_with_events_and_push_configs(self, store: Store) -> None:
        needs_sharing(store)
        log = await _long_log(store)
        expect(list(await store.marks(["missing", "a"])), [None, Mark(len(log), 0)])
        await store.put_push("a", PushEntry("p", b"c"), ROOMY)
        await move(store, "a", _FINISHED)
        expect(list(await store.marks(["a"])), [Mark(len(log) + 1, 1)])

    async def test_due_names_the_most_overdue_first(self, store: Store) -> None:
        needs_sharing(store)
        await apply(store, create("held"), create("parked", _RESTING), create("later", _RESTING, due_in=LONG))
        for commit in (
            create("lease", _RUNNING, due_in=0),
            create("webhooks", _FINISHED, push=(PushEntry("p", b"c"), ROOMY)),
            create("both", due_in=0, push=(PushEntry("p", b"c"), ROOMY)),
            create("timeout", _RESTING, due_in=0.01),
        ):
            await apply(store, commit)
            await trio.sleep(0.03)
        expect(list(await store.due(10)), ["lease", "webhooks", "both", "timeout"])
        expect(list(await store.due(2)), ["lease", "webhooks"])
        expect(((await load(store, "timeout")).due_in or 0) < 0, True)

    async def test_wait_changed_waits_while_nothing_changes(self, store: Store) -> None:
        needs_sharing(store)
        with trio.move_on_after(0.05) as waiting:
            await store.wait_changed()
        expect(waiting.cancelled_caught, True)
