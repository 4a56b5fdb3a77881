"""Turns what a program passes as content into parts."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeAlias

from msgspec import Struct

from .conversion import is_model_type
from .files import LocalFile
from .types import Part


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _Model(Protocol):
    __pydantic_complete__: ClassVar[bool]


Piece: TypeAlias = str | bytes | Path | Part | Mapping[str, Any] | Struct | _Dataclass | _Model
Content: TypeAlias = Piece | Sequence[Piece]


def as_parts(content: Content) -> tuple[Part, ...]:
    """Raises ValueError, with the right form, for anything that is not content."""
    if not isinstance(content, list | tuple):
        return (_as_part(content),)
    if all(map(_is_record, content)):
        # One part, so that a list of records reads the same at any length.
        return (Part(data=[_as_part(record).data for record in content]),)
    return tuple(map(_as_part, content))


def _is_record(piece: object) -> bool:
    if isinstance(piece, Mapping | Struct):
        return not isinstance(piece, Part)
    return dataclasses.is_dataclass(piece) or is_model_type(type(piece))


def _as_part(piece: object) -> Part:
    if isinstance(piece, str):
        return Part(text=str.__str__(piece))
    if isinstance(piece, Part):
        return piece
    if isinstance(piece, bytes | bytearray | memoryview):
        return Part(raw=bytes(piece), media_type="application/octet-stream")
    if isinstance(piece, Mapping):
        return Part(data=dict(piece))
    if _is_record(piece):
        return Part(data=piece)
    if isinstance(piece, Path):
        return LocalFile.at(piece)
    raise ValueError(
        f"{type(piece).__name__} is not content; use str, bytes, a Path, a dict, a struct, a dataclass, "
        "a pydantic model, Part(data=...) for any other JSON value, or a list of these"
    )
