"""What can be said to a task actor."""

from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeAlias, final

from msgspec import Struct

from ...behaviour.continuation import Note
from ...behaviour.ending import Ending
from ...protocol.ids import Scope
from ...protocol.lifecycle import Trigger
from ...protocol.log import ChunkEntry, StatusEntry
from ...protocol.types import Message
from ...stores.contract import PushEntry, PushQuota, Receipt, SendKey, StoredTask
from ..actor import Promise

if TYPE_CHECKING:
    from ..subscriber import Subscriber
    from .runner import TurnRun


class Request(Struct, frozen=True, eq=False):
    """From the runtime. Each gets one answer: a TaskLog, a Subscriber, or an error."""

    promise: Promise[Any]
    scope: Scope | None  # None is the host program, which sees every task


class Want(Enum):
    ACCEPTED = auto()
    SETTLED = auto()
    STREAM = auto()


class Deliver(Request, frozen=True):
    message: Message
    trigger: Trigger
    want: Want
    note: Note
    blocked_turns: "tuple[TurnRun, ...]" = ()  # turns that cannot end before this one does
    history_length: int | None = None
    send_key: SendKey | None = None
    push: tuple[PushEntry, PushQuota] | None = None


class Cancel(Request, frozen=True):
    pass


class Follow(Request, frozen=True):
    after: int | None = None
    until_settled: bool = False


class Await(Request, frozen=True):
    """Wait until the task is settled; or has reached `event`; or, with `rest`, has no turn."""

    event: int = 0
    rest: bool = False
    blocked_turns: "tuple[TurnRun, ...]" = ()


@final
class Forget(Struct, frozen=True):
    """The maker of a request has stopped waiting."""

    promise: Promise[Any]


@final
class Fetch(Struct, frozen=True):
    """A subscriber that fell behind can take more."""

    subscriber: "Subscriber"
    after: int


@final
class Unsubscribe(Struct, frozen=True):
    subscriber: "Subscriber"


@final
class CloseArtifact(Struct, frozen=True):
    artifact_id: bytes


@final
class TurnExited(Struct, frozen=True):
    """The behaviour and all its children have returned."""

    turn: "TurnRun"
    ending: Ending


@final
class DropWebhook(Struct, frozen=True):
    """The config is deleted from the store."""

    config_id: str


@final
class Loaded(Struct, frozen=True):
    task: StoredTask | None


class Signal(Enum):
    GRANTED = auto()  # the context's lock
    DRAINING = auto()  # the behaviour has returned and its children have not
    DEADLINE = auto()
    RETRY = auto()  # a turn that waits behind another runtime's may ask to start again
    BACKOFF_OVER = auto()
    CHANGED = auto()  # the store may know more than the actor does
    DUE = auto()  # that too, and a lease, a timeout or a webhook may need seeing to
    WEBHOOKS_DONE = auto()
    STORE_FAILED = auto()
    PUBLISH = auto()  # a broadcast has ended
    EVICT = auto()
    SHUT_DOWN = auto()  # the grace period is over
    HAND_OVER = auto()  # no more events will come from this runtime
    ABORT = auto()


TaskMessage: TypeAlias = (
    Deliver
    | Cancel
    | Follow
    | Await
    | Forget
    | Fetch
    | Unsubscribe
    | ChunkEntry
    | StatusEntry
    | CloseArtifact
    | TurnExited
    | DropWebhook
    | Receipt
    | Loaded
    | Signal
)


class KeyTaken(Exception):
    """Refuses a Deliver whose idempotency key is in use."""
