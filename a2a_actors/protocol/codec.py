"""JSON in and out: reads every ProtoJSON spelling, writes the canonical one."""

import math
from array import array
from functools import cache
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from .errors import InvalidParams, LimitExceeded, ParseError
from .normalize import canonical_spelling

T = TypeVar("T")

encode = msgspec.json.Encoder().encode

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


@cache
def _decoder(kind: type) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(kind)


def decode(payload: bytes | msgspec.Raw, kind: type[T]) -> T:
    """Read a protocol object. Untrusted bytes must have passed `check_depth`."""
    try:
        try:
            value: T = _decoder(kind).decode(payload)  # type: ignore[arg-type]
        except msgspec.ValidationError:
            return convert(msgspec.json.decode(payload), kind)
    except msgspec.ValidationError as error:
        raise InvalidParams(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ParseError(f"Invalid JSON: {error}") from None
    return value


def convert(value: object, kind: type[T]) -> T:
    """Read a protocol object from JSON that is already parsed."""
    try:
        return msgspec.convert(canonical_spelling(kind)(value), kind)  # type: ignore[arg-type]
    except msgspec.ValidationError as error:
        raise InvalidParams(_shortened(str(error))) from None


def _shortened(complaint: str) -> str:
    # msgspec quotes a bad enum value whole, and puts the path last.
    return complaint if len(complaint) < 300 else f"{complaint[:100]}...{complaint[-150:]}"


def check_depth(payload: bytes, max_json_depth: int) -> None:
    """Refuse deep nesting before a recursive parser or encoder meets it."""
    if payload.count(b"{") + payload.count(b"[") <= max_json_depth:
        return
    marks = payload.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    if any(map(max_json_depth.__lt__, accumulate(array("b", brackets.translate(_DEPTH_STEPS))))):
        raise LimitExceeded.of("The nesting of this JSON", "max_json_depth", max_json_depth)


def encode_checked(value: object, max_json_depth: int) -> bytes:
    """Encode a value that a program built. Raises ValueError for one that JSON would not carry intact."""
    try:
        payload = encode(value)
    except RecursionError:
        raise LimitExceeded.of("The nesting of this value", "max_json_depth", max_json_depth) from None
    except UnicodeEncodeError:
        raise ValueError("a string holds a lone surrogate, which UTF-8 cannot carry") from None
    except TypeError as error:
        raise ValueError(str(error)) from None
    check_depth(payload, max_json_depth)
    if b"null" in payload and not _is_finite(msgspec.to_builtins(value, builtin_types=(bytes,))):
        raise ValueError("JSON has no NaN or infinity")
    return payload


def _is_finite(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    return all(map(_is_finite, value)) if isinstance(value, list | tuple) else True
