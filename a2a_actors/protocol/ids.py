"""Identifiers, and the scope that they live in."""

import os
import re
import time

from msgspec import Struct

_UUID = re.compile(r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
# People copy these from documentation.
_SAMPLE_UUIDS = (
    "550e8400-e29b-41d4-a716-446655440000",
    "123e4567-e89b-12d3-a456-426614174000",
    "3fa85f64-5717-4562-b3fc-2c963f66afa6",
    "f81d4fae-7dec-11d0-a765-00a0c91e6bf6",
)
_FEWEST_DIFFERENT_DIGITS = 5


class Scope(Struct, frozen=True, gc=False):
    """Whose a task, context or idempotency key is. Nothing of one scope shows in another."""

    tenant: str = ""
    caller: str = ""


def new_id() -> str:
    """A version 7 UUID: ordered by time, which keeps a database's indexes compact."""
    digits = ((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(9)).hex()
    return f"{digits[:8]}-{digits[8:12]}-7{digits[12:15]}-a{digits[15:18]}-{digits[18:]}"


def is_guessable(text: str) -> bool:
    """False if it holds a UUID, with or without hyphens, that is no counter or well-known sample."""
    return not any(
        len(set(found) - {"-"}) >= _FEWEST_DIFFERENT_DIGITS and found not in _SAMPLE_UUIDS
        for found in _UUID.findall(text.lower())
    )


def new_local_id() -> str:
    """For an artifact or a status message. It is short because every chunk repeats it."""
    return os.urandom(8).hex()
