"""How a runtime reports what it does."""

from collections.abc import Mapping
from typing import Protocol, final

from msgspec import Struct


class Metrics(Protocol):
    """Receives a runtime's measurements. Both methods run on the event loop and must not block.

    Names and labels come from a small fixed set, listed in docs/reference/metrics-and-spans.md.

    It may also have `watch(agent_name, statistics)`, a context manager that each runtime holds open while it
    runs. That gives the `Metrics` to which this runtime reports. `statistics()` is to be called on its loop.
    """

    def count(self, name: str, label: str) -> None:
        """One more of something happened."""

    def observe(self, name: str, label: str, seconds: float) -> None:
        """Something took this long."""


@final
class Statistics(Struct, frozen=True, kw_only=True):
    """A runtime at one instant."""

    actors: Mapping[str, int]  # live actors by kind: task, context, subscriber, push, courier
    turns: int  # accepted and not ended, whether running or waiting for their context
    mailbox_depth: int  # messages waiting, over all actors
    connections: int
    counters: Mapping[str, int]  # all that `Metrics.count` has been told, as "name.label"
