"""A LangGraph graph that streams its model's tokens. Cancelling the task cancels the running node."""

import logging
from contextlib import aclosing

from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, MessagesState, StateGraph

from a2a_actors import Agent, Turn

model = FakeListChatModel(responses=["Once upon a time."])  # or a real chat model


async def write(state: MessagesState) -> MessagesState:
    try:
        return {"messages": [await model.ainvoke(state["messages"])]}
    finally:
        logging.getLogger("stories").info("Cleaned up")


graph = StateGraph(MessagesState).add_node(write).add_edge(START, "write").compile()


async def tell(turn: Turn) -> None:
    messages = [*(await turn.conversation()).as_chat(), {"role": "user", "content": turn.text}]
    tokens = graph.astream({"messages": messages}, stream_mode="messages")
    async with aclosing(tokens), turn.artifact() as out:
        async for token, _ in tokens:
            await out.write(token.text)


agent = Agent(tell, name="Stories", description="Tells stories", loop="asyncio")
