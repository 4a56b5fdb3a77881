"""A pydantic-ai agent that streams, remembers, asks before it refunds, and outlives a crash."""

import pydantic_ai
from pydantic_ai.models.test import TestModel

from a2a_actors import agent_from_pydantic_ai

model = TestModel(custom_output_text="That is settled.")  # or a real model's name
support = pydantic_ai.Agent(model, name="Support", description="Refunds orders")


@support.tool_plain(requires_approval=True)
def refund(order: int) -> str:
    return f"Order {order} is refunded."


agent = agent_from_pydantic_ai(support)
