"""The store contract's rules for a task's private records, and for posts."""

from ...protocol.lifecycle import Phase
from ...stores.contract import Mark, Record, Store, TaskQuery, Verdict
from .helpers import (
    LONG,
    OTHER,
    SCOPE,
    apply,
    create,
    expect,
    expect_about,
    load,
    move,
    needs_sharing,
    output,
    verdicts,
)

_NEW, _QUEUED, _RUNNING, _RESTING, _FINISHED = Phase
_STORED, _CONFLICT = Verdict.STORED, Verdict.CONFLICT


def _records(*keys: str, value: bytes = b"") -> tuple[Record, ...]:
    return tuple(Record(key, value) for key in keys)


async def _stored(store: Store, task_id: str, prefix: str = "") -> tuple[Record, ...]:
    return tuple(await store.records(task_id, prefix))


async def _counts(store: Store, task_id: str) -> tuple[int, int]:
    task = await load(store, task_id)
    return task.posted, task.posts_seen


class RecordRules:
    async def test_records_come_back_whole_and_in_the_order_written(self, store: Store) -> None:
        first = Record("z", b"\0\xff"), Record("large", bytes(range(256)) * 5000), Record("a", b"")
        later = _records(*(f"step/{number}" for number in range(120, 0, -1)))
        await apply(store, create("a", _RUNNING, records=first), create("b", records=_records("z")))
        await store.post("a", Record("post", b"p"))
        await move(store, "a", _FINISHED, records=later)
        expect(await _stored(store, "a"), (*first, Record("post", b"p"), *later))
        expect((await _stored(store, "b"), await _stored(store, "missing")), (_records("z"), ()))

    async def test_a_prefix_is_matched_literally(self, store: Store) -> None:
        await apply(store, create("a", records=_records("s", "s/~", "s0", "S/1", "s_1", "s%", "s/", "r/s/")))
        for prefix, keys in (("s/", ["s/~", "s/"]), ("s_", ["s_1"]), ("s%", ["s%"]), ("t", [])):
            expect(await _stored(store, "a", prefix), _records(*keys))

    async def test_records_alone_add_no_event_and_renew_the_lease(self, store: Store) -> None:
        first = create("a", _RUNNING, due_in=0)
        await apply(store, first)
        await apply(store, await output(store, "a", (), records=_records("k")))
        task = await load(store, "a")
        expect((tuple(task.entries), await _stored(store, "a")), (first.entries, _records("k")))
        expect_about(task.due_in, LONG)

    async def test_a_records_key_is_written_once(self, store: Store) -> None:
        await apply(store, create("a", _RUNNING, records=(Record("k", b"first"), Record("k", b"second"))))
        await apply(store, await output(store, "a", (), records=_records("new", "k", value=b"third")))
        expect(await _stored(store, "a"), (Record("k", b"first"), Record("new", b"third")))

    async def test_records_are_dropped_by_prefix_before_others_are_added(self, store: Store) -> None:
        old = _records("x/1", "y/1", "kept", "x/2", value=b"old")
        await apply(store, create("a", _RUNNING, records=old), create("b", records=old))
        await apply(store, await output(store, "a", (), drop_records=("x/", "y"), records=_records("x/1")))
        expect(await _stored(store, "a"), (old[2], Record("x/1", b"")))
        await move(store, "a", _FINISHED, drop_records=("",))
        expect((await _stored(store, "a"), await _stored(store, "b")), ((), old))

    async def test_records_are_fenced_with_their_commit(self, store: Store) -> None:
        await apply(store, create("a", _RUNNING, records=_records("old")))
        commit = await output(store, "a", (), drop_records=("",), records=_records("new"))
        expect(await verdicts(store, commit, owner=OTHER), [_CONFLICT])
        expect(await _stored(store, "a"), _records("old"))

    async def test_a_post_needs_an_unfinished_task_and_a_new_key(self, store: Store) -> None:
        taken = _records("taken")
        await apply(store, create("a", _RUNNING, records=taken), owner=OTHER)
        await apply(store, create("done", _FINISHED, records=taken))
        for task_id, key, verdict in (
            ("a", "new", _STORED),
            ("a", "new", Verdict.KEY_TAKEN),
            ("a", "taken", Verdict.KEY_TAKEN),
            ("done", "new", _CONFLICT),
            ("done", "taken", _CONFLICT),
            ("missing", "new", _CONFLICT),
        ):
            expect(await store.post(task_id, Record(key, b"posted")), verdict)
        expect(await _stored(store, "a"), (*taken, Record("new", b"posted")))
        expect((await _stored(store, "done"), await _stored(store, "missing")), (taken, ()))
        page = await store.list(TaskQuery(scope=SCOPE, limit=2))
        expect([(task.posted, task.owner) for task in page.tasks], [(0, ""), (1, OTHER)])

    async def test_a_commit_that_names_the_posts_must_have_seen_them_all(self, store: Store) -> None:
        expect(
            await verdicts(store, create("a", _RUNNING, posted=0), create("b", posted=1)),
            [_STORED, _CONFLICT],
        )
        for record in _records("1", "2"):
            await store.post("a", record)
        for stale in ({"posted": 0}, {"posted": 1}, {"posted": 3}, {"posted": 1, "after": None}):
            expect(await move(store, "a", _FINISHED, **stale), _CONFLICT)
        expect(await move(store, "a", _RUNNING), _STORED)
        expect(await _counts(store, "a"), (2, 0))
        await apply(store, await output(store, "a", (), posted=2, drop_records=("",)))
        await store.post("a", Record("3", b""))
        expect(await move(store, "a", _FINISHED), _STORED)
        expect(await _counts(store, "a"), (3, 2))

    async def test_a_resting_task_is_due_until_its_posts_are_seen(self, store: Store) -> None:
        needs_sharing(store)
        await apply(store, create("a", _RESTING, due_in=LONG))
        await store.post("a", Record("1", b""))
        expect((list(await store.due(10)), list(await store.marks(["a"]))), (["a"], [Mark(1, 0, 1)]))
        expect_about((await load(store, "a")).due_in, LONG)
        await move(store, "a", _RESTING)
        expect(list(await store.due(10)), ["a"])
        await move(store, "a", _RESTING, entries=(), posted=1)
        expect(list(await store.due(10)), [])

    async def test_unseen_posts_make_a_task_due_only_while_it_rests(self, store: Store) -> None:
        needs_sharing(store)
        await apply(store, create("a", _RUNNING))
        await store.post("a", Record("1", b""))
        for phase in (_RUNNING, _RESTING, _QUEUED, _RESTING, _FINISHED):
            await move(store, "a", phase)
            expect(list(await store.due(10)), ["a"] if phase is _RESTING else [])
