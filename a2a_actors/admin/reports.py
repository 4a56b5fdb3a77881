"""What an operator is told. All are frozen, and `msgspec.json.encode` writes them with names in camel case.

Any text in them may be a caller's or an agent's, and must be escaped wherever it is shown.
"""

from datetime import datetime
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from ..protocol.types import Message, Task, TaskState

WaitsFor: TypeAlias = Literal[
    "", "replica", "context", "answer", "authorization", "resume", "timer", "callback", "inbox", "retry"
]


class _Report(Struct, frozen=True, rename="camel"):
    pass


class TaskRow(_Report, frozen=True):
    id: str
    tenant: str
    caller: str
    context_id: str
    state: TaskState
    updated: datetime  # its last status
    since: datetime  # when it began to wait, or else its last status
    waits_for: WaitsFor  # empty if it is running or finished
    wakes_at: datetime | None  # its timer or its timeout
    replica: str  # HOST:PID, while one holds its turn
    stuck: Literal["", "held", "overdue"]
    status_text: str  # the start of it


class TaskRows(_Report, frozen=True):
    tasks: tuple[TaskRow, ...]  # the latest `updated` first
    next_page_token: str = ""


class StepReport(_Report, frozen=True):
    """A step or a wait of a durable turn."""

    name: str
    started: datetime
    ended: datetime | None  # None while it is under way
    attempts: int
    error: str
    result: Any  # kept until its turn ends well


class TurnReport(_Report, frozen=True):
    """From a message to the next question or the task's end."""

    started: datetime
    ended: datetime | None
    state: TaskState  # the last that it reached
    steps: tuple[StepReport, ...]


class WebhookReport(_Report, frozen=True):
    """Without its token and credentials."""

    id: str
    url: str
    delivered: int  # the last event that is known to have been delivered


class TaskReport(_Report, frozen=True):
    row: TaskRow
    task: Task  # as its caller sees it
    events: int
    turns: tuple[TurnReport, ...]
    interruptions: int  # how often a crash or a hand-over has restarted its present or failed turn
    webhooks: tuple[WebhookReport, ...]
    held_because: str
    traceback: str


class ScopeCount(_Report, frozen=True):
    tenant: str
    caller: str
    tasks: int


class Erased(_Report, frozen=True):
    tasks: int
    is_wiped: bool  # no byte of them is left in the database's files


class ExportedTask(_Report, frozen=True, tag="task"):
    tenant: str
    caller: str
    task: Task
    state: Any  # what one turn left for the next
    steps: tuple[StepReport, ...]  # without their errors, which are the operator's, as a traceback is
    posts: tuple[Message, ...]  # from its inbox, its callbacks and `resume`
    webhooks: tuple[WebhookReport, ...]


class ExportedMemory(_Report, frozen=True, tag="memory"):
    """A name that is only stored as a digest, since no task of the context is left, starts with #."""

    tenant: str
    caller: str
    context_id: str
    memory: Any


class ExportedFile(_Report, frozen=True, tag="file"):
    """Its blocks follow, in order."""

    tenant: str
    caller: str
    id: str
    name: str
    media_type: str
    size: int


class ExportedBlock(_Report, frozen=True, tag="block"):
    file_id: str
    data: bytes


Exported: TypeAlias = ExportedTask | ExportedMemory | ExportedFile | ExportedBlock
