"""How long files are kept, and that nothing is left of those that nobody needs."""

import shutil
import signal
from types import SimpleNamespace

import pytest
import trio

from a2a_actors import (
    Ask,
    FileNotFound,
    HandlerLimits,
    MemoryStore,
    Part,
    RequestTooLarge,
    TaskState,
    Unavailable,
    connect,
)
from a2a_actors.actors.store import files
from a2a_actors.limits import MiB
from a2a_actors.protocol.files import file_id_in
from bench.agents.copier import agent as copier
from tests.file_helpers import LARGE, content_of, files_in, give_large, rows_in, written
from tests.support import eventually, running, server_process

HOUR = 3600
STALLS = """
import trio
from a2a_actors import Agent
from a2a_actors.actors.store import files

files._SHORTEST_LEASE = 0

async def stall(turn):
    async with turn.file("a.bin") as out:
        await out.write(bytes(3 << 20))
        await trio.sleep_forever()

agent = Agent(stall, name="Copier", description="Stalls in a file")
"""


@pytest.fixture(params=["sqlite", "postgres"])
def sql_url(request, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SWEEP_INTERVAL", 0.05)
    monkeypatch.setattr(files, "_SHORTEST_LEASE", 0)
    is_sqlite = request.param == "sqlite"
    return f"sqlite:///{tmp_path / 'tasks.db'}" if is_sqlite else request.getfixturevalue("postgres_url")


async def upload(runtime, content=LARGE):
    """From memory, since the virtual clock would jump while a thread reads a file."""
    return await runtime._upload(Part(raw=content, filename="a.bin"), lambda *_: None)


async def test_an_upload_stays_with_the_tasks_that_use_it_and_else_goes(autojump_clock):
    store = MemoryStore(HandlerLimits(max_memory_finished_tasks=2))

    async def size(turn):
        if turn.text == "ask":
            return Ask("Sure?")
        async with turn.open(turn.history[0].parts[-1]) as source:
            return str(source.size)

    async with running(size, store=store) as runtime:
        used, unused = await upload(runtime), await upload(runtime, b"unused")
        parked = await runtime.send(["ask", used])
        assert (await runtime.send(used)).text == str(len(LARGE))
        await trio.sleep(HOUR - 60)
        assert files_in(store) == 2
        await trio.sleep(HOUR)
        with pytest.raises(FileNotFound, match="upload_retention=3600"):
            await runtime.send(unused)
        for _ in range(2):  # The finished task is evicted, and the parked one still has the file.
            await runtime.send(b"")
        assert (await runtime.send("yes", task_id=parked.id)).text == str(len(LARGE))
        for _ in range(2):
            await runtime.send(b"")
        assert files_in(store) == 0


async def test_a_slow_turn_keeps_its_file_and_loses_one_that_it_replaces(autojump_clock):
    store = MemoryStore()

    async def slow(turn):
        for version in (b"1", b"2"):
            async with turn.file("a.bin", artifact_id="a") as out:
                await out.write(LARGE)
                await trio.sleep(1000)
                await out.write(version)

    async with running(slow, store=store) as runtime:
        [part] = (await runtime.send("go")).files
        await trio.sleep(600)
        assert files_in(store) == 1
        assert (await store.files.block(file_id_in(part.url), 3)).endswith(b"2")


async def test_a_turn_outlasts_an_outage_and_an_upload_is_refused(autojump_clock, monkeypatch):
    store = MemoryStore()
    append, back_at = store.files.append, trio.current_time() + 20

    async def flaky(*arguments):
        verdict = await append(*arguments)
        if trio.current_time() < back_at:
            raise OSError("the reply was lost")
        return verdict

    monkeypatch.setattr(store.files, "append", flaky)
    async with running(give_large, store=store) as runtime:
        with pytest.raises(Unavailable):
            await upload(runtime)
        [part] = (await runtime.send("go")).files
        assert b"".join([await store.files.block(file_id_in(part.url), n) for n in range(4)]) == LARGE
        assert files_in(store) == 1


async def test_unused_uploads_have_a_quota_for_each_caller(autojump_clock):
    async with running(copier, limits={"max_unused_upload_size": 5 * MiB}) as runtime:
        first = await upload(runtime)
        with pytest.raises(RequestTooLarge, match="max_unused_upload_size"):
            await upload(runtime, LARGE[1:])
        await upload(runtime.acting_as("other"))
        await runtime.send(first)
        await upload(runtime, LARGE[1:])


async def test_the_memory_store_makes_room_for_files_and_then_refuses(tmp_path):
    async with running(give_large, limits={"max_memory_file_size": 8 * MiB}) as runtime:
        oldest, *newer = [(await runtime.send("go")).files[0] for _ in range(3)]
        with pytest.raises(FileNotFound):
            await content_of(runtime, oldest, tmp_path)
        assert [await content_of(runtime, part, tmp_path) == LARGE for part in newer] == [True, True]
        with pytest.raises(RequestTooLarge, match="max_memory_file_size"):
            await upload(runtime, LARGE * 3)


async def test_another_replica_serves_a_file_until_retention_deletes_its_task(sql_url, tmp_path):
    async with running(copier, store=sql_url) as first:
        task = await first.send(await first.upload(written(tmp_path / "a.bin")))
    async with running(copier, store=sql_url) as second:
        assert await content_of(second, task.files[0], tmp_path) == LARGE
    async with running(copier, store=sql_url, retention=0.01):
        await eventually(lambda: rows_in(sql_url) == (0, 0, 0))


async def test_a_crash_in_the_middle_of_a_file_leaves_no_block(sql_url, tmp_path):
    (tmp_path / "stalls.py").write_text(STALLS)
    options = ("--store", sql_url, "--read-timeout", 0.5)
    with server_process(*options, cwd=tmp_path, target="stalls:agent") as (process, url):
        async with connect(url) as remote:
            task = await remote.send("go", wait=False)
        await eventually(lambda: rows_in(sql_url) == (1, 1, 3))
        process.send_signal(signal.SIGKILL)
    async with running(copier, store=sql_url, limits={"read_timeout": 0.5}) as runtime:
        task = await runtime.wait(task.id)
        assert (task.state, task.files) == (TaskState.FAILED, ())
        await eventually(lambda: rows_in(sql_url) == (0, 0, 0))


async def test_a_full_disk_fails_the_file_and_not_the_store(tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path / 'tasks.db'}"

    def room_for_two_blocks(_):
        return SimpleNamespace(free=(100 if rows_in(url)[2] < 2 else 10) * MiB)

    async with running(give_large, store=url) as runtime:
        monkeypatch.setattr(shutil, "disk_usage", room_for_two_blocks)
        with pytest.raises(RequestTooLarge, match="disk is full"):
            await upload(runtime)
        task = await runtime.send("go")
        assert task.state is TaskState.FAILED and "disk is full" in task.text
        await eventually(lambda: rows_in(url) == (0, 0, 0))
