"""Helpers for the tests of programs that use a2a_actors. None of them needs pytest."""

from .crash_check import Effects, check_crashes
from .driver import Driver
from .fakes import FakeAgent, WebhookRecorder
from .store_contract import StoreContract
from .virtual_time import converse, run_virtual

__all__ = [
    "Driver",
    "Effects",
    "FakeAgent",
    "StoreContract",
    "WebhookRecorder",
    "check_crashes",
    "converse",
    "run_virtual",
]
