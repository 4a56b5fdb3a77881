"""A LangGraph graph that streams a story, and waits for approval to publish it."""

from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from a2a_actors import agent_from_langgraph

model = FakeListChatModel(responses=["Once upon a time."])  # or a real chat model


async def write(state: MessagesState) -> MessagesState:
    return {"messages": [await model.ainvoke(state["messages"])]}


async def publish(state: MessagesState) -> MessagesState:
    is_approved = interrupt("Publish it?", response_schema=bool)
    return {"messages": [AIMessage("Published." if is_approved else "Kept as a draft.")]}


graph = StateGraph(MessagesState).add_sequence([write, publish]).add_edge(START, "write").compile()

agent = agent_from_langgraph(graph, name="Stories", description="Writes stories, and publishes them")
