"""Tasks, messages and events of A2A 1.0, as in `a2a.proto`.

A field without a default is one that the protocol requires, and is always written.
"""

from collections.abc import Iterable
from datetime import datetime
from enum import Enum
from types import MappingProxyType
from typing import Annotated, Any, TypeAlias, TypeVar

from msgspec import UNSET, Meta, Struct
from msgspec.structs import force_setattr

from .conversion import convert_data

_T = TypeVar("_T")

JsonObject: TypeAlias = dict[str, Any]
Timestamp: TypeAlias = Annotated[datetime, Meta(tz=True)]
Int32: TypeAlias = Annotated[int, Meta(ge=-(2**31), lt=2**31)]


class Wire(Struct, frozen=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """A protocol object. Unknown keys fail the fast decode, so the codec then tries other spellings."""


# Members stand in the order of their protobuf numbers. Mixing in `str` makes them quick to hash.
class TaskState(str, Enum):  # noqa: UP042
    UNSPECIFIED = "TASK_STATE_UNSPECIFIED"
    SUBMITTED = "TASK_STATE_SUBMITTED"
    WORKING = "TASK_STATE_WORKING"
    COMPLETED = "TASK_STATE_COMPLETED"
    FAILED = "TASK_STATE_FAILED"
    CANCELED = "TASK_STATE_CANCELED"
    INPUT_REQUIRED = "TASK_STATE_INPUT_REQUIRED"
    REJECTED = "TASK_STATE_REJECTED"
    AUTH_REQUIRED = "TASK_STATE_AUTH_REQUIRED"

    def __str__(self) -> str:
        return STATE_NAMES[self]

    @property
    def is_finished(self) -> bool:
        return self in FINISHED

    @property
    def is_parked(self) -> bool:
        return self in PARKED


STATE_NAMES = MappingProxyType({state: state.name.lower().replace("_", "-") for state in TaskState})
FINISHED = frozenset({TaskState.COMPLETED, TaskState.FAILED, TaskState.CANCELED, TaskState.REJECTED})
PARKED = frozenset({TaskState.INPUT_REQUIRED, TaskState.AUTH_REQUIRED})
SETTLED = FINISHED | PARKED


class Role(str, Enum):  # noqa: UP042
    UNSPECIFIED = "ROLE_UNSPECIFIED"
    USER = "ROLE_USER"
    AGENT = "ROLE_AGENT"


class Part(Wire, frozen=True, kw_only=True):
    """One piece of content: exactly one of `text`, `raw`, `url` and `data`."""

    text: str | None = None
    raw: bytes | None = None
    url: str | None = None
    data: Any = UNSET
    metadata: JsonObject | None = None
    filename: str = ""
    media_type: str = ""

    def __post_init__(self) -> None:
        others = (self.text is not None) + (self.raw is not None) + (self.url is not None)
        if others and self.data is None:
            # Beside other content, `"data": null` is a default written out, not the JSON value null.
            force_setattr(self, "data", UNSET)
        if others + (self.data is not UNSET) != 1:
            raise ValueError("A part needs exactly one of `text`, `raw`, `url` and `data`")

    @property
    def is_file(self) -> bool:
        return self.raw is not None or self.url is not None

    @property
    def is_data(self) -> bool:
        return self.data is not UNSET


def text_of(parts: Iterable[Part], separator: str) -> str:
    return separator.join([part.text for part in parts if part.text is not None])


class Message(Wire, frozen=True, kw_only=True):
    message_id: str
    context_id: str = ""
    task_id: str = ""
    role: Role
    parts: tuple[Part, ...]
    metadata: JsonObject | None = None
    extensions: tuple[str, ...] = ()
    reference_task_ids: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        """The text parts, one to a line."""
        return text_of(self.parts, "\n")


class Artifact(Wire, frozen=True, kw_only=True):
    artifact_id: str
    name: str = ""
    description: str = ""
    parts: tuple[Part, ...]
    metadata: JsonObject | None = None
    extensions: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        """The text parts, run together, since they may be pieces of one streamed answer."""
        return text_of(self.parts, "")


class TaskStatus(Wire, frozen=True, kw_only=True):
    state: TaskState
    message: Message | None = None
    timestamp: Timestamp | None = None

    @property
    def text(self) -> str:
        return self.message.text if self.message else ""


class Task(Wire, frozen=True, kw_only=True):
    id: str
    context_id: str = ""
    status: TaskStatus
    artifacts: tuple[Artifact, ...] = ()
    history: tuple[Message, ...] = ()
    metadata: JsonObject | None = None

    @property
    def state(self) -> TaskState:
        return self.status.state

    @property
    def text(self) -> str:
        """What the agent says: its answer, or else its question or its reason for stopping."""
        if self.state in SETTLED and self.state is not TaskState.COMPLETED and self.status.text:
            return self.status.text
        return "\n".join(filter(None, [artifact.text for artifact in self.artifacts])) or self.status.text

    @property
    def parts(self) -> tuple[Part, ...]:
        """The parts of every artifact or, if there is none, of the status message."""
        parts = tuple(part for artifact in self.artifacts for part in artifact.parts)
        return parts or (self.status.message.parts if self.status.message else ())

    @property
    def files(self) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.is_file)

    @property
    def data(self) -> Any:
        """The value of the last data part, or None."""
        return next((part.data for part in reversed(self.parts) if part.is_data), None)

    def data_as(self, kind: type[_T]) -> _T:
        """`data` as a dataclass, a pydantic model or any other type. Raises TypeMismatch if it is not one."""
        value: _T = convert_data(self.data, kind)
        return value


class TaskStatusUpdateEvent(Wire, frozen=True, kw_only=True):
    task_id: str
    context_id: str
    status: TaskStatus
    metadata: JsonObject | None = None


class TaskArtifactUpdateEvent(Wire, frozen=True, kw_only=True):
    task_id: str
    context_id: str
    artifact: Artifact
    append: bool = False
    last_chunk: bool = False
    metadata: JsonObject | None = None


class Event(Wire, frozen=True, kw_only=True):
    """One item of a stream, which the protocol calls StreamResponse. Exactly one field is set."""

    task: Task | None = None
    message: Message | None = None
    status_update: TaskStatusUpdateEvent | None = None
    artifact_update: TaskArtifactUpdateEvent | None = None

    @property
    def text(self) -> str:
        """The text that this event adds to the answer: that of a chunk, or of a bare message."""
        if self.artifact_update is not None:
            return self.artifact_update.artifact.text
        return self.message.text if self.message else ""

    @property
    def status(self) -> TaskStatus | None:
        """The task's status, if this event tells it."""
        holder = self.status_update or self.task
        return holder.status if holder else None
