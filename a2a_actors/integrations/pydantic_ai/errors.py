"""Carries an exception through the record of a failed step, which has room only for a short message.

Fallback models and error hooks go by an exception's class and fields. A replay must raise one that they treat
as they did the first, or it would not reach the steps that came after.
"""

import json
from contextlib import suppress
from typing import Any

from ...behaviour.durable.steps import LONGEST_ERROR
from ...protocol.errors import StepFailed


class CallFailed(Exception):
    """Its message describes its cause, as JSON."""

    @classmethod
    def describing(cls, error: Exception) -> "CallFailed":
        fields = {name: value for name, value in vars(error).items() if not name.startswith("_pydantic_ai_")}
        for longest in (1000, 300, 50, 0):
            arguments = [_shortened(value, longest) for value in error.args]
            kept = {name: _shortened(value, longest) for name, value in fields.items()}
            if len(text := json.dumps([_name(type(error)), arguments, kept])) <= LONGEST_ERROR:
                break
        return cls(text)


def original_error(failure: StepFailed) -> BaseException:
    """On the first run it is the exception itself. On a replay it is a likeness, or else `failure`."""
    if failure.__cause__ is not None and failure.__cause__.__cause__ is not None:
        return failure.__cause__.__cause__
    with suppress(ValueError, TypeError):  # It was cut short, or is a group and needs its members.
        name, arguments, fields = json.loads(failure.message)
        # Only classes that are loaded count, so that what is stored never decides what is imported.
        classes: list[type[Exception]] = [Exception]
        for each in classes:
            if _name(each) == name:
                error = each.__new__(each)
                error.args = tuple(arguments)
                vars(error).update(fields)
                return error
            classes += type.__subclasses__(each)
    return failure


def _name(kind: type) -> str:
    """With its bases, because pydantic-ai has pairs of errors with one name, of which one is for HTTP."""
    return f"{kind.__module__}.{kind.__qualname__}({', '.join(base.__name__ for base in kind.__bases__)})"


def _shortened(value: object, longest: int) -> Any:
    if isinstance(value, str):
        return value[:longest]
    with suppress(ValueError, TypeError):
        if len(json.dumps(value)) <= max(longest, 20):
            return value
    return None
