"""One message, as its behaviour sees it."""

from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing, nullcontext
from typing import Any, Generic, final, overload

import trio
from typing_extensions import TypeVar

from ..protocol import codec
from ..protocol.content import Content
from ..protocol.conversation import Conversation
from ..protocol.conversion import TypeMismatch, convert_data
from ..protocol.errors import BehaviourError, InputMismatch
from ..protocol.log import encode_task
from ..protocol.types import JsonObject, Message, Part, Task
from .encoding import encode_status
from .memory import TurnMemory
from .output import ArtifactWriter, Output, TurnInfo

State = TypeVar("State", default=Any)
Memory = TypeVar("Memory", default=Any)
Resources = TypeVar("Resources", default=Any)
T = TypeVar("T")


class TurnInput(Generic[State, Memory, Resources]):
    """What `Turn` and `BlockingTurn` have in common."""

    __slots__ = ("_info", "_output", "resources")

    _info: TurnInfo
    _output: Output
    resources: Resources

    @property
    def message(self) -> Message:
        return self._info.message

    @property
    def text(self) -> str:
        """The message's text parts, one to a line."""
        return self._info.message.text

    @property
    def files(self) -> tuple[Part, ...]:
        """The parts that have `raw` bytes or a `url`. A URL is never fetched for you."""
        return tuple(part for part in self.message.parts if part.is_file)

    @overload
    def data(self) -> Any: ...
    @overload
    def data(self, kind: type[T]) -> T: ...
    def data(self, kind: Any = None) -> Any:
        """The value of the first data part, or None.

        With a type it is converted, and a message that has none, or one that does not fit, rejects the task.
        """
        part = next((part for part in self.message.parts if part.is_data), None)
        if kind is None:
            return part.data if part else None
        if part is None:
            raise InputMismatch("The message needs a data part.")
        try:
            return convert_data(part.data, kind)
        except TypeMismatch as error:
            raise InputMismatch(f"The message's data is wrong: {error}.") from None

    @property
    def task_id(self) -> str:
        return self._info.message.task_id

    @property
    def context_id(self) -> str:
        return self._info.message.context_id

    @property
    def caller(self) -> str:
        """Who the authenticator says is calling; empty if anonymous."""
        return self._info.scope.caller

    @property
    def tenant(self) -> str:
        return self._info.scope.tenant

    @property
    def metadata(self) -> JsonObject:
        """The message's metadata, with the request's over it."""
        return {**(self.message.metadata or {}), **(self._info.continuation.metadata or {})}

    @property
    def extensions(self) -> tuple[str, ...]:
        """The URIs of the extensions that the request asked for."""
        return self._info.continuation.extensions

    @property
    def accepted_output_modes(self) -> tuple[str, ...]:
        return self._info.continuation.accepted_output_modes

    @property
    def history(self) -> tuple[Message, ...]:
        """This task's messages, ending with the present one."""
        return codec.decode(encode_task(self._info.log, with_artifacts=False), Task).history

    @staticmethod
    def _check_count(last: int) -> None:
        if last < 0:
            raise BehaviourError(f"conversation(last={last}) needs a count of 0 or more.")


@final
class Turn(TurnInput[State, Memory, Resources]):
    """Annotate it as `Turn[State]`, and the state that was left for this turn is loaded as that type."""

    __slots__ = ("_memory", "state")

    def __init__(
        self,
        output: Output,
        state: State,
        memory: TurnMemory[Memory],
        resources: Resources,
    ) -> None:
        self._info = output.info
        self._output = output
        self._memory = memory
        self.state = state
        self.resources = resources

    @property
    def nursery(self) -> trio.Nursery:
        """For child tasks. They may write until `executor_drain_timeout` after the behaviour returns.

        Under `loop="asyncio"` it has `start_soon` alone, and starts asyncio tasks.
        """
        return self._output.port.nursery

    @property
    def memory(self) -> Memory:
        """The context's state. It is saved with the outcome, and not if the turn raises or is cancelled."""
        return self._memory.get()

    @memory.setter
    def memory(self, value: Memory) -> None:
        self._memory.set(value)

    async def conversation(self, *, last: int = 50) -> Conversation:
        """The last messages of this context before the present one, with the agent's answers."""
        self._check_count(last)
        return await self._output.port.conversation(last)

    async def status(self, content: Content | None = None, *, metadata: JsonObject | None = None) -> None:
        """Report that the task is working, with a note on its progress, and `metadata` as on an outcome."""
        output = self._output
        may_go_on = output.write_status(encode_status(content, metadata, output.limits))
        await (output.port.check_cancelled() if may_go_on else output.pause())

    def artifact(
        self,
        name: str = "",
        *,
        description: str = "",
        artifact_id: str = "",
        metadata: JsonObject | None = None,
        extensions: Sequence[str] = (),
    ) -> ArtifactWriter:
        """Start an artifact. One with the `artifact_id` of an earlier one replaces it."""
        return ArtifactWriter(self._output, name, description, artifact_id, metadata, extensions)

    async def stream(self, chunks: AsyncIterable[Content], name: str = "") -> None:
        """Write all that `chunks` yields as one artifact."""
        if not isinstance(chunks, AsyncIterable):
            raise BehaviourError(
                f"turn.stream takes an async iterable, not {type(chunks).__name__}. "
                "Otherwise write: async with turn.artifact() as out: await out.write(chunk)"
            )
        iterator = aiter(chunks)
        closing = aclosing(iterator) if isinstance(iterator, AsyncGenerator) else nullcontext()
        async with closing, self.artifact(name) as out:
            async for chunk in iterator:
                await out.write(chunk)
