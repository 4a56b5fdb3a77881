"""Finds the agent that FILE_OR_MODULE:NAME names."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from ..behaviour.agent import Agent
from ..protocol.errors import ConfigError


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
