"""Google's Agent Development Kit."""

from functools import partial

from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import LlmAgent
from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool
from google.genai import types

from a2a_actors import Part
from tests.interop.gaps import NO_CANCEL
from tests.interop.hosting import asgi_server
from tests.interop.script import FILE, MEDIA_TYPE, QUESTION, Reply, command_in, tokens

PACKAGES = ("google-adk", "a2a-sdk")
GAPS = {("client", "cancel"): NO_CANCEL}
A_FILE = types.Part.from_bytes(data=FILE, mime_type=MEDIA_TYPE)


async def talk(url, *messages, file=False, **options):
    remote = RemoteA2aAgent("remote", f"{url}/.well-known/agent-card.json", **options)
    runner = InMemoryRunner(remote)
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="u")
    replies, call = [], None
    for text in messages:
        part = types.Part(text=text)
        if call:  # ADK shows a question as a call of a function.
            response = types.FunctionResponse(id=call.id, name=call.name, response={"result": text})
            part = types.Part(function_response=response)
        content = types.UserContent([part, A_FILE] if file else [part])
        reply, call = Reply(""), None
        async for event in runner.run_async(user_id="u", session_id=session.id, new_message=content):
            reply.has_failed |= bool(event.error_message)
            # The session, and so every other agent, gets no partial event.
            for each in event.content.parts if event.content and not event.partial else ():
                if each.function_call:
                    call = each.function_call
                    reply.text += call.args["input_required"]
                elif each.inline_data:
                    reply.files.append(each.inline_data.data)
                elif each.text and not each.thought:
                    reply.text += each.text
        replies.append(reply)
    await remote.cleanup()
    return replies


CLIENTS = (talk, partial(talk, use_legacy=False))


def ask_user(question: str):
    """Asks the user."""


class Model(BaseLlm):
    model: str = "scripted"

    async def generate_content_async(self, llm_request, stream=False):
        def response(part, **fields):
            return LlmResponse(content=types.ModelContent([part]), **fields)

        parts = [part for each in llm_request.contents if each.role == "user" for part in each.parts]
        said = [
            part.text or part.function_response.response["result"]
            for part in parts
            if part.text or part.function_response
        ]
        if command_in(said[-1]) == "ask":
            yield response(types.Part.from_function_call(name="ask_user", args={"question": QUESTION}))
        elif command_in(said[-1]) == "draw":
            yield response(A_FILE)
        else:
            text = ""
            async for token in tokens(said, [part.inline_data.data for part in parts if part.inline_data]):
                text += token
                yield response(types.Part(text=token), partial=True)
            yield response(types.Part(text=text))


def answer(task, text):
    call = task.status.message.parts[0].data
    response = {"id": call["id"], "name": call["name"], "response": {"result": text}}
    return Part(data=response, metadata={"adk_type": "function_response"})


def their_agent():
    return LlmAgent(name="scripted", model=Model(), tools=[LongRunningFunctionTool(ask_user)])


def server():
    return asgi_server(lambda url: to_a2a(their_agent(), host="127.0.0.1", port=int(url.rpartition(":")[2])))


def executor():
    return A2aAgentExecutor(runner=InMemoryRunner(their_agent()))
