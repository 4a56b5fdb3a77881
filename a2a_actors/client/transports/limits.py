"""The limits on calling an agent, and the errors that name them."""

from typing import ClassVar, final

from ...limits import KiB, Limits, MiB
from ...net.errors import TimedOut, reply_too_large
from ...protocol.errors import LimitExceeded
from ...protocol.requests import Operation


@final
class ClientLimits(Limits, frozen=True, kw_only=True):
    """See docs/reference/client.md for what each field means."""

    may_be_zero: ClassVar[frozenset[str]] = frozenset({"max_retries", "reconnect_timeout"})

    connect_timeout: float = 10
    request_timeout: float = 30
    max_wait: float = 300
    poll_interval: float = 2
    stream_idle_timeout: float = 60
    reconnect_timeout: float = 30
    max_retries: int = 3
    # A task of `max_task_size` may show its last message twice: in its status and in its history.
    max_response_bytes: int = 160 * MiB
    max_event_bytes: int = 160 * MiB
    max_task_bytes: int = 512 * MiB
    max_unread_bytes: int = 32 * MiB
    max_inline_bytes: int = 128 * MiB
    max_output_bytes: int = 256 * KiB


def request_timed_out(limits: ClientLimits) -> TimedOut:
    return TimedOut.of("The agent did not answer", "request_timeout", limits.request_timeout)


def no_task_named(max_wait: float) -> TimedOut:
    return TimedOut.of("The agent may have got the message, but named no task", "max_wait", max_wait)


def stream_timed_out(limits: ClientLimits) -> TimedOut:
    return TimedOut.of("The agent sent nothing", "stream_idle_timeout", limits.stream_idle_timeout)


def event_too_large(max_event_bytes: int) -> LimitExceeded:
    return LimitExceeded.of("An event from the agent", "max_event_bytes", max_event_bytes)


def max_message_bytes(limits: ClientLimits, operation: Operation) -> int:
    return limits.max_event_bytes if operation.streams else limits.max_response_bytes


def message_too_large(limits: ClientLimits, operation: Operation) -> LimitExceeded:
    return (event_too_large if operation.streams else reply_too_large)(max_message_bytes(limits, operation))
