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
