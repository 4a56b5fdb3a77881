"""Makes an `Agent` of a pydantic-ai agent. That library is imported only when this is asked for."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...behaviour.agent import Agent
from ...behaviour.turn import Turn
from ...extras import require_extra
from ...protocol.errors import ConfigError

if TYPE_CHECKING:
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.usage import UsageLimits

_FIXED_OPTIONS = frozenset({"behaviours", "durable", "inbox", "loop", "memory", "migrate_memory"})


def agent_from_pydantic_ai(
    agent: "AbstractAgent[Any, Any]",
    *,
    deps: Callable[[Turn], Any] | None = None,
    usage_limits: "UsageLimits | None" = None,
    stream: bool = True,
    **options: Any,
) -> Agent:
    """Serve an unchanged pydantic-ai agent, with each call of a model or a tool as a durable step.

    `deps` is a function of the turn, plain or async. Without it, the deps are what `lifespan` yields. With
    `stream=False`, only the final output is shown. `options` are those of `Agent`.
    """
    require_extra("pydantic-ai", "agent_from_pydantic_ai")
    from pydantic_ai.agent import AbstractAgent

    from .runner import Runner

    if not isinstance(agent, AbstractAgent):
        raise ConfigError(f"agent_from_pydantic_ai takes an instance of pydantic_ai.Agent, not {agent!r}.")
    if deps is not None and not callable(deps):
        raise ConfigError("deps takes a function of the turn. For a fixed value: deps=lambda turn: value.")
    if fixed := _FIXED_OPTIONS & options.keys():
        raise ConfigError(f"agent_from_pydantic_ai sets {min(fixed)} itself, so leave that option out.")
    name = options.setdefault("name", agent.name or "Assistant")
    options.setdefault("description", agent.description or f"{name}, an agent built with Pydantic AI")
    runner = Runner(agent, name, deps, usage_limits, stream)
    return Agent(runner.answer, loop="asyncio", durable=True, **options)
