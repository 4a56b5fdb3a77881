"""LiteLLM. Its client calls an agent as if it were a model, and its server is a gateway in front of ours."""

import base64
import json
import os
import secrets
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import litellm

from tests.interop.gaps import NO_CANCEL, Gap
from tests.interop.hosting import asgi_server, our_server
from tests.interop.script import FILE, MEDIA_TYPE, Reply, agent

PACKAGES = ("litellm", "a2a-sdk")
CHAT = "litellm/llms/a2a/chat/transformation.py"
GAPS = {
    ("client", "question"): Gap("Its messages name no task and no context", CHAT, "a2a_message: Final = {"),
    ("client", "failure"): Gap("A failure's reason is given as the answer", CHAT, 'finish_reason="stop"'),
    ("client", "file_in"): Gap("It sends only text", CHAT, '"text": full_context'),
    ("client", "file_out"): Gap("It reads only text", "litellm/llms/a2a/common_utils.py", '== "text"'),
    ("client", "cancel"): NO_CANCEL,
}
KEY = f"sk-{secrets.token_hex()}"
HEADERS = {"Authorization": f"Bearer {KEY}"}


async def talk(url, *messages, file=False, stream):
    chat, replies = [], []
    for text in messages:
        data = f"data:{MEDIA_TYPE};base64,{base64.b64encode(FILE).decode()}"
        with_file = [{"type": "text", "text": text}, {"type": "file", "file": {"file_data": data}}]
        chat.append({"role": "user", "content": with_file if file else text})
        response = await litellm.acompletion("a2a/scripted", chat, api_base=url, stream=stream)
        if stream:
            response = litellm.stream_chunk_builder([chunk async for chunk in response])
        choice = response.choices[0]
        chat.append({"role": "assistant", "content": choice.message.content})
        replies.append(Reply(choice.message.content, choice.finish_reason != "stop"))
    return replies


CLIENTS = (partial(talk, stream=False), partial(talk, stream=True))


@asynccontextmanager
async def server():
    async with our_server(agent) as inner_url:
        card = {
            "name": "Scripted",
            "description": "Follows the script",
            "url": inner_url,
            "capabilities": {"streaming": True},
        }
        config = Path("gateway.yaml")
        config.write_text(json.dumps({"agents": [{"agent_name": "scripted", "agent_card_params": card}]}))
        os.environ["CONFIG_FILE_PATH"] = str(config.absolute())
        os.environ["LITELLM_MASTER_KEY"] = KEY
        from litellm.proxy.proxy_server import app

        async with asgi_server(lambda url: app) as url:
            yield f"{url}/a2a/scripted/.well-known/agent-card.json"
