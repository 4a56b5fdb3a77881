import pytest

from a2a_actors import InvalidParams, TaskState
from tests.support import running


async def test_pages_run_from_the_newest_to_the_oldest():
    async with running() as runtime:
        ids = [(await runtime.send("quit")).id for _ in range(120)]
        pages = [await runtime.list()]
        while pages[-1].next_page_token:
            await runtime.send("quit")
            pages.append(await runtime.list(page_token=pages[-1].next_page_token))
    assert [task.id for page in pages for task in page.tasks] == ids[::-1]
    assert [(page.page_size, page.total_size) for page in pages] == [(50, 120), (50, 121), (50, 122)]


async def test_filters_and_what_each_task_shows():
    async with running() as runtime:
        done = await runtime.send("echo a", context_id="c")
        parked = await runtime.send("ask", context_id="c")
        other = await runtime.send("ask")

        async def ids(**filters):
            return [task.id for task in (await runtime.list(**filters)).tasks]

        assert await ids(context_id="c") == [parked.id, done.id]
        assert await ids(state=TaskState.INPUT_REQUIRED) == [other.id, parked.id]
        assert await ids(context_id="c", state=TaskState.COMPLETED) == [done.id]
        assert await ids(updated_since=parked.status.timestamp) == [other.id, parked.id]
        oldest = (await runtime.list(history_length=0)).tasks[-1]
        assert (oldest.artifacts, oldest.history) == ((), ())
        assert (await runtime.list(include_artifacts=True)).tasks[-1] == done


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"page_size": 0}, "pageSize"),
        ({"page_size": 101}, "pageSize"),
        ({"page_token": "nonsense"}, "pageToken"),
        ({"page_token": "é"}, "pageToken"),
        ({"history_length": -1}, "historyLength"),
        ({"state": "busy"}, "status"),
    ],
)
async def test_a_bad_parameter_is_named(options, field):
    async with running() as runtime:
        with pytest.raises(InvalidParams, match=field):
            await runtime.list(**options)


@pytest.mark.parametrize("store", ["memory", "sqlite", "postgres"])
async def test_a_page_of_large_tasks_ends_early_and_loses_none(store, tmp_path, request):
    url = {"memory": "memory", "sqlite": f"sqlite:///{tmp_path}/tasks.db"}.get(store)
    async with running(store=url or request.getfixturevalue("postgres_url")) as runtime:
        sizes = [10, 4_000_000, 1_400_000, 1_400_000, 1_400_000, 10]
        ids = [(await runtime.send("quit " + "x" * size, history_length=0)).id for size in sizes]
        for history_length in (0, None):
            pages = [await runtime.list(history_length=history_length)]
            while token := pages[-1].next_page_token:
                pages.append(await runtime.list(page_token=token, history_length=history_length))
            assert [task.id for page in pages for task in page.tasks] == ids[::-1]
            # A database reads a task's history even where none is shown, so it ends those pages early too.
            assert len(pages) > 1 or (store, history_length) == ("memory", 0)
    assert [len(page.tasks) for page in pages] == [3, 1, 1, 1]
