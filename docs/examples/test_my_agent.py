import trio
from trips import agent

from a2a_actors import Agent, Ask, TaskPushNotificationConfig, TaskState, Turn, open_runtime
from a2a_actors.testing import FakeAgent, WebhookRecorder, converse, run_virtual


def test_a_trip_is_booked_in_two_turns():
    question, answer = converse(agent, "Rome", "Monday")
    assert question.text == "Which day?"
    assert answer.text == "Booked: Rome on Monday"


def test_the_webhook_hears_that_an_unanswered_question_timed_out():
    async def scenario():
        webhooks = WebhookRecorder()
        async with open_runtime(agent, push_sender=webhooks) as runtime:
            await runtime.send("Rome", push=TaskPushNotificationConfig(url="https://example.com/hook"))
            await webhooks.wait_state(TaskState.FAILED)
        return trio.current_time()

    assert run_virtual(scenario) >= 3600


def test_an_agent_that_calls_another():
    weather = FakeAgent(Ask("Which country?"), "Sunny", delay=60)

    async def plan(turn: Turn) -> str:
        question = await turn.resources.send(turn.text)
        return (await turn.resources.send("Italy", task_id=question.id)).text

    planner = Agent(plan, name="Planner", description="Plans a day", lifespan=weather.open)
    assert converse(planner, "Rome")[0].text == "Sunny"
    assert [message.text for message in weather.received] == ["Rome", "Italy"]
