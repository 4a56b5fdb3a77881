"""Between JSON and the types of a user's program: all that msgspec knows, and pydantic models at any depth.

Pydantic is never imported here. A program that has a model has imported it already.
"""

import re
import sys
from functools import lru_cache, partial
from typing import Any, TypeGuard

import msgspec


class TypeMismatch(ValueError):
    """JSON does not fit the type that it was to be read as. The text names the field, and may quote it."""


def is_model_type(kind: object) -> TypeGuard[Any]:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def dump_model(value: Any, *, is_stored: bool = False) -> Any:
    """An `enc_hook`. Aliases are for the wire: a stored model goes by its field names, which always load."""
    if not is_model_type(type(value)):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    try:
        return value.model_dump(mode="json", by_alias=not is_stored, round_trip=is_stored, warnings=False)
    except (ValueError, RuntimeError) as error:
        raise TypeError(f"pydantic cannot write this {type(value).__name__}") from error


def _load_model(kind: Any, value: Any, **options: bool) -> Any:
    if not is_model_type(kind):
        return value  # msgspec refuses it, unless it is of that type
    # Through JSON, because only there does a strict model take a string for a date.
    return kind.model_validate_json(msgspec.json.encode(value, enc_hook=dump_model), **options)


dump_stored_model = partial(dump_model, is_stored=True)
_load_stored_model = partial(_load_model, by_alias=False, by_name=True)


@lru_cache(maxsize=1024)  # bounded, because a function may define a new type in each call
def _decoder(kind: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(kind, dec_hook=_load_stored_model)


def load_value(payload: bytes | str, kind: Any) -> Any:
    """Read what `dump_value` wrote. Raises TypeMismatch if it does not fit `kind`."""
    try:
        return _decoder(kind).decode(payload)
    except (msgspec.ValidationError, TypeError) as error:
        raise _mismatch(error) from error


def convert_data(data: object, kind: Any) -> Any:
    """Read the value of a data part. Raises TypeMismatch if it does not fit `kind`."""
    try:
        # Not strict, because peers built on protobuf send 3 as 3.0.
        return msgspec.convert(data, kind, strict=False, dec_hook=_load_model)
    except msgspec.ValidationError as error:
        raise _mismatch(error) from error


def _mismatch(error: Exception) -> TypeMismatch:
    """Words a complaint of pydantic as msgspec does, with one path from the root to the field."""
    text, cause = str(error), error.__cause__
    core = sys.modules.get("pydantic_core")
    if core is not None and isinstance(cause, core.ValidationError):
        first = cause.errors(include_url=False, include_input=False)[0]
        outer = re.search(r" - at `(\$[^`]*)`\Z", text)
        inner = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        text = f"{first['msg']} - at `{outer[1] if outer else '$'}{inner}`"
    return TypeMismatch(shortened(text))


def shortened(complaint: str) -> str:
    # msgspec quotes a bad enum value whole, and puts the path last.
    return complaint if len(complaint) < 300 else f"{complaint[:100]}...{complaint[-150:]}"
