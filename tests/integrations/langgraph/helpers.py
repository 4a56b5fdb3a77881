"""A scripted model, and short ways to build and serve graphs."""

from collections.abc import Callable
from contextlib import asynccontextmanager
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph

from a2a_actors import agent_from_langgraph
from tests.support import running


class Scripted(BaseChatModel):
    """`script(messages)` gives its tokens. A tuple among them is a tool's name and arguments."""

    script: Callable

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _stream(self, messages, *_, **__):
        for piece in self.script(messages):
            if isinstance(piece, str):
                yield ChatGenerationChunk(message=AIMessageChunk(piece))
            else:
                call = {"name": piece[0], "args": piece[1], "id": uuid4().hex}
                yield ChatGenerationChunk(message=AIMessageChunk("", tool_calls=[call]))

    def _generate(self, messages, *_, **__):
        return generate_from_stream(self._stream(messages))


def saying(*tokens):
    return Scripted(script=lambda _: tokens)


def node_of(model):
    async def call(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    return call


def reply(text):
    return {"messages": [AIMessage(str(text))]}


def recital(messages):
    return "|".join(message.text for message in messages if message.type != "ai")


def in_a_row(state=MessagesState, checkpointer=None, **nodes):
    builder = StateGraph(state).add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))
    return builder.compile(checkpointer=checkpointer)


def side_by_side(state=MessagesState, **nodes):
    builder = StateGraph(state)
    for name, node in nodes.items():
        builder.add_node(name, node).add_edge(START, name)
    return builder.compile()


def agent_of(graph, **options):
    return agent_from_langgraph(graph, name="Test", description="Under test", **options)


@asynccontextmanager
async def serving(graph, **options):
    async with running(agent_of(graph, **options)) as runtime:
        yield runtime


def texts(task):
    return [artifact.text for artifact in task.artifacts]
