"""One executor on our server and on the SDK's own, in each line of a2a-sdk. Most tests run on all four."""

import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import trio

from a2a_actors import Part, Role, TaskState, connect
from a2a_actors.protocol.ids import new_id
from a2a_actors.protocol.requests import CancelTaskRequest, Operation
from a2a_actors.runtime.handle import outgoing
from tests.peers.live import live_server, python_of_sdk_0_3

HABITS = str(Path(__file__).with_name("habits.py"))


class Server(NamedTuple):
    url: str
    is_old: bool
    is_ours: bool


@pytest.fixture(scope="module", params=["ours-0.3", "theirs-0.3", "ours-1", "theirs-1"])
def server(request):
    is_old, is_ours = request.param.endswith("0.3"), request.param.startswith("ours")
    python = python_of_sdk_0_3() if is_old else sys.executable
    arguments = ["-m", "a2a_actors", "serve", HABITS, "--store", "memory"] if is_ours else [HABITS]
    with live_server([python, *arguments]) as url:
        yield Server(url, is_old, is_ours)


@pytest.fixture
async def remote(server):
    with trio.fail_after(20):
        async with connect(server.url) as remote:
            yield remote


async def send(remote, content, **options):
    """One blocking SendMessage, with none of the client's following or mending."""
    request = outgoing(content, options, return_immediately=False).request
    response = await remote._call(Operation.SEND, request)
    return response.task or response.message


async def until(remote, task_id, state):
    while (task := await remote.get(task_id)).state is not state:
        await trio.sleep(0.02)
    return task


def said(task):
    """The SDK moves a status message to the history only when it is replaced, and we put it there at once."""
    messages = {each.message_id: each for each in (*task.history, task.status.message) if each}
    return [each.text for each in messages.values() if each.role is Role.AGENT]


async def test_two_turns(remote, server):
    first = await send(remote, "chunks")
    assert (first.state, first.status.text) == (TaskState.INPUT_REQUIRED, "More?")
    ids = {"task_id": first.id, "context_id": first.context_id}
    second = await send(remote, "more", **ids, history_length=1, metadata={"m": "n"})
    [story] = second.artifacts
    assert (second.state, second.status.text, len(second.history)) == (TaskState.COMPLETED, "Done", 1)
    text = "".join(part.text for part in story.parts)  # the SDK keeps each chunk as a part
    assert (text, story.metadata) == (f"abc ('Story', {server.is_old}, 1) {{'m': 'n'}}", {"k": "v"})


async def test_any_part_is_taken_under_a_card_of_plain_text(remote):
    parts = (
        Part(text="mirror"),
        Part(data={"a": [1.5, None], "b": None}, metadata={"k": "v"}),
        Part(raw=b"\xff", filename="a", media_type="image/png"),
        Part(url="https://files.example/a"),
    )
    assert remote.card.default_input_modes == ("text/plain",)
    assert (await send(remote, parts)).artifacts[0].parts == parts


async def test_a_bare_message_names_no_task(remote):
    message = await send(remote, f"tell {new_id()}")
    assert (message.text, message.task_id) == ("told", "")


async def test_an_answer_in_working_statuses_is_kept(remote, server):
    history = ["ha", "ha", "!", *["haha!"] * server.is_ours]
    task = await send(remote, "statuses complete")
    assert (task.state, said(task)) == (TaskState.COMPLETED, history)
    assert (await remote.get(task.id)).text == "haha!"
    if server.is_ours or not server.is_old:  # 0.3 never answers this one
        task = await send(remote, "statuses")
        assert (task.status.text, said(task)) == (history[-1], history)
        assert len(task.history) == len({message.message_id for message in task.history})
        assert task.state is (TaskState.COMPLETED if server.is_ours else TaskState.WORKING)


async def test_work_goes_on_after_complete(remote):
    name = new_id()
    task = await remote.send(f"linger {name}", wait=False)
    await until(remote, task.id, TaskState.COMPLETED)
    await send(remote, f"tell {name}")
    assert (await send(remote, f"hear {name}-after")).text == "cleaned up"


async def test_authorization_out_of_band_needs_no_message(remote):
    name = new_id()
    task = await send(remote, f"login {name}")
    assert (task.state, task.status.text) == (TaskState.AUTH_REQUIRED, "Log in")
    await send(remote, f"tell {name}")
    assert (await until(remote, task.id, TaskState.COMPLETED)).artifacts[0].text == "the secret"


async def test_a_cancel_reaches_an_executor_that_waits_for_authorization(remote):
    name = new_id()
    task = await send(remote, f"login {name}")
    assert (await remote.cancel(task.id)).state is TaskState.CANCELED
    assert (await send(remote, f"hear {name}-after")).text == "cancelled"
    assert (await send(remote, f"hear cancel-{task.id}")).text == "{}"


async def test_cancel_gets_the_metadata_and_only_the_sdk_waits_for_what_it_writes(remote, server):
    task = await remote.send("sleep", wait=False)
    await until(remote, task.id, TaskState.WORKING)
    task = await remote._call(Operation.CANCEL, CancelTaskRequest(id=task.id, metadata={"why": "late"}))
    assert (await send(remote, f"hear cancel-{task.id}")).text == (
        "{}" if server.is_old else "{'why': 'late'}"
    )
    assert task.state is TaskState.CANCELED
    assert [artifact.text for artifact in task.artifacts] == ([] if server.is_ours else ["farewell"])


@pytest.mark.parametrize("server", ["ours-0.3"], indirect=True)
async def test_a_whole_task_replaces_the_task_in_0_3_and_repeats_nothing(remote):
    async with remote.stream("whole") as events:
        chunks = [event.artifact_update.artifact async for event in events if event.artifact_update]
    assert [(chunk.artifact_id, chunk.text) for chunk in chunks] == [
        ("one", "a"),
        ("one", "b"),
        ("two", "ab"),
    ]
    assert events.task.state is TaskState.COMPLETED


@pytest.mark.parametrize("server", ["ours-0.3"], indirect=True)
async def test_the_caller_reads_a_server_error_of_0_3_unless_it_is_internal(remote):
    for kind, reason in ("InvalidParamsError", "Name a city"), ("InternalError", "The agent failed."):
        task = await send(remote, f"error {kind}")
        assert task.state is TaskState.FAILED and task.status.text.startswith(reason)
