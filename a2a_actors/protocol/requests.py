"""The operations of A2A 1.0, with their requests and responses."""

from enum import Enum
from typing import Any

from .card import AgentCard
from .types import Event, Int32, JsonObject, Message, Task, TaskState, Timestamp, Wire


class AuthenticationInfo(Wire, frozen=True, kw_only=True):
    scheme: str
    credentials: str = ""

    def __repr__(self) -> str:
        return f"AuthenticationInfo(scheme={self.scheme!r})"


class TaskPushNotificationConfig(Wire, frozen=True, kw_only=True):
    tenant: str = ""
    id: str = ""
    task_id: str = ""
    url: str
    token: str = ""
    authentication: AuthenticationInfo | None = None

    def __repr__(self) -> str:
        # The URL, the token and the credentials may each be a secret.
        return f"TaskPushNotificationConfig(id={self.id!r}, task_id={self.task_id!r})"


class SendMessageConfiguration(Wire, frozen=True, kw_only=True):
    accepted_output_modes: tuple[str, ...] = ()
    task_push_notification_config: TaskPushNotificationConfig | None = None
    history_length: Int32 | None = None
    return_immediately: bool = False


class SendMessageRequest(Wire, frozen=True, kw_only=True):
    tenant: str = ""
    message: Message
    configuration: SendMessageConfiguration = SendMessageConfiguration()
    metadata: JsonObject | None = None


class SendMessageResponse(Wire, frozen=True, kw_only=True):
    task: Task | None = None
    message: Message | None = None


class GetTaskRequest(Wire, frozen=True, kw_only=True):
    tenant: str = ""
    id: str
    history_length: Int32 | None = None


class ListTasksRequest(Wire, frozen=True, kw_only=True):
    tenant: str = ""
    context_id: str = ""
    status: TaskState = TaskState.UNSPECIFIED
    page_size: Int32 | None = None
    page_token: str = ""
    history_length: Int32 | None = None
    status_timestamp_after: Timestamp | None = None
    include_artifacts: bool | None = None


class ListTasksResponse(Wire, frozen=True, kw_only=True):
    tasks: tuple[Task, ...]
    next_page_token: str
    page_size: Int32
    total_size: Int32


class CancelTaskRequest(Wire, frozen=True, kw_only=True):
    tenant: str = ""
    id: str
    metadata: JsonObject | None = None


class SubscribeToTaskRequest(Wire, frozen=True, kw_only=True):
    tenant: str = ""
    id: str


class GetTaskPushNotificationConfigRequest(Wire, frozen=True, kw_only=True):
    tenant: str = ""
    task_id: str
    id: str


class DeleteTaskPushNotificationConfigRequest(Wire, frozen=True, kw_only=True):
    tenant: str = ""
    task_id: str
    id: str


class ListTaskPushNotificationConfigsRequest(Wire, frozen=True, kw_only=True):
    tenant: str = ""
    task_id: str
    page_size: Int32 = 0
    page_token: str = ""


class ListTaskPushNotificationConfigsResponse(Wire, frozen=True, kw_only=True):
    configs: tuple[TaskPushNotificationConfig, ...] = ()
    next_page_token: str = ""


class GetExtendedAgentCardRequest(Wire, frozen=True, kw_only=True):
    tenant: str = ""


class Empty(Wire, frozen=True):
    pass


class Operation(Enum):
    """Each operation with its method name in JSON-RPC and gRPC, and its types."""

    SEND = "SendMessage", SendMessageRequest, SendMessageResponse
    STREAM = "SendStreamingMessage", SendMessageRequest, Event
    GET = "GetTask", GetTaskRequest, Task
    LIST = "ListTasks", ListTasksRequest, ListTasksResponse
    CANCEL = "CancelTask", CancelTaskRequest, Task
    SUBSCRIBE = "SubscribeToTask", SubscribeToTaskRequest, Event
    CREATE_PUSH = "CreateTaskPushNotificationConfig", TaskPushNotificationConfig, TaskPushNotificationConfig
    GET_PUSH = (
        "GetTaskPushNotificationConfig",
        GetTaskPushNotificationConfigRequest,
        TaskPushNotificationConfig,
    )
    LIST_PUSH = (
        "ListTaskPushNotificationConfigs",
        ListTaskPushNotificationConfigsRequest,
        ListTaskPushNotificationConfigsResponse,
    )
    DELETE_PUSH = "DeleteTaskPushNotificationConfig", DeleteTaskPushNotificationConfigRequest, Empty
    EXTENDED_CARD = "GetExtendedAgentCard", GetExtendedAgentCardRequest, AgentCard

    def __init__(self, method: str, request_type: type[Any], response_type: type[Any]) -> None:
        self.method = method
        self.request_type = request_type
        self.response_type = response_type
        self.streams = response_type is Event
