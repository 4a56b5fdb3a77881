"""The agents of docs/guides/example-agents.md, and the program of docs/guides/client.md."""

import json
import runpy
import sys
from contextlib import AsyncExitStack

import pytest
import trio

from a2a_actors import TaskState
from a2a_actors.client import Dialogue, connect
from tests.client.mocks import listening, read_request
from tests.support import ROOT, eventually, served, server_process

EXAMPLES = ROOT / "docs" / "examples"


def model_events(words):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {
        "id": "m",
        "type": "message",
        "role": "assistant",
        "model": "mock",
        "content": [],
        "usage": usage,
    }
    yield "message_start", {"message": message}
    yield "content_block_start", {"index": 0, "content_block": {"type": "text", "text": ""}}
    for word in words:
        yield "content_block_delta", {"index": 0, "delta": {"type": "text_delta", "text": word}}
    yield "content_block_stop", {"index": 0}
    yield "message_delta", {"delta": {"stop_reason": "end_turn"}, "usage": usage}
    yield "message_stop", {}


async def test_the_chat_agent_streams_and_remembers(monkeypatch):
    asked = []

    async def model(stream):
        request = await read_request(stream)
        asked.append(request.body)
        await request.head(content_type="text/event-stream")
        for kind, fields in model_events(["Hel", "lo"]):
            await request.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

    async with listening(model) as api:
        settings = {
            "ANTHROPIC_BASE_URL": api,
            "ANTHROPIC_API_KEY": "test",
            "CHAT_MODEL": "mock",
            "no_proxy": "*",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        agent = runpy.run_path(EXAMPLES / "chat_agent.py")["agent"]
        async with served(agent) as (_, url), connect(url) as remote:
            dialogue = Dialogue(remote)
            await dialogue.send("/remember I am Ada")
            async with dialogue.stream("Hi") as events:
                assert [event.text async for event in events if event.text] == ["Hel", "lo"]
            await dialogue.send("Again")
            await remote.send("A stranger")
    assert [each["content"] for each in asked[1]["messages"]][-3:] == ["Hi", "Hello", "Again"]
    assert ["Ada" in each["system"] for each in asked] == [True, True, False]
    assert len(asked[2]["messages"]) == 1


async def test_an_approval_survives_a_kill(tmp_path):
    def start():
        return server_process(
            "--store", "sqlite:///refunds.db", cwd=tmp_path, target=EXAMPLES / "approval.py"
        )

    with start() as (_, url):
        async with connect(url) as remote:
            first, second = [await remote.send({"order": "A-17", "cents": 4200}) for _ in range(2)]
    with start() as (_, url):
        async with connect(url) as remote:
            assert (await remote.send("maybe", task_id=first.id)).text == first.text
            assert (await remote.send("Yes", task_id=first.id)).text == "Refunded 42.00 for order A-17."
            assert (await remote.send("no", task_id=second.id)).state is TaskState.REJECTED


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_the_orchestrator_fans_out_and_cancels(is_cancelled, tmp_path, monkeypatch):
    begun = []

    async def member(turn):
        begun.append(position := len(begun))
        await eventually(lambda: len(begun) == 3)  # so they do run at once
        if is_cancelled:
            await trio.sleep_forever()
        return "ship it" if position else 1 / 0

    async with AsyncExitStack() as stack:
        panel, members = (EXAMPLES / "panel.toml").read_text(), []
        for port in 8001, 8002, 8003:
            runtime, url = await stack.enter_async_context(served(member))
            panel = panel.replace(f'"http://127.0.0.1:{port}"', f'"{url}"')
            members.append(runtime)
        (tmp_path / "panel.toml").write_text(panel)
        monkeypatch.setenv("PANEL", str(tmp_path / "panel.toml"))
        _, url = await stack.enter_async_context(
            served(runpy.run_path(EXAMPLES / "orchestrator.py")["agent"])
        )
        remote = await stack.enter_async_context(connect(url))
        if not is_cancelled:
            task = await remote.send("Friday?")
            assert (task.status.text, task.text.count("ship it")) == ("2 of 3 answered.", 2)
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(remote.send, "Friday?")
            await eventually(lambda: len(begun) == 3)
            nursery.cancel_scope.cancel()
        for runtime in members:
            (task,) = (await runtime.list()).tasks
            assert (await runtime.wait(task.id, max_wait=20)).state is TaskState.CANCELED


async def test_calling():
    async with served() as (_, url):
        command = [sys.executable, EXAMPLES / "calling.py", url, "echo one", "ask", "echo two"]
        assert (await trio.run_process(command, capture_stdout=True)).stdout == b"completed one\ntwo"
