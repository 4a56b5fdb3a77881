"""How a request fails on its way. What a peer wrote goes to `remote_message`, never into `str(error)`."""

import trio

from ..protocol.errors import A2AError, InvalidAgentResponse, LimitExceeded

LONGEST_REMOTE_MESSAGE = 4096


class ConnectionFailed(A2AError):
    """The agent could not be reached, or the connection broke."""

    may_have_run = True  # False if the request is known not to have left
    is_permanent = False  # True if a retry would not help, as with a bad certificate


class TimedOut(ConnectionFailed):
    """The agent was silent for longer than a limit, which the message names."""

    @classmethod
    def of(cls, what_happened: str, limit: str, value: float) -> "TimedOut":
        return cls(f"{what_happened} within {limit}={value:g} s.", limit=limit, value=str(value))


def connect_timed_out(place: str, connect_timeout: float) -> TimedOut:
    error = TimedOut.of(f"There was no connection to {place}", "connect_timeout", connect_timeout)
    error.may_have_run = False
    return error


def used_after_close() -> Exception:
    return trio.ClosedResourceError("The agent was called after its `connect` block had ended.")


def reply_too_large(max_response_bytes: int) -> LimitExceeded:
    return LimitExceeded.of("The agent's reply", "max_response_bytes", max_response_bytes)


def invalid_response(problem: str, remote_text: object = "") -> InvalidAgentResponse:
    error = InvalidAgentResponse(problem)
    error.remote_message = str(remote_text)[:LONGEST_REMOTE_MESSAGE]
    return error
