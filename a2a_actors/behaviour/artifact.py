"""Writes one artifact, chunk by chunk."""

from collections.abc import Sequence
from types import TracebackType
from typing import Self, final

from ..protocol.codec import encode
from ..protocol.content import Content
from ..protocol.errors import BehaviourError, LimitExceeded
from ..protocol.ids import new_local_id
from ..protocol.log import ChunkEntry
from ..protocol.types import JsonObject, Part
from .encoding import encode_content, encode_header, encode_metadata, encode_text
from .port import TurnPort


@final
class ArtifactWriter:
    """Made by `turn.artifact()`. Leaving its `async with` marks the artifact as whole."""

    __slots__ = ("_closed", "_ends_in_text", "_header", "_id", "_parts", "_port")

    def __init__(
        self,
        port: TurnPort,
        name: str = "",
        description: str = "",
        artifact_id: str = "",
        metadata: JsonObject | None = None,
        extensions: Sequence[str] = (),
    ) -> None:
        self._port = port
        limits = port.limits
        self._id = (
            encode_text(artifact_id, "An artifact's id", limits) if artifact_id else encode(new_local_id())
        )
        self._header = b""  # for the next chunk
        if name or description or extensions or metadata is not None:
            texts = {"name": name, "description": description}
            self._header = encode_header("An artifact", limits, metadata, texts, {"extensions": extensions})
        self._parts = 0
        self._ends_in_text = self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close(is_whole=error is None)

    def _close(self, *, is_whole: bool) -> None:
        if is_whole and self._parts and not self._closed:
            self._port.close_artifact(self._id)
        self._closed = True

    def _reopen(self, stored: Sequence[Part] = ()) -> None:
        """Go on appending after a last chunk, or after the parts that an earlier turn has stored."""
        self._closed = False
        if stored:
            self._header = b""
            self._parts, self._ends_in_text = len(stored), stored[-1] == Part(text=stored[-1].text or "")

    def _amend(self, metadata: JsonObject) -> None:
        """Have the next chunk add these keys to the metadata of an artifact that has begun."""
        self._header = encode_header("An artifact", self._port.limits, metadata, {}, {})

    async def write(
        self, content: Content, *, last: bool = False, metadata: JsonObject | None = None
    ) -> None:
        """Add a chunk, with `metadata` on its event. This waits when it is too far ahead of the store."""
        if not self.write_nowait(content, last=last, metadata=metadata):
            await self._port.pause()

    def write_nowait(
        self, content: Content, *, last: bool = False, metadata: JsonObject | None = None
    ) -> bool:
        if self._closed:
            raise BehaviourError("This artifact is closed. Write inside its `async with` block.")
        limits = self._port.limits
        payload, count = encode_content(content, limits)
        if self._ends_in_text and type(content) is str and metadata is None and not (last or self._header):
            return self._port.write_chunk(ChunkEntry(self._id, payload))  # the next token, which adds no part
        of_event = b"" if metadata is None else encode_metadata(metadata, limits)
        chunk = ChunkEntry(self._id, payload, self._parts > 0, last, self._header, of_event)
        is_text = chunk.is_text
        parts = self._parts + (0 if is_text and self._ends_in_text else count)
        if parts > limits.max_parts_per_artifact:
            raise LimitExceeded.of("This artifact", "max_parts_per_artifact", limits.max_parts_per_artifact)
        may_go_on = self._port.write_chunk(chunk)
        self._parts, self._ends_in_text, self._closed, self._header = parts, is_text, last, b""
        return may_go_on
