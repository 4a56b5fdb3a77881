"""The clients of the official SDKs, unchanged, over real sockets.

a2a-sdk 0.3 needs a Python of its own, named by A2A_SDK_0_3_PYTHON. @a2a-js/sdk is the one in bench/peers.
Without them those tests are skipped, unless A2A_REQUIRE_PEERS is set.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import grpc
import httpx
import pytest
import trio
from a2a import types
from a2a.client import ClientConfig, ClientFactory
from a2a.utils.errors import TaskNotCancelableError, TaskNotFoundError

from tests.server.drivers import DRIVERS
from tests.server.helpers import (
    HOOK,
    TOKENS,
    WITH_EXTENDED_CARD,
    Inbox,
    bearer,
    chunk_numbers,
    send,
    state,
    text,
)
from tests.server.raw import message as wire_message
from tests.support import ROOT, on_asyncio, served

STOCK = Path(__file__).parent / "stock"
JS_HOME = ROOT / "bench" / "peers"
TRANSPORTS = ["JSONRPC", "HTTP+JSON"]


def guarded():
    return served(
        WITH_EXTENDED_CARD, serve_options={"authenticator": TOKENS, "grpc_port": 0}, push_sender=Inbox()
    )


def require(is_there, remedy):
    if not is_there:
        (pytest.fail if os.environ.get("A2A_REQUIRE_PEERS") else pytest.skip)(remedy)


async def check_conversation(*command, **options):
    with trio.fail_after(120):
        finished = await trio.run_process(command, capture_stdout=True, **options)
    seen = json.loads(finished.stdout)
    assert seen["states"] == ["input-required", "completed", "canceled"]
    assert chunk_numbers(seen["text"]) == [0, 1, 2]
    return seen


def saying(text, task_id=""):
    message = types.Message(
        message_id=text, role=types.Role.ROLE_USER, parts=[types.Part(text=text)], task_id=task_id
    )
    return types.SendMessageRequest(message=message)


async def with_token(_, proceed, details, request):
    metadata = grpc.aio.Metadata(*details.metadata or (), ("authorization", "Bearer a-token"))
    return await proceed(details._replace(metadata=metadata), request)


class UnaryToken(grpc.aio.UnaryUnaryClientInterceptor):
    intercept_unary_unary = with_token


class StreamToken(grpc.aio.UnaryStreamClientInterceptor):
    intercept_unary_stream = with_token


async def use_every_operation(url, transport):
    async with AsyncExitStack() as stack:
        http = httpx.AsyncClient(headers=bearer("a-token"), trust_env=False, timeout=20)
        await stack.enter_async_context(http)

        def channel_to(address):
            interceptors = [UnaryToken(), StreamToken()]
            channel = grpc.aio.insecure_channel(
                address, [("grpc.enable_http_proxy", 0)], interceptors=interceptors
            )
            stack.push_async_callback(channel.close)
            return channel

        settings = {
            "httpx_client": http,
            "grpc_channel_factory": channel_to,
            "supported_protocol_bindings": [transport],
        }
        client = await ClientFactory(ClientConfig(**settings)).create_from_url(url)
        blocking = await ClientFactory(ClientConfig(**settings, streaming=False)).create_from_url(url)

        (sent,) = [event.task async for event in blocking.send_message(saying("echo hi"))]
        assert sent.artifacts[0].parts[0].text == "hi"

        first, *_, last = [event async for event in client.send_message(saying("ask"))]
        task_id = first.task.id
        assert last.status_update.status.state == types.TaskState.TASK_STATE_INPUT_REQUIRED
        config = types.TaskPushNotificationConfig(task_id=task_id, id="a b", url=HOOK)
        assert await client.create_task_push_notification_config(config) == config
        key = {"task_id": task_id, "id": "a b"}
        assert (
            await client.get_task_push_notification_config(types.GetTaskPushNotificationConfigRequest(**key))
            == config
        )
        await client.delete_task_push_notification_config(
            types.DeleteTaskPushNotificationConfigRequest(**key)
        )

        subscription = client.subscribe(types.SubscribeToTaskRequest(id=task_id))
        assert (await anext(subscription)).task.id == task_id
        answered = [event async for event in client.send_message(saying("stream 3", task_id))]
        for events in (answered, [event async for event in subscription]):
            parts = [part.text for event in events for part in event.artifact_update.artifact.parts]
            assert chunk_numbers("".join(parts)) == [0, 1, 2]
            assert events[-1].status_update.status.state == types.TaskState.TASK_STATE_COMPLETED

        page = await client.list_tasks(
            types.ListTasksRequest(status=types.TaskState.TASK_STATE_COMPLETED, include_artifacts=True)
        )
        assert list(page.tasks) == [await client.get_task(types.GetTaskRequest(id=task_id)), sent]

        (parked,) = [event.task async for event in blocking.send_message(saying("ask"))]
        canceled = await client.cancel_task(types.CancelTaskRequest(id=parked.id))
        assert canceled.status.state == types.TaskState.TASK_STATE_CANCELED
        with pytest.raises(TaskNotCancelableError):
            await client.cancel_task(types.CancelTaskRequest(id=task_id))
        with pytest.raises(TaskNotFoundError):
            await anext(client.subscribe(types.SubscribeToTaskRequest(id="nope")))
        assert len((await client.get_extended_agent_card(types.GetExtendedAgentCardRequest())).skills) == 2


@pytest.mark.parametrize("transport", [*TRANSPORTS, "GRPC"])
async def test_a2a_sdk(transport):
    async with guarded() as (_, url):
        await on_asyncio(use_every_operation, url, transport)


async def test_a2a_sdk_0_3():
    python = os.environ.get("A2A_SDK_0_3_PYTHON")
    require(python, "Set A2A_SDK_0_3_PYTHON to the python of a virtualenv with 'a2a-sdk>=0.3,<0.4'.")
    async with guarded() as (_, url):
        await check_conversation(python, STOCK / "sdk_0_3.py", url, "a-token")


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a2a_js_sdk(transport):
    is_there = shutil.which("node") and (JS_HOME / "node_modules" / "@a2a-js").exists()
    require(is_there, "Install Node.js, and run: npm install --prefix bench/peers --no-package-lock")
    async with guarded() as (_, url):
        # From standard input, so that its imports are looked for in the working directory.
        script = (STOCK / "js_sdk.mjs").read_bytes()
        command = ("node", "--input-type=module", "-", url, "a-token", transport)
        assert (await check_conversation(*command, stdin=script, cwd=JS_HOME))["transport"] == transport


async def test_the_conformance_agent_runs_as_a_script():
    command = [sys.executable, ROOT / "tests" / "conformance_agent.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            async with DRIVERS["rest"](process.stdout.readline().strip()) as client:
                asked = await send(client, "x", messageId="tck-input-required-1")
                done = await send(client, "x", messageId="tck-stream-artifact-chunked", taskId=asked["id"])
                assert (state(asked), text(done)) == ("INPUT_REQUIRED", "Streamed in two pieces")
                linked = await send(client, "x", messageId="tck-artifact-file-url-1")
                assert "url" in linked["artifacts"][0]["parts"][0]
                assert "message" in await client.call(
                    "SendMessage", wire_message("x", messageId="tck-message-response")
                )
        finally:
            process.kill()
