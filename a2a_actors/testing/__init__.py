"""Helpers for the tests of programs that use a2a_actors. None of them needs pytest."""

from .fakes import FakeAgent, WebhookRecorder
from .store_contract import StoreContract
from .virtual_time import converse, run_virtual

__all__ = ["FakeAgent", "StoreContract", "WebhookRecorder", "converse", "run_virtual"]
