"""What a caller of the agent sees, and what its model is sent."""

import asyncio
import threading
from contextlib import nullcontext

import pydantic
import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryImage,
    CallDeferred,
    DeferredToolRequests,
    DocumentUrl,
    ModelRetry,
    PromptedOutput,
    RunContext,
    UsageLimits,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, ProcessHistory

from a2a_actors import ConfigError, Part, TaskState, agent_from_pydantic_ai
from tests.behaviour.durable.helpers import applied
from tests.integrations.pydantic_ai.helpers import Script, approved_tool, call, serving
from tests.support import eventually


class City(pydantic.BaseModel):
    name: str


async def test_text_is_shown_while_the_model_writes_and_is_sent_once():
    seen = threading.Event()

    async def until_seen():
        await asyncio.to_thread(seen.wait, 30)

    async with serving(Agent(Script(["Hel", until_seen, "lo"]))) as runtime, runtime.stream("Hi") as events:
        chunks = []
        async for event in events:
            if event.text:
                chunks.append((event.text, seen.is_set()))
                seen.set()
    assert chunks == [("Hel", False), ("lo", True)]


@pytest.mark.parametrize(("stream", "sent"), [(True, "Let me see.rudepolitePOLITE"), (False, "POLITE")])
async def test_the_task_ends_with_the_validated_output_alone(stream, sent):
    model = Script(["Let me see.", call("look")], ["rude"], ["polite"])
    agent = Agent(model)
    agent.tool_plain(name="look")(lambda: "seen")

    @agent.output_validator
    def check(text: str) -> str:
        if text == "rude":
            raise ModelRetry("Be polite.")
        return text.upper()

    async with serving(agent, stream=stream) as runtime:
        task = await runtime.send("Hi")
        assert task.text == "POLITE"
        assert await applied(runtime, task.id) == (["POLITE"], sent)


@pytest.mark.parametrize(
    ("output_type", "response", "data"),
    [
        (City, [call("final_result", name="Oslo")], {"name": "Oslo"}),
        (City | str, ["Well. ", call("final_result", name="Oslo")], {"name": "Oslo"}),
        (PromptedOutput(City), ['{"name": "Oslo"}'], {"name": "Oslo"}),
        (list[int], [call("final_result", response=[])], []),
        (bool, [call("final_result", response=False)], False),
    ],
)
async def test_structured_output_is_one_data_part(output_type, response, data):
    async with serving(Agent(Script(response), output_type=output_type)) as runtime:
        (artifact,) = (await runtime.send("Hi")).artifacts
    assert artifact.parts == (Part(data=data),)


async def test_files_and_data_reach_the_model_and_are_remembered():
    model = Script(["ok"])
    url = "https://127.0.0.1/a.pdf?v=1"
    async with serving(Agent(model)) as runtime:
        parts = ["Look", Part(raw=b"\xff\0", filename="a.png"), Part(url=url), Part(data={"é": 1})]
        task = await runtime.send(parts)
        await runtime.send("Again", context_id=task.context_id)
        refused = await runtime.send([Part(url="s3://private/a.pdf")])
    assert (refused.state, len(model.requests)) == (TaskState.REJECTED, 2)
    for request in model.requests:
        text, image, document, data = request[0].parts[0].content
        assert (text, data) == ("Look", '{"é": 1}')
        assert (type(image), image.data, image.media_type) == (BinaryImage, b"\xff\0", "image/png")
        assert (type(document), document.url, document.media_type) == (DocumentUrl, url, "application/pdf")


async def test_an_upload_reaches_the_model_as_bytes_if_it_fits_in_the_memory(tmp_path):
    model, scan = Script(["ok"]), b"\xff" * 1_500_000
    (tmp_path / "scan.pdf").write_bytes(scan)
    async with serving(Agent(model), limits={"max_task_size": 4_000_000}) as runtime:
        upload = await runtime.upload(tmp_path / "scan.pdf")
        assert (await runtime.send([upload])).text == "ok"
        refused = await runtime.send([upload, upload])
    assert refused.state is TaskState.REJECTED
    assert "max_task_size" in refused.status.message.text
    (((file,),),) = map(prompts, model.requests)
    assert (file.data, file.media_type) == (scan, "application/pdf")


def prompts(messages):
    return [part.content for each in messages for part in each.parts if part.part_kind == "user-prompt"]


async def test_a_context_remembers_each_message_once_and_its_instructions_once():
    model, sizes = Script(["ok"]), []
    agent = Agent(model, instructions="Be brief. " * 1000)
    async with serving(
        agent, deps=lambda turn: sizes.append(len(turn.memory.get("messages", "")))
    ) as runtime:
        for n in range(10):
            await runtime.send(str(n), context_id="one")
        assert prompts(model.requests[-1]) == list("0123456789")
        await runtime.send("new", context_id="other")
        assert prompts(model.requests[-1]) == ["new"]
    assert all(model.instructions)
    assert sizes[9] - sizes[8] < 1.1 * (sizes[2] - sizes[1]) < 3000


async def test_a_history_processor_bounds_the_memory():
    sizes = []
    agent = Agent(Script(["ok"]), capabilities=[ProcessHistory(lambda messages: messages[-3:])])
    async with serving(
        agent, deps=lambda turn: sizes.append(len(turn.memory.get("messages", "")))
    ) as runtime:
        for _ in range(8):
            await runtime.send("Hi", context_id="one")
    assert sizes[7] < 1.1 * sizes[3]


async def test_a_task_that_finishes_during_an_approval_is_not_forgotten():
    model = Script([call("pay")], ["ok"])
    async with serving(Agent(model, tools=[approved_tool([])])) as runtime:
        first, second = [await runtime.send(text, context_id="one") for text in ("first", "second")]
        for task in (second, first):
            assert (await runtime.send("yes", task_id=task.id)).text == "ok"
        await runtime.send("third", context_id="one")
    assert prompts(model.requests[-1]) == ["second", "first", "third"]


@pytest.mark.parametrize("output_type", [str, [str, DeferredToolRequests]])
async def test_each_call_is_approved_or_denied_by_itself(output_type):
    ledger, model = [], Script([call("pay", amount=5), call("pay", amount=900)], ["ok"])
    async with serving(Agent(model, tools=[approved_tool(ledger)], output_type=output_type)) as runtime:
        task = await runtime.send("Pay")
        assert task.state is TaskState.INPUT_REQUIRED
        assert task.status.message.data == {"kind": "approval", "tool": "pay", "arguments": {"amount": 5}}
        task = await runtime.send("Yes!", task_id=task.id)
        assert task.status.message.text == 'Approve pay({"amount": 900})? Answer yes or no.'
        assert (await runtime.send("yes, if it is 9", task_id=task.id)).text == "ok"
    assert ledger == ["pay 5"]
    assert model.last_heard == ["paid", 'The user did not approve this call, and answered: "yes, if it is 9"']


async def test_calls_that_share_an_id_and_so_would_share_a_yes_are_refused():
    ledger, model = [], Script([call("pay", "same", amount=900), call("pay", "same", amount=5)], ["ok"])
    async with serving(Agent(model, tools=[approved_tool(ledger)])) as runtime:
        task = await runtime.send("Pay")
    assert (task.state, ledger) == (TaskState.FAILED, [])


async def test_a_tool_may_decide_that_it_needs_approval_or_an_outside_result():
    model = Script([call("delete")], [call("locate")], ["ok"])
    agent = Agent(model)

    @agent.tool
    def delete(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired(metadata={"reason": "protected"})
        return "deleted"

    @agent.tool_plain
    def locate() -> str:
        raise CallDeferred

    async with serving(agent) as runtime:
        task = await runtime.send("Go")
        assert task.status.message.data["metadata"] == {"reason": "protected"}
        task = await runtime.send({"approved": True}, task_id=task.id)
        assert (task.status.message.text, model.last_heard) == (
            "What is the result of locate({})?",
            ["deleted"],
        )
        assert (await runtime.send({"city": "Oslo"}, task_id=task.id)).text == "ok"
    assert model.last_heard == [{"city": "Oslo"}]


async def test_the_agents_own_handler_decides_first():
    ledger = []
    deny = HandleDeferredToolCalls(lambda _, requests: requests.build_results(approvals={"c": False}))
    agent = Agent(Script([call("pay", "c")], ["ok"]), tools=[approved_tool(ledger)], capabilities=[deny])
    async with serving(agent) as runtime:
        assert ((await runtime.send("Pay")).text, ledger) == ("ok", [])


async def text_of(turn):
    return turn.text


@pytest.mark.parametrize(
    ("options", "deps"),
    [
        ({}, None),
        ({"lifespan": lambda: nullcontext("pool")}, "pool"),
        (
            {"lifespan": lambda: nullcontext("pool"), "deps": lambda turn: turn.resources + turn.text},
            "poolHi",
        ),
        ({"deps": text_of}, "Hi"),
    ],
)
async def test_deps(options, deps):
    model = Script([call("read")], ["ok"])
    agent = Agent(model)
    agent.tool(name="read")(lambda ctx: ctx.deps)
    async with serving(agent, **options) as runtime:
        await runtime.send("Hi")
    assert model.last_heard == [deps]


async def test_cancelling_stops_a_tool():
    model, ledger = Script([call("work")], ["ok"]), []
    agent = Agent(model)

    @agent.tool_plain
    async def work() -> None:
        try:
            ledger.append("began")
            await asyncio.Event().wait()
        finally:
            ledger.append("stopped")

    async with serving(agent) as runtime:
        task = await runtime.send("Go", wait=False)
        await eventually(lambda: ledger)
        assert (await runtime.cancel(task.id)).state is TaskState.CANCELED
        await eventually(lambda: not runtime.statistics().turns)
    assert (ledger, len(model.requests)) == (["began", "stopped"], 1)


async def test_the_caller_reads_of_a_usage_limit_but_not_of_other_errors():
    async with serving(Agent(Script(["ok"])), usage_limits=UsageLimits(request_limit=0)) as runtime:
        task = await runtime.send("Hi")
    assert task.state is TaskState.FAILED
    assert "request_limit of 0" in task.status.message.text
    async with serving(Agent(Script([ValueError("a secret")]))) as runtime:
        task = await runtime.send("Hi")
    assert task.state is TaskState.FAILED
    assert "secret" not in repr(task)


def test_the_card_is_the_agents_own_unless_options_say_otherwise():
    named = Agent(Script(), name="Trips", description="Books trips")
    card = agent_from_pydantic_ai(named).card
    assert (card.name, card.description) == ("Trips", "Books trips")
    assert agent_from_pydantic_ai(named, name="Other").card.name == "Other"
    assert agent_from_pydantic_ai(Agent(Script())).card.name == "Assistant"


@pytest.mark.parametrize(
    ("agent", "options", "complaint"),
    [
        (Agent, {}, "an instance"),
        (Agent(Script()), {"deps": 5}, "deps=lambda"),
        (Agent(Script()), {"loop": "trio"}, "sets loop itself"),
    ],
)
def test_misuse_is_refused_at_once(agent, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        agent_from_pydantic_ai(agent, **options)
