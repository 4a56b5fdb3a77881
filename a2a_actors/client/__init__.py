"""Calls agents in other processes."""

from .config import AgentConfig, ClientLimits, Secret
from .config_file import load_agents
from .dialogue import Dialogue
from .errors import ConnectionFailed, TimedOut
from .remote import RemoteAgent, connect
from .tool import AgentTool

__all__ = [
    "AgentConfig",
    "AgentTool",
    "ClientLimits",
    "ConnectionFailed",
    "Dialogue",
    "RemoteAgent",
    "Secret",
    "TimedOut",
    "connect",
    "load_agents",
]
