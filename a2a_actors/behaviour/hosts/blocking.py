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
from ..encoding import encode_status
from ..output import ArtifactWriter
from ..turn import Memory, Resources, State, Turn, TurnInput
from .proxy import Children, PortProxy


@final
class BlockingArtifactWriter:
    """Made by `turn.artifact()`. Leaving its `with` marks the artifact as whole."""

    def __init__(self, writer: ArtifactWriter, proxy: PortProxy) -> None:
        self._writer = writer
        self._proxy = proxy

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
            self._proxy.pause_blocking()


@final
class BlockingTurn(TurnInput[State, Memory, Resources]):
    """`Turn` without `await`. Any thread may use it."""

    __slots__ = ("_proxy", "_turn")

    def __init__(self, turn: Turn[State, Memory, Resources], proxy: PortProxy) -> None:
        self._turn = turn
        self._info = turn._info
        self._output = turn._output
        self._proxy = proxy
        self.resources = turn.resources

    @property
    def state(self) -> State:
        return self._turn.state

    @state.setter
    def state(self, value: State) -> None:
        self._turn.state = value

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
        return Children(self._proxy)

    @property
    def has_ended(self) -> bool:
        """Whether the turn is over, as after a cancel. For work that polls a flag."""
        return self._proxy.has_ended

    def sleep(self, seconds: float) -> None:
        """`time.sleep` that a cancel interrupts. `sleep(0)` only looks for one."""
        wait_blocking(Future[Any](), seconds)

    def conversation(self, *, last: int = 50) -> Conversation:
        """The last messages of this context before the present one, with the agent's answers."""
        self._check_count(last)
        return self._proxy.run_blocking(self._proxy.port.conversation, last)

    def status(self, content: Content | None = None, *, metadata: JsonObject | None = None) -> None:
        """Report that the task is working, with a note on its progress, and `metadata` as on an outcome."""
        check_cancelled()
        if not self._output.write_status(encode_status(content, metadata, self._output.limits)):
            self._proxy.pause_blocking()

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
        writer = ArtifactWriter(self._output, name, description, artifact_id, metadata, extensions)
        return BlockingArtifactWriter(writer, self._proxy)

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
