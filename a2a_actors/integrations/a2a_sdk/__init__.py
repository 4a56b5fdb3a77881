"""Makes an `Agent` of an a2a-sdk executor. The SDK is imported only when that is asked for."""

from functools import partial
from typing import TYPE_CHECKING, Any

from ...behaviour.agent import Agent
from ...extras import require_extra
from ...protocol.errors import ConfigError

if TYPE_CHECKING:
    from a2a.server.agent_execution import AgentExecutor
    from a2a.types import AgentCard


def agent_from_executor(executor: "AgentExecutor", card: "AgentCard | None" = None, **options: Any) -> Agent:
    """Run an unchanged `AgentExecutor` of a2a-sdk 0.3 or 1.x.

    `options` are those of `Agent`, and override what `card` says.
    """
    require_extra("sdk", "agent_from_executor")
    from .installed import options_of
    from .runs import open_runs, run_executor

    if isinstance(executor, type) or not (hasattr(executor, "execute") and hasattr(executor, "cancel")):
        raise ConfigError(f"agent_from_executor takes an instance of an AgentExecutor, not {executor!r}.")
    described = {"name": "", "description": ""} if card is None else options_of(card)
    lifespan = partial(open_runs, executor, options.pop("lifespan", None))
    agent = Agent(run_executor, loop="asyncio", lifespan=lifespan, **described | options)
    # The SDK refuses no part for its media type, and frameworks write text/plain whatever their agent takes.
    agent._enforces_input_modes = "input_modes" in options
    return agent
