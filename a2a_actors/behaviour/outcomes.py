"""What a behaviour may return beside plain content. Each says what becomes of the task."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, final

from ..protocol.content import Content
from ..protocol.lifecycle import Trigger
from ..protocol.types import JsonObject


@dataclass(frozen=True, slots=True)
class Outcome:
    """`message` may be a whole `Message`. `metadata` goes on the event, and is merged into the task's."""

    message: Content | None = None
    _: KW_ONLY
    metadata: JsonObject | None = None

    trigger: ClassVar[Trigger]


@final
class Done(Outcome):
    """The task is completed, with this status message."""

    trigger = Trigger.COMPLETE


@final
class Reply(Outcome):
    """As `Done`, but a blocking first send with no earlier output gets a bare Message and no Task."""

    trigger = Trigger.COMPLETE


@final
class Reject(Outcome):
    """The agent will not do this, for a reason that the caller reads."""

    trigger = Trigger.REJECT


@final
class Fail(Outcome):
    """The task has failed, for a reason that the caller reads."""

    trigger = Trigger.FAIL


@dataclass(frozen=True, slots=True)
class Pause(Outcome):
    """The task goes on in a later turn, perhaps in another process.

    `then` handles that turn (by default, the behaviour that paused) and finds `state` in `turn.state`.
    The task fails if it has not gone on within `timeout` seconds.
    """

    _: KW_ONLY
    state: Any = None
    then: Callable[[Any], object] | None = None
    timeout: float | None = None


@final
class Ask(Pause):
    """The task is parked until its caller answers this question."""

    trigger = Trigger.ASK


@final
class NeedAuth(Pause):
    """The task is parked until its caller has dealt with authorization and answers."""

    trigger = Trigger.NEED_AUTH


@final
class Wait(Pause):
    """The task rests, still working in its caller's eyes, until the host program calls `resume`."""

    trigger = Trigger.WAIT
