"""An actor-model runtime, on trio, for agents that speak A2A."""

from importlib import import_module
from typing import TYPE_CHECKING

from .actors.logs import add_task_ids
from .behaviour.agent import Agent
from .behaviour.artifact import ArtifactWriter
from .behaviour.outcomes import Ask, Done, Fail, NeedAuth, Reject, Reply, Wait
from .behaviour.turn import Turn
from .limits import HandlerLimits
from .observability.metrics import Metrics, Statistics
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
from .runtime.lifespan import open_runtime
from .stores.contract import Store
from .stores.memory import MemoryStore
from .webhooks.contract import PushRequest, PushSender
from .webhooks.sender import HttpPushSender

if TYPE_CHECKING:
    from .client import *
    from .integrations import *
    from .server import *
else:

    def __getattr__(name: str) -> object:
        """The client, the server and the integrations are imported on first use, for a quick start."""
        if name in __all__:
            for part in ("client", "server", "integrations"):
                if name in (module := import_module(f".{part}", __name__)).__all__:
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "A2AError",
    "Agent",
    "AgentCard",
    "AgentConfig",
    "AgentExtension",
    "AgentHandle",
    "AgentProvider",
    "AgentSkill",
    "AgentTool",
    "Artifact",
    "ArtifactWriter",
    "AsgiApp",
    "Ask",
    "AsyncioHandle",
    "AsyncioRemote",
    "AsyncioRuntime",
    "AuthenticationInfo",
    "Authenticator",
    "BehaviourError",
    "BlockingArtifactWriter",
    "BlockingHandle",
    "BlockingRemote",
    "BlockingRuntime",
    "BlockingTurn",
    "CardSigner",
    "ClientCertificates",
    "ClientLimits",
    "ConfigError",
    "ConnectionFailed",
    "Content",
    "ContentTypeNotSupported",
    "Conversation",
    "Credentials",
    "Dialogue",
    "Done",
    "Event",
    "EventStream",
    "ExtendedCardNotConfigured",
    "ExtensionSupportRequired",
    "Fail",
    "HandlerLimits",
    "HttpPushSender",
    "Identity",
    "InternalError",
    "InvalidAgentResponse",
    "InvalidParams",
    "InvalidRequest",
    "InvalidSignature",
    "JwtAuthenticator",
    "LimitExceeded",
    "MemoryStore",
    "Message",
    "MethodNotFound",
    "Metrics",
    "NeedAuth",
    "ParseError",
    "Part",
    "PemContext",
    "PermissionDenied",
    "PrometheusMetrics",
    "PushNotificationNotSupported",
    "PushRequest",
    "PushSender",
    "RateLimited",
    "Reject",
    "RemoteAgent",
    "Reply",
    "RequestTooLarge",
    "Role",
    "Runtime",
    "Secret",
    "SecurityScheme",
    "Statistics",
    "StillWorking",
    "Store",
    "Task",
    "TaskNotCancelable",
    "TaskNotFound",
    "TaskPushNotificationConfig",
    "TaskState",
    "TaskStatus",
    "ThreadCancelled",
    "TimedOut",
    "Tokens",
    "Turn",
    "TurnEnded",
    "Unauthenticated",
    "Unavailable",
    "UnsupportedOperation",
    "VersionNotSupported",
    "Wait",
    "add_task_ids",
    "agent_from_executor",
    "connect",
    "connect_asyncio",
    "connect_blocking",
    "load_agents",
    "open_asyncio_runtime",
    "open_blocking_runtime",
    "open_runtime",
    "serve",
    "tls_context",
    "verify_card",
]
