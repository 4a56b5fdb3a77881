"""What callers and webhooks saw during a run, and what the store held afterwards.

Threads share one of these, and only append to it. An event is a StreamResponse, as decoded JSON.
"""

from dataclasses import dataclass, field
from math import inf

SUBMITTED, WORKING, PARKED, COMPLETED, FAILED, CANCELED = (
    f"TASK_STATE_{name}"
    for name in ("SUBMITTED", "WORKING", "INPUT_REQUIRED", "COMPLETED", "FAILED", "CANCELED")
)
FINISHED = (COMPLETED, FAILED, CANCELED)
SETTLED = (PARKED, *FINISHED)


@dataclass
class Send:
    """One message, with all the attempts to send it."""

    label: str
    chunks: int
    sent_at: float
    accepted_at: float = inf
    task_ids: set = field(default_factory=set)  # that the answers named
    attempts: list = field(default_factory=list)  # of "accepted", "refused" and "unknown"


@dataclass
class Stream:
    resumed_at: int | None
    events: list = field(default_factory=list)  # of (number, event)


@dataclass
class Record:
    """A task after the run."""

    task: dict
    log: list  # of events, the first of which is number 1


@dataclass
class History:
    sends: list = field(default_factory=list)
    streams: list = field(default_factory=list)
    snapshots: list = field(default_factory=list)  # each Task that a call returned
    deliveries: dict = field(default_factory=dict)  # by webhook, its (number, event) in order of arrival
    watched: dict = field(default_factory=dict)  # by webhook, the task whose end it must hear of
    surprises: list = field(default_factory=list)  # what no fault excuses: a hang, a wrong error

    records: dict = field(default_factory=dict)  # by task id
    runs: list = field(default_factory=list)  # a label for each time that a behaviour began
    marked_as_started: set = field(default_factory=set)


def status_of(event):
    return (event.get("task") or event.get("statusUpdate") or {}).get("status")


def state_of(event):
    return (status_of(event) or {}).get("state")


def task_id_of(event):
    [body] = event.values()
    return body.get("id") or body["taskId"]


def labels_of(task):
    """One for each turn that the task accepted."""
    messages = (message for message in task["history"] if message["role"] == "ROLE_USER")
    return [message["parts"][0]["text"].split()[0] for message in messages]
