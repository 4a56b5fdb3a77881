"""Finds the agent that each [/PREFIX=]FILE_OR_MODULE:NAME names, and gives it a store."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ...behaviour.agent import Agent
from ...protocol.errors import ConfigError

_PREFIXED = re.compile(r"(/[^=]*)=(.+)")


class Served(NamedTuple):
    prefix: str
    agent: Agent
    store: str


def split_target(target: str) -> tuple[str, str]:
    """Its path prefix, and where the agent is."""
    prefixed = _PREFIXED.fullmatch(target)
    return (prefixed[1], prefixed[2]) if prefixed and not Path(target).is_file() else ("", target)


def load_targets(targets: Sequence[str], store: str) -> list[Served]:
    agents = []
    for target in targets:
        prefix, source = split_target(target)
        agent = load_agent(source)
        stem = re.sub(r"\W+", "-", agent.card.name.lower()).strip("-")[:50] or "agent"
        agents.append(Served(prefix.rstrip("/"), agent, store.replace("{agent}", stem)))
    if len({each.prefix for each in agents}) < len(agents):
        raise ConfigError("Give each agent a path of its own: /PREFIX=FILE_OR_MODULE:NAME")
    if store != "memory" and len({each.store for each in agents}) < len(agents):
        raise ConfigError(
            "Agents that share a store would run each other's tasks. Give them different names, and write "
            "{agent} in --store."
        )
    return agents


def load_agent(target: str) -> Agent:
    """`:NAME` may be left out if the module has just one agent."""
    source, colon, name = target.rpartition(":")
    if not (colon and name.isidentifier()):
        source, name = target, ""
    module = _load_file(Path(source)) if source.endswith(".py") or "/" in source else _load_module(source)
    agents = {key: value for key, value in vars(module).items() if isinstance(value, Agent)}
    if name in agents or (not name and len(agents) == 1):
        return agents[name or next(iter(agents))]
    if not agents:
        raise ConfigError(f"{source} has no Agent. Add: agent = Agent(behaviour, name=..., description=...)")
    raise ConfigError(f"Name an Agent of {source}: {', '.join(f'{source}:{key}' for key in agents)}")


def _load_file(path: Path) -> ModuleType:
    # Its own name if that is free, so that its neighbours can import it without running it again.
    name = f"_agent_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"There is no Python file {path}.")
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"{name!r} is neither a .py file nor a module.")
    sys.path.insert(0, "")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise ConfigError(f"There is no module {name}. For a file, write {name}.py.") from None
        raise
