"""The agent that the A2A conformance kit drives: python tests/conformance_agent.py PORT

The kit chooses a behaviour by the start of each message's id. See docs/reference/conformance.md.
"""

import argparse
from contextlib import closing, suppress
from functools import partial

import trio

from a2a_actors import (
    Agent,
    AgentExtension,
    AgentSkill,
    Ask,
    Done,
    Part,
    Reject,
    Reply,
    Turn,
    open_runtime,
    serve,
)
from a2a_actors.webhooks.address_policy import parse_target
from a2a_actors.webhooks.contract import WebhookRefused
from a2a_actors.webhooks.sender import HttpPushSender

REQUIRED_EXTENSION = "urn:a2a:tck:required-extension"
LOOPBACK = ("127.0.0.1", "localhost")
FILE = {"filename": "output.txt", "media_type": "text/plain"}
RESUBSCRIBE_WINDOW = 4

OUTCOMES = {
    "tck-complete-task": Done("Hello from TCK"),
    "tck-input-required": Ask("What next?"),
    "tck-message-response": Reply("Direct message response"),
    "tck-reject-task": Reject("This agent declines the task."),
    "tck-artifact-text": "Generated text content",
    "tck-artifact-data": {"key": "value", "count": 42},
    "tck-artifact-file-url": Part(url="https://files.invalid/output.txt", **FILE),
    "tck-artifact-file": Part(raw=b"Generated file content", **FILE),
}
STREAMS = {
    "tck-stream-001": ["Streamed text"],
    "tck-stream-003": ["Streamed text"],
    "tck-stream-ordering-001": ["Streamed text"],
    "tck-stream-artifact-text": ["Streamed text"],
    "tck-stream-artifact-file": [Part(raw=b"Streamed file", **FILE)],
    "tck-stream-artifact-chunked": ["Streamed ", "in two pieces"],
}


def chosen(table, message_id):
    prefix = max((prefix for prefix in table if message_id.startswith(prefix)), key=len, default=None)
    return table.get(prefix)


async def conform(turn: Turn):
    message_id = turn.message.message_id
    if message_id.startswith("test-resubscribe-message-id"):
        await turn.status()
        await trio.sleep(RESUBSCRIBE_WINDOW)
    elif chunks := chosen(STREAMS, message_id):
        await turn.status()
        async with turn.artifact() as out:
            for chunk in chunks:
                await out.write(chunk)
    return chosen(OUTCOMES, message_id)


def conformance_agent(*, requires_extension=False):
    return Agent(
        conform,
        name="Conformance",
        description="Behaves as the id of each message asks",
        input_modes=["text/plain", "application/json", "application/x-unsupported-tck-type", "*/*"],
        extended_skills=[
            AgentSkill(id="more", name="More", description="On the extended card", tags=("tck",))
        ],
        extensions=[AgentExtension(uri=REQUIRED_EXTENSION, required=True)] if requires_extension else [],
    )


class LoopbackSender:
    """Stores any webhook, as the kit expects, and neither resolves nor calls one beyond this machine."""

    def __init__(self):
        self._sender = HttpPushSender(LOOPBACK)

    async def send(self, request):
        if parse_target(request.url).host not in LOOPBACK:
            raise WebhookRefused("This agent calls webhooks on loopback only.")
        return await self._sender.send(request)

    def close(self):
        self._sender.close()


async def main(port, *, grpc_port, requires_extension, with_0_3):
    with closing(LoopbackSender()) as sender:
        agent = conformance_agent(requires_extension=requires_extension)
        async with open_runtime(agent, push_sender=sender) as runtime, trio.open_nursery() as nursery:
            # The kit's schema forbids the fields that 0.3 adds to the card.
            serving = partial(serve, runtime, port=port, grpc_port=grpc_port, protocol_0_3=with_0_3)
            print(await nursery.start(serving), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("--grpc-port", type=int)
    parser.add_argument("--requires-extension", action="store_true")
    parser.add_argument("--with-0-3", action="store_true")
    with suppress(KeyboardInterrupt):
        trio.run(partial(main, **vars(parser.parse_args())))
