"""Strands Agents."""

from strands import Agent, tool
from strands.agent.a2a_agent import A2AAgent
from strands.models import Model
from strands.multiagent.a2a import A2AServer, StrandsA2AExecutor

from tests.interop.gaps import NO_CANCEL, Gap
from tests.interop.hosting import asgi_server
from tests.interop.script import FILE, QUESTION, Reply, command_in, tokens

PACKAGES = ("strands-agents", "a2a-sdk")
CONVERTERS = "strands/multiagent/a2a/_converters.py"
NO_IDS = Gap("Its messages name no task and no context", CONVERTERS, "return A2AMessage(")
TEXT_ONLY = Gap("Its executor writes only text")
GAPS = {
    ("client", "question"): NO_IDS,
    ("client", "second"): NO_IDS,
    ("client", "file_out"): Gap("Its result keeps only text", CONVERTERS, 'hasattr(part.root, "text")'),
    ("client", "cancel"): NO_CANCEL,
    ("server", "file_out"): TEXT_ONLY,
    ("executor", "file_out"): TEXT_ONLY,
}
ENDING = "\n"


async def talk(url, *messages, file=False):
    remote, replies = A2AAgent(url), []
    for text in messages:
        document = {"document": {"format": "pdf", "name": "pears", "source": {"bytes": FILE}}}
        result = await remote.invoke_async([{"text": text}, document] if file else text)
        files = [block for block in result.message["content"] if "text" not in block]
        replies.append(
            Reply(str(result).removesuffix(ENDING), result.state["a2a_task_state"] == "failed", files)
        )
    return replies


CLIENTS = (talk,)


@tool(context=True)
def ask_user(tool_context) -> str:
    """Asks the user."""
    return tool_context.interrupt("colour", reason=QUESTION)


class Scripted(Model):
    structured_output = update_config = None

    def get_config(self):
        return {}

    async def stream(self, messages, *_, **__):
        blocks = [block for each in messages if each["role"] == "user" for block in each["content"]]
        blocks = [block["toolResult"]["content"][0] if "toolResult" in block else block for block in blocks]
        said = [block["text"] for block in blocks if "text" in block]
        asks = command_in(said[-1]) == "ask"
        yield {"messageStart": {"role": "assistant"}}
        if asks:
            yield {"contentBlockStart": {"start": {"toolUse": {"name": "ask_user", "toolUseId": "1"}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": "{}"}}}}
        else:
            files = [block["document"]["source"]["bytes"] for block in blocks if "document" in block]
            async for token in tokens(said, files):
                yield {"contentBlockDelta": {"delta": {"text": token}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if asks else "end_turn"}}


def answer(task, text):
    interrupt = task.status.message.parts[1].data["interrupts"][0]
    return {"interruptResponse": {"interruptId": interrupt["interruptId"], "response": text}}


def their_agent(context_id):
    return Agent(Scripted(), description="Follows the script", tools=[ask_user], callback_handler=None)


def server():
    return asgi_server(lambda url: A2AServer(agent_factory=their_agent, http_url=url).to_starlette_app())


def executor():
    return StrandsA2AExecutor(agent_factory=their_agent)
