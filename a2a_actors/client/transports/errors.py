"""Reads the errors that an agent reports back into our own classes.

Nothing that a peer wrote gets into an error's `str`: it goes to `remote_message` and `metadata`.
"""

import re
import time
from collections.abc import Iterable, Mapping
from types import MappingProxyType

from ...net.errors import LONGEST_REMOTE_MESSAGE, ConnectionFailed, invalid_response
from ...net.headers import Secret, http_date
from ...protocol import errors
from ...protocol.errors import CODES, ERROR_INFO, A2AError, InternalError, InvalidAgentResponse, Unavailable

_BY_REASON = MappingProxyType({codes.reason: kind for kind, codes in reversed(list(CODES.items()))})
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


# A task as our server and the official SDKs write it, with its id first.
_OPENING_TASK = re.compile(rb'"task": ?\{"id": ?"([\w.:-]+)"')


class FellBehind(ConnectionFailed):
    """A transport dropped a stream whose reader lagged. It is resumed, so no caller sees this."""


def not_a2a(subject: str, problem: object) -> InvalidAgentResponse:
    return invalid_response(f"{subject} does not follow A2A. See remote_message.", problem)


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
        is_redirect = 300 <= status < 400
        hint = "This redirect is not followed; use the final URL." if is_redirect else "Check its URL."
        error = InvalidAgentResponse(f"The agent answered with HTTP status {status}. {hint}")
    else:
        kind = kind or InternalError
        source = f"HTTP status {status}" if status != 200 else f"error {code}" if code else "an error"
        error = kind(f"The agent answered with {source} ({CODES[kind].reason}). See remote_message.")
    error.remote_message = str(message or "")[:LONGEST_REMOTE_MESSAGE]
    if isinstance(metadata := info.get("metadata"), dict):
        error.metadata = {key: value for key, value in metadata.items() if isinstance(value, str)}
    if isinstance(error, Unavailable):
        error.retry_after = _seconds(retry_after or error.metadata.get("retryAfter", ""))
    return error


def http_error(
    status: int, headers: Mapping[bytes, bytes], message: object, details: object = None, code: object = None
) -> A2AError:
    retry_after = headers.get(b"retry-after", b"").decode("latin-1")
    message = headers.get(b"location", b"").decode("latin-1") if 300 <= status < 400 else message
    return remote_error(message, details, code=code, status=status, retry_after=retry_after)


def name_task(error: A2AError, opening: bytes) -> A2AError:
    """Add the id of the task, if the start of a reply that is too large to read shows it."""
    if found := _OPENING_TASK.search(opening, 0, 1024):
        error.metadata["taskId"] = found[1].decode()
    return error


def redact(error: A2AError, secrets: Iterable[Secret]) -> None:
    """Some agents quote the credentials that they refuse."""
    for secret in secrets:
        error.remote_message = error.remote_message.replace(secret.reveal(), "***")
        # A task's id must stay usable, even if it contains a header's value, such as a tenant's name.
        for key in error.metadata.keys() - {"taskId"}:
            error.metadata[key] = error.metadata[key].replace(secret.reveal(), "***")


def _seconds(retry_after: str) -> float:
    if retry_after.isascii() and retry_after.replace(".", "", 1).isdigit():
        return float(retry_after)
    return max(0, http_date(retry_after) - time.time())
