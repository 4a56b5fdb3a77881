"""fasta2a, the server and client that go with pydantic-ai."""

import base64
import uuid
from functools import partial

from fasta2a.client import A2AClient
from fasta2a.pydantic_ai import agent_to_a2a
from pydantic_ai import Agent
from pydantic_ai.models.function import FunctionModel

from tests.interop.gaps import NO_CANCEL, Gap
from tests.interop.hosting import asgi_server
from tests.interop.script import FILE, MEDIA_TYPE, Reply, tokens

PACKAGES = ("fasta2a", "pydantic-ai-slim")
GAPS = {
    ("client", "cancel"): NO_CANCEL,
    ("server", "question"): Gap("Its worker never asks"),
    ("server", "file_out"): Gap("Its worker writes only text and data"),
    ("server", "cancel"): Gap(
        "Its worker ignores a cancel", "fasta2a/pydantic_ai/_bridge.py", "def cancel_task("
    ),
}
A_FILE = {"raw": base64.b64encode(FILE).decode(), "filename": "pears.pdf", "media_type": MEDIA_TYPE}


async def sent(client, message):
    return (await client.send_message(message))["result"]["task"]


async def polled(client, message):
    return (await client.get_task((await sent(client, message))["id"]))["result"]


async def streamed(client, message):
    opening, *updates = [response["result"] async for response in client.stream_message(message)]
    artifacts = [update["artifact_update"]["artifact"] for update in updates if "artifact_update" in update]
    return opening["task"] | {"status": updates[-1]["status_update"]["status"], "artifacts": artifacts}


async def talk(url, *messages, file=False, get_task):
    client, ids, replies = A2AClient(url), {}, []
    for text in messages:
        parts = [{"text": text}, A_FILE] if file else [{"text": text}]
        task = await get_task(
            client, {"role": "user", "parts": parts, "message_id": str(uuid.uuid4()), **ids}
        )
        status = task["status"]
        ids = {"context_id": task["context_id"]}
        if status["state"] == "input-required":
            ids["task_id"] = task["id"]
        parts = [part for each in task.get("artifacts") or [status["message"]] for part in each["parts"]]
        files = [base64.b64decode(part["raw"]) for part in parts if "raw" in part]
        replies.append(
            Reply("".join(part.get("text", "") for part in parts), status["state"] == "failed", files)
        )
    return replies


CLIENTS = tuple(partial(talk, get_task=way) for way in (sent, polled, streamed))


def scripted(messages, info):
    contents = [part.content for each in messages for part in each.parts if part.part_kind == "user-prompt"]
    files = [content[0].data for content in contents if type(content) is list]
    return tokens([content for content in contents if type(content) is str], files)


def server():
    return asgi_server(lambda url: agent_to_a2a(Agent(FunctionModel(stream_function=scripted)), url=url))
