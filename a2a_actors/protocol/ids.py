"""Identifiers, and the scope that they live in."""

import os
import time

from msgspec import Struct


class Scope(Struct, frozen=True, gc=False):
    """Whose a task, context or idempotency key is. Nothing of one scope shows in another."""

    tenant: str = ""
    caller: str = ""


def new_id() -> str:
    """A version 7 UUID: ordered by time, which keeps a database's indexes compact."""
    digits = ((time.time_ns() // 1_000_000).to_bytes(6) + os.urandom(9)).hex()
    return f"{digits[:8]}-{digits[8:12]}-7{digits[12:15]}-a{digits[15:18]}-{digits[18:]}"


def new_local_id() -> str:
    """For an artifact or a status message. It is short because every chunk repeats it."""
    return os.urandom(8).hex()
