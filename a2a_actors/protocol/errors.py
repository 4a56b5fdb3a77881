"""Every error, and the one table of how each appears on each binding (A2A section 5.4)."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

DOMAIN = "a2a-protocol.org"
ERROR_INFO = "type.googleapis.com/google.rpc.ErrorInfo"


class A2AError(Exception):
    """An operation was refused or failed.

    `metadata` travels with the error. When a remote agent sent it, that agent's own words are in
    `remote_message` and never in `str(error)`, where they could forge log lines.
    """

    def __init__(self, message: str, **metadata: str) -> None:
        super().__init__(message)
        self.metadata = metadata
        self.remote_message = ""

    @property
    def codes(self) -> "ErrorCodes":
        return next((CODES[kind] for kind in type(self).__mro__ if kind in CODES), CODES[InternalError])

    def details(self) -> list[dict[str, Any]]:
        """The `google.rpc` details that every binding attaches."""
        info: dict[str, Any] = {"@type": ERROR_INFO, "reason": self.codes.reason, "domain": DOMAIN}
        if self.metadata:
            info["metadata"] = self.metadata
        return [info]


class ParseError(A2AError):
    """The payload is not JSON."""


class InvalidRequest(A2AError):
    """The payload is JSON but no request."""


class MethodNotFound(A2AError):
    """There is no such operation."""


class MethodNotAllowed(MethodNotFound):
    """The path has operations, and none for this HTTP method."""


class InvalidParams(A2AError):
    """A field is missing or wrong."""


class LimitExceeded(InvalidParams):
    """Something is past a limit. The message names the setting and its value."""

    @classmethod
    def of(cls, subject: str, limit: str, value: float, advice: str = "") -> "LimitExceeded":
        text = f"{subject} is past the limit {limit}={value}. {advice}".rstrip()
        return cls(text, limit=limit, value=str(value))


class RequestTooLarge(LimitExceeded):
    """A request's body is past `max_request_size`."""


class InternalError(A2AError):
    """A fault on the agent's side."""


class Unavailable(A2AError):
    """The agent is overloaded, stopping or without its store. Try again after `retry_after` seconds."""

    retry_after: float = 1


class RateLimited(Unavailable):
    """This caller has made too many requests."""


class Unauthenticated(A2AError):
    """Credentials are missing or wrong."""


class PermissionDenied(A2AError):
    """The request is understood, and not allowed."""


class TaskNotFound(A2AError):
    """No such task or push config exists for this caller."""

    @classmethod
    def of(cls, task_id: str) -> "TaskNotFound":
        return cls(f"Task {task_id!r} was not found.", taskId=task_id)


class FileNotFound(A2AError):
    """The agent keeps no such file for this caller."""


class TaskNotCancelable(A2AError):
    """The task has already finished."""


class PushNotificationNotSupported(A2AError):
    """The agent does not call webhooks."""


class UnsupportedOperation(A2AError):
    """The agent, or the task in its present state, cannot do this."""


class ContentTypeNotSupported(A2AError):
    """The agent does not take this media type."""


class BodyIsNotJson(ContentTypeNotSupported):
    """The request as a whole is labelled with another media type."""


class InvalidAgentResponse(A2AError):
    """The agent's answer breaks the protocol."""


class InvalidSignature(InvalidAgentResponse):
    """No trusted key has signed this agent card."""


class ExtendedCardNotConfigured(A2AError):
    """The agent declares an extended card and has none."""


class ExtensionSupportRequired(A2AError):
    """The agent requires an extension that the request did not ask for."""


class VersionNotSupported(A2AError):
    """The agent does not speak this version of the protocol."""


class StillWorking(A2AError):
    """The task has not settled within `max_wait`. It goes on: `wait(error.task_id)` waits some more."""

    def __init__(self, task_id: str, context_id: str, max_wait: float) -> None:
        super().__init__(f"The task is still working after max_wait={max_wait:g} s; wait for its task_id.")
        self.task_id = task_id
        self.context_id = context_id


class ConfigError(ValueError):
    """A setting is wrong. The message names it."""


class BehaviourError(Exception):
    """A behaviour used its turn wrongly. The text holds no user data, so the task's caller may read it."""


class InputMismatch(BehaviourError):
    """The message does not fit the type that the behaviour asks for. Unless caught, it rejects the task."""


class TurnEnded(BehaviourError):
    """Output came after its turn had ended."""


class StepFailed(Exception):
    """A step has failed on its last attempt. A replay raises this too, but without the cause."""

    def __init__(self, step: str, error_type: str, message: str) -> None:
        super().__init__(step, error_type, message)
        self.step = step
        self.error_type = error_type  # the name of the exception's class
        self.message = message

    def __str__(self) -> str:
        return f"The step {self.step!r} failed with {self.error_type}: {self.message}"


class StepOutcomeUnknown(Exception):
    """A step with `once=True` was interrupted. It may have had its effect, and is not run again."""

    def __init__(self, step: str) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return f"The step {self.step!r} was interrupted, so it is not known whether it had its effect."


def store_is_down(**metadata: str) -> Unavailable:
    return Unavailable("The agent's store is not answering. Try again shortly.", **metadata)


def turn_has_ended(task_id: str) -> TurnEnded:
    return TurnEnded(
        f"This turn of task {task_id} has ended, so its output was refused. "
        "Finish writing before the behaviour returns, or use turn.nursery."
    )


class ErrorCodes(NamedTuple):
    json_rpc: int
    http: int
    grpc: str
    reason: str


# Where rows share a code, a client takes the first unless the error's reason names another.
CODES: Mapping[type[Any], ErrorCodes] = MappingProxyType(
    {
        ParseError: ErrorCodes(-32700, 400, "INVALID_ARGUMENT", "JSON_PARSE"),
        InvalidRequest: ErrorCodes(-32600, 400, "INVALID_ARGUMENT", "INVALID_REQUEST"),
        MethodNotFound: ErrorCodes(-32601, 404, "NOT_FOUND", "METHOD_NOT_FOUND"),
        MethodNotAllowed: ErrorCodes(-32601, 405, "UNIMPLEMENTED", "METHOD_NOT_ALLOWED"),
        InvalidParams: ErrorCodes(-32602, 400, "INVALID_ARGUMENT", "INVALID_PARAMS"),
        LimitExceeded: ErrorCodes(-32602, 400, "INVALID_ARGUMENT", "LIMIT_EXCEEDED"),
        RequestTooLarge: ErrorCodes(-32600, 413, "RESOURCE_EXHAUSTED", "REQUEST_TOO_LARGE"),
        FileNotFound: ErrorCodes(-32602, 404, "NOT_FOUND", "FILE_NOT_FOUND"),
        InternalError: ErrorCodes(-32603, 500, "INTERNAL", "INTERNAL_ERROR"),
        Unavailable: ErrorCodes(-32603, 503, "UNAVAILABLE", "UNAVAILABLE"),
        RateLimited: ErrorCodes(-32603, 429, "RESOURCE_EXHAUSTED", "RATE_LIMITED"),
        Unauthenticated: ErrorCodes(-32600, 401, "UNAUTHENTICATED", "UNAUTHENTICATED"),
        PermissionDenied: ErrorCodes(-32600, 403, "PERMISSION_DENIED", "PERMISSION_DENIED"),
        TaskNotFound: ErrorCodes(-32001, 404, "NOT_FOUND", "TASK_NOT_FOUND"),
        TaskNotCancelable: ErrorCodes(-32002, 400, "FAILED_PRECONDITION", "TASK_NOT_CANCELABLE"),
        PushNotificationNotSupported: ErrorCodes(
            -32003, 400, "FAILED_PRECONDITION", "PUSH_NOTIFICATION_NOT_SUPPORTED"
        ),
        UnsupportedOperation: ErrorCodes(-32004, 400, "FAILED_PRECONDITION", "UNSUPPORTED_OPERATION"),
        ContentTypeNotSupported: ErrorCodes(-32005, 400, "INVALID_ARGUMENT", "CONTENT_TYPE_NOT_SUPPORTED"),
        BodyIsNotJson: ErrorCodes(-32005, 415, "INVALID_ARGUMENT", "CONTENT_TYPE_NOT_SUPPORTED"),
        InvalidAgentResponse: ErrorCodes(-32006, 500, "INTERNAL", "INVALID_AGENT_RESPONSE"),
        ExtendedCardNotConfigured: ErrorCodes(
            -32007, 400, "FAILED_PRECONDITION", "EXTENDED_AGENT_CARD_NOT_CONFIGURED"
        ),
        ExtensionSupportRequired: ErrorCodes(
            -32008, 400, "FAILED_PRECONDITION", "EXTENSION_SUPPORT_REQUIRED"
        ),
        VersionNotSupported: ErrorCodes(-32009, 400, "FAILED_PRECONDITION", "VERSION_NOT_SUPPORTED"),
    }
)
