"""Microsoft Agent Framework."""

import base64
from functools import partial

from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, TaskState
from agent_framework import Agent, BaseChatClient, ChatResponse, ChatResponseUpdate, Content, Message
from agent_framework_a2a import A2AAgent, A2AAgentSession, A2AExecutor
from starlette.applications import Starlette

from tests.interop.gaps import NO_CANCEL, Gap
from tests.interop.hosting import asgi_server
from tests.interop.script import FILE, MEDIA_TYPE, Reply, command_in, tokens

PACKAGES = ("agent-framework-a2a", "agent-framework-core", "a2a-sdk")
EXECUTOR = "agent_framework_a2a/_a2a_executor.py"
EXECUTOR_GAPS = {
    "question": Gap("Its executor never asks"),
    "file_in": Gap("Its executor reads only text", EXECUTOR, "query = context.get_user_input()"),
    "second": Gap("Its executor makes a new session for each message", EXECUTOR, "_agent.create_session("),
}
GAPS = {
    ("client", "cancel"): NO_CANCEL,
    **{(direction, case): gap for direction in ("server", "executor") for case, gap in EXECUTOR_GAPS.items()},
}
A_FILE = Content.from_data(FILE, MEDIA_TYPE)


async def talk(url, *messages, file=False, stream):
    session, replies = A2AAgentSession(), []
    async with A2AAgent(url=url) as remote:
        for text in messages:
            run = remote.run(
                Message("user", [text, A_FILE] if file else [text]), session=session, stream=stream
            )
            response = await (run.get_final_response() if stream else run)
            contents = [content for message in response.messages for content in message.contents]
            files = [base64.b64decode(each.uri.partition(",")[2]) for each in contents if each.type == "data"]
            replies.append(Reply(response.text, session.task_state == TaskState.TASK_STATE_FAILED, files))
    return replies


CLIENTS = (partial(talk, stream=False), partial(talk, stream=True))


class Scripted(BaseChatClient):
    def _inner_get_response(self, *, messages, stream, options, **_):
        async def updates():
            said = [message.text for message in messages if message.role == "user"]
            if command_in(said[-1]) == "draw":
                yield ChatResponseUpdate(role="assistant", contents=[A_FILE])
                return
            files = [FILE for each in messages[-1].contents if each.uri == A_FILE.uri]
            async for token in tokens(said, files):
                yield ChatResponseUpdate(role="assistant", contents=[Content.from_text(token)])

        return (
            self._build_response_stream(updates())
            if stream
            else ChatResponse.from_update_generator(updates())
        )


def executor():
    return A2AExecutor(Agent(Scripted()))


def app(url):
    """The framework has no server of its own, and its manual uses that of a2a-sdk."""
    card = AgentCard(
        name="Scripted",
        description="Follows the script",
        version="1",
        capabilities=AgentCapabilities(streaming=True),
        supported_interfaces=[AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
    )
    handler = DefaultRequestHandler(executor(), InMemoryTaskStore(), card)
    return Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])


def server():
    return asgi_server(app)
