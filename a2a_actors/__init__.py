"""An actor-model runtime, on trio, for agents that speak A2A."""

from importlib import import_module
from importlib.util import find_spec

from .actors.logs import add_task_ids
from .behaviour.agent import Agent
from .behaviour.artifact import ArtifactWriter
from .behaviour.outcomes import Ask, Done, Fail, NeedAuth, Reject, Reply, Wait
from .behaviour.turn import Turn
from .limits import HandlerLimits
from .metrics import Metrics, Statistics
from .observability.prometheus import PrometheusMetrics
from .protocol.card import AgentCard, AgentExtension, AgentProvider, AgentSkill
from .protocol.content import Content
from .protocol.conversation import Conversation
from .protocol.errors import (
    A2AError,
    BehaviourError,
    ConfigError,
    ContentTypeNotSupported,
    ExtendedCardNotConfigured,
    ExtensionSupportRequired,
    InternalError,
    InvalidAgentResponse,
    InvalidParams,
    InvalidRequest,
    LimitExceeded,
    MethodNotFound,
    ParseError,
    PermissionDenied,
    PushNotificationNotSupported,
    RateLimited,
    RequestTooLarge,
    StillWorking,
    TaskNotCancelable,
    TaskNotFound,
    TurnEnded,
    Unauthenticated,
    Unavailable,
    UnsupportedOperation,
    VersionNotSupported,
)
from .protocol.requests import AuthenticationInfo, TaskPushNotificationConfig
from .protocol.types import Artifact, Event, Message, Part, Role, Task, TaskState, TaskStatus
from .runtime.embedded import Runtime
from .runtime.handle import AgentHandle, EventStream
from .runtime.opening import open_runtime
from .server.serving import serve
from .stores.contract import Store
from .stores.memory import MemoryStore
from .webhooks.contract import PushRequest, PushSender
from .webhooks.http_sender import HttpPushSender


def __getattr__(name: str) -> object:
    """Parts with heavier dependencies are imported when first used."""
    for part in ("server", "client", "bridges"):
        if find_spec(f"{__name__}.{part}") and name in getattr(
            module := import_module(f".{part}", __name__), "__all__", ()
        ):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "A2AError",
    "Agent",
    "AgentCard",
    "AgentExtension",
    "AgentHandle",
    "AgentProvider",
    "AgentSkill",
    "Artifact",
    "ArtifactWriter",
    "Ask",
    "AuthenticationInfo",
    "BehaviourError",
    "ConfigError",
    "Content",
    "ContentTypeNotSupported",
    "Conversation",
    "Done",
    "Event",
    "EventStream",
    "ExtendedCardNotConfigured",
    "ExtensionSupportRequired",
    "Fail",
    "HandlerLimits",
    "HttpPushSender",
    "InternalError",
    "InvalidAgentResponse",
    "InvalidParams",
    "InvalidRequest",
    "LimitExceeded",
    "MemoryStore",
    "Message",
    "MethodNotFound",
    "Metrics",
    "NeedAuth",
    "ParseError",
    "Part",
    "PermissionDenied",
    "PrometheusMetrics",
    "PushNotificationNotSupported",
    "PushRequest",
    "PushSender",
    "RateLimited",
    "Reject",
    "Reply",
    "RequestTooLarge",
    "Role",
    "Runtime",
    "Statistics",
    "StillWorking",
    "Store",
    "Task",
    "TaskNotCancelable",
    "TaskNotFound",
    "TaskPushNotificationConfig",
    "TaskState",
    "TaskStatus",
    "Turn",
    "TurnEnded",
    "Unauthenticated",
    "Unavailable",
    "UnsupportedOperation",
    "VersionNotSupported",
    "Wait",
    "add_task_ids",
    "open_runtime",
    "serve",
]
