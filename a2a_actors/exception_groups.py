"""Keeps our own nurseries out of the exceptions that a user catches."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_lone_groups() -> Iterator[None]:
    """An exception from the caller's block reaches the caller as it was, not wrapped by our nursery."""
    try:
        yield
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context
