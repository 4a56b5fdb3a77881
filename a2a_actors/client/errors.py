"""Failures on the way to an agent, and the agent's own errors read back through the one table.

Nothing that a peer wrote gets into an error's `str`: it goes to `remote_message` and `metadata`.
"""

import time
from email.utils import mktime_tz, parsedate_tz
from types import MappingProxyType

import trio

from ..protocol import errors
from ..protocol.errors import (
    CODES,
    ERROR_INFO,
    A2AError,
    InternalError,
    InvalidAgentResponse,
    LimitExceeded,
    Unavailable,
)
from .config import ClientLimits

_BY_REASON = MappingProxyType({codes.reason: kind for kind, codes in CODES.items()})
_BY_JSON_RPC = MappingProxyType({codes.json_rpc: kind for kind, codes in reversed(list(CODES.items()))})
# The statuses that mean the same from an agent as from a proxy before it.
_BY_STATUS = MappingProxyType(
    {
        401: errors.Unauthenticated,
        403: errors.PermissionDenied,
        413: errors.RequestTooLarge,
        429: errors.RateLimited,
        **dict.fromkeys((408, 502, 503, 504), Unavailable),
    }
)
_LONGEST_REMOTE_MESSAGE = 4096


class ConnectionFailed(A2AError):
    """The agent could not be reached, or the connection broke."""

    may_have_run = True  # False if the request is known not to have left
    is_lasting = False  # trying again would not help, as with a bad certificate


class TimedOut(ConnectionFailed):
    """The agent was silent for longer than a limit, which the message names."""

    @classmethod
    def of(cls, what_happened: str, limit: str, value: float) -> "TimedOut":
        return cls(f"{what_happened} within {limit}={value:g} s.", limit=limit, value=str(value))


class FellBehind(ConnectionFailed):
    """A transport dropped a stream whose reader lagged. It is resumed, so no caller sees this."""


def used_after_close() -> Exception:
    return trio.ClosedResourceError("The agent was called after its `connect` block had ended.")


def no_answer(limits: ClientLimits) -> TimedOut:
    return TimedOut.of("The agent did not answer", "request_timeout", limits.request_timeout)


def silent_stream(limits: ClientLimits) -> TimedOut:
    return TimedOut.of("The agent sent nothing", "stream_idle_timeout", limits.stream_idle_timeout)


def reply_too_large(max_response_bytes: int) -> LimitExceeded:
    return LimitExceeded.of("The agent's reply", "max_response_bytes", max_response_bytes)


def event_too_large(max_event_bytes: int) -> LimitExceeded:
    return LimitExceeded.of("An event from the agent", "max_event_bytes", max_event_bytes)


def not_a2a(subject: str, complaint: object) -> InvalidAgentResponse:
    return invalid_response(f"{subject} does not follow A2A. See remote_message.", complaint)


def invalid_response(complaint: str, remote_text: object = "") -> InvalidAgentResponse:
    error = InvalidAgentResponse(complaint)
    error.remote_message = str(remote_text)[:_LONGEST_REMOTE_MESSAGE]
    return error


def remote_error(
    message: object, details: object = None, *, code: object = None, status: int = 200, retry_after: str = ""
) -> A2AError:
    """The error that a peer reports: by its ErrorInfo reason, then its HTTP status or JSON-RPC code."""
    listed = details if isinstance(details, list) else [details]
    info = next((item for item in listed if isinstance(item, dict) and item.get("@type") == ERROR_INFO), {})
    code = code if type(code) is int else None
    kind = _BY_REASON.get(str(info.get("reason"))) or _BY_STATUS.get(status) or _BY_JSON_RPC.get(code or 0)
    error: A2AError
    if kind is None and code is None and status != 200 and status < 500:
        hint = "Redirects are not followed; use the final URL." if 300 <= status < 400 else "Check its URL."
        error = InvalidAgentResponse(f"The agent answered with HTTP status {status}. {hint}")
    else:
        kind = kind or InternalError
        source = f"HTTP status {status}" if status != 200 else f"error {code}" if code else "an error"
        error = kind(f"The agent answered with {source} ({CODES[kind].reason}). See remote_message.")
    error.remote_message = str(message or "")[:_LONGEST_REMOTE_MESSAGE]
    if isinstance(metadata := info.get("metadata"), dict):
        error.metadata = {key: value for key, value in metadata.items() if isinstance(value, str)}
    if isinstance(error, Unavailable):
        error.retry_after = _seconds(retry_after or error.metadata.get("retryAfter", ""))
    return error


def _seconds(retry_after: str) -> float:
    if retry_after.isascii() and retry_after.replace(".", "", 1).isdigit():
        return float(retry_after)
    try:
        return max(0, mktime_tz(date) - time.time()) if (date := parsedate_tz(retry_after)) else 0
    except (ValueError, OverflowError):
        return 0
