"""Agno."""

import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from agno.agent import Agent, RemoteAgent
from agno.db.in_memory import InMemoryDb
from agno.media import File, Image
from agno.models.base import Model
from agno.models.response import ModelResponse
from agno.os import AgentOS

from a2a_actors import Part
from tests.interop.gaps import NO_CANCEL, Gap
from tests.interop.hosting import asgi_server
from tests.interop.script import FILE_URL, MEDIA_TYPE, Reply, command_in, tokens

PACKAGES = ("agno", "a2a-sdk")
CLIENT = "agno/client/a2a/client.py"
GAPS = {
    ("client", "failure"): Gap(
        "A failure's reason is given as the answer", "agno/client/a2a/utils.py", "return RunOutput("
    ),
    ("client", "file_out"): Gap("It reads no file part", CLIENT, 'uri=artifact_data.get("uri")'),
    ("client", "cancel"): NO_CANCEL,
    ("server", "question"): Gap("Its server never asks"),
    ("server", "failure"): Gap(
        "The one address on its card says that a failed run has completed",
        "agno/os/interfaces/a2a/utils.py",
        "status=TaskStatus(state=TaskState.completed)",
    ),
}
SETTINGS = {
    ("client", "plain"): 'Every case has a2a_protocol="json-rpc"',
    ("server", "file_in"): "By URL, since it does not decode a file's bytes",
    ("server", "cancel"): "With an endpoint that ends in /v1/tasks:cancel",
}
FILE_PART = Part(url=FILE_URL, media_type=MEDIA_TYPE)


async def talk(url, *messages, file=False, stream):
    remote = RemoteAgent(url, "scripted", protocol="a2a", a2a_protocol="json-rpc")
    options = {"session_id": str(uuid.uuid4()), "files": [File(url=FILE_URL, mime_type=MEDIA_TYPE)] * file}
    replies = []
    for text in messages:
        if stream:
            *_, last = [event async for event in remote.arun(text, stream=True, **options)]
            replies.append(Reply(last.content, last.event == "RunError"))
        else:
            output = await remote.arun(text, **options)
            files = [each.content or each.url for each in output.files or ()]
            replies.append(Reply(output.content, output.status == "ERROR", files))
    return replies


CLIENTS = (partial(talk, stream=False), partial(talk, stream=True))


@dataclass
class Scripted(Model):
    id: str = "scripted"
    invoke = invoke_stream = ainvoke = _parse_provider_response = _parse_provider_response_delta = None

    async def ainvoke_stream(self, messages, **_):
        said = [message for message in messages if message.role == "user"]
        if command_in(said[-1].content) == "draw":
            yield ModelResponse(content="Here.", images=[Image(url=FILE_URL)])
            return
        files = [file.content or file.url for file in said[-1].files or ()]
        async for token in tokens([message.content for message in said], files):
            yield ModelResponse(content=token)


@asynccontextmanager
async def server():
    agent = Agent(
        id="scripted", model=Scripted(), db=InMemoryDb(), add_history_to_context=True, telemetry=False
    )
    async with asgi_server(
        lambda url: AgentOS(agents=[agent], a2a_interface=True, telemetry=False).get_app()
    ) as url:
        yield f"{url}/a2a/agents/scripted/.well-known/agent-card.json"


def cancel_endpoint(card_url):
    return card_url.replace(".well-known/agent-card.json", "v1/tasks:cancel")
