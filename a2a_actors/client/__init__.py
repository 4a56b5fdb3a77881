"""Calls agents in other processes."""

from ..net.errors import ConnectionFailed, TimedOut
from ..net.headers import Secret
from .config import AgentConfig
from .config_file import load_agents
from .dialogue import Dialogue
from .remote import RemoteAgent, connect
from .tool import AgentTool
from .transports.limits import ClientLimits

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
