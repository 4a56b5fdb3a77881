"""`turn.file` and `turn.open`, and files as content, on an embedded runtime."""

import io
import zipfile
from pathlib import Path

import pytest
import trio

from a2a_actors import Done, InvalidParams, MemoryStore, Part, TaskState, open_blocking_runtime
from a2a_actors.limits import MiB
from bench.agents.copier import agent as copier
from bench.agents.copier import copy
from tests.file_helpers import LARGE, SMALL_REQUESTS, content_of, files_in, give_large, written
from tests.support import agent_of, eventually, running


def copy_in_thread(turn):
    with turn.open(turn.files[0]) as source, turn.file(turn.files[0].filename) as out:
        for block in source:
            out.write(block)


KINDS = {
    "trio": copier,
    "asyncio": agent_of(copy, loop="asyncio"),
    "thread": agent_of(copy_in_thread),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [0, 5, MiB, MiB + 1, 2 * MiB, len(LARGE)])
async def test_a_file_of_any_size_goes_through_any_kind_of_behaviour(kind, size, tmp_path):
    async with running(KINDS[kind], limits=SMALL_REQUESTS) as runtime:
        task = await runtime.send(written(tmp_path / "scan.pdf", LARGE[:size]))
        [sent], [got] = task.history[0].parts, task.files
        assert (sent.url is not None, got.url is not None) == (size >= 2 * MiB, size > MiB)
        assert (got.filename, got.media_type) == ("scan.pdf", "application/pdf")
        assert await content_of(runtime, got, tmp_path) == LARGE[:size]


def test_a_blocking_runtime_takes_a_path_in_a_stream(tmp_path):
    with open_blocking_runtime(copier) as runtime:
        with runtime.stream(written(tmp_path / "a.bin", LARGE * 5)) as events:
            [part] = [event.artifact_update.artifact.parts[0] for event in events if event.artifact_update]
        assert runtime.download(part, tmp_path / "b.bin").read_bytes() == LARGE * 5


async def test_thirty_chunks_are_one_file():
    async def in_chunks(turn):
        async with turn.file("log.txt", description="The log") as out:
            for number in range(30):
                await out.write(f"{number}\u00e9\n")
        return Done(str(out.part.filename))

    async with running(in_chunks) as runtime:
        task = await runtime.send("go")
    [artifact] = task.artifacts
    assert (artifact.name, artifact.description, task.status.text) == ("log.txt", "The log", "log.txt")
    assert [part.raw.decode() for part in artifact.parts] == ["".join(f"{n}\u00e9\n" for n in range(30))]


@pytest.mark.parametrize("way", ["returned", "written", "written in a thread"])
async def test_bytes_that_do_not_fit_in_the_task_become_a_url(way, tmp_path):
    content = ["Here:", Part(raw=LARGE, filename="a.bin", metadata={"page": 1}), b"small"]

    async def on_trio(turn):
        return content if way == "returned" else await turn.artifact().write(content)

    def in_thread(turn):
        turn.artifact().write(content)

    async with running(
        in_thread if "thread" in way else on_trio, limits={"max_task_size": 4 * MiB}
    ) as runtime:
        text, large, small = (await runtime.send("go")).parts
        assert (text.text, small.raw, large.metadata) == ("Here:", b"small", {"size": len(LARGE), "page": 1})
        assert await content_of(runtime, large, tmp_path) == LARGE


async def test_a_path_may_be_returned_and_not_put_in_a_status(tmp_path):
    paths = [written(tmp_path / "a.png"), written(tmp_path / "b.txt", b"b")]

    async def give(turn):
        return paths if turn.text == "return" else Done(paths[1])

    async with running(give) as runtime:
        large, small = (await runtime.send("return")).files
        assert (large.media_type, small.raw) == ("image/png", b"b")
        assert await content_of(runtime, large, tmp_path) == LARGE
        assert "a Path may be returned" in (await runtime.send("status")).text


async def test_a_url_is_never_taken_for_a_path_or_fetched(tmp_path):
    secret = written(tmp_path / "secret", b"secret")

    async def mirror(turn):
        return turn.files if turn.text == "mirror" else await copy(turn)

    async with running(mirror) as runtime:
        for url in (str(secret), secret.as_uri(), f"https://other.invalid/files/{'a' * 40}"):
            assert (await runtime.send(["mirror", Part(url=url)])).files == (Part(url=url),)
            refused = await runtime.send(Part(url=url))
            assert refused.state is TaskState.REJECTED and "fetches no other" in refused.text
        with pytest.raises(InvalidParams, match="missing cannot be read"):
            await runtime.send(Path("missing"))


async def test_libraries_can_seek_in_a_file_and_write_to_one(tmp_path):
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr("large", LARGE)
        archive.writestr("note", "hello")

    def repack(turn):
        with (
            turn.open(turn.files[0]) as source,
            zipfile.ZipFile(source) as given,
            turn.file("out.zip") as out,
            zipfile.ZipFile(out, "w") as made,
        ):
            made.writestr(given.read("note").decode(), given.read("large"))

    async with running(repack, limits=SMALL_REQUESTS) as runtime:
        task = await runtime.send(tmp_path / "in.zip")
        made = zipfile.ZipFile(io.BytesIO(await content_of(runtime, task.files[0], tmp_path)))
    assert made.read("hello") == LARGE


@pytest.mark.parametrize("ending", ["raises", "is cancelled", "is too large", "ignores a failed write"])
async def test_a_file_that_is_not_finished_leaves_nothing(ending):
    store, has_written = MemoryStore(), trio.Event()

    async def write(turn):
        async with turn.file("a.bin") as out:
            await out.write(LARGE)
            has_written.set()
            if ending == "is too large":
                await out.write(LARGE)
            elif ending == "ignores a failed write":
                with trio.move_on_after(0):
                    await out.write(LARGE)
            else:
                await (trio.sleep_forever() if ending == "is cancelled" else 1 / 0)

    async with running(write, store=store, limits={"max_file_size": 4 * MiB}) as runtime:
        task = await runtime.send("go", wait=False)
        await has_written.wait()
        task = await (runtime.cancel if ending == "is cancelled" else runtime.wait)(task.id)
        assert task.state is not TaskState.COMPLETED and not task.artifacts
        assert ("max_file_size" in task.text) == (ending == "is too large")
        await eventually(lambda: not files_in(store))


async def test_small_files_do_not_fill_their_task():
    async def many(turn):
        for number in range(8):
            async with turn.file(f"{number}.bin") as out:
                await out.write(LARGE[:MiB])

    async with running(many, limits={"max_task_size": 8 * MiB}) as runtime:
        assert [part.raw is not None for part in (await runtime.send("go")).files] == [True] * 2 + [False] * 6


async def test_a_durable_turn_shows_each_file_once_and_keeps_no_failed_attempt(autojump_clock):
    store, tries = MemoryStore(), []

    async def work(turn):
        async def render() -> None:
            tries.append(turn.idempotency_key)
            async with turn.file("inside.bin") as out:
                await out.write(LARGE + bytes(len(tries)))
            if len(tries) == 1:
                raise OSError

        tries_before = len(tries)
        await give_large(turn)
        await turn.step("render", render, retries=1)
        await turn.ask("Go on?")
        return f"replayed: {tries_before > 0}"

    async with running(agent_of(work, durable=True), store=store) as runtime:
        asked = await runtime.send("go")
        await trio.sleep(600)
        async with runtime.stream("yes", task_id=asked.id) as events:
            added = [event.artifact_update.artifact async for event in events if event.artifact_update]
        assert [artifact.text for artifact in added] == ["replayed: True"]
        assert (await runtime.get(asked.id)).files == asked.files
        assert [part.metadata["size"] for part in asked.files] == [len(LARGE), len(LARGE) + 2]
        await trio.sleep(2 * 3600)
        assert (len(tries), files_in(store)) == (2, 2)
