"""A pydantic-ai agent that streams its answer and remembers the conversation."""

import pydantic_ai
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.test import TestModel

from a2a_actors import Agent, Turn

assistant = pydantic_ai.Agent(TestModel(custom_output_text="It is sunny in Oslo."))  # or a real model's name


async def answer(turn: Turn) -> None:
    history = ModelMessagesTypeAdapter.validate_json(turn.memory.get("messages", "[]"))
    async with assistant.run_stream(turn.text, message_history=history) as result:
        await turn.stream(result.stream_text(delta=True, debounce_by=None))
    turn.memory["messages"] = result.all_messages_json().decode()


agent = Agent(answer, name="Weather", description="Tells the weather", loop="asyncio")
