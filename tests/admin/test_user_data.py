"""Exporting and erasing, beside a runtime that serves the store."""

import sqlite3
from contextlib import closing

import pytest
import trio

from a2a_actors import Fail, InvalidParams, TaskNotFound, TaskPushNotificationConfig, Unavailable, open_admin
from a2a_actors.admin.reports import ExportedBlock, ExportedFile, ExportedMemory, ExportedTask, ScopeCount
from a2a_actors.admin.task_admin import TaskAdmin
from a2a_actors.protocol.ids import Scope
from a2a_actors.protocol.lifecycle import Phase
from a2a_actors.protocol.log import StatusEntry
from a2a_actors.protocol.types import TaskState
from a2a_actors.stores.contract import Hold, PushEntry, Record, SendKey, StoredFile, Verdict
from a2a_actors.stores.sql.admin import user_data
from a2a_actors.testing.store_contract.helpers import ROOMY, apply, create, step, verdicts
from tests.admin.agents import QUICK, Shop, row_of
from tests.postgres_cluster import execute
from tests.stores.helpers import opened
from tests.support import eventually, running

ANN, ANN_ELSEWHERE, BOB = Scope("acme", "ann"), Scope("", "ann"), Scope("acme", "bob é")
HOOK = TaskPushNotificationConfig(url="https://hooks.invalid/", token="hook-token")


def query(url, sql):
    if url.startswith("postgres"):
        return execute(url, sql)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        return connection.execute(sql).fetchall()


def callers_rows(url):
    """The size of every table that is not about the store itself."""
    catalogue = "name FROM sqlite_master WHERE type = 'table'"
    names = query(url, f"SELECT {'tablename FROM pg_tables' if url.startswith('postgres') else catalogue}")
    tables = {name for [name] in names if name.startswith("a2a_")}
    tables -= {"a2a_agent", "a2a_erasures", "a2a_format", "a2a_runtimes"}
    return {table: len(query(url, f"SELECT 1 FROM {table}")) for table in tables}


async def add_file(store, scope, file_id, task_id):
    await store.files.create(StoredFile(file_id, scope, "a.txt", "text/plain", True), Hold(file_id, "", 3600))
    await store.files.append(file_id, 0, f"file of {scope.caller}".encode())
    await store.files.finish(file_id, len(f"file of {scope.caller}".encode()), file_id)
    if task_id:
        await store.files.hold(Hold(file_id, task_id, None))


async def fill(store, scope, context_id):
    """A row in every table."""
    task_id, digits = f"{scope} {context_id}", f"{scope} {context_id}".encode().hex()
    push = PushEntry("hook", b'{"config":{"url":"https://hooks.invalid/"}}'), ROOMY
    more = {"memory": b'{"n":1}', "send_key": SendKey(context_id, b""), "push": push}
    await apply(store, create(task_id, Phase.RESTING, scope=scope, context_id=context_id, **more))
    await store.post(task_id, Record("posted", b""))
    await add_file(store, scope, f"a{digits}", task_id)


@pytest.mark.parametrize(
    ("selection", "left"),
    [
        ({"caller": "ann"}, [(BOB, "one"), (BOB, "two é")]),
        ({"caller": "ann", "tenant": ""}, [(ANN, "one"), (BOB, "one"), (BOB, "two é")]),
        ({"tenant": "acme"}, [(ANN_ELSEWHERE, "two é")]),
        ({"context_id": "two é"}, [(ANN, "one"), (BOB, "one")]),
        ({"context_id": "one", "caller": "bob é"}, [(ANN, "one"), (ANN_ELSEWHERE, "two é"), (BOB, "two é")]),
    ],
    ids=str,
)
async def test_erasing_leaves_a_store_as_if_only_the_others_had_used_it(sql_url, tmp_path, selection, left):
    everything = [(ANN, "one"), (ANN_ELSEWHERE, "two é"), (BOB, "one"), (BOB, "two é")]
    model = f"sqlite:///{tmp_path}/model.db"
    for url, contexts in (sql_url, everything), (model, left):
        async with opened(url) as store:
            for scope, context_id in contexts:
                await fill(store, scope, context_id)
            while await store.files.purge():
                pass
    assert all(callers_rows(sql_url).values()), "Erasing must be tested on every table."
    async with open_admin(sql_url) as admin:
        assert sum(count.tasks for count in await admin.count(**selection)) == len(everything) - len(left)
        assert (await admin.erase(**selection)).tasks == len(everything) - len(left)
    assert callers_rows(sql_url) == callers_rows(model)
    for counts in ("a2a_counts", "a2a_push_counts"):
        assert sorted(query(sql_url, f"SELECT * FROM {counts}")) == sorted(
            query(model, f"SELECT * FROM {counts}")
        )


async def test_memory_that_outlived_its_tasks_and_uploads_without_a_task_go_too(sql_url):
    async with opened(sql_url, retention=3600) as store:
        await apply(store, create("old", Phase.FINISHED, scope=ANN, memory=b'{"n":1}'))
        await add_file(store, ANN, "ab", "")
    async with opened(sql_url, retention=3600):
        await eventually(lambda: not callers_rows(sql_url)["a2a_tasks"])
    async with open_admin(sql_url) as admin:
        assert [item async for item in admin.export(caller="ann")] == [
            ExportedMemory("acme", "ann", "context", {"n": 1}),
            ExportedFile("acme", "ann", "ab", "a.txt", "text/plain", 11),
            ExportedBlock("ab", b"file of ann"),
        ]
        await admin.erase(caller="ann")
    assert not any(callers_rows(sql_url).values())


async def test_a_retry_holds_the_callers_own_files_that_the_failed_task_names(sqlite_url):
    async def refuse(turn):
        return Fail("Not now.")

    own, foreign = "a" * 40, "b" * 40
    async with running(refuse, store=sqlite_url) as host, opened(sqlite_url) as store:
        await add_file(store, ANN, own, "")
        await add_file(store, BOB, foreign, "")
        failed = await host.acting_as("ann", tenant="acme").send(f"read /files/{own} and /files/{foreign}")
        retry = await TaskAdmin(host).retry(failed.id)
    assert query(sqlite_url, f"SELECT file FROM a2a_file_holds WHERE task = '{retry.id}'") == [(own,)]


async def test_a_late_write_brings_nothing_back(sql_url):
    async with opened(sql_url) as store, open_admin(sql_url) as admin:
        await apply(store, create("a", Phase.RUNNING, scope=ANN))
        late = {"memory": b'{"n":1}', "records": (Record("step", b"1"),)}
        commits = [await step(store, "a", Phase.FINISHED, after=after, **late) for after in (1, None)]
        await admin.erase(caller="ann")
        for commit in commits:
            assert await verdicts(store, commit) == [Verdict.CONFLICT]
        assert await store.post("a", Record("posted", b"")) is Verdict.CONFLICT
        assert await store.put_push("a", PushEntry("hook", b""), ROOMY) is Verdict.CONFLICT
    assert not any(callers_rows(sql_url).values())


async def test_erasing_gives_up_on_a_caller_who_keeps_sending(sqlite_url, monkeypatch):
    async def send_meanwhile(self, write, *args):
        await apply(store, create(str(next(numbers)), scope=ANN))
        return await write_gently(self, write, *args[:-1], args[-1][:1])

    write_gently, numbers = user_data.UserData._write_gently, iter(range(100))
    monkeypatch.setattr(user_data, "_MOST_LATECOMERS", 3)
    monkeypatch.setattr(user_data.UserData, "_write_gently", send_meanwhile)
    async with opened(sqlite_url) as store, open_admin(sqlite_url) as admin:
        await apply(store, create("first", scope=ANN))
        with pytest.raises(Unavailable, match="new ones keep coming"):
            await admin.erase(caller="ann")


class HangingWebhooks:
    in_flight = 0

    async def send(self, request):
        self.in_flight += 1
        try:
            await trio.sleep_forever()
        finally:
            self.in_flight -= 1


async def test_erasing_stops_turns_and_webhooks_and_empties_a_replicas_caches(sql_url):
    shop, webhooks = Shop(), HangingWebhooks()
    limits = {**QUICK, "push_delivery_timeout": 25}
    async with running(shop.agent, store=sql_url, limits=limits, push_sender=webhooks) as host:
        ann, bob = host.acting_as("ann"), host.acting_as("bob")
        await ann.get((await ann.send("long private")).id)
        parked, kept = await ann.send("ask", context_id="c"), await bob.send("ask")
        await ann.send("done", push=HOOK)
        hanging = await ann.send("hang", wait=False)
        await eventually(lambda: shop.hanging and webhooks.in_flight)
        assert host.service.system.folds.latest

        async with open_admin(sql_url) as admin, ann.subscribe(hanging.id) as events:
            await admin.erase(caller="ann")
            with pytest.raises(TaskNotFound):
                async for _ in events:
                    pass
        await eventually(lambda: not (shop.hanging or webhooks.in_flight or host.service.system.folds.latest))
        await eventually(lambda: not any(host.statistics().actors.get(kind) for kind in ("task", "context")))
        with pytest.raises(TaskNotFound):
            await ann.send("this", task_id=parked.id)
        assert (await ann.list()).total_size == 0
        assert (await bob.send("this", task_id=kept.id)).text == "this"


async def test_no_byte_is_left_in_a_live_sqlite_store(sqlite_url, sqlite_path):
    def traces(name):
        # Another process reads the files, since closing one here would drop this process's locks on it.
        return trio.run_process(["grep", "-q", "-r", name, sqlite_path.parent], check=False)

    # Erasing the first caller moves the rows of the second, which leaves copies of them in SQLite's pages.
    names = ["first-caller", "second-caller", "third-caller"]
    async with opened(sqlite_url) as store, open_admin(sqlite_url) as admin:
        commits = []
        for number in range(1500):
            name = names[number * number % 7 % 3]
            secret = f"secret of {name}".encode() + b"." * (number * 37 % 300)
            entries = (StatusEntry(TaskState.COMPLETED, 1, secret),)
            more = {"entries": entries, "memory": secret, "note": secret, "records": (Record("k", secret),)}
            commits.append(
                create(str(number), Phase.FINISHED, scope=Scope("", name), context_id=str(number), **more)
            )
        await apply(store, *commits)
        await add_file(store, Scope("", names[0]), "ab", "0")
        assert not (await admin.erase(caller=names[0], vacuum=False)).is_wiped
        assert (await traces(f"file of {names[0]}")).returncode == 1
        assert (await traces(names[1])).returncode == 0
        for name in names[:2]:
            assert (await admin.erase(caller=name)).is_wiped
            assert (await traces(name)).returncode == 1
        await apply(store, create("later"))
        assert query(sqlite_url, "PRAGMA integrity_check") == [("ok",)]


async def test_an_export_has_the_callers_data_and_none_of_the_operators(sql_url):
    async with running(Shop().agent, store=sql_url, limits=QUICK) as host, open_admin(sql_url) as admin:
        zoe = host.acting_as("zoë", tenant="acme")
        await host.acting_as("bob").send("hello")
        failed = await zoe.send("steer", context_id="my trip", wait=False)
        await row_of(admin, failed.id, waits_for="inbox")
        failed = await zoe.send("left", task_id=failed.id)
        done = await zoe.send("hello", context_id="my trip")
        assert await admin.count(caller="zoë") == (ScopeCount("acme", "zoë", 2),)
        first, second, memory = [item async for item in admin.export(caller="zoë")]
        with pytest.raises(InvalidParams, match="Name a caller"):
            await admin.erase()
    assert (first.task, [post.text for post in first.posts]) == (failed, ["left"])
    assert [step.name for step in first.steps] == ["inbox()", "charge"]
    assert "secret" not in repr(first)
    assert second == ExportedTask("acme", "zoë", done, None, (), (), ())
    assert memory == ExportedMemory("acme", "zoë", "my trip", {"last": "hello"})
