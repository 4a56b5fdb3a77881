import runpy

import pytest

from a2a_actors import TaskState
from tests.support import ROOT, running


def example(name, **options):
    return runpy.run_path(str(ROOT / "docs" / "examples" / f"{name}.py"), **options)


async def chunks_of(runtime, text):
    async with runtime.stream(text) as stream:
        events = [event async for event in stream]
    assert events[-1].status.state is TaskState.COMPLETED
    return events[0].task, [event.text for event in events if event.text]


@pytest.mark.parametrize(
    ("name", "output"), [("asyncio_program", "HELLO\nAGAIN"), ("blocking_program", "0 1 \n0 1 2 ")]
)
def test_the_programs_run(name, output, capsys):
    example(name, run_name="__main__")
    assert capsys.readouterr().out == output


async def test_pydantic_ai_asks_and_answers():
    source = (ROOT / "docs" / "examples" / "pydantic_ai_agent.py").read_text()
    assert source in (ROOT / "docs" / "guides" / "pydantic-ai.md").read_text()
    async with running(example("pydantic_ai_agent")["agent"]) as runtime:
        task = await runtime.send("Refund my order")
        assert task.status.message.text == 'Approve refund({"order": 0})? Answer yes or no.'
        assert (await runtime.send("yes", task_id=task.id)).text == "That is settled."


async def test_langgraph_streams_and_asks():
    async with running(example("langgraph_agent")["agent"]) as runtime:
        async with runtime.stream("A story") as stream:
            events = [event async for event in stream]
        assert [event.text for event in events if event.text] == list("Once upon a time.")
        assert events[-1].status.text == "Publish it?"
        task = await runtime.send("yes", task_id=events[0].task.id)
        assert (task.state, task.text) == (TaskState.COMPLETED, "Once upon a time.\nPublished.")


@pytest.mark.parametrize("name", ["agent", "rewritten"])
async def test_the_executor_and_its_rewrite_agree(name):
    async with running(example("sdk_executor")[name]) as runtime:
        task = await runtime.send("Hi")
        assert (task.state, task.text) == (TaskState.INPUT_REQUIRED, "Who are you?")
        assert (await runtime.send("Ada", task_id=task.id)).text == "Hello, Ada"
