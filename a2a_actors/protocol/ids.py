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
    digits = f"{time.time_ns() // 1_000_000:012x}"
    noise = os.urandom(9).hex()
    return f"{digits[:8]}-{digits[8:]}-7{noise[:3]}-a{noise[3:6]}-{noise[6:]}"
