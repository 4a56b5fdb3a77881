"""The turn of a plain `def` behaviour. Any call here may raise `ThreadCancelled`, once."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from types import TracebackType
from typing import Any, Self, final

from ...portal import Future, check_cancelled, wait_blocking
from ...protocol.content import Content
from ...protocol.conversation import Conversation
from ...protocol.errors import BehaviourError
from ...protocol.types import JsonObject
from ..artifact import ArtifactWriter
from ..remark import encode_remark
from ..turn import Memory, Resources, State, Turn, TurnInput
from .proxy import Children, Relay


@final
class BlockingArtifactWriter:
    """Made by `turn.artifact()`. Leaving its `with` marks the artifact as whole."""

    def __init__(self, writer: ArtifactWriter, relay: Relay) -> None:
        self._writer = writer
        self._relay = relay

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._writer._close(is_whole=error is None)

    def write(self, content: Content, *, last: bool = False, metadata: JsonObject | None = None) -> None:
        """Add a chunk, with `metadata` on its event. This blocks when it is too far ahead of the store."""
        check_cancelled()
        if not self._writer.write_nowait(content, last=last, metadata=metadata):
            self._relay.pause_blocking()


@final
class BlockingTurn(TurnInput[State, Memory, Resources]):
    """`Turn` without `await`. Any thread may use it."""

    __slots__ = ("_relay", "_turn")

    def __init__(self, turn: Turn[State, Memory, Resources], relay: Relay) -> None:
        self._turn = turn
        self._port = self._relay = relay
        self.state = turn.state
        self.resources = turn.resources

    @property
    def memory(self) -> Memory:
        """The context's state. It is saved with the outcome, and not if the turn raises or is cancelled."""
        return self._turn.memory

    @memory.setter
    def memory(self, value: Memory) -> None:
        self._turn.memory = value

    @property
    def nursery(self) -> Children:
        """For child threads. They may write until `executor_drain_timeout` after the behaviour returns."""
        return Children(self._relay)

    @property
    def has_ended(self) -> bool:
        """Whether the turn is over, as after a cancel. For work that polls a flag."""
        return self._relay.source.has_ended

    def sleep(self, seconds: float) -> None:
        """`time.sleep` that a cancel interrupts. `sleep(0)` only looks for one."""
        wait_blocking(Future[Any](), seconds)

    def conversation(self, *, last: int = 50) -> Conversation:
        """The last messages of this context before the present one, with the agent's answers."""
        self._check_count(last)
        return self._relay.trio_portal.run_blocking(self._relay.source.conversation, last)

    def status(self, content: Content | None = None, *, metadata: JsonObject | None = None) -> None:
        """Report that the task is working, with a note on its progress, and `metadata` as on an outcome."""
        check_cancelled()
        if not self._relay.write_status(encode_remark(content, metadata, self._relay.limits)):
            self._relay.pause_blocking()

    def artifact(
        self,
        name: str = "",
        *,
        description: str = "",
        artifact_id: str = "",
        metadata: JsonObject | None = None,
        extensions: Sequence[str] = (),
    ) -> BlockingArtifactWriter:
        """Start an artifact. One with the `artifact_id` of an earlier one replaces it."""
        writer = ArtifactWriter(self._relay, name, description, artifact_id, metadata, extensions)
        return BlockingArtifactWriter(writer, self._relay)

    def stream(self, chunks: Iterable[Content], name: str = "") -> None:
        """Write all that `chunks` yields as one artifact."""
        if isinstance(chunks, str | bytes) or not isinstance(chunks, Iterable):
            raise BehaviourError(
                f"In a plain def, turn.stream takes an iterable of chunks, not {type(chunks).__name__}."
            )
        iterator = iter(chunks)
        with (
            closing(iterator) if isinstance(iterator, Generator) else nullcontext(),
            self.artifact(name) as out,
        ):
            for chunk in iterator:
                out.write(chunk)
