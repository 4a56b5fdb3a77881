import pytest
import trio

from a2a_actors import AgentConfig, TaskPushNotificationConfig, TaskState, Wait, connect
from a2a_actors.testing import FakeAgent, WebhookRecorder, converse
from tests.support import probe, running


def test_converse_raises_what_the_behaviour_raised():
    with pytest.raises(RuntimeError, match="secret-detail"):
        converse(probe, "crash")


def test_converse_keeps_the_context_and_takes_no_real_time():
    first, second = converse(probe, "sleep 3000000", "echo b")
    assert (first.state, second.text, second.context_id) == (TaskState.COMPLETED, "b", first.context_id)


def test_converse_runs_a_blocking_behaviour_on_the_real_clock():
    assert converse(lambda turn: turn.text * 2, "ab")[0].text == "abab"


async def test_a_fake_agent_records_cancels_and_runs_out_of_replies(autojump_clock):
    fake = FakeAgent("late", delay=10)
    async with fake.open() as remote:
        with trio.move_on_after(1):
            await remote.send("one")
        assert (await remote.send("two")).state is TaskState.FAILED
    assert [message.text for message in fake.cancelled] == ["one"]


async def test_a_fake_agent_on_a_socket():
    async with FakeAgent("pong").serve() as url, connect(AgentConfig("fake", url)) as remote:
        assert (await remote.send("ping")).text == "pong"


async def test_an_error_beside_a_fake_agent_is_not_wrapped():
    with pytest.raises(KeyError):
        async with FakeAgent().serve():
            raise KeyError


async def test_a_recorder_can_fail_first(autojump_clock):
    webhooks = WebhookRecorder(503)
    async with running(push_sender=webhooks) as runtime:
        await runtime.send("quit", push=TaskPushNotificationConfig(url="https://hooks.test"))
        await webhooks.wait_state(TaskState.COMPLETED)
    assert len(webhooks.requests) == len(webhooks.events) + 1


def test_converse_stops_at_a_wait_that_nobody_will_end():
    async def behaviour(turn):
        return Wait(timeout=float(turn.text) if turn.text else None)

    with pytest.raises(RuntimeError, match="no timeout"):
        converse(behaviour, "")
    assert "timed out" in converse(behaviour, "60")[0].text
