"""Turns what a program passes as content into parts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

from msgspec import Struct

from .types import Part


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Piece: TypeAlias = str | bytes | Part | Mapping[str, Any] | Struct | _Dataclass
Content: TypeAlias = Piece | Sequence[Piece]


def as_parts(content: Content) -> tuple[Part, ...]:
    """Raises ValueError, with the right form, for anything that is not content."""
    if not isinstance(content, list | tuple):
        return (_as_part(content),)
    if not content:
        raise ValueError("an empty list has no part; for a JSON array use Part(data=[...])")
    return tuple(map(_as_part, content))


def _as_part(piece: object) -> Part:
    if isinstance(piece, str):
        return Part(text=str.__str__(piece))
    if isinstance(piece, Part):
        return piece
    if isinstance(piece, bytes | bytearray | memoryview):
        return Part(raw=bytes(piece), media_type="application/octet-stream")
    if isinstance(piece, Mapping):
        return Part(data=dict(piece))
    if isinstance(piece, Struct) or dataclasses.is_dataclass(piece):
        return Part(data=piece)
    raise ValueError(
        f"{type(piece).__name__} is not content; use str, bytes, a dict, a struct, a dataclass, "
        "Part(data=...) for any other JSON value, or a list of these"
    )
