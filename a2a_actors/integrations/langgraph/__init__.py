"""Makes an `Agent` of a LangGraph graph. LangGraph is imported only when that is asked for."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from ...behaviour.agent import Agent
from ...behaviour.turn import Turn
from ...extras import require_extra
from ...protocol.content import Content
from ...protocol.errors import ConfigError
from ...protocol.types import Message

if TYPE_CHECKING:
    from langgraph.pregel import Pregel


def agent_from_langgraph(
    graph: "Pregel[Any, Any, Any, Any]",
    *,
    input: Callable[[Turn], Any] | None = None,
    output: Callable[[Any], Content | None] | None = None,
    resume: Callable[[Any, Message], Any] | None = None,
    stream: bool | Collection[str] | None = None,
    context: Callable[[Turn], Any] | None = None,
    config: Mapping[str, Any] | None = None,
    **options: Any,
) -> Agent:
    """Run a compiled graph or an `@entrypoint` durably, with the context as its thread.

    `input(turn)` makes the graph's input, and `output(result)` the answer; a graph of `messages` needs
    neither. `resume(value, answer)` makes what `interrupt(value)` returns. `stream` says whose models' text
    is sent as it comes: all nodes, none, or those named. By default it is all, or none if there is `output`.
    `context(turn)` and `config` are passed to the graph. `options` are those of `Agent`.
    """
    require_extra("langgraph", "agent_from_langgraph")
    from .behaviour import GraphBehaviour

    if fixed := options.keys() & {"durable", "inbox", "loop", "memory", "migrate_memory", "serial_contexts"}:
        raise ConfigError(f"agent_from_langgraph sets {min(fixed)} itself. Leave it out.")
    behaviour = GraphBehaviour(graph, input, output, resume, stream, context, config or {})

    async def run_graph(turn: Turn) -> object:
        return await behaviour.run(turn)

    # Parked tasks name their behaviour, so its name must outlast any move of this code.
    return Agent(run_graph, behaviours={"langgraph": run_graph}, loop="asyncio", durable=True, **options)
