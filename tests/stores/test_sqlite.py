import os
import resource
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
import trio

from a2a_actors.protocol.errors import ConfigError
from a2a_actors.protocol.lifecycle import Phase
from a2a_actors.protocol.types import PARKED
from a2a_actors.stores.contract import Record
from a2a_actors.testing.store_contract.helpers import apply, chunk, create, listed, load, output
from tests.stores.helpers import opened


def connect(path):
    return closing(sqlite3.connect(path, isolation_level=None))


@pytest.mark.parametrize("name", ["tasks.db", "my tâsks #1 100%.db"])
async def test_a_relative_path_and_its_files_are_private(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    async with opened(f"sqlite:///{name}") as store:
        monkeypatch.chdir(tmp_path.parent)
        await apply(store, create("a"))
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {name + suffix: 0o600 for suffix in ("", "-wal", "-shm")}
    assert os.listdir(tmp_path) == [name]


async def test_a_backup_of_a_live_store_opens_and_becomes_private(sqlite_url, sqlite_path, tmp_path):
    backup = tmp_path / "backup.db"
    async with opened(sqlite_url) as store:
        await apply(store, create("a"))
        with connect(sqlite_path) as connection:
            connection.execute("VACUUM INTO ?", [str(backup)])
    backup.chmod(0o644)
    async with opened(f"sqlite:///{backup}") as store:
        assert await listed(store) == (["a"], 1)
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE accounts (name)", "another program's database"),
        ("PRAGMA application_id = 7", "another program's database"),
        (f"PRAGMA application_id = {int.from_bytes(b'A2Aa')}; PRAGMA user_version = 99", "store format 99"),
        (None, "not a database"),
    ],
)
async def test_a_foreign_or_newer_file_is_left_as_it_is(sqlite_url, sqlite_path, script, message):
    if script:
        with connect(sqlite_path) as connection:
            connection.executescript(script)
    else:
        sqlite_path.write_text("shopping list\n" * 100)
    before = sqlite_path.read_bytes(), sqlite_path.stat().st_mode
    with pytest.raises(ConfigError, match=message):
        async with opened(sqlite_url):
            pass
    assert (sqlite_path.read_bytes(), sqlite_path.stat().st_mode) == before
    assert list(sqlite_path.parent.iterdir()) == [sqlite_path]


@pytest.mark.parametrize(("name", "message"), [("missing/tasks.db", "does not exist"), ("", "is not a file")])
async def test_a_path_that_is_no_place_for_a_file(tmp_path, name, message):
    with pytest.raises(ConfigError, match=message):
        async with opened(f"sqlite:///{tmp_path}/{name}"):
            pass


async def test_processes_may_create_the_file_together(sqlite_url):
    script = """if True:
        import sys, trio
        from a2a_actors.testing.store_contract.helpers import apply, create
        from tests.stores.helpers import opened
        async def main():
            print(flush=True)
            sys.stdin.read()
            async with opened(sys.argv[1]) as store:
                await apply(store, create(sys.argv[2]))
        trio.run(main)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    children = [subprocess.Popen([sys.executable, "-c", script, sqlite_url, name], **pipes) for name in "abc"]
    for child in children:
        with child.stdout:
            child.stdout.readline()
    for child in children:
        child.stdin.close()
    assert [child.wait(60) for child in children] == [0, 0, 0]
    async with opened(sqlite_url) as store:
        assert await listed(store) == (["c", "b", "a"], 3)


async def test_opening_and_idling_write_nothing(sqlite_url, sqlite_path):
    async with opened(sqlite_url) as store:
        await apply(store, create("a", Phase.RESTING))
    with connect(sqlite_path) as watcher:
        before = watcher.execute("PRAGMA data_version").fetchall()
        async with opened(sqlite_url, retention=0.02) as store:
            await store.renew("me", ["a"], 10)
            assert not await store.due(10)
            await trio.sleep(0.1)
        assert watcher.execute("PRAGMA data_version").fetchall() == before


async def test_chunks_and_records_leave_the_row_of_their_task_alone(sqlite_url, sqlite_path):
    async with opened(sqlite_url) as store:
        await apply(store, create("a", Phase.RUNNING, note=b"note"))
        with connect(sqlite_path) as watcher:
            before = watcher.execute("SELECT * FROM a2a_tasks").fetchall()
            await apply(store, await output(store, "a", [chunk(1), chunk(2)]))
            await apply(store, await output(store, "a", [], records=(Record("k", b"v"),), posted=0))
            assert watcher.execute("SELECT * FROM a2a_tasks").fetchall() == before
            tables = "log", "records", "posts"
            assert [watcher.execute(f"SELECT count(*) FROM a2a_{t}").fetchone()[0] for t in tables] == [
                2,
                1,
                0,
            ]


async def test_only_chunks_wait_for_more_to_gather(sqlite_url, monkeypatch):
    monkeypatch.setattr("a2a_actors.stores.sql.store._TRICKLE_INTERVAL", 1000)
    pauses = []
    monkeypatch.setattr(
        "a2a_actors.stores.sql.store.time", SimpleNamespace(monotonic=time.monotonic, sleep=pauses.append)
    )
    async with opened(sqlite_url) as store:
        await apply(store, create("a", Phase.RUNNING))
        for entries in ([], [chunk(1)]):
            await apply(store, await output(store, "a", entries, records=(Record("k", b"v"),)))
        assert not pauses
        await apply(store, await output(store, "a", [chunk(2)]))
        assert len(pauses) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="counts the process's reads")
async def test_a_page_reads_no_rows_of_older_tasks_in_other_states(sqlite_url):
    def count_reads():
        return psutil.Process().io_counters().read_count

    async with opened(sqlite_url) as store:
        for state in PARKED:  # each row fills a page of the file
            old = (create(f"{state}-{n}", Phase.RESTING, state=state, note=bytes(3000)) for n in range(50))
            await apply(store, *old)
        await apply(store, *(create(str(n), Phase.FINISHED, updated=2 + n) for n in range(50)))
        await listed(store, limit=1, context_id="connects a reader")
        before = count_reads()
        assert await listed(store, limit=50) == ([str(n) for n in reversed(range(50))], 150)
        assert count_reads() - before < 50


async def test_a_locked_file_fails_writes_and_serves_reads(sqlite_url, sqlite_path):
    async with opened(sqlite_url, store_timeout=1) as store:
        with connect(sqlite_path) as intruder:
            intruder.execute("BEGIN IMMEDIATE")
            with trio.fail_after(10), pytest.raises(sqlite3.OperationalError, match="locked"):
                await apply(store, create("refused"))
            assert await listed(store) == ([], 0)
        await apply(store, create("a"))
        assert await listed(store) == (["a"], 1)


async def test_cancelled_writes_return_at_once_and_do_not_pile_up(sqlite_url, sqlite_path):
    async with opened(sqlite_url, store_timeout=600) as store:
        await apply(store, create("a"))
        threads = threading.active_count()
        with connect(sqlite_path) as intruder:
            intruder.execute("BEGIN IMMEDIATE")
            for number in range(50):
                with trio.move_on_after(0.002) as scope:
                    await apply(store, create(f"abandoned-{number}"))
                assert scope.cancelled_caught
            assert threading.active_count() <= threads + 2
        await apply(store, create("b"))
        assert await listed(store) == (["b", "a"], 2)


async def test_a_disk_that_takes_no_more_loses_nothing(sqlite_url):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with opened(sqlite_url) as store:
        await apply(store, create("a"))
        large = create("large", note=bytes(12_000_000))
        resource.setrlimit(resource.RLIMIT_FSIZE, (8_000_000, usual[1]))
        try:
            with pytest.raises(sqlite3.OperationalError):
                await apply(store, create("b"), large)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert await listed(store) == (["a"], 1)
        await apply(store, large)
        assert len((await load(store, "large")).note) == 12_000_000
