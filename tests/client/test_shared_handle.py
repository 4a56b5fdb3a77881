"""One suite for the embedded runtime and for the client on each of its bindings."""

import json
from contextlib import asynccontextmanager

import msgspec
import pytest
import trio

import a2a_actors as a2a
from a2a_actors import Ask, Part, Reply, TaskState
from a2a_actors.client import AgentConfig, ClientLimits, Dialogue, connect
from a2a_actors.client.transports.registry import TRANSPORTS
from bench.probe import agent as probe
from tests.client.mocks import chunk_numbers, text_of
from tests.support import agent_of, served

QUESTION = a2a.Message(
    message_id="q1",
    role=a2a.Role.AGENT,
    parts=(Part(text="Which?"),),
    metadata={"of": "message"},
    extensions=("urn:x",),
    reference_task_ids=("earlier",),
)


@pytest.fixture(params=["embedded", *TRANSPORTS])
def reach(request):
    @asynccontextmanager
    async def reach(agent=probe, **options):
        async with served(agent, **options) as (runtime, url):
            if request.param == "embedded":
                yield runtime
            else:
                async with connect(url, binding=request.param) as remote:
                    yield remote

    return reach


async def test_send_returns_what_get_returns(reach):
    async with reach() as agent:
        for command in "echo hello", "stream 50", "ask", "quit", "crash", "echo ":
            task = await agent.send(command)
            assert task == await agent.get(task.id)
        assert (await agent.send("echo hello")).text == "hello"
        assert agent.card.name == "Probe"


async def test_parts_come_back_as_sent(reach):
    parts = (
        Part(text="mirror"),
        Part(text="\0\u2028"),
        Part(raw=b"", filename="empty"),
        Part(data=None),
        Part(data={"n": 2**40, "x": 1.5}),
    )
    async with reach() as agent:
        assert (await agent.send(parts)).parts == parts


def annotate_blocking(turn):
    turn.status(metadata={"step": "one", "by": "me"})
    with turn.artifact(metadata={"of": "artifact"}) as out:
        out.write("a")
        out.write("b", metadata={"of": "chunk"})
    return Ask(QUESTION, metadata={"step": "two"})


async def annotate(turn):
    await turn.status(metadata={"step": "one", "by": msgspec.Raw(b'\n"me"')})
    async with turn.artifact(metadata={"of": "artifact"}) as out:
        await out.write("a")
        await out.write("b", metadata={"of": "chunk"})
    return Ask(QUESTION, metadata={"step": "two"})


@pytest.mark.parametrize("behaviour", [annotate, annotate_blocking])
async def test_metadata_arrives_where_it_was_put(reach, behaviour):
    async with reach(behaviour) as agent:
        task = await agent.send("go")
        assert task == await agent.get(task.id)
        async with agent.stream("go") as events:
            updates = [event.status_update or event.artifact_update async for event in events]
    assert task.metadata == {"step": "two", "by": "me"}
    assert task.status.message == msgspec.structs.replace(
        QUESTION, task_id=task.id, context_id=task.context_id
    )
    assert (task.artifacts[0].metadata, task.parts) == ({"of": "artifact"}, (Part(text="ab"),))
    assert [update.metadata for update in updates if update and update.metadata] == [
        {"step": "one", "by": "me"},
        {"of": "chunk"},
        {"step": "two"},
    ]


async def test_a_reply_with_metadata_for_its_task_keeps_the_task(reach):
    async def greet(turn):
        return Reply("hi", metadata={"k": "v"})

    async with reach(greet) as agent:
        assert (await agent.send("hello")).metadata == {"k": "v"}


@pytest.mark.parametrize("option", ["extensions", "accepted_output_modes"])
async def test_one_str_in_place_of_a_list_is_refused(reach, option):
    async with reach() as agent:
        with pytest.raises(a2a.InvalidParams, match=f"{option} takes a list"):
            await agent.send("echo hello", **{option: "text/plain"})


async def test_a_reply_is_a_completed_task(reach):
    async def greet(turn):
        return Reply("hi")

    async with reach(greet) as agent:
        task = await agent.send("hello")
    assert (task.state, task.status.text, task.text) == (TaskState.COMPLETED, "hi", "hi")


async def test_a_stream_opens_with_the_task_and_has_each_chunk(reach):
    async with reach() as agent, agent.stream("stream 300") as stream:
        events = [event async for event in stream]
    assert events[0].task and events[-1].status.state is TaskState.COMPLETED
    assert chunk_numbers("".join(event.text for event in events)) == list(range(300))


async def test_a_question_is_answered_on_its_task(reach):
    async with reach() as agent:
        asked = await agent.send("ask")
        assert (asked.state, asked.text) == (TaskState.INPUT_REQUIRED, "next?")
        assert (await agent.wait(asked.id)).state is TaskState.INPUT_REQUIRED
        again = await agent.send("ask", task_id=asked.id)
        assert [message.text for message in again.history] == ["ask", "next?", "ask", "next?"]
        assert await text_of(agent.stream("echo done", task_id=asked.id)) == "done"


@pytest.mark.parametrize(("length", "texts"), [(0, []), (1, ["next?"]), (5, ["ask", "next?"])])
async def test_history_length(reach, length, texts):
    async with reach() as agent:
        assert [each.text for each in (await agent.send("ask", history_length=length)).history] == texts


async def test_waiting_resumes_after_max_wait(reach):
    go = trio.Event()

    async def slow(turn):
        await go.wait()
        return "late"

    async with reach(slow) as agent:
        with pytest.raises(a2a.StillWorking) as raised:
            await agent.send("x", max_wait=0.2)
        go.set()
        task = await agent.wait(raised.value.task_id)
        assert (task.text, task.context_id) == ("late", raised.value.context_id)
        assert await agent.wait(task.id) == task


@pytest.mark.parametrize("detach", [False, True])
async def test_a_cancelled_send_cancels_its_task(reach, detach):
    scope = trio.CancelScope()

    task_ids = []

    async def endless(turn):
        task_ids.append(turn.task_id)
        scope.cancel()  # perhaps before the caller has heard of the task
        await trio.sleep_forever()

    async with reach(endless) as agent:
        with scope:
            await agent.send("x", detach=detach)
        task = await agent.get(*task_ids)
    assert task.state is (TaskState.WORKING if detach else TaskState.CANCELED)


async def test_a_subscription_spans_turns_and_resumes(reach):
    async with reach() as agent:
        task = await agent.send("ask")
        async with agent.subscribe(task.id) as stream:
            assert (await anext(stream)).task.state is TaskState.INPUT_REQUIRED
            with trio.move_on_after(0.01):
                await anext(stream)  # cancelling this loses nothing
            await agent.send("stream 9", task_id=task.id)
            while not (first := (await anext(stream)).text):
                pass
        rest = await text_of(agent.subscribe(task.id, last_event_id=stream.last_event_id))
        assert chunk_numbers(first + rest) == list(range(9))
        with pytest.raises(a2a.UnsupportedOperation):
            await text_of(agent.subscribe(task.id))


async def test_a_subscription_to_a_parked_task_ends_when_idle(reach):
    async with reach(limits={"subscribe_max_idle": 0.05}) as agent:
        asked = await agent.send("ask")
        async with agent.subscribe(asked.id) as stream:
            assert [event.status.state async for event in stream] == [TaskState.INPUT_REQUIRED]


async def test_a_long_answer_adds_up(reach):
    async with reach() as agent:
        assert chunk_numbers((await agent.send("stream 11000")).text) == list(range(11_000))


async def test_list_and_cancel(reach, request):
    async with reach() as agent:
        running = await agent.send("sleep 60000", wait=False)
        done = await agent.send("echo x")
        assert (await agent.cancel(running.id)).state is TaskState.CANCELED
        if "0.3" in request.node.name:
            with pytest.raises(a2a.UnsupportedOperation, match="has no ListTasks"):
                await agent.list()
            return
        page = await agent.list(page_size=1)
        rest = await agent.list(page_size=1, page_token=page.next_page_token)
        assert {task.id for task in page.tasks + rest.tasks} == {running.id, done.id}
        assert [task.id for task in (await agent.list(state=TaskState.COMPLETED)).tasks] == [done.id]


async def test_errors_are_the_same_classes(reach):
    async with reach(limits={"max_id_length": 40}) as agent:
        done = await agent.send("echo x")
        for kind, call in [
            (a2a.TaskNotFound, lambda: agent.get("none")),
            (a2a.TaskNotFound, lambda: agent.wait("none")),
            (a2a.TaskNotFound, lambda: agent.send("x", task_id="none")),
            (a2a.TaskNotCancelable, lambda: agent.cancel(done.id)),
            (a2a.UnsupportedOperation, lambda: agent.send("x", task_id=done.id)),
            (a2a.UnsupportedOperation, agent.extended_card),
            (a2a.LimitExceeded, lambda: agent.get("x" * 41)),
            (a2a.InvalidParams, lambda: agent.send({"x": float("nan")})),
            (a2a.InvalidParams, lambda: agent.send("\ud800")),
            (a2a.InvalidParams, lambda: agent.get("")),
            (a2a.InvalidParams, lambda: agent.get(done.id, history_length=-1)),
            (a2a.TaskNotFound, lambda: agent.get("a/b?c#d é%")),
            (a2a.TaskNotFound, lambda: agent.cancel("..")),
            (a2a.TaskNotFound, lambda: text_of(agent.subscribe("none"))),
            (a2a.LimitExceeded, lambda: agent.send(json.loads('{"a":' * 150 + "1" + "}" * 150))),
        ]:
            with pytest.raises(a2a.A2AError) as raised:
                await call()
            assert type(raised.value) is kind


@pytest.mark.parametrize("binding", TRANSPORTS)
async def test_sizes_and_headers_are_refused_alike_on_each_binding(binding):
    limits = ClientLimits(max_response_bytes=6000, max_event_bytes=5000)
    async with served(limits={"max_request_size": 20_000}) as (runtime, url):
        large = await runtime.send("echo " + "é" * 4000)
        async with connect(AgentConfig("a", url, limits=limits), binding=binding) as remote:
            for kind, words, call in [
                (a2a.LimitExceeded, "max_response_bytes=6000", lambda: remote.get(large.id)),
                (a2a.LimitExceeded, "max_event_bytes=5000", lambda: remote.send("stream 1 0 0 9000")),
                (a2a.RequestTooLarge, "20000", lambda: remote.send("x" * 30_000)),
                (a2a.InvalidParams, "idempotency-key", lambda: remote.send("x", idempotency_key="a\nb")),
            ]:
                with pytest.raises(a2a.A2AError) as raised:
                    await call()
                assert type(raised.value) is kind and words in f"{raised.value} {raised.value.remote_message}"
            assert (await remote.send("echo on")).text == "on"
        with pytest.raises(trio.ClosedResourceError):
            await remote.get("t")


@pytest.mark.parametrize("binding", TRANSPORTS)
async def test_a_required_extension(binding):
    async def tell(turn):
        return " ".join(turn.extensions)

    agent = agent_of(tell, extensions=[a2a.AgentExtension(uri="urn:x", required=True)])
    async with served(agent) as (_, url), connect(url, binding=binding) as remote:
        assert (await remote.send("x", extensions=["urn:x"])).text == "urn:x"
        with pytest.raises(a2a.ExtensionSupportRequired):
            await remote.send("x")


async def test_push_configs(reach):
    # On a finished task, so nothing is ever sent to it.
    config = a2a.TaskPushNotificationConfig(id="one", url="https://hooks.invalid/")
    async with reach() as agent:
        task = await agent.send("echo x")
        created = await agent.create_push_config(task.id, config)
        assert await agent.get_push_config(task.id, "one") == created
        assert (await agent.list_push_configs(task.id)).configs == (created,)
        await agent.delete_push_config(task.id, "one")
        with pytest.raises(a2a.TaskNotFound):
            await agent.get_push_config(task.id, "one")


async def test_sends_with_one_key_run_once(reach):
    runs, tasks = [], []

    async def count(turn):
        runs.append(turn.text)
        await trio.sleep(0.02)
        return "done"

    async def send():
        tasks.append(await agent.send("pay", idempotency_key="k"))

    async with reach(count) as agent:
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(send)
        await send()
        with pytest.raises(a2a.InvalidParams):
            await agent.send("pay twice", idempotency_key="k")
    assert runs == ["pay"]
    assert {(task.id, task.text) for task in tasks} == {(tasks[0].id, "done")}


async def test_a_dialogue_keeps_the_task_only_while_it_asks(reach):
    async with reach() as agent:
        dialogue = Dialogue(agent)
        asked = await dialogue.send("ask")
        assert await text_of(dialogue.stream("ask")) == ""
        answered = await dialogue.send("echo a")
        later = await dialogue.send("echo b")
        assert answered.id == asked.id != later.id
        assert later.context_id == asked.context_id
        with pytest.raises(a2a.StillWorking):
            await dialogue.send("sleep 60000", max_wait=0.1)
        assert (await dialogue.cancel()).state is TaskState.CANCELED
        assert await dialogue.cancel() is None


async def test_a_dialogue_outlives_a_question_that_ran_out(reach):
    async def hurried(turn):
        return Ask("Now?", timeout=0.01) if turn.text == "ask" else turn.text

    async with reach(hurried) as agent:
        dialogue = Dialogue(agent)
        asked = await dialogue.send("ask")
        while not (await agent.get(asked.id)).state.is_finished:
            await trio.sleep(0.01)
        with pytest.raises(a2a.UnsupportedOperation):
            await dialogue.send("too late")
        assert (await dialogue.send("afresh")).context_id == asked.context_id
