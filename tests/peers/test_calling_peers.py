"""Our client against live servers of the official SDKs."""

import pytest
import trio
from msgspec import structs

import a2a_actors as a2a
from a2a_actors import Part, TaskState
from a2a_actors.client import Dialogue, connect
from tests.client.mocks import behind_cuts, chunk_numbers, hang_up, listening, text_of
from tests.peers.live import live_peer

BINDINGS = {"python-sdk": "jsonrpc", "python-sdk REST": "rest", "js-sdk": "jsonrpc", "python-sdk-0.3": None}


@pytest.fixture(scope="module", params=BINDINGS)
def peer(request):
    """Its URL, and the binding to use."""
    binding = BINDINGS[request.param]
    with live_peer(request.param.split()[0], "--push", *["--rest"] * (binding == "rest")) as url:
        yield url, binding


@pytest.fixture(params=["streaming", "polling"])
async def remote(request, peer):
    url, binding = peer
    async with connect(url) as remote:
        abilities = structs.replace(remote.card.capabilities, streaming=request.param == "streaming")
        card = structs.replace(remote.card, capabilities=abilities)
    async with connect(url, card=card, binding=binding) as remote:
        yield remote


def is_old(remote):
    return remote.interface.protocol_version == "0.3"


async def test_a_streamed_task_of_two_turns(remote):
    async with remote.stream("ask") as first:
        assert [event async for event in first][-1].status.text == "next?"
    async with remote.stream("stream 5 5", task_id=first.task_id) as second:
        assert chunk_numbers("".join([event.text async for event in second])) == list(range(5))
    assert (second.task.id, second.task.state) == (first.task_id, TaskState.COMPLETED)


async def test_answers(remote):
    assert (await remote.send("echo hello")).text == "hello"
    assert chunk_numbers((await remote.send("stream 40")).text) == list(range(40))
    assert chunk_numbers(await text_of(remote.stream("stream 20 5"))) == list(range(20))
    parts = Part(text="mirror"), Part(raw=b"\xff\0", filename="a.bin"), Part(data={"a": ["b"]})
    assert (await remote.send(parts)).parts == parts


async def test_questions(remote):
    dialogue = Dialogue(remote)
    asked = await dialogue.send("ask")
    assert (asked.state, asked.text) == (TaskState.INPUT_REQUIRED, "next?")
    assert (await dialogue.send("ask")).status != asked.status
    done = await dialogue.send("stream 3 20 50")
    assert (done.id, done.state, chunk_numbers(done.text)) == (asked.id, TaskState.COMPLETED, [0, 1, 2])
    assert (await dialogue.send("echo x")).context_id == asked.context_id


async def test_waiting_in_steps(remote):
    task = await remote.send("stream 20 10", wait=False)
    assert chunk_numbers((await remote.wait(task.id)).text) == list(range(20))
    assert (await remote.wait(task.id)).state is TaskState.COMPLETED


async def test_a_cancelled_send_cancels_its_task(remote):
    if is_old(remote):  # which cannot list tasks
        asked = await remote.send("ask")
        assert (await remote.cancel(asked.id)).state is TaskState.CANCELED
        return
    context_id = (await remote.send("echo x")).context_id
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: remote.send("sleep 60000", context_id=context_id))
        while not (working := (await remote.list(context_id=context_id, state=TaskState.WORKING)).tasks):
            await trio.sleep(0.01)
        nursery.cancel_scope.cancel()
    assert (await remote.wait(working[0].id, max_wait=10)).state is TaskState.CANCELED


async def test_errors(remote):
    with pytest.raises(a2a.TaskNotFound):
        await remote.get("none")
    with pytest.raises(a2a.TaskNotFound):
        await remote.wait("none")
    with pytest.raises(a2a.TaskNotCancelable):
        await remote.cancel((await remote.send("echo x")).id)
    if is_old(remote):
        return
    try:
        assert (await remote.send("crash", max_wait=10)).state is TaskState.FAILED
    except a2a.InternalError as error:  # a2a-sdk may fail the call before it has named the task
        assert "secret-detail" not in str(error)


@pytest.mark.parametrize("cuts", [(2000, 100, 4000), (3000, 6000, 9000)])
async def test_a_cut_stream_has_each_chunk_once(peer, cuts):
    async with behind_cuts(peer[0], *cuts, binding=peer[1]) as (remote, sent):
        assert chunk_numbers(await text_of(remote.stream("stream 60 8"))) == list(range(60))
    assert (b"tasks/get" if is_old(remote) else b"subscribe") in sent.lower() and sent.count(
        b"messageId"
    ) == 1


async def test_push_configs(peer):
    async with connect(peer[0], binding=peer[1]) as remote, listening(hang_up) as webhook:
        task = await remote.send("echo x")
        config = a2a.TaskPushNotificationConfig(id="one", url=webhook)
        await remote.create_push_config(task.id, config)
        assert (await remote.get_push_config(task.id, "one")).url == config.url
        await remote.delete_push_config(task.id, "one")
        assert not (await remote.list_push_configs(task.id)).configs
