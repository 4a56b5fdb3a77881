"""Breaks of every kind: text arrives once, a message runs once, and no break passes for success."""

import pytest
import trio
import trio.testing

import a2a_actors as a2a
from a2a_actors import TaskState
from a2a_actors.client import ConnectionFailed, TimedOut
from tests.client.mocks import (
    calling_mock,
    chunk,
    error,
    events,
    frame,
    hang_up,
    reply,
    result,
    said,
    silence,
    snapshot,
    status,
    task,
    text_of,
)

FINISHED = error(-32004)
BEGUN = events(snapshot("working"), chunk("one ", append=False))


def methods(calls):
    return [call.method for call in calls]


@pytest.mark.parametrize(
    "script",
    [
        pytest.param([FINISHED, result(task("completed", "one two three"))], id="finished meanwhile"),
        pytest.param([error(-32001), result(task("completed", "on", "e two", " three"))], id="other parts"),
        pytest.param(
            [
                events(snapshot("working", "one ", "two "), chunk("three"), status("completed")),
                result(task("completed", "one two three")),
            ],
            id="by snapshot",
        ),
        pytest.param(
            [
                events(snapshot("working", "o"), chunk("two "), status("completed")),
                result(task("completed", "one two three")),
            ],
            id="a lagging snapshot, and a stream that left something out",
        ),
        pytest.param(
            [events(chunk("three"), status("completed")), result(task("completed", "one two three"))],
            id="a subscription with no snapshot",
        ),
        pytest.param([events(), result(task("completed", "one two three"))], id="empty streams"),
        pytest.param(
            [hang_up, reply(b"", 502), events(snapshot("completed", "one two three"))], id="out of reach"
        ),
    ],
)
async def test_a_peer_without_ids_is_resumed_by_snapshot(virtual_network, script):
    async with calling_mock(BEGUN, *script) as (remote, calls):
        assert await text_of(remote.stream("x")) == "one two three"
    assert methods(calls).count("SendStreamingMessage") == 1
    assert not any("last-event-id" in call.headers for call in calls)


async def test_a_peer_that_replays_after_a_current_snapshot_repeats_nothing(virtual_network):
    async with calling_mock(
        events(snapshot("working"), chunk("one "), first_id=1),
        events(snapshot("working", "one two "), chunk("two "), first_id=9),
        events(snapshot("working", "one two "), chunk("three"), status("completed"), first_id=3),
        result(task("completed", "one two three")),
    ) as (remote, calls):
        assert await text_of(remote.stream("x")) == "one two three"
    assert [call.headers.get("last-event-id") for call in calls[:3]] == [None, "2", None]


async def test_output_replaced_during_a_break_is_replaced(virtual_network):
    async with calling_mock(BEGUN, FINISHED, result(task("completed", "other"))) as (remote, _):
        assert (await remote.send("x")).text == "other"


async def test_a_task_that_stays_out_of_reach_is_an_error_with_its_id(virtual_network):
    async with calling_mock(BEGUN, hang_up) as (remote, _):
        opening = remote.stream("x")
        async with opening as stream:
            assert [(await anext(stream)).text for _ in range(2)] == ["", "one "]
            for _ in range(2):
                with pytest.raises(ConnectionFailed, match=r"reconnect_timeout=30") as raised:
                    await anext(stream)
    assert raised.value.metadata["taskId"] == "t" and 30 <= trio.current_time() < 33


async def test_streams_that_keep_ending_early_are_never_a_success(virtual_network):
    async with calling_mock(BEGUN, events(snapshot("working", "one "))) as (remote, _):
        with pytest.raises(a2a.StillWorking):
            await remote.send("x")
    assert trio.current_time() == 300


async def test_a_stream_that_falls_silent_gives_way_to_polls(virtual_network):
    async def stall(request):
        await BEGUN(request)
        await trio.sleep_forever()

    async with calling_mock(stall, silence, result(task("completed", "one two"))) as (
        remote,
        _,
    ):
        assert (await remote.send("x", max_wait=125)).text == "one two"


async def test_working_time_is_not_request_time(virtual_network):
    async def slow(request):
        await BEGUN(request)
        for _ in range(5):
            await trio.sleep(59)
            await request.write(b": still here\n\n")
        await request.write(frame(status("completed")))

    async with calling_mock(slow) as (remote, calls):
        assert (await remote.send("x")).state is TaskState.COMPLETED
    assert len(calls) == 1


async def test_an_agent_that_does_not_stream_is_polled(virtual_network):
    script = result(snapshot("submitted")), result(task("working", "a")), result(task("completed", "ab"))
    async with calling_mock(*script, streaming=False) as (remote, calls):
        assert await text_of(remote.stream("x")) == "ab"
    assert methods(calls) == ["SendMessage", "GetTask", "GetTask"]
    assert calls[0].params["configuration"]["returnImmediately"]


@pytest.mark.parametrize("interval", [2, 7])
async def test_poll_interval(virtual_network, interval):
    script = result(snapshot("working")), result(task("working"))
    async with calling_mock(*script, streaming=False, limits={"poll_interval": interval}) as (remote, calls):
        with pytest.raises(a2a.StillWorking):
            await remote.send("x", max_wait=40)
    assert 0.75 * interval <= calls[-1].at - calls[-2].at <= interval


@pytest.mark.parametrize("streaming", [False, True])
async def test_the_question_being_answered_is_not_taken_for_the_next(virtual_network, streaming):
    old, new = task("input_required", message=said("old?")), task("input_required", message=said("new?"))
    answer = events if streaming else result
    later = (events({"task": old}), events({"task": new})) if streaming else (result(old), result(new))
    async with calling_mock(result(old), answer({"task": old}), *later, streaming=streaming) as (remote, _):
        assert (await remote.send("yes", task_id="t")).text == "new?"


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_bare_message_is_a_completed_task(virtual_network, streaming):
    answer = (events if streaming else result)({"message": said("hi") | {"contextId": "c"}})
    async with calling_mock(answer, streaming=streaming) as (remote, _):
        done = await remote.send("x")
        assert (done.state, done.text, done.context_id) == (TaskState.COMPLETED, "hi", "c")
        assert await text_of(remote.stream("x")) == "hi"


async def test_a_stream_that_leaves_out_the_task_still_opens_with_one(virtual_network):
    async with (
        calling_mock(events(chunk("a"), status("completed"))) as (remote, _),
        remote.stream("x") as stream,
    ):
        assert (await anext(stream)).task.id == "t"
        assert (await anext(stream)).text == "a"


@pytest.mark.parametrize("failure", [hang_up, events(), reply(b"", 503), reply(b"", 504)])
@pytest.mark.parametrize("keys", [False, True])
async def test_a_send_is_repeated_only_with_a_key(virtual_network, failure, keys):
    async with calling_mock(failure, events(snapshot("completed", "ok")), keys=keys) as (remote, calls):
        if keys:
            assert (await remote.send("x")).text == "ok"
            assert calls[0].headers["idempotency-key"] == calls[1].headers["idempotency-key"]
        else:
            with pytest.raises((ConnectionFailed, a2a.Unavailable)):
                await remote.send("x")
            with pytest.raises(a2a.UnsupportedOperation):
                await remote.send("x", idempotency_key="k")
            assert len(calls) == 1


async def test_a_send_that_was_accepted_is_not_repeated(virtual_network):
    accepted = error(-32603, code=503, reason="UNAVAILABLE", metadata={"taskId": "t"})
    async with calling_mock(accepted, FINISHED, result(task("completed", "ok"))) as (remote, calls):
        assert await text_of(remote.stream("x")) == "ok"
    assert methods(calls) == ["SendStreamingMessage", "SubscribeToTask", "GetTask"]


async def test_retry_after_is_obeyed_unless_it_is_too_long(virtual_network):
    script = reply(b"", 429, retry_after=20), events(snapshot("completed")), reply(b"", 503, retry_after=3600)
    async with calling_mock(*script) as (remote, calls):
        await remote.send("x")
        assert calls[1].at - calls[0].at >= 20
        with pytest.raises(a2a.Unavailable) as raised:
            await remote.get("t")
    assert (raised.value.retry_after, len(calls)) == (3600, 3)


@pytest.mark.parametrize("retries", [0, 2])
async def test_max_retries(virtual_network, retries):
    async with calling_mock(hang_up, limits={"max_retries": retries}) as (remote, calls):
        with pytest.raises(ConnectionFailed):
            await remote.get("t")
    assert len(calls) == retries + 1


async def test_a_send_cancelled_before_its_task_is_named_still_cancels_it(virtual_network):
    scope = trio.CancelScope()

    async def late(request):
        scope.cancel()
        await trio.sleep(1.9)
        await BEGUN(request)

    async with calling_mock(late, result(task("canceled"))) as (remote, calls):
        with scope:
            await remote.send("x")
    assert (calls[1].method, calls[1].params) == ("CancelTask", {"id": "t"})


async def test_a_send_cancelled_between_retries_finds_its_task_by_its_key(virtual_network):
    async with calling_mock(hang_up, BEGUN, result(task("canceled")), keys=True) as (remote, calls):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(remote.send, "x")
            await trio.testing.wait_all_tasks_blocked()
            nursery.cancel_scope.cancel()
        assert methods(calls)[-1] == "CancelTask"


async def test_max_wait_with_no_task_is_not_still_working(virtual_network):
    async with calling_mock(silence) as (remote, _):
        with pytest.raises(TimedOut, match="max_wait"):
            await remote.send("x", max_wait=5)
