"""Rewrites any ProtoJSON spelling of a value into the one that msgspec reads.

What is still wrong afterwards is left as it is, so that msgspec reports it with its path.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from msgspec import inspect

Rewrite: TypeAlias = Callable[[Any], Any]

_NUMBER = re.compile(r"-?\d{1,20}(\.\d{1,20})?([eE][+-]?\d{1,4})?", re.ASCII)
_NANOSECONDS = re.compile(r"(?<=\.\d{6})\d{1,3}(?!\d)")


@cache
def canonical_spelling(kind: type) -> Rewrite:
    return _rewrite_for(inspect.type_info(kind))


def _rewrite_for(info: inspect.Type) -> Rewrite:
    match info:
        case inspect.StructType():
            return _struct(info)
        case inspect.UnionType():
            return _rewrite_for(next(t for t in info.types if not isinstance(t, inspect.NoneType)))
        case inspect.VarTupleType():
            item = _rewrite_for(info.item_type)
            return lambda value: [item(v) for v in value] if type(value) is list else value
        case inspect.DictType() if not isinstance(info.value_type, inspect.AnyType):
            entry = _rewrite_for(info.value_type)
            return lambda value: {k: entry(v) for k, v in value.items()} if type(value) is dict else value
        case inspect.EnumType():
            return _enum(tuple(member.value for member in info.cls))
        case inspect.IntType():
            return _integer
        case inspect.BytesType():
            return _base64
        case inspect.DateTimeType():
            # Rounding to microseconds could carry past the year 9999.
            return lambda value: _NANOSECONDS.sub("", value) if type(value) is str else value
        case _:
            return lambda value: value


def _struct(info: inspect.StructType) -> Rewrite:
    fields = {}
    for field in info.fields:
        keeps_null = isinstance(field.type, inspect.AnyType)
        fields[field.name] = fields[field.encode_name] = (
            field.encode_name,
            _rewrite_for(field.type),
            keeps_null,
        )
    # ProtoJSON writers leave out empty values, even of required fields.
    empty = {f.encode_name: zero for f in info.fields if f.required and (zero := _zero(f.type)) is not None}

    def rewrite(value: Any) -> Any:
        if type(value) is not dict:
            return value
        result = dict(empty)
        for key, item in value.items():
            if key in fields:
                name, rewrite_item, keeps_null = fields[key]
                if item is not None or keeps_null:
                    result[name] = rewrite_item(item)
        return result

    return rewrite


def _zero(info: inspect.Type) -> Any:
    match info:
        case inspect.StrType():
            return ""
        case inspect.IntType():
            return 0
        case inspect.VarTupleType():
            return ()
        case inspect.DictType():
            return {}
        case inspect.EnumType():
            return next(iter(info.cls)).value
        case _:
            return None


def _enum(names: tuple[str, ...]) -> Rewrite:
    def rewrite(value: Any) -> Any:
        number = _integer(value)
        return names[number] if type(number) is int and 0 <= number < len(names) else value

    return rewrite


def _integer(value: Any) -> Any:
    number = float(value) if type(value) is str and _NUMBER.fullmatch(value) else value
    return int(number) if type(number) is float and number.is_integer() else value


def _base64(value: Any) -> Any:
    if type(value) is not str:
        return value
    return value.replace("-", "+").replace("_", "/") + "=" * (-len(value) % 4)
