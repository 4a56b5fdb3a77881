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
from .encoding import encode_content, encode_metadata, encode_value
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
        self._id = _encode_text(artifact_id, "id", port) if artifact_id else encode(new_local_id())
        self._header = _header(name, description, metadata, extensions, port)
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
            self._parts, self._ends_in_text = len(stored), stored[-1] == Part(text=stored[-1].text or "")

    async def write(self, content: Content, *, last: bool = False) -> None:
        """Add a chunk. This waits when the behaviour is too far ahead of the store."""
        if not self.write_nowait(content, last=last):
            await self._port.pause()

    def write_nowait(self, content: Content, *, last: bool = False) -> bool:
        if self._closed:
            raise BehaviourError("This artifact is closed. Write inside its `async with` block.")
        limits = self._port.limits
        payload, count = encode_content(content, limits)
        if self._ends_in_text and type(content) is str and not last:  # the next token, which adds no part
            return self._port.write_chunk(ChunkEntry(self._id, payload))
        is_first = not self._parts
        chunk = ChunkEntry(self._id, payload, not is_first, last, self._header if is_first else b"")
        is_text = chunk.is_text
        parts = self._parts + (0 if is_text and self._ends_in_text else count)
        if parts > limits.max_parts_per_artifact:
            raise LimitExceeded.of("This artifact", "max_parts_per_artifact", limits.max_parts_per_artifact)
        may_go_on = self._port.write_chunk(chunk)
        self._parts, self._ends_in_text, self._closed = parts, is_text, last
        return may_go_on


def _header(
    name: str, description: str, metadata: JsonObject | None, extensions: Sequence[str], port: TurnPort
) -> bytes:
    header = b""
    if name:
        header += b'"name":%b,' % _encode_text(name, "name", port)
    if description:
        header += b'"description":%b,' % _encode_text(description, "description", port)
    if metadata is not None:
        header += b'"metadata":%b,' % encode_metadata(metadata, port.limits)
    if extensions:
        header += b'"extensions":[%b],' % b",".join(
            _encode_text(uri, "extension", port) for uri in extensions
        )
    return header


def _encode_text(text: str, field: str, port: TurnPort) -> bytes:
    if not isinstance(text, str):
        raise BehaviourError(f"An artifact's {field} must be a str, not {type(text).__name__}.")
    return encode_value(text, f"An artifact's {field}", port.limits)
