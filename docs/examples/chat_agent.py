"""A chat agent on Anthropic's SDK. It streams its answers, and remembers each conversation.

pip install anthropic
export ANTHROPIC_API_KEY=... CHAT_MODEL=...
a2a-actors serve docs/examples/chat_agent.py --store sqlite:///chat.db
a2a-actors chat localhost:8000
"""

import os
from dataclasses import dataclass, field

from anthropic import AsyncAnthropic

from a2a_actors import Agent, Turn

MODEL = os.environ["CHAT_MODEL"]


@dataclass
class Memory:
    notes: list[str] = field(default_factory=list)


async def chat(turn: Turn[None, Memory, AsyncAnthropic]) -> str | None:
    # The model sees only the latest messages. Notes last as long as the conversation.
    if turn.text.startswith("/remember "):
        turn.memory.notes.append(turn.text.removeprefix("/remember "))
        return "Noted."
    earlier = await turn.conversation(last=20)
    async with turn.resources.messages.stream(
        model=MODEL,
        max_tokens=1024,
        system="\n".join(["You are a concise assistant.", *turn.memory.notes]),
        messages=[*earlier.as_chat(), {"role": "user", "content": turn.text}],
    ) as answer:
        await turn.stream(answer.text_stream)
    return None


agent = Agent(chat, name="Chat", description="Chats, and remembers", memory=Memory, lifespan=AsyncAnthropic)
