"""Every name that a runtime counts or times, with the labels that it may have."""

from types import MappingProxyType
from typing import NamedTuple

from ..protocol.requests import Operation


class Family(NamedTuple):
    help: str
    label: str
    values: tuple[str, ...]


_STATES = ("completed", "failed", "canceled", "rejected", "input-required", "auth-required", "working")
_ERRORS = (
    "behaviour",
    "turn_timeout",
    "context_wait_timeout",
    "parked_timeout",
    "executor_drain_timeout",
    "interrupted",
    "held",
    "shutdown",
    "store",
    "event_log_catchup",
    "write_timeout",
    "unauthenticated",
    "permission_denied",
    "unavailable",
    "rate_limited",
    "max_bytes_in_flight",
    "max_loop_lag",
    "max_total_upload_size",
    "crash",
)
_DELIVERIES = ("delivered", "failed", "gone", "timeout", "timeout_truncated", "skipped")

COUNTED = MappingProxyType(
    {
        "requests": Family(
            "Operations begun.", "operation", (*(each.method for each in Operation), "Upload", "Download")
        ),
        "outcomes": Family("Times that a task finished, parked or began to wait.", "state", _STATES),
        "errors": Family("Things that went wrong.", "kind", _ERRORS),
        "push": Family("Deliveries to webhooks.", "outcome", _DELIVERIES),
    }
)
TIMED = MappingProxyType(
    {
        "turn": Family("From a turn's acceptance to its stored outcome.", "state", _STATES),
        "push": Family("One delivery to a webhook that ended in time.", "outcome", _DELIVERIES[:3]),
    }
)
